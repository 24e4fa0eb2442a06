"""Declares an option once, as a dataclass field with its help and what Burnish does with it."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar, cast

T = TypeVar("T")


class Use(enum.Enum):
    ENGINE = "sent to the engine"
    PYTHON = "read by the package"
    INERT = "accepted with a notice, since it cannot change the result beyond rounding"
    REFUSED = "an error when set, since it needs something that Burnish lacks"


@dataclasses.dataclass(frozen=True)
class Condition:
    """A condition under which an option has no effect. `predicate` takes its value and its config."""

    text: str
    predicate: Callable[[Any, Any], bool]


class Help(str):
    """An option's help text, which also carries the rest of its declaration.

    transformers' `HfArgumentParser` passes a field's whole metadata to argparse, so no other key may go
    there.
    """

    use: Use
    other_names: Sequence[str]
    condition: Condition | None
    secret = False
    group: str | None = None
    cpp_type: str | None = None

    def __new__(
        cls,
        text: str,
        use: Use = Use.PYTHON,
        other_names: Sequence[str] = (),
        condition: Condition | None = None,
    ) -> Self:
        self = super().__new__(cls, text)
        self.use, self.other_names, self.condition = use, other_names, condition
        return self

    @property
    def honoured(self) -> bool:
        return self.use in (Use.ENGINE, Use.PYTHON)

    def without_secret(self, error: ValueError) -> str:
        """Returns the message of an error from `conform`, without the value if that is a secret."""
        return str(error).partition(", but is ")[0] if self.secret else str(error)


def _field(default: T, help: Help) -> T:
    if isinstance(default, list):
        return cast(T, dataclasses.field(default_factory=default.copy, metadata={"help": help}))
    return dataclasses.field(default=default, repr=not help.secret, metadata={"help": help})


def engine(
    default: T, help: str, *, also: Sequence[str] = (), group: str | None = None, cpp_type: str | None = None
) -> T:
    """An option that the engine reads. `also` gives its other names.

    tools/option_structs.py generates its C++ member, in the nested struct `group` if one is given.
    """
    declared = Help(help, Use.ENGINE, also)
    declared.group, declared.cpp_type = group, cpp_type
    return _field(default, declared)


def option(default: T, help: str, *, also: Sequence[str] = (), secret: bool = False) -> T:
    """An option that the Python package reads. A `secret` value is left out of `repr` and of messages."""
    declared = Help(help, Use.PYTHON, also)
    declared.secret = secret
    return _field(default, declared)


def shared(default: T, help: str) -> T:
    """An option that a trainer's config has too. `HfArgumentParser` skips it, and so adds one flag."""
    return dataclasses.field(default=default, init=False, metadata={"help": Help(help)})


def inert(default: T) -> T:
    """An option of TRL's or transformers' that has no effect here."""
    return _field(default, Help("Has no effect in Burnish.", Use.INERT))


def inert_if(default: T, when: str, predicate: Callable[[Any, Any], bool], unsupported: str) -> T:
    """An option that has no effect where `predicate(value, config)`, and is otherwise refused.

    `when` completes the sentence "It is accepted ...", and `unsupported` completes "Burnish does not ...".
    """
    return _field(
        default, Help(f"Burnish does not {unsupported}.", Use.INERT, condition=Condition(when, predicate))
    )


def refused(default: T, unsupported: str) -> T:
    """An option that must keep its default. `unsupported` completes the sentence "Burnish does not ..."."""
    return _field(default, Help(f"Burnish does not {unsupported}.", Use.REFUSED))


@dataclasses.dataclass(frozen=True)
class Declaration:
    name: str
    type: Any
    default: Any
    help: Help
    owner: type

    def is_set(self, value: Any) -> bool:
        """Whether `value` turns something on. Scripts write "off" as None, False or an empty value."""
        if value is None or value == self.default:
            return False
        return bool(self.default or value) or isinstance(value, float)


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def declarations(cls: Any) -> dict[str, Declaration]:
    """Returns the options of a dataclass. A subclass may change a default without declaring it again."""
    found = {}
    for owner in reversed(cls.__mro__):
        for name, hint in inspect.get_annotations(owner).items():
            field = vars(owner).get("__dataclass_fields__", {}).get(name)
            if field and isinstance(help := field.metadata.get("help"), Help):
                found[name] = Declaration(name, hint, default_of(cls.__dataclass_fields__[name]), help, owner)
    return found


def other_names(cls: Any) -> dict[str, str]:
    """Maps each alias to its option. An alias that a subclass makes a field belongs to that field."""
    return {
        other: name
        for name, declaration in declarations(cls).items()
        for other in declaration.help.other_names
        if other not in cls.__dataclass_fields__
    }
