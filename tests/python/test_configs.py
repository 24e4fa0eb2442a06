"""Configs as scripts use them: built, subclassed, copied and changed."""

import copy
import dataclasses
import inspect
import json
import pickle
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tools import option_structs

from burnish import BurnishError, DPOConfig, GRPOConfig, ModelConfig, PPOConfig, SFTConfig
from burnish.configs import TRAINER_CONFIGS, reference
from burnish.configs.scripts import lora_settings
from burnish.configs.values import parse_bytes


def test_configs_and_help_need_neither_torch_nor_transformers():
    script = (
        "import sys, contextlib, burnish.cli\n"
        "burnish.GRPOConfig().engine_options()\n"
        "with contextlib.suppress(SystemExit): burnish.cli.main(['grpo', '--help'])\n"
        "assert not {'torch', 'transformers', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize("cls", TRAINER_CONFIGS)
def test_a_config_is_a_plain_value(cls, caplog):
    config = cls("runs/a", seed=3)
    assert (config.output_dir, config.seed) == ("runs/a", 3)
    assert config == copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == cls(**config.to_dict())
    assert dataclasses.replace(config, seed=4).engine_options()["seed"] == 4
    assert json.loads(json.dumps(config.engine_options())) == config.engine_options()
    assert "learning_rate" in inspect.signature(cls).parameters
    config.validate()
    assert not caplog.records


@pytest.mark.parametrize("header", option_structs.HEADERS)
def test_the_engines_structs_are_generated_from_the_configs(header):
    generated = option_structs.header(header)
    assert (option_structs.ENGINE / header).read_text() == generated, "Run `make options`."


@pytest.mark.parametrize("cls", TRAINER_CONFIGS)
def test_the_engine_has_a_member_for_every_option_and_accepts_the_defaults(cls):
    from burnish import _engine

    ours = cls().engine_options()
    members = "".join(map(option_structs.header, option_structs.HEADERS))
    # The engine asks its environment about stop strings.
    assert [name for name in ours if not re.search(f" {name}(;| = )", members)] in ([], ["stop_strings"])
    _engine.check_options(cls.kind, json.dumps(ours))


def test_one_error_lists_every_mistake():
    with pytest.raises(BurnishError) as raised:
        SFTConfig(lerning_rate=1e-4, pakcing=True, optim_args="a=1", ignore_data_skip=True, max_steps="ten")
    lines = str(raised.value).splitlines()
    assert len(lines) == 6
    for part in (
        "nearest is learning_rate",
        "nearest is packing",
        "optim_args",
        "ignore_data_skip",
        "max_steps must be",
    ):
        assert sum(part in line for line in lines) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_steps", 2.5),
        ("max_steps", True),
        ("learning_rate", float("nan")),
        ("learning_rate", None),
        ("bf16", "perhaps"),
        ("optim", "lion_8bit"),
        ("reward_weights", [1, "heavy"]),
        ("model_init_kwargs", "{broken"),
        ("model_init_kwargs", [1]),
        ("memory_budget", "plenty"),
        ("warmup_ratio", 1.5),
        ("generation_kwargs", {"num_beams": 4}),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(BurnishError, match=name):
        GRPOConfig(**{name: value})


def test_a_refused_option_may_be_switched_off():
    config = SFTConfig(fsdp="", deepspeed=None, resume_from_checkpoint=False, push_to_hub=False)
    assert config.engine_options() == SFTConfig().engine_options()


def test_options_with_no_effect_get_one_notice(caplog):
    config = GRPOConfig(use_vllm=True, dataloader_num_workers=4)
    config.validate(ModelConfig(attn_implementation="sdpa"))
    config.validate()
    (message,) = caplog.messages
    assert set(message.split(": ")[-1].split(", ")) == {
        "use_vllm",
        "dataloader_num_workers",
        "attn_implementation",
    }
    assert config.engine_options() == GRPOConfig().engine_options()


def test_changes_after_construction_count_and_are_checked():
    config = SFTConfig()
    config.learning_rate, config.gradient_checkpointing = 0.5, False
    assert (
        config.engine_options().items() >= {"learning_rate": 0.5, "activation_checkpointing": False}.items()
    )
    config.ignore_data_skip = True
    with pytest.raises(BurnishError, match="ignore_data_skip"):
        config.validate()


def test_other_names_are_the_same_option():
    config = PPOConfig(
        beta=0.3, epsilon=0.1, response_length=9, num_iterations=2, evaluation_strategy="epoch"
    )
    expected = PPOConfig(
        kl_coef=0.3, cliprange=0.1, max_completion_length=9, num_ppo_epochs=2, eval_strategy="epoch"
    )
    assert config == expected
    assert config.response_length == 9
    assert (
        dataclasses.replace(config, beta=0.7).kl_coef == dataclasses.replace(config, kl_coef=0.7).beta == 0.7
    )
    with pytest.raises(BurnishError, match="max_seq_length is another name for max_length"):
        SFTConfig(max_seq_length=8, max_length=9)


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"warmup_ratio": 0.1}, {"warmup_steps": 0.1}),
        ({"warmup_ratio": 0.1, "warmup_steps": 7}, {"warmup_steps": 7}),
        ({"train_sampling_strategy": "batch_rebalance"}, {"train_sampling_strategy": "random"}),
        ({"max_grad_norm": None}, {"max_grad_norm": 0}),
        ({"memory_budget": "1.5 GiB"}, {"memory_budget": 3 << 29}),
        ({"scale_rewards": False}, {"scale_rewards": "none"}),
        ({"scale_rewards": True}, {"scale_rewards": "group"}),
        ({"generation_kwargs": {"max_new_tokens": 5, "top_k": 3}}, {"max_completion_length": 5, "top_k": 3}),
        ({"seed": 2**63 - 1}, {"seed": 2**63 - 1}),
    ],
)
def test_what_the_engine_is_sent(given, sent):
    assert GRPOConfig(**given).engine_options().items() >= sent.items()


