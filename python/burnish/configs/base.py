"""The base of all option dataclasses, which handles aliases, checks types and refuses what is unsupported."""

import contextlib
import dataclasses
import difflib
import inspect
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from burnish.configs.declare import Declaration, Use, declarations, other_names
from burnish.configs.values import conform
from burnish.errors import BurnishError
from burnish.notices import notice
from burnish.redaction import redacted


class OptionsError(BurnishError):
    """One error that lists every mistake found in a set of options."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"{len(self.problems)} options need mending:", *self.problems])


def unknown_option(name: str, known: Iterable[str], where: str) -> str:
    def likeness(other: str) -> float:
        # A common prefix counts extra, so that lora_rank suggests lora_r and not local_rank.
        return difflib.SequenceMatcher(None, name, other).ratio() + 0.1 * other.startswith(name[:4])

    nearest = max(known, key=likeness, default=None)
    return f"{name!r} is not an option of {where}." + (f" The nearest is {nearest}." if nearest else "")


def _is_misspelling(name: str, option: str) -> bool:
    """Whether the names differ by at most two letters, ignoring letter case and underscores."""
    typed, meant = (each.lower().replace("_", "") for each in (name, option))
    shared = sum(block.size for block in difflib.SequenceMatcher(None, typed, meant).get_matching_blocks())
    most = 2 if len(meant) > 4 or sorted(typed) == sorted(meant) else 1  # `best` is not a misspelt `beta`.
    return typed[:1] == meant[:1] and len(typed) + len(meant) - 2 * shared <= most


def _could_take(declared: Declaration, value: Any) -> bool:
    """Whether the value would have an effect as this option's."""
    with contextlib.suppress(ValueError):
        conform(value, declared.type)
        return declared.help.use is not Use.INERT
    return False


def _as_text(value: Any) -> str:
    """A function is recorded by its name, since its address differs between processes."""
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else str(value)


class _ResolvesAliases(type):
    """Resolves aliases in the keywords before `__init__`, which `@dataclass` rewrites for each subclass."""

    def __call__(cls, *positional: Any, **given: Any) -> Any:
        parameters, others = cls.__signature__.parameters, other_names(cls)
        fields = cast(Any, cls).__dataclass_fields__
        late = {
            name: given.pop(name) for name in declarations(cls) if name in given and not fields[name].init
        }
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        values = {
            name: given[name] for name in given if name in parameters or (takes_any and name not in others)
        }
        # `dataclasses.replace` passes every field, so then only the alias comes from the caller.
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
            if late:
                vars(options).update(late)
                options._check()
        except OptionsError as error:
            problems += error.problems
        if problems:
            raise OptionsError(*problems)
        options._assigned = ()
        return options

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(inspect.getattr_static(cls, "__init__"))
        return signature.replace(parameters=list(signature.parameters.values())[1:])


@dataclasses.dataclass
class Options(metaclass=_ResolvesAliases):
    """The base of every dataclass of options."""

    _noticed = frozenset[str]()
    # These attributes are not options, and were assigned after construction. It is None during construction.
    _assigned = cast(tuple[str, ...] | None, None)

    def __post_init__(self) -> None:
        self._check()

    def validate(self, *others: "Options") -> None:
        """Checks the options again, since they may have changed.

        One notice lists the options that have no effect, here and in `others`. It is given only once.
        """
        self._check()
        names = [name for options in (self, *others) for name in options.without_effect()]
        if not self._noticed.issuperset(names):
            notice(f"these options have no effect here: {', '.join(names)}")
            self._noticed = frozenset(names)

    def without_effect(self) -> list[str]:
        return [
            name
            for name, declared in declarations(type(self)).items()
            if declared.help.use is Use.INERT and declared.is_set(getattr(self, name))
        ] + list(self._assigned or ())

    def to_dict(self) -> dict[str, Any]:
        """Returns every field as a JSON value for logging, with secrets hidden."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return dict(redacted(json.loads(json.dumps(values, default=_as_text))))

    def _engine_values(self) -> dict[str, Any]:
        declared, values = declarations(type(self)), self.to_dict()
        return {name: values[name] for name in declared if declared[name].help.use is Use.ENGINE}

    def honoured_values(self) -> dict[str, Any]:
        """Returns the entries of `to_dict` that have an effect."""
        declared, values = declarations(type(self)), self.to_dict()
        return {name: values[name] for name in declared if declared[name].help.honoured}

    def __str__(self) -> str:
        """Formats the options for a script's log, with secrets hidden."""
        values = ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items())
        return f"{type(self).__name__}({values})"

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def _normalize(self) -> None:
        """Converts the alternative spellings of a value to one form, before types are checked."""

    def _problems(self) -> list[str]:
        """Returns the mistakes in values that the engine never sees. The types have been checked."""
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
                    mistyped.append(f"{name} {declared.help.without_secret(error)}.")
            elif declared.help.use is Use.REFUSED and declared.is_set(value):
                lacking.append(f"{name} is set, but {declared.help} Leave it out.")
        if problems := [*lacking, *(mistyped or self._problems() + self._unmet_conditions())]:
            raise OptionsError(*problems)

    def _unmet_conditions(self) -> list[str]:
        problems = []
        for name, declared in declarations(type(self)).items():
            condition, value = declared.help.condition, getattr(self, name)
            if condition is None or not declared.is_set(value):
                continue
            try:
                value = conform(value, declared.type)
            except ValueError as error:
                problems.append(f"{name} {error}.")
                continue
            if value is not None and not condition.predicate(value, self):
                problems.append(
                    f"{name} is {value!r}, but {declared.help} It is accepted only {condition.text}."
                )
        return problems

    def _check_new_attribute(self, name: str, value: Any) -> None:
        """Scripts keep values of their own on a config, so only a misspelt option is refused."""
        declared, others = declarations(type(self)), other_names(type(self))
        for known in (*declared, *others):
            if _is_misspelling(name, known) and _could_take(declared[others.get(known, known)], value):
                raise OptionsError(
                    f"{name!r} is not an option of {type(self).__name__}. The nearest is {known}. "
                    "If it is the script's own value, rename it or declare it as a field of a subclass."
                )
        self._assigned = (*(self._assigned or ()), name)

    # These methods are hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            return object.__getattribute__(self, self._main_name(name))

        def __setattr__(self, name, value):
            name = self._main_name(name)
            is_new = name not in vars(self) and not hasattr(type(self), name)
            if is_new and self._assigned is not None and not name.startswith("_"):
                self._check_new_attribute(name, value)
            object.__setattr__(self, name, value)

    def _main_name(self, name: str) -> str:
        return name if name in self.__dataclass_fields__ else other_names(type(self)).get(name, name)
