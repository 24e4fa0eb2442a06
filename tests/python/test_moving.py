"""Every name of the installed TRL's is honoured, accepted with a notice or refused, as the docs say."""

import ast
import dataclasses
import functools
import inspect
from pathlib import Path

import pytest
import runs
import trl
from tools import moving
from transformers.integrations import integration_utils

import burnish
from burnish.configs.declare import Use, declarations, other_names
from burnish.trainers.compatibility import UNSUPPORTED_ARGUMENTS

# A refusal needs a capability that Burnish lacks as a whole. No other name may be refused.
MAY_BE_REFUSED = {
    "quantisation": "load_in_8bit",
    "a loss": "label_smoothing_factor loss_type",
    "another optimizer or schedule": "optim optim_args optim_target_modules lr_scheduler_type",
    "another library's parallelism": "fsdp deepspeed parallelism_config",
    "constrained generation": "vllm_structured_outputs_regex",
    "uploading completions": "log_completions_hub_repo",
    "resuming at another place in the data": "ignore_data_skip",
}
LACKED = set(" ".join(MAY_BE_REFUSED.values()).split())


@functools.cache
def names_read():
    """Attributes that the package, or transformers' trackers, read; and names that they give as text."""
    files = [*Path(burnish.__file__).parent.rglob("*.py"), Path(integration_utils.__file__)]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    attributes = {
        each.attr for each in nodes if isinstance(getattr(each, "ctx", 0), ast.Load) and hasattr(each, "attr")
    }
    return attributes | {each.value for each in nodes if isinstance(each, ast.Constant)}


@pytest.mark.parametrize("config", moving.CONFIGS)
def test_each_field_is_treated_as_the_docs_say(config, caplog):
    cls, fates = getattr(burnish, config), moving.field_fates(config)
    assert fates.keys() == {field.name for field in dataclasses.fields(getattr(trl, config))}
    for name, fate in fates.items():
        declared = declarations(cls)[other_names(cls).get(name, name)]
        changed = {name: not declared.default if isinstance(declared.default, bool) else 7}
        if fate == moving.REFUSED:
            assert name in LACKED
            with pytest.raises(burnish.BurnishError, match=f"^{name} is set, but Burnish does not"):
                cls(**changed)
        elif fate == moving.CONDITIONAL:
            assert declared.help.condition  # test_configs_effects.py tries both sides of each.
        elif fate == moving.NOTICED:
            cls(**changed).validate()
            assert caplog.messages[-1].endswith(f"no effect here: {name}")
        elif declared.help.use is Use.ENGINE:
            assert declared.name in cls().engine_options()  # The engine refuses a name that it does not read.
        else:
            assert declared.name in names_read()


@pytest.mark.parametrize("kind", moving.KINDS)
def test_each_option_value_is_accepted_or_refused_by_name(kind):
    found = moving.choices(kind)
    assert {"optim", "lr_scheduler_type", "train_sampling_strategy"} <= found.keys()
    assert len(found.get("loss_type", ())) >= {"SFT": 3, "DPO": 15, "GRPO": 8}.get(kind, 0)
    for option, words in found.items():
        for word in words:
            fate, message = moving.try_word(kind, option, word)
            if fate == moving.REFUSED:
                assert option in LACKED and option in message and word in message


@pytest.mark.parametrize("kind", moving.KINDS)
def test_each_argument_of_a_trainer_is_accepted_or_refused_by_name(kind, model_folder, tmp_path):
    theirs = inspect.signature(getattr(trl, f"{kind}Trainer")).parameters
    ours = inspect.signature(getattr(burnish, f"{kind}Trainer")).parameters
    placed = [name for name, each in ours.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert placed == list(theirs)[: len(placed)]

    given = ("model", "args", "train_dataset", "reward_funcs")
    defaults = {name: each.default for name, each in theirs.items() if name not in given}
    assert runs.trainer(kind, model_folder(), tmp_path, **defaults).args.kind == kind.lower()
    for name, fate in moving.argument_fates(kind).items():
        if fate == moving.REFUSED:
            assert name in LACKED
            why = f"is not supported: {UNSUPPORTED_ARGUMENTS[name]}"
            with pytest.raises(burnish.BurnishError, match=f"^{name} {why}"):
                runs.trainer(kind, model_folder(), tmp_path, **{name: print})


def test_the_page_is_current():
    assert moving.PAGE.read_text(encoding="utf-8") == moving.page(), "run: python -m tools.moving"
