"""Options, attributes and variables that could change the result are honoured or refused."""

import copy
import dataclasses
import json
import os
import pickle
import random

import pytest
import trl

from burnish import BurnishError, DPOConfig, GRPOConfig, SFTConfig, TrlParser
from burnish.configs import TRAINER_CONFIGS
from burnish.configs.accelerate import implied_options
from burnish.configs.declare import declarations
from burnish.configs.launch import LaunchArguments
from burnish.configs.sharding import Sharding

TWO_RANKS = {"RANK": "0", "WORLD_SIZE": "2"}
TWO_MACHINES = TWO_RANKS | {"LOCAL_WORLD_SIZE": "1"}
DEEPSPEED = {"ACCELERATE_USE_DEEPSPEED": "true"}
VLLM = {"use_vllm": True, "max_completion_length": 100}
# For each option that is accepted on a condition: its config, a harmless value, and one that is not.
CONDITIONS = {
    "average_tokens_across_devices": (SFTConfig, False, False, TWO_RANKS),
    "save_on_each_node": (SFTConfig, True, True, TWO_MACHINES),
    "label_pad_token_id": (DPOConfig, -1, 0, {}),
    "cache_implementation": (GRPOConfig, "static", "quantized", {}),
    "vllm_max_model_length": (GRPOConfig, 2048, 100, {}),
    "vllm_max_model_len": (GRPOConfig, "2048", "64", {}),
    "vllm_importance_sampling_clip_max": (GRPOConfig, 2, 0.5, {}),
    "vllm_importance_sampling_cap": (GRPOConfig, 2.0, 0.5, {}),
    "vllm_importance_sampling_clip_min": (GRPOConfig, 0.5, 2, {}),
    "mixed_precision": (LaunchArguments, "bf16", "fp8", {}),
}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return os.environ


def test_every_condition_is_tried():
    found = {
        name: each for cls in (*TRAINER_CONFIGS, LaunchArguments) for name, each in declarations(cls).items()
    }
    assert {name for name, declared in found.items() if declared.help.condition} == CONDITIONS.keys()


@pytest.mark.parametrize("name", CONDITIONS)
def test_an_option_is_accepted_only_where_it_has_no_effect(name, environment):
    cls, harmless, harmful, variables = CONDITIONS[name]
    more = VLLM if cls is GRPOConfig else {}
    assert name in cls(**{name: harmless}, **more).without_effect()
    environment.update(variables)
    with pytest.raises(BurnishError, match=f"^{name} is .*It is accepted only"):
        cls(**{name: harmful}, **more)


def test_several_processes_accept_what_they_leave_unchanged(environment):
    environment.update(TWO_RANKS)
    for config in (
        DPOConfig(average_tokens_across_devices=False),
        SFTConfig(average_tokens_across_devices=False, pipeline_parallel_degree=2),
        SFTConfig(save_on_each_node=True),
        SFTConfig(accelerator_config={"even_batches": False}),
    ):
        assert len(config.without_effect()) == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"save_safetensors": False}, "save_safetensors"),
        ({"log_completions_hub_repo": "me/logs"}, "log_completions_hub_repo"),
        ({"fsdp": True, "fsdp_config": {"fsdp_ignored_modules": "lm_head"}}, "ignored_modules"),
        ({"accelerator_config": {"split_batches": True}}, "divide the batch sizes by 2"),
        ({"accelerator_config": "use_seedable_sampler=false"}, "use_seedable_sampler"),
        ({"accelerator_config": {"split_batch": True}}, "nearest is split_batches"),
        ({"accelerator_config": {"gradient_accumulation_kwargs": {"steps": 2}}}, "'steps' is not"),
        ({"accelerator_config": {"gradient_accumulation_kwargs": 2}}, "must be a mapping"),
        ({"accelerator_config": "missing.json"}, "accelerator_config cannot be read"),
        (
            {
                "accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 2}},
                "gradient_accumulation_steps": 4,
            },
            "gradient_accumulation_steps is 4, but accelerator_config sets it to 2",
        ),
    ],
)
def test_what_would_change_the_run_is_refused(given, message, environment):
    environment.update(TWO_RANKS)
    with pytest.raises(BurnishError, match=message):
        GRPOConfig(**given)


