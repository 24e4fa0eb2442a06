"""TrlParser: flags, YAML files, and a script's own dataclasses."""

import dataclasses
import json
import os
import random
from typing import Literal

import pytest

from burnish import BurnishError, GRPOConfig, ModelConfig, RLOOConfig, ScriptArguments, SFTConfig, TrlParser
from burnish.configs import TRAINER_CONFIGS
from burnish.configs.declare import declarations


@pytest.fixture
def config_flags(tmp_path):
    def write(text):
        (tmp_path / "run.yaml").write_text(text)
        return ["--config", str(tmp_path / "run.yaml")]

    return write


def test_flags_override_the_file(config_flags, monkeypatch):
    monkeypatch.setenv("BURNISH_TEST_PROJECT", "")
    file = config_flags(
        "env: {BURNISH_TEST_PROJECT: 7}\nlearning_rate: 2e-5\neval_strategy: no\nmax_seq_length: 64\n"
        "seed: 1\n"
        "torch_dtype: bfloat16\nresume_from_checkpoint: false\nlr_scheduler_kwargs: {min_lr: 1.0e-6}\n"
    )
    config, model = TrlParser((SFTConfig, ModelConfig)).parse_args_and_config([*file, "--max_length", "32"])
    assert (config.learning_rate, config.eval_strategy, config.max_length, config.seed) == (2e-5, "no", 32, 1)
    assert (model.dtype, config.lr_scheduler_kwargs) == ("bfloat16", {"min_lr": 1e-6})
    assert os.environ["BURNISH_TEST_PROJECT"] == "7"


@pytest.mark.parametrize(
    ("cls", "flags", "name", "value"),
    [
        (SFTConfig, "--packing", "packing", True),
        (SFTConfig, "--bf16 False", "bf16", False),
        (SFTConfig, "--no-use-fused-kernels", "use_fused_kernels", False),
        (SFTConfig, "--gradient_checkpointing", "activation_checkpointing", True),
        (SFTConfig, "--no_cuda", "use_cpu", True),
        (SFTConfig, "--max_length None", "max_length", None),
        (SFTConfig, "--max_steps=-1", "max_steps", -1),
        (SFTConfig, "--report_to none", "report_to", []),
        (SFTConfig, "--report_to wandb mlflow", "report_to", ["wandb", "mlflow"]),
        (
            SFTConfig,
            "--lr_scheduler_kwargs min_lr=1e-6 mode=max",
            "lr_scheduler_kwargs",
            {"min_lr": 1e-6, "mode": "max"},
        ),
        (GRPOConfig, "--scale_rewards false", "scale_rewards", "none"),
        (GRPOConfig, "--reward_weights 2", "reward_weights", [2.0]),
        (GRPOConfig, "--reward_label 1", "reward_label", 1),
        (GRPOConfig, "--reward_label POSITIVE", "reward_label", "POSITIVE"),
        (RLOOConfig, "--reward_clip_range -1 1", "reward_clip_range", (-1.0, 1.0)),
        (ScriptArguments, "--dataset_columns prompt=question", "dataset_columns", {"prompt": "question"}),
    ],
)
def test_spellings(cls, flags, name, value):
    (parsed,) = TrlParser(cls).parse_args_and_config(flags.split())
    assert getattr(parsed, name) == value


@pytest.mark.parametrize("cls", TRAINER_CONFIGS)
def test_python_flags_and_a_file_agree(cls, config_flags):
    draw = random.Random(cls.kind)
    makers = {int: lambda: draw.randrange(1000), float: draw.random, bool: lambda: draw.random() < 0.5}
    values = {
        name: makers[declared.type]()
        for name, declared in declarations(cls).items()
        if declared.help.honoured and declared.type in makers
    }
    flags = [word for name, value in values.items() for word in (f"--{name}", str(value))]
    parser = TrlParser(cls)
    assert parser.parse_args_and_config(flags) == (cls(**values),)
    assert parser.parse_args_and_config(config_flags(json.dumps(values))) == (cls(**values),)
    assert parser.parse_dict(values) == (cls(**values),)


def test_one_error_covers_flags_file_and_dataclasses(config_flags):
    flags = [
        *config_flags("lora_rank: 8\nseed: soon\n"),
        "--learnin_rate",
        "1",
        "--deepspeed",
        "zero3.json",
        "--load_in_8bit",
    ]
    with pytest.raises(BurnishError, match=r"^5 options") as raised:
        TrlParser((SFTConfig, ModelConfig)).parse_args_and_config(flags)
    for part in (
        "run.yaml. The nearest is lora_r",
        "seed must",
        "is learning_rate",
        "deepspeed",
        "load_in_8bit",
    ):
        assert part in str(raised.value)


def test_unknown_arguments_can_be_returned_or_ignored(config_flags):
    parser, file = TrlParser(ScriptArguments), config_flags("num_processes: 2\n")
    _, rest = parser.parse_args_and_config([*file, "--other", "x"], return_remaining_strings=True)
    assert rest == ["--num_processes", "2", "--other", "x"]
    assert parser.parse_args_and_config(file, fail_with_unknown_args=False) == (ScriptArguments(),)


@pytest.mark.parametrize("text", ["", "- a list", "a: [", "env: text"])
def test_a_bad_file_is_named(config_flags, text):
    with pytest.raises(BurnishError, match=r"run\.yaml"):
        TrlParser(ScriptArguments).parse_args_and_config(config_flags(text))


@dataclasses.dataclass
class Script:
    task: Literal["add", "sort"]
    max_seq_length: int = 0
    profile: str = dataclasses.field(default="", metadata={"help": "100% the script's."})


def test_a_scripts_own_fields_come_before_ours():
    parser = TrlParser((Script, SFTConfig))
    parser.add_argument("--shout", action="store_true")
    flags = ["--task", "sort", "--max_seq_length", "5", "--profile", "small", "--shout"]
    script, config, namespace = parser.parse_args_and_config(flags)
    assert (script, config, vars(namespace)) == (Script("sort", 5, "small"), SFTConfig(), {"shout": True})
    assert "100% the script's." in parser.format_help()


@pytest.mark.parametrize(
    ("flags", "message"), [([], "task is needed"), (["--task", "sing"], "'add' or 'sort'")]
)
def test_a_scripts_own_fields_are_checked(flags, message):
    with pytest.raises(BurnishError, match=message):
        TrlParser(Script).parse_args_and_config(flags)
