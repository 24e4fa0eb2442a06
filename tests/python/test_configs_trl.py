"""Compares the configs with those of the installed TRL."""

import dataclasses

import pytest
import transformers
import trl

import burnish
from burnish.configs.declare import Use, declarations, default_of, other_names

TRAINERS = ["SFTConfig", "RewardConfig", "DPOConfig", "GRPOConfig", "RLOOConfig"]
# transformers declares None and then fills in this name.
OTHER_DEFAULTS = {"output_dir": "trainer_output"}


@pytest.mark.parametrize("name", [*TRAINERS, "ModelConfig", "ScriptArguments"])
def test_every_field_is_declared_with_trls_default(name):
    cls = getattr(burnish, name)
    ours, others = declarations(cls), other_names(cls)
    theirs = {field.name: default_of(field) for field in dataclasses.fields(getattr(trl, name))}
    assert {option: ours[others.get(option, option)].default for option in theirs} == {
        option: OTHER_DEFAULTS.get(option, default) for option, default in theirs.items()
    }


@pytest.mark.parametrize("name", [*TRAINERS, "ModelConfig", "ScriptArguments"])
def test_no_option_is_silently_dropped(name, caplog):
    cls = getattr(burnish, name)
    for option, declared in declarations(cls).items():
        if declared.help.condition:  # test_configs_effects.py tries both sides of each.
            continue
        changed = {option: not declared.default if isinstance(declared.default, bool) else 7}
        if declared.help.use is Use.REFUSED:
            with pytest.raises(burnish.BurnishError, match=f"^{option} is set"):
                cls(**changed)
        elif declared.help.use is Use.INERT:
            cls(**changed).validate()
            assert caplog.messages[-1].endswith(f": {option}")


@pytest.mark.parametrize("name", TRAINERS)
def test_trls_own_object_means_the_same(name, caplog):
    given = {"use_cpu": True, "bf16": False, "lr_scheduler_type": "cosine", "gradient_accumulation_steps": 2}
    adopted = getattr(burnish, name).adopt(getattr(trl, name)("runs/a", **given))
    derived = {"generation_batch_size": 16} if name in ("GRPOConfig", "RLOOConfig") else {}
    assert adopted == getattr(burnish, name)("runs/a", disable_tqdm=False, **given, **derived)
    adopted.validate()
    assert not caplog.records


def test_a_subclass_of_trls_keeps_its_fields_and_its_choices():
    @dataclasses.dataclass
    class Mine(trl.GRPOConfig):
        system_prompt: str = "Be brief."

    theirs = Mine(use_cpu=True, use_vllm=True, activation_checkpointing=False, steps_per_generation=3)
    adopted = burnish.GRPOConfig.adopt(theirs)
    assert adopted.system_prompt == "Be brief."
    assert adopted.without_effect() == ["use_vllm"]
    assert (adopted.activation_checkpointing, adopted.generation_batch_size) == (False, 24)


def test_trls_object_is_refused_for_what_we_lack():
    with pytest.raises(burnish.BurnishError, match="label_smoothing_factor"):
        burnish.DPOConfig.adopt(trl.DPOConfig(use_cpu=True, label_smoothing_factor=0.1))


def test_training_arguments_keep_their_own_defaults():
    adopted = burnish.SFTConfig.adopt(transformers.TrainingArguments(use_cpu=True))
    assert (adopted.learning_rate, adopted.logging_steps, adopted.max_length) == (5e-5, 500, 1024)


def test_flags_are_read_as_trl_reads_them():
    flags = [
        "--output_dir",
        "out",
        "--use_cpu",
        "--bf16",
        "false",
        "--learning-rate",
        "3e-5",
        "--loss_type",
        "ipo",
        "sft",
        "--loss_weights",
        "1",
        "0.5",
        "--no_disable_dropout",
        "--model_init_kwargs",
        '{"revision":"v2"}',
        "--use_peft",
        "--lora_target_modules",
        "q_proj",
    ]
    ours = burnish.TrlParser((burnish.DPOConfig, burnish.ModelConfig)).parse_args_and_config(flags)
    theirs = trl.TrlParser((trl.DPOConfig, trl.ModelConfig)).parse_args_and_config(flags)
    assert ours[0].engine_options() == burnish.DPOConfig.adopt(theirs[0]).engine_options()
    assert (ours[0].disable_dropout, ours[0].model_init_kwargs) == (False, theirs[0].model_init_kwargs)
    assert burnish.get_peft_config(ours[1]) == trl.get_peft_config(theirs[1])


@pytest.mark.parametrize("name", [*TRAINERS, "PPOConfig", "PRIMEConfig", "ModelConfig", "ScriptArguments"])
def test_transformers_parser_takes_our_configs(name):
    cls = getattr(burnish, name)
    (parsed,) = transformers.HfArgumentParser(cls).parse_args_into_dataclasses([], look_for_args_file=False)
    assert parsed == cls()