@pytest.mark.parametrize("given", [{"group_by_length": True}, {"train_sampling_strategy": "group_by_length"}])
def test_only_given_text_is_grouped_by_length(given):
    configs = SFTConfig(**given), GRPOConfig(**given)
    found = [(each.engine_options()["train_sampling_strategy"], each.without_effect()) for each in configs]
    assert found == [("group_by_length", []), ("random", ["group_by_length"])]


def test_a_whole_warmup_ratio_stays_a_ratio():
    assert 0.999 < SFTConfig(warmup_ratio=1).engine_options()["warmup_steps"] < 1


def test_sizes_count_in_their_units():
    draw = random.Random(0)
    for power, prefix in enumerate("KMGT", 1):
        count = draw.randrange(1, 4000)
        assert parse_bytes(f"{count}{prefix}iB") == count * 1024**power
        assert parse_bytes(f"{count} {prefix}B") == parse_bytes(count * 1000**power) == count * 1000**power


def test_a_subclass_adds_fields_and_changes_defaults():
    @dataclasses.dataclass
    class Mine(DPOConfig):
        beta: float = dataclasses.field(default=0.5, metadata={"help": "Mine."})
        max_seq_length: int = 7
        benchmarks: list[str] = dataclasses.field(default_factory=list)

        def __post_init__(self):
            super().__post_init__()
            self.run_name = "mine"

    config = Mine(benchmarks=["a"], loss_type="ipo", evaluation_strategy="steps")
    assert Mine.adopt(config) is DPOConfig.adopt(config) is config
    assert (config.max_seq_length, config.max_length, config.run_name) == (7, 1024, "mine")
    assert (
        config.engine_options().items()
        >= {"beta": 0.5, "loss_type": ["ipo"], "eval_strategy": "steps"}.items()
    )
    with pytest.raises(BurnishError, match="nearest is benchmarks"):
        Mine(benchmark=[])


def test_another_trainers_config_is_refused():
    with pytest.raises(BurnishError, match="must be a SFTConfig, but is a DPOConfig"):
        SFTConfig.adopt(DPOConfig())


def test_logs_never_hold_the_hub_token():
    assert "secret" not in SFTConfig(hub_token="secret").to_json_string()


@pytest.mark.parametrize(
    ("given", "meant"), [("q_proj", ["q_proj"]), (["all-linear"], "all-linear"), (["a", "b"], ["a", "b"])]
)
def test_a_lone_lora_target_is_a_name_unless_it_is_a_pattern(given, meant):
    assert lora_settings(ModelConfig(use_peft=True, lora_target_modules=given))["target_modules"] == meant


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs/options.md").read_text() == reference.page() + "\n"
