"""Writes the reference of all options: `python -m burnish.configs.reference > docs/options.md`."""

import inspect
import json
from collections.abc import Iterator
from typing import Any

from burnish.configs import TRAINER_CONFIGS, ModelConfig, ReferenceArguments, RewardArguments, ScriptArguments
from burnish.configs.ctr import CTRConfig, TableConfig
from burnish.configs.declare import Declaration, Use, declarations
from burnish.configs.launch import LaunchArguments
from burnish.configs.parallel import ParallelOptions
from burnish.configs.pipelining import PipelineOptions
from burnish.configs.scripts import DatasetConfig, DatasetMixtureConfig
from burnish.configs.training import TrainingConfig

_CLASSES: tuple[type, ...] = (
    *TRAINER_CONFIGS,
    ModelConfig,
    ScriptArguments,
    DatasetMixtureConfig,
    DatasetConfig,
    RewardArguments,
    ReferenceArguments,
    LaunchArguments,
    TableConfig,
    CTRConfig,
)
_TITLES: dict[type, str] = {
    TrainingConfig: "Every trainer",
    ParallelOptions: "Every trainer, on many devices",
    PipelineOptions: "Every trainer, in a pipeline",
}
_INTRODUCTION = """\
# Options

An option has one name, as a field of a config, a flag and a key in a YAML file. Names and defaults are TRL's
wherever TRL has the option. Two defaults differ: `bf16` and `activation_checkpointing` follow the hardware.

```sh
burnish grpo --config gsm8k_grpo --learning_rate 2e-6 --reward_weights 1 0.5 --no_shuffle_dataset
```

`--config` takes a YAML file, or the name of a shipped recipe. Flags override it. A flag takes a list as
several words, a mapping as JSON or as `key=value` words, and `None` to unset an option. A file's `env`
mapping sets environment variables.

In a YAML file, an option that takes text gets it as typed, so `007`, `1.10`, `yes` and a date need no quotes.
`null` or `None` unsets an option. A key that is given twice with different values, also under another name,
is an error.

Every other option of TRL's configs and of `TrainingArguments` either [has no effect](#accepted-with-a-notice)
or is [refused](#refused), some [by their value](#accepted-on-a-condition). An unknown name is an error that
gives the nearest one. A script may assign attributes of its own to a config, and the notice lists them. One
whose name is within two letters of an option's, and whose value would suit that option, is refused as a
misspelling.

This page is made from the declarations by `python -m burnish.configs.reference > docs/options.md`.
"""


def page() -> str:
    by_class = {cls: declarations(cls) for cls in _CLASSES}
    everything = [declared for found in by_class.values() for declared in found.values()]
    honoured = [declared for declared in everything if declared.help.honoured]
    lines = [_INTRODUCTION]
    for owner in sorted(dict.fromkeys(declared.owner for declared in honoured), key=_place):
        lines += _section(owner, {cls: found for cls, found in by_class.items() if issubclass(cls, owner)})

    refused = {declared.name: declared.help for declared in everything if declared.help.use is Use.REFUSED}
    lines += ["## Refused\n", "Setting one of these is an error.\n", "| Option | Why |", "|---|---|"]
    lines += [f"| `{name}` | {why} |" for name, why in refused.items()]
    lines += ["\n## Accepted on a condition\n", "These have no effect where the condition holds."]
    lines += ["Otherwise they are refused.\n", "| Option | Accepted | Why not otherwise |", "|---|---|---|"]
    conditional = {each.name: (each.help.condition, each.help) for each in everything if each.help.condition}
    lines += [f"| `{name}` | {when.text} | {why} |" for name, (when, why) in conditional.items()]
    inert = sorted({each.name for each in everything if each.help.use is Use.INERT} - conditional.keys())
    lines += ["\n## Accepted with a notice\n", "These cannot change the result beyond rounding.\n"]
    return "\n".join([*lines, ", ".join(f"`{name}`" for name in inert) + "."])


def _place(owner: type) -> tuple[int, int, int]:
    """Orders the classes so that a base comes just before the first class that inherits from it."""
    users = [index for index, cls in enumerate(_CLASSES) if issubclass(cls, owner)]
    return users[0], -len(users), -len(owner.__mro__)


def _section(owner: type, users: dict[type, dict[str, Declaration]]) -> Iterator[str]:
    names = ", ".join(cls.__name__ for cls in users)
    yield f"## {_TITLES.get(owner) or names}\n"
    if len(users) == 1:
        yield f"{inspect.getdoc(owner)}\n"
    yield "| Option | Default | Meaning |\n|---|---|---|"
    for name, declared in declarations(owner).items():
        if declared.owner is owner and declared.help.honoured:
            others = "".join(f" Also `{other}`." for other in declared.help.other_names)
            defaults = {cls: found[name].default for cls, found in users.items()}
            yield f"| `{name}` | {_defaults(defaults)} | {declared.help}{others} |"
    yield ""


def _defaults(defaults: dict[type, Any]) -> str:
    kinds: dict[str, list[str]] = {}
    for cls, default in defaults.items():
        shown = "unset" if default is None else f"`{json.dumps(default)}`"
        kinds.setdefault(shown, []).append(cls.__name__.removesuffix("Config"))
    if len(kinds) == 1:
        return next(iter(kinds))
    return "; ".join(f"{shown} ({', '.join(names)})" for shown, names in kinds.items())


if __name__ == "__main__":
    print(page())
