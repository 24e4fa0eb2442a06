"""Fills dataclasses from flags and a YAML file, with TRL's spellings of both."""

import argparse
import dataclasses
import os
import sys
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn

from burnish.configs.base import OptionsError, unknown_option
from burnish.configs.declare import Help, declarations, default_of, other_names
from burnish.configs.values import alternatives, conform, kind_of
from burnish.configs.yaml_file import read_options
from burnish.errors import BurnishError
from burnish.notices import notice


def positional(word: str, help: str) -> Any:
    """Declares a field that takes a command's positional arguments, which its usage calls `word`."""
    return dataclasses.field(metadata={"help": help, "positional": word})


@dataclasses.dataclass
class _Flag:
    """A field, and the dataclasses that get its value."""

    field: dataclasses.Field[Any]
    type: Any
    help: str
    other_names: list[str]
    owners: list[Any]

    @property
    def required(self) -> bool:
        return self.field.default is dataclasses.MISSING and self.field.default_factory is dataclasses.MISSING

    @property
    def honoured(self) -> bool:
        return not isinstance(self.help, Help) or self.help.honoured

    def read(self, value: Any) -> Any:
        """Converts a flag's text or a file's value to the field's type. An unused value is not checked."""
        if value == "None" and type(None) in alternatives(self.type):
            return None
        if value is None or not (self.honoured or isinstance(value, str)):
            return value
        return conform(value, self.type)


class TrlParser(argparse.ArgumentParser):
    """Has a flag for each field of the dataclasses, and `--config FILE`, whose values the flags override.

    A dataclass's `ignores_options_of` lists other dataclasses whose options the file may also hold.
    """

    def __init__(self, dataclass_types: Any = (), **settings: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **settings})
        self.dataclass_types = (
            list(dataclass_types) if isinstance(dataclass_types, Iterable) else [dataclass_types]
        )
        self._flags = _flags_of(self.dataclass_types)
        self._names = {other: name for name, flag in self._flags.items() for other in flag.other_names}
        self._names |= {name: name for name in self._flags}
        self._fallbacks: dict[str, Any] = {}
        if "config" in self._flags:
            raise BurnishError(
                "A dataclass has a field named config, which is the flag of the YAML file. Rename it."
            )
        self.add_argument(
            "--config", metavar="FILE", help="A YAML file of options, or a shipped recipe. Flags override it."
        )
        for name, flag in self._flags.items():
            self._add_flag(name, flag)

    def error(self, message: str) -> NoReturn:
        raise BurnishError(message)

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:
        """Returns an instance of each dataclass, any extra namespace, and the unknown arguments if asked.

        `fail_with_unknown_args` applies to the file's keys. An unknown flag is an error unless it is
        returned. With `separate_remaining_strings` the unknown arguments are two lists: the file's, and the
        command line's.
        """
        namespace, unknown_flags = self.parse_known_args(sys.argv[1:] if args is None else list(args))
        given = vars(namespace)
        path = given.pop("config")
        from_file = self._read_file(path) if path else {}
        ignored = [key for key in from_file if key not in self._flags and key in self._passed_over()]
        unknown_keys = {key: from_file[key] for key in from_file if key not in (*self._flags, *ignored)}
        values = self._fallbacks | from_file
        values |= {name: given.pop(name) for name in self._flags if name in given}

        problems = []
        if not return_remaining_strings:
            problems += self._unknown(unknown_keys if fail_with_unknown_args else (), path)
            problems += self._unknown(_flag_names(unknown_flags), self.prog)
        outputs = self._build(values, problems)
        if ignored:
            notice(f"these options of {path} do not apply to {self.prog}: {', '.join(ignored)}")
        if given:
            outputs += (namespace,)
        if return_remaining_strings:
            pairs = _as_flags(unknown_keys)
            outputs += (pairs, unknown_flags) if separate_remaining_strings else (pairs + unknown_flags,)
        return outputs

    parse_args_into_dataclasses = parse_args_and_config

    def parse_dict(self, args: Mapping[str, Any], allow_extra_keys: bool = False) -> tuple[Any, ...]:
        unknown = [key for key in args if key not in self._names and not allow_extra_keys]
        values = {self._names.get(key, key): value for key, value in args.items()}
        problems = [
            f"{self._names[key]} is given under two names, with different values. Give only one."
            for key, value in args.items()
            if key in self._names and values[self._names[key]] != value
        ]
        return self._build(values, problems + self._unknown(unknown, self.prog))

    def parse_yaml_file(
        self, yaml_file: str | os.PathLike[str], allow_extra_keys: bool = False
    ) -> tuple[Any, ...]:
        return self.parse_dict(self._read_file(yaml_file), allow_extra_keys)

    def set_defaults_with_config(self, **values: Any) -> list[str]:
        """Sets defaults that a file and flags override. Returns those that match no field, as flags."""
        self._fallbacks |= {self._names[key]: value for key, value in values.items() if key in self._names}
        return _as_flags({key: value for key, value in values.items() if key not in self._names})

    def _read_file(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        return read_options(path, {name: flag.type for name, flag in self._flags.items()}, self._names)

    def _passed_over(self) -> set[str]:
        others = [other for cls in self.dataclass_types for other in getattr(cls, "ignores_options_of", ())]
        return {name for other in others for name in (*declarations(other), *other_names(other))}

    def _add_flag(self, name: str, flag: _Flag) -> None:
        if word := flag.field.metadata.get("positional"):
            self.add_argument(name, nargs="+", metavar=word, help=flag.help)
            self.usage = self.usage and f"{self.usage} {word} ..."
            return
        names = [one for one, main in self._names.items() if main == name and one != name]
        spellings = [f"--{one}" for one in (name, *names)]
        kinds = {kind_of(member) for member in alternatives(flag.type)}
        is_switch = bool in kinds or Literal[True, False] in alternatives(flag.type)
        shape: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "metavar": "X"}
        if kinds & {list, tuple, dict}:
            shape |= {"nargs": "*" if is_switch else "+", "action": _TextOrList}
        elif is_switch:
            shape |= {"nargs": "?", "const": True}
        self.add_argument(*spellings, help=_help_of(flag), **shape)
        if hyphenated := [f"--{one.replace('_', '-')}" for one in (name, *names) if "_" in one]:
            self.add_argument(*hyphenated, help=argparse.SUPPRESS, **shape)
        if is_switch and f"no_{name}" not in self._names:
            negations = (f"--no_{name}", f"--no-{name.replace('_', '-')}")
            self.add_argument(
                *negations, dest=name, action="store_false", default=argparse.SUPPRESS, help=argparse.SUPPRESS
            )

    def _unknown(self, names: Iterable[str], where: str) -> list[str]:
        return [unknown_option(name, self._names, where) for name in names]

    def _build(self, values: Mapping[str, Any], problems: list[str]) -> tuple[Any, ...]:
        """Returns the instances, or raises one error with every problem, the given ones first."""
        typed = {}
        for name, flag in self._flags.items():
            try:
                if name in values:
                    typed[name] = flag.read(values[name])
                elif flag.required:
                    problems.append(f"{name} is needed. Give --{name}.")
            except ValueError as error:
                reason = flag.help.without_secret(error) if isinstance(flag.help, Help) else error
                problems.append(f"{name} {reason}.")
        if any(flag.required and name not in typed for name, flag in self._flags.items()):
            raise OptionsError(*problems)
        outputs = []
        for cls in self.dataclass_types:
            try:
                outputs.append(
                    cls(**{name: typed[name] for name in typed if cls in self._flags[name].owners})
                )
            except OptionsError as error:
                problems += error.problems
        if problems:
            raise OptionsError(*problems)
        return tuple(outputs)