def test_accelerator_config_sets_the_accumulation(tmp_path):
    given = {"gradient_accumulation_kwargs": {"num_steps": 4, "sync_each_batch": True}, "split_batches": True}
    (tmp_path / "accelerator.json").write_text(json.dumps(given))
    for config in (
        SFTConfig(accelerator_config=given),
        SFTConfig(accelerator_config=json.dumps(given)),
        SFTConfig(accelerator_config=tmp_path / "accelerator.json"),
        SFTConfig.adopt(trl.SFTConfig(use_cpu=True, accelerator_config=given)),
    ):
        assert config.engine_options()["gradient_accumulation_steps"] == 4
        assert config.without_effect() == [
            "accelerator_config's split_batches",
            "accelerator_config's sync_each_batch",
        ]


def test_each_key_of_dataset_kwargs_is_known():
    config = SFTConfig(dataset_kwargs='{"skip_prepare_dataset": "false", "add_special_tokens": false}')
    assert config.dataset_kwargs["skip_prepare_dataset"] is False
    assert config.without_effect() == ["dataset_kwargs's add_special_tokens"]
    with pytest.raises(BurnishError, match="nearest is skip_prepare_dataset"):
        SFTConfig(dataset_kwargs={"skip_prepare": True})


def test_multi_gpu_uses_every_gpu():
    assert "--nproc_per_node=gpu" in LaunchArguments(multi_gpu=True).torchrun_flags()
    assert "--nproc_per_node=2" in LaunchArguments(multi_gpu=True, num_processes=2).torchrun_flags()


@pytest.mark.parametrize("cls", TRAINER_CONFIGS)
def test_a_misspelt_attribute_is_refused(cls):
    draw, config, declared = random.Random(cls.kind), cls(), declarations(cls)
    names = [name for name, each in declared.items() if each.help.honoured and len(name) > 5]
    for name in draw.sample(names, 12):
        at = draw.choice([at for at in range(1, len(name)) if name[at] != "_"])
        for typo in (name[:at] + name[at + 1 :], name[:at] + "q" + name[at:], name.upper()):
            if typo not in declared:
                with pytest.raises(BurnishError, match=f"'{typo}' is not an option of {cls.__name__}"):
                    setattr(config, typo, getattr(config, name))
    assert config == cls()


def test_a_scripts_own_attributes_work_and_are_listed():
    @dataclasses.dataclass
    class Mine(GRPOConfig):
        def __post_init__(self):
            super().__post_init__()
            self.learning_rates = self.learning_rate

    own = {"system_prompt": "Be brief.", "best": 0.5, "seeds": [1, 2], "model_name": "m", "data_dir": "d"}
    config = Mine()
    for name, value in own.items():
        setattr(config, name, value)
    config.learning_rates = 1.0
    for each in (config, copy.deepcopy(config)):
        assert {name: getattr(each, name) for name in own} == own
        assert each.without_effect() == list(own)
    with pytest.raises(BurnishError, match="nearest is beta"):
        pickle.loads(pickle.dumps(GRPOConfig())).btea = 0.1


