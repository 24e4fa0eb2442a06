"""Reads and writes PEFT's LoRA settings."""

import copy
import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from burnish.errors import BurnishError
from burnish.runs.contents import BASE_MODEL

# These settings only describe an adapter, or matter only together with a setting that is refused.
_IGNORED = frozenset(
    {
        *("peft_type", "peft_version", "inference_mode", "fan_in_fan_out", "runtime_config"),
        *("megatron_core", "qalora_group_size", "modules_to_tie", "target_modules_to_tie"),
    }
)
# These initialisations leave the base unchanged, so they do not matter for an adapter that is already
# trained.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")
_OWN_FIELDS = {"given", "unsupported", "base_quantization"}
_QUANTIZATION_KEY = "base_model_quantization_config"
# The usual default would leave out a hybrid's linear attention, which is most of its layers.
_DEFAULT_TARGETS = {"gpt2": ["c_attn"], "phi3": ["qkv_proj"], "qwen3_5": ["q_proj", "v_proj", "in_proj_qkv"]}
_PREFIX = "base_model.model."


@dataclass(frozen=True)
class LoraSettings:
    """The fields of PEFT's `LoraConfig` that the native path implements, with PEFT's defaults.

    Any other PEFT config runs on the general path, from `given`.
    """

    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    target_modules: str | list[str] | None = None
    target_parameters: list[str] | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    # This holds the base's name and fingerprint. PEFT warns about unknown keys, but passes this one through.
    auto_mapping: dict[str, Any] | None = None
    # This field is not PEFT's. It holds the base's hub subfolder and the config overrides used in training.
    base_model_init_kwargs: dict[str, Any] | None = None
    # This says how the base was quantised as it loaded. Files have it in auto_mapping.
    base_quantization: dict[str, Any] | None = None
    given: Any = dataclasses.field(default=None, compare=False)  # This is PEFT's config, or its dictionary.
    unsupported: str | None = None  # This is why the native path cannot run it.

    @classmethod
    def read(cls, config: Any, *, has_weights: bool) -> Self:
        """Reads a PEFT config or its dictionary."""
        settings = _settings_of(config)
        kind = settings.get("peft_type") or "LORA"
        starts = _INITS_THAT_KEEP_THE_BASE if has_weights else (True, "gaussian")
        neutral = {"bias": ("none",), "init_lora_weights": starts}
        built = {field.name for field in dataclasses.fields(cls)} - _OWN_FIELDS
        others = [
            f"{name}={value!r}"
            for name, value in settings.items()
            if (value not in neutral[name] if name in neutral else value and name not in built | _IGNORED)
        ]
        others = others if kind == "LORA" else [f"peft_type={kind}"]
        unsupported = f"The native path lacks these PEFT settings: {', '.join(others)}." if others else None
        record = settings.get("auto_mapping")
        if has_weights and not unsupported:
            settings.pop("init_lora_weights", None)
        return cls(
            base_quantization=record.get(_QUANTIZATION_KEY) if isinstance(record, dict) else None,
            **{name: value for name, value in settings.items() if name in built},
            given=config,
            unsupported=unsupported,
        )

    @property
    def has_own_base(self) -> bool:
        """Whether the base that it names was saved along with it."""
        return re.fullmatch(BASE_MODEL, Path(self.base_model_name_or_path or "").name) is not None

    def other_settings(self) -> dict[str, Any]:
        """Returns the kind and the numeric settings of an adapter that the native path lacks."""
        settings = _settings_of(self.given) if self.unsupported else {}
        kept = (
            name
            for name, value in settings.items()
            if name == "peft_type" or (isinstance(value, int | float) and value)
        )
        return {
            name: settings[name]
            for name in kept
            if name not in _IGNORED - {"peft_type"} and not re.search("dropout|init_", name)
        }

    def to_peft(self, peft: Any) -> Any:
        """Returns PEFT's config object for the general path."""
        config = copy.deepcopy(self.given)
        if isinstance(config, Mapping):
            settings = {"peft_type": "LORA"} | {
                key: config[key] for key in config if key != "base_model_init_kwargs"
            }
            config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(settings["peft_type"])](**settings)
        config.task_type, config.auto_mapping = self.task_type, None
        if self.modules_to_save:
            config.modules_to_save = list(self.modules_to_save)
        return config

    def with_modules_to_save(self, *names: str) -> Self:
        return dataclasses.replace(self, modules_to_save=sorted({*(self.modules_to_save or ()), *names}))

    def with_default_targets(self, family: str) -> Self:
        """Returns a copy with the family's default `target_modules`, if no target is named."""
        if self.target_modules or self.target_parameters:
            return self
        usual = _DEFAULT_TARGETS.get(family.removesuffix("_text").removesuffix("_moe"), ["q_proj", "v_proj"])
        return dataclasses.replace(self, target_modules=usual)

    def peft_settings(self, family: str) -> dict[str, Any]:
        """Returns the arguments of a `LoraConfig`, which are also the content of `adapter_config.json`."""
        settings = {"peft_type": "LORA", "fan_in_fan_out": family == "gpt2"}
        settings |= copy.deepcopy(
            {name: value for name, value in vars(self).items() if name not in _OWN_FIELDS}
        )
        if self.base_quantization:
            settings["auto_mapping"] = (self.auto_mapping or {}) | {_QUANTIZATION_KEY: self.base_quantization}
        for name in (
            "base_model_init_kwargs",
            "auto_mapping",
            "target_parameters",
            "rank_pattern",
            "alpha_pattern",
        ):
            if not settings[name]:
                del settings[name]
        return settings

    def saved_modules(self, model: torch.nn.Module) -> list[str]:
        prefixes = tuple(
            f"{name}." for name, _ in model.named_modules() if matches(self.modules_to_save, name)
        )
        return [name for name in weighted_modules(model) if f"{name}.".startswith(prefixes)]


def disk_name(name: str) -> str:
    """Returns PEFT's name for a parameter in `adapter_model.safetensors`."""
    return _PREFIX + name


def _settings_of(config: Any) -> dict[str, Any]:
    if not isinstance(config, Mapping) and not dataclasses.is_dataclass(config):
        raise BurnishError(f"peft_config must be a LoraConfig or a dictionary, not {type(config).__name__}.")
    settings = config if isinstance(config, Mapping) else vars(config)
    # PEFT holds names in sets, and kinds in enums.
    return {
        name: sorted(value) if isinstance(value, set) else getattr(value, "value", value)
        for name, value in settings.items()
        if not name.startswith("_")
    }


def weighted_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in model.named_modules() if list(module.parameters(recurse=False))}


def matches(wanted: str | Collection[str] | None, name: str) -> bool:
    """Matches a name as PEFT does: a string is a regular expression, and a list holds suffixes."""
    if not isinstance(wanted, str):
        return any(f".{name}".endswith(f".{ending}") for ending in wanted or ())
    try:
        return re.fullmatch(wanted, name) is not None
    except re.error as error:
        raise BurnishError(f"The module pattern {wanted!r} is not a regular expression: {error}.") from error