class _TextOrList(argparse.Action):
    """Keeps a single argument as text, for an option that takes text or a list. No argument means true."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, words: Any, option: str | None = None
    ) -> None:
        setattr(namespace, self.dest, words[0] if len(words) == 1 else words or True)


def _flags_of(classes: list[Any]) -> dict[str, _Flag]:
    """Returns the flags. A script's own field overrides a Burnish option of the same name that TRL lacks."""
    ours: dict[str, _Flag] = {}
    theirs: dict[str, _Flag] = {}
    for cls in classes:
        hints, declared, others = typing.get_type_hints(cls), declarations(cls), other_names(cls)
        for field in (field for field in dataclasses.fields(cls) if field.init or field.name in declared):
            name = field.name
            help = declared[name].help if name in declared else field.metadata.get("help", "")
            flag = _Flag(field, hints[name], help, [other for other in others if others[other] == name], [])
            (ours if name in declared else theirs).setdefault(name, flag).owners.append(cls)
    return ours | theirs


def _help_of(flag: _Flag) -> str:
    if not flag.honoured:
        return argparse.SUPPRESS
    default = None if flag.required else default_of(flag.field)
    return (flag.help + ("" if default in (None, []) else f" [{default}]")).replace("%", "%%")


def _as_flags(values: Mapping[str, Any]) -> list[str]:
    return [word for key, value in values.items() for word in (f"--{key}", str(value))]


def _flag_names(words: list[str]) -> list[str]:
    """Returns the flag names among the leftover arguments or, if there are none, the arguments."""
    return [word.lstrip("-").partition("=")[0] for word in words if word.startswith("--")] or words