def test_attributes_assigned_to_trls_config_count():
    theirs = trl.SFTConfig(use_cpu=True)
    theirs.max_seq_length, theirs.warmup_ratio, theirs.note = 64, 0.1, "mine"
    adopted = SFTConfig.adopt(theirs)
    assert (adopted.max_length, adopted.engine_options()["warmup_steps"], adopted.note) == (64, 0.1, "mine")
    theirs.lerning_rate = 1e-3
    with pytest.raises(BurnishError, match="nearest is learning_rate"):
        SFTConfig.adopt(theirs)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (DEEPSPEED, Sharding("shard_grad_op")),
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "0"}, Sharding()),
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, Sharding("full_shard")),
        (
            DEEPSPEED | {"ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu"},
            Sharding("shard_grad_op", offload=True),
        ),
        ({"ACCELERATE_USE_DEEPSPEED": "false", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, Sharding()),
        ({"ACCELERATE_USE_FSDP": "1", "FSDP_SHARDING_STRATEGY": "2"}, Sharding("shard_grad_op")),
        ({"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_TP_SIZE": "1"}, Sharding()),
    ],
)
def test_accelerates_variables_choose_the_sharding(variables, expected, environment):
    environment.update(variables)
    assert SFTConfig().sharding() == expected


def test_deepspeeds_accumulation_and_clipping_are_honoured(environment):
    names = ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "ACCELERATE_GRADIENT_CLIPPING")
    environment.update(DEEPSPEED | dict(zip(names, ("4", "0.5"), strict=True)), ACCELERATE_USE_CPU="True")
    config = SFTConfig()
    assert (config.gradient_accumulation_steps, config.max_grad_norm, config.use_cpu) == (4, 0.5, True)
    with pytest.raises(BurnishError, match=r"max_grad_norm is 0\.1, but `accelerate launch` sets it to 0\.5"):
        SFTConfig(max_grad_norm=0.1)
    environment.update(zip(names, ("1", "auto"), strict=True))
    config = SFTConfig(gradient_accumulation_steps=8, max_grad_norm=0.1)
    assert (config.gradient_accumulation_steps, config.max_grad_norm) == (8, 0.1)


@pytest.mark.parametrize(
    "variables",
    [
        {"ACCELERATE_USE_MEGATRON_LM": "true"},
        {"ACCELERATE_USE_SOMETHING_NEW": "yes"},
        {"ACCELERATE_MIXED_PRECISION": "fp8"},
        {"PARALLELISM_CONFIG_CP_SIZE": "2", "ACCELERATE_USE_PARALLELISM_CONFIG": "true"},
        {"ACCELERATE_DEEPSPEED_CONFIG_FILE": "zero3.json"} | DEEPSPEED,
        DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "4"},
    ],
)
def test_a_variable_that_asks_for_more_is_refused_by_name(variables, environment):
    environment.update(variables)
    for given in ({}, {"fsdp": True}):
        with pytest.raises(BurnishError, match=f"^(The variable )?{next(iter(variables))} is"):
            SFTConfig(**given)


def test_no_key_of_a_launch_file_is_skipped(tmp_path, environment):
    def read(text):
        (tmp_path / "launch.yaml").write_text(f"distributed_type: DEEPSPEED\n{text}")
        return implied_options(str(tmp_path / "launch.yaml"))

    found = read("gpu_ids: 2,3\ndeepspeed_config: {gradient_accumulation_steps: 4, gradient_clipping: 0.5}")
    assert found == {"fsdp": "shard_grad_op", "gradient_accumulation_steps": 4, "max_grad_norm": 0.5}
    assert environment["CUDA_VISIBLE_DEVICES"] == "2,3"
    for text, message in [
        ("num_procs: 2", "nearest is num_processes"),
        ("mixed_precision: fp8", "mixed_precision is fp8"),
        ("deepspeed_config: {train_batch_size: 64}", "'train_batch_size' is not"),
    ]:
        with pytest.raises(BurnishError, match=message):
            read(text)


def test_no_token_is_shown():
    config = SFTConfig(hub_token="hf_secret", model_init_kwargs={"token": "hf_secret"})
    assert "hf_secret" not in f"{config} {config!r}"
    for build in (SFTConfig, lambda **given: TrlParser(SFTConfig).parse_dict(given)):
        with pytest.raises(BurnishError, match="model_init_kwargs must be a mapping") as raised:
            build(model_init_kwargs='{"token": "hf_secret"')
        assert "hf_secret" not in str(raised.value)
