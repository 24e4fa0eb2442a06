"""Reads a `quantization_config`, and finds the modules that it quantises."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from burnish.errors import BurnishError

# A trainer's arguments of these names are older spellings of a `BitsAndBytesConfig`.
_FLAGS = re.compile(r"load_in_[48]bit|bnb_4bit_\w+|llm_int8_\w+")
# These change only how transformers would hold or multiply the weights, or are for LLM.int8().
_WITHOUT_EFFECT = re.compile(
    r"_?load_in_[48]bit|quant_method|bnb_4bit_(compute_dtype|quant_storage)|llm_int8_\w+"
)
_FORMATS = "Burnish reads bitsandbytes' NF4 and FP4, and block FP8"


@dataclass(frozen=True)
class Quantization:
    """How a model's frozen matrices are quantised. If `is_stored`, its weights already are."""

    quant_type: str
    use_double_quant: bool = False
    skip_modules: tuple[str, ...] = ()
    is_stored: bool = False

    @classmethod
    def read(cls, config: Any, *, is_stored: bool) -> Self | None:
        """Takes one of transformers' quantisation configs, or its dictionary."""
        if not config:
            return None
        if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
            raise BurnishError(
                f"quantization_config must be a BitsAndBytesConfig or a dict, not {type(config).__name__}."
            )
        values = dict(config if isinstance(config, Mapping) else config.to_dict())
        method = values.get("quant_method", "bitsandbytes")
        method = getattr(method, "value", method)
        if method == "fp8" and is_stored:
            return cls("fp8", skip_modules=tuple(values.get("modules_to_not_convert") or ()), is_stored=True)
        if method != "bitsandbytes":
            mend = "give the unquantised model, with load_in_4bit" if is_stored else "use load_in_4bit"
            scope = _FORMATS if is_stored else "Burnish quantises only to bitsandbytes' NF4 and FP4"
            raise BurnishError(f"The quantization_config has quant_method {method}, but {scope}: {mend}.")
        if values.get("load_in_8bit"):
            raise BurnishError(f"load_in_8bit is not supported. {_FORMATS}: use load_in_4bit.")
        if not values.get("load_in_4bit"):
            raise BurnishError("The quantization_config does not say how to quantise: set its load_in_4bit.")
        settings = cls(
            values.pop("bnb_4bit_quant_type", "fp4"),
            bool(values.pop("bnb_4bit_use_double_quant", False)),
            tuple(values.get("llm_int8_skip_modules") or ()),
            is_stored,
        )
        if settings.quant_type not in ("nf4", "fp4"):
            raise BurnishError(f"bnb_4bit_quant_type must be nf4 or fp4, but is {settings.quant_type!r}.")
        if not is_stored and (unknown := [name for name in values if not _WITHOUT_EFFECT.fullmatch(name)]):
            raise BurnishError(f"The quantization_config has unknown settings: {', '.join(unknown)}.")
        return settings

    @classmethod
    def take_from(cls, kwargs: dict[str, Any]) -> Self | None:
        """Removes the arguments of `from_pretrained` that ask for quantisation, and reads them."""
        flags = {name: kwargs.pop(name) for name in list(kwargs) if _FLAGS.fullmatch(name)}
        has_flags = flags.get("load_in_4bit") or flags.get("load_in_8bit")
        config = kwargs.pop("quantization_config", None)
        if config and has_flags:
            raise BurnishError("Give either quantization_config or load_in_4bit, not both.")
        return cls.read(flags if has_flags else config, is_stored=False)

    def to_dict(self) -> dict[str, Any]:
        """Returns the arguments of a `BitsAndBytesConfig`."""
        return {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": self.quant_type,
            "bnb_4bit_use_double_quant": self.use_double_quant,
            "llm_int8_skip_modules": list(self.skip_modules) or None,
        }

    def has_format_of(self, other: Self) -> bool:
        return self.quant_type == other.quant_type and self.use_double_quant == other.use_double_quant

    def engine_options(self, modules: list[str]) -> dict[str, Any]:
        """`modules` are the names of the model's modules. They are needed only if some are skipped."""
        skipped = [name for name in modules if any(_skips(pattern, name) for pattern in self.skip_modules)]
        return {
            "quant_type": self.quant_type,
            "use_double_quant": self.use_double_quant,
            "skip_modules": skipped,
        }


def _skips(pattern: str, name: str) -> bool:
    """As in transformers, a pattern is an ending, or a regular expression for a module or its parent."""
    parts = name.split(".")
    parents = [".".join(parts[: count + 1]) + end for count in range(len(parts)) for end in ("", ".")]
    try:
        return name.endswith(pattern) or any(re.fullmatch(pattern, parent) for parent in parents)
    except re.error as error:
        raise BurnishError(
            f"{pattern!r} in llm_int8_skip_modules is not a regular expression: {error}."
        ) from error
