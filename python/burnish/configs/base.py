"""What every dataclass of options does: takes other names, checks names and types, refuses what we lack."""

import dataclasses
import difflib
import inspect
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from burnish.configs.declare import Use, declarations, other_names
from burnish.configs.values import conform
from burnish.errors import BurnishError
from burnish.notices import notice

_HIDDEN = "<hidden>"


class OptionsError(BurnishError):
    """Every mistake found in a set of options."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"{len(self.problems)} options need mending:", *self.problems])


def unknown_option(name: str, known: Iterable[str], where: str) -> str:
    def likeness(other: str) -> float:
        # A shared start counts extra: lora_rank means lora_r, not local_rank.
        return difflib.SequenceMatcher(None, name, other).ratio() + 0.1 * other.startswith(name[:4])

    nearest = max(known, key=likeness, default=None)
    return f"{name!r} is not an option of {where}." + (f" The nearest is {nearest}." if nearest else "")


class _TakesOtherNames(type):
    """Works on the keywords before `__init__`, which `@dataclass` writes anew for each subclass."""

    def __call__(cls, *positional: Any, **given: Any) -> Any:
        parameters, others = cls.__signature__.parameters, other_names(cls)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        values = {
            name: given[name] for name in given if name in parameters or (takes_any and name not in others)
        }
        # `dataclasses.replace` names every field, and only the other name is then the caller's own.
        chosen = {} if values.keys() == parameters.keys() else dict(values)
        problems = []
        for name in [name for name in given if name not in values]:
            if name not in others:
                problems.append(unknown_option(name, [*parameters, *others], cls.__name__))
            elif chosen.get(others[name]) not in (None, given[name]):
                problems.append(f"{name} is another name for {others[name]}, and they differ. Give only one.")
            else:
                values[others[name]] = given[name]
        try:
            options = super().__call__(*positional, **values)
        except OptionsError as error:
            problems += error.problems
        if problems:
            raise OptionsError(*problems)
        return options

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(inspect.getattr_static(cls, "__init__"))
        return signature.replace(parameters=list(signature.parameters.values())[1:])


@dataclasses.dataclass
class Options(metaclass=_TakesOtherNames):
    """The base of every dataclass of options."""

    _noticed = frozenset[str]()

    def __post_init__(self) -> None:
        self._check()

    def validate(self, *beside: "Options") -> None:
        """Checks the options again, as they may have changed.

        One notice lists those that have no effect, here and in `beside`, unless it has already been given.
        """
        self._check()
        names = [name for options in (self, *beside) for name in options.without_effect()]
        if not self._noticed.issuperset(names):
            notice(f"these options have no effect here: {', '.join(names)}")
            self._noticed = frozenset(names)

    def without_effect(self) -> list[str]:
        return [
            name
            for name, declared in declarations(type(self)).items()
            if declared.help.use is Use.INERT and declared.is_set(getattr(self, name))
        ]

    def to_dict(self) -> dict[str, Any]:
        """Every field as JSON values, for logs: a hub token is hidden."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if values.get("hub_token"):
            values["hub_token"] = _HIDDEN
        if isinstance(loading := values.get("model_init_kwargs"), dict) and loading.get("token"):
            values["model_init_kwargs"] = loading | {"token": _HIDDEN}
        return dict(json.loads(json.dumps(values, default=str)))

    def _engine_values(self) -> dict[str, Any]:
        declared, values = declarations(type(self)), self.to_dict()
        return {name: values[name] for name in declared if declared[name].help.use is Use.ENGINE}

    def honoured_values(self) -> dict[str, Any]:
        """Those of `to_dict` that have an effect."""
        declared, values = declarations(type(self)), self.to_dict()
        return {name: values[name] for name in declared if declared[name].help.honoured}

    def __str__(self) -> str:
        """As scripts log it: likewise with no token."""
        values = ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items())
        return f"{type(self).__name__}({values})"

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def _normalize(self) -> None:
        """Rewrites the several spellings of a value as one, before types are checked."""

    def _problems(self) -> list[str]:
        """Mistakes in values that the engine never sees, once the types are right."""
        return []

    def _check(self) -> None:
        self._normalize()
        mistyped, lacking = [], []
        for name, declared in declarations(type(self)).items():
            value = getattr(self, name)
            if declared.help.honoured:
                try:
                    setattr(self, name, conform(value, declared.type))
                except ValueError as error:
                    mistyped.append(f"{name} {error}.")
            elif declared.help.use is Use.REFUSED and declared.is_set(value):
                lacking.append(f"{name} is set, but {declared.help} Leave it out.")
        if problems := [*lacking, *(mistyped or self._problems())]:
            raise OptionsError(*problems)

    # Hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            return object.__getattribute__(self, self._main_name(name))

        def __setattr__(self, name, value):
            object.__setattr__(self, self._main_name(name), value)

    def _main_name(self, name: str) -> str:
        return name if name in self.__dataclass_fields__ else other_names(type(self)).get(name, name)
