"""Describes a model before it is loaded into the engine: its config, its weights and any adapter."""

import copy
import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from burnish.errors import BurnishError, UnsupportedModelError
from burnish.models import generation_config, modules
from burnish.models.config import ARCHITECTURE_KEYS, architecture, overridden, parse_config
from burnish.models.files import HUB_OPTIONS, ModelFiles, read_json
from burnish.models.lora import LoraSettings
from burnish.models.quantization import Quantization
from burnish.models.quantized_parameters import DecodedOnUse
from burnish.models.support import has_standard_name, why_unsupported
from burnish.models.tensors import Tensors, stored_tensors, without_layers
from burnish.notices import notice
from burnish.runs.contents import BASE_MODEL

_DTYPES = ("float32", "bfloat16", "float16")
_DROPOUT_RATE = re.compile(r"p|(?!summary)\w*(dropout|pdrop)(_prob|_rate)?")
_POSITION_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_ANY_LENGTH = 2**31 - 1
# These arguments affect how transformers would load or run a model, but not its result.
_IGNORED = (
    *("device_map", "max_memory", "offload_folder", "offload_buffers", "offload_state_dict", "disable_mmap"),
    *("low_cpu_mem_usage", "use_safetensors", "weights_only", "use_kernels", "experts_implementation"),
)


@dataclass(frozen=True)
class ModelSource:
    """A model as the user gave it. Either `module` is the loaded model, or the weights are in `files`."""

    files: ModelFiles
    config: PreTrainedConfig
    generation_config: GenerationConfig
    dtype: str = "float32"  # The weights are saved in this dtype.
    # transformers gives no gradient to this row of the embedding. It is the pad token that the model was
    # built with, whatever its config says later.
    padding_idx: int | None = None
    module: Any = None
    lora: LoraSettings | None = None
    adapter_files: ModelFiles | None = None
    trust_remote_code: bool = False
    has_custom_generate: bool = False  # This is set only with trust_remote_code.
    config_changes: Mapping[str, Any] = field(default_factory=dict)  # These override the config in `files`.
    model_impl: str = "auto"
    quantization: Quantization | None = None
    unsupported: UnsupportedModelError | None = None  # This is why the native path cannot run the model.

    @classmethod
    def of(
        cls,
        model: Any,
        init_kwargs: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        model_impl: str = "auto",
    ) -> Self:
        """Accepts a hub id, a model's or an adapter's folder, or a loaded transformers or PEFT model."""
        kwargs = {name: value for name, value in (init_kwargs or {}).items() if name not in _IGNORED}
        if kwargs.pop("gguf_file", None):
            raise BurnishError("gguf_file is not supported: give the model's weights in safetensors.")
        names_quantization = not kwargs.keys().isdisjoint(["quantization_config", "load_in_4bit"])
        quantization = Quantization.take_from(kwargs)
        trust_remote_code = bool(kwargs.pop("trust_remote_code", None) or trust_remote_code)
        access = {option: value for option in HUB_OPTIONS if (value := kwargs.pop(option, None)) is not None}
        dtypes = [kwargs.pop(name, None) for name in ("torch_dtype", "dtype")]
        dtype = dtypes[0] or dtypes[1]
        if isinstance(model, str | os.PathLike):
            source = cls._of_files(_files(os.fspath(model), access), kwargs, trust_remote_code)
            dtype = source.config.dtype if dtype == "auto" else dtype
        elif isinstance(getattr(model, "config", None), PreTrainedConfig):
            source = cls._of_module(model, _files(model.config.name_or_path, access), kwargs)
            dtype = model.dtype if dtype in (None, "auto") else dtype
        else:
            raise BurnishError(
                f"A model is a hub id, a folder or a loaded transformers model, not {type(model).__name__}."
            )
        source = source._quantized(quantization) if names_quantization else source
        if source.unsupported and model_impl == "burnish":
            raise source.unsupported
        if source.config.is_encoder_decoder and not source.is_classifier:
            raise BurnishError(
                f"{source.config.model_type} is an encoder-decoder model (is_encoder_decoder), but Burnish "
                "trains decoders."
            )
        if not isinstance(getattr(source.text_config, "vocab_size", None), int):
            raise BurnishError(
                f"{source.config.model_type} is not a language model: its config has no vocab_size."
            )
        for name in kwargs.keys() & generation_config.FIELDS:
            setattr(source.generation_config, name, kwargs[name])
        return dataclasses.replace(
            source, dtype=_dtype_name(dtype), trust_remote_code=trust_remote_code, model_impl=model_impl
        )

    def _quantized(self, wanted: Quantization | None) -> Self:
        """Replaces what an adapter has recorded. Weights that are already quantised stay as they are."""
        if wanted and self.module is not None:
            raise BurnishError(
                "A quantization_config applies only to a model that is given by name. For a loaded model, "
                "give it to from_pretrained."
            )
        if self.quantization and self.quantization.is_stored:
            if wanted and not self.quantization.has_format_of(wanted):
                notice(f"{self.name!r} is already quantised, so its own format is used")
            return self
        return dataclasses.replace(self, quantization=wanted)

    @classmethod
    def _of_module(cls, model: Any, files: ModelFiles, kwargs: Mapping[str, Any]) -> Self:
        modules.require_weights(model)
        module, lora = modules.split_adapter(model)
        if changes := _changes(module.config, _with_kwargs(module.config, kwargs)):
            raise BurnishError(
                f"model_init_kwargs cannot change the {', '.join(changes)} of a model that is loaded: "
                "give that to from_pretrained, or give the model by name."
            )
        generation = getattr(module, "generation_config", None) or GenerationConfig.from_model_config(
            module.config
        )
        padding_idx = getattr(module.get_input_embeddings(), "padding_idx", None)
        return cls(
            files,
            module.config,
            generation,
            padding_idx=padding_idx,
            module=module,
            lora=lora,
            quantization=_quantization_of(module),
            unsupported=why_unsupported(model),
        )

    @classmethod
    def _of_files(cls, files: ModelFiles, kwargs: Mapping[str, Any], trust_remote_code: bool) -> Self:
        if files.find("adapter_config.json"):
            return cls._of_adapter(files, kwargs, trust_remote_code)
        path = files.require("config.json", "give the folder that save_pretrained wrote")
        values = read_json(path)
        stored = (
            _remote_config(files)
            if trust_remote_code and "AutoConfig" in (values.get("auto_map") or ())
            else parse_config(values, path)
        )
        quantization = Quantization.read(vars(stored).pop("quantization_config", None), is_stored=True)
        config = _with_kwargs(stored, kwargs)
        config.name_or_path = files.name
        unsupported = why_unsupported(config, trust_remote_code=trust_remote_code)
        if has_standard_name(config._attn_implementation):
            config._attn_implementation = None  # The module must run without optional attention packages.
        elif "/" in str(config._attn_implementation) and not trust_remote_code:
            raise BurnishError(
                f"attn_implementation {config._attn_implementation!r} would run code from the hub: set "
                "trust_remote_code, or give attn_implementation sdpa in model_init_kwargs."
            )
        config._experts_implementation = None
        generation = generation_config.read_generation_config(files, values)
        padding_idx = (
            None if config.model_type == "gpt2" else getattr(config.get_text_config(), "pad_token_id", None)
        )
        return cls(
            files,
            config,
            generation,
            padding_idx=padding_idx,
            has_custom_generate=trust_remote_code and files.find("custom_generate/generate.py") is not None,
            config_changes=_changes(stored, config)
            | ({} if unsupported is None else _other_changes(stored, config)),
            quantization=quantization,
            unsupported=unsupported,
        )

    @classmethod
    def _of_adapter(cls, files: ModelFiles, kwargs: Mapping[str, Any], trust_remote_code: bool) -> Self:
        path = files.require("adapter_config.json", "give the folder that PEFT saved")
        lora = LoraSettings.read(read_json(path), has_weights=True)
        if not lora.base_model_name_or_path:
            raise BurnishError(f"{path} names no base model: set its base_model_name_or_path.")
        changes = lora.base_model_init_kwargs or {}
        refusal = BurnishError(f"base_model_init_kwargs in {path} may hold only subfolder and config values.")
        if not isinstance(changes, dict):
            raise refusal
        place = {"revision": lora.revision, "subfolder": changes.get("subfolder")}
        access = {key: value for key, value in {**files.options, **place}.items() if value is not None}
        base = _moved_base(files, lora.base_model_name_or_path) or _files(
            lora.base_model_name_or_path, access
        )
        if base.find("adapter_config.json"):
            raise BurnishError(f"The base model that {path} names is an adapter: name a full model there.")
        changes = {key: value for key, value in changes.items() if key != "subfolder"}
        # Other keys could choose code or files, or hold credentials.
        if changes and not _are_config_values(changes, cls._of_files(base, {}, trust_remote_code).config):
            raise refusal
        source = cls._of_files(base, {**changes, **kwargs}, trust_remote_code)
        if files.find("generation_config.json"):
            generation = generation_config.read_generation_config(files, {})
            source = dataclasses.replace(source, generation_config=generation)
        quantization = source.quantization or Quantization.read(lora.base_quantization, is_stored=False)
        return dataclasses.replace(source, lora=lora, adapter_files=files, quantization=quantization)

    @property
    def name(self) -> str:
        return (self.adapter_files or self.files).name

    @property
    def text_config(self) -> Any:
        """The config of the language model, which a model that also reads images has inside its own."""
        return self.config.get_text_config()

    @property
    def is_classifier(self) -> bool:
        if self.module is not None:
            return modules.is_classifier(self.module)
        adapts_scores = self.lora is not None and self.lora.task_type == "SEQ_CLS"
        return adapts_scores or modules.names_classifier(self.config.architectures)

    @property
    def has_dropout(self) -> bool:
        """Whether the config, or a layer of a loaded model, has dropout other than LoRA's."""
        layers = self.module.named_modules() if self.module is not None else ()
        owners = [self.text_config, *(layer for name, layer in layers if ".lora_" not in name)]
        rates = (pair for owner in owners for pair in vars(owner).items() if isinstance(pair[1], float))
        return any(rate and _DROPOUT_RATE.fullmatch(name) for name, rate in rates)

    def weights(self) -> Tensors:
        if self.module is not None:
            return modules.base_tensors(self.module)
        if self.config_changes.keys() & {"num_hidden_layers", "n_layer"}:
            return without_layers(self.files.weights(), self.config.num_hidden_layers)
        return self.files.weights()

    def kept_weights(self) -> dict[str, torch.Tensor]:
        """The layers for multi-token prediction in the model's files, which transformers does not load."""
        if not self.config.model_type.startswith("qwen3_5") or not self.files.name or self.is_classifier:
            return {}
        try:
            paths = ModelFiles(self.files.name, {**self.files.options, "local_files_only": True}).weights()
        except BurnishError:
            return {}  # A loaded model may have any name.
        return {name: value for name, value in stored_tensors(paths).items() if name.startswith("mtp.")}

    @property
    def has_context_length(self) -> bool:
        return self._positions > 0

    @property
    def context_length(self) -> int:
        """The maximum sequence length. Linear and YaRN scaling may extend the config's positions."""
        if not self.has_context_length:
            return _ANY_LENGTH
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        scaled = {"linear": self._positions, "yarn": rope.get("original_max_position_embeddings", 0)}
        return max(self._positions, int(scaled.get(rope.get("rope_type", ""), 0) * (rope.get("factor") or 1)))

    @property
    def _positions(self) -> int:
        limits = (getattr(self.text_config, name, None) for name in _POSITION_LIMITS)
        return next((limit for limit in limits if isinstance(limit, int)), 0)

    def sampling(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the sampler's options, or refuses a model that transformers would sample differently."""
        if self.has_custom_generate:
            raise BurnishError(
                "trust_remote_code would run the model's custom_generate/generate.py, which Burnish's "
                "sampler does not call: leave trust_remote_code off."
            )
        if options.get("max_completion_length", 0) is None:
            options = {
                **options,
                "max_completion_length": self.context_length,
                "max_model_len": self.context_length,
            }
        return generation_config.sampling_with(self.generation_config, self.module, options)

    def adapter(self) -> Tensors | None:
        if self.adapter_files:
            return [str(self.adapter_files.require("adapter_model.safetensors", "save it again with PEFT"))]
        return modules.adapter_tensors(self.module) if self.module and self.lora else None

    def copied(self) -> Self:
        """Returns a copy with its own configs, for loading another model from the same weights."""
        configs = {name: copy.deepcopy(getattr(self, name)) for name in ("config", "generation_config")}
        return dataclasses.replace(self, **configs)


def _quantization_of(module: Any) -> Quantization | None:
    """Describes a loaded model's quantised weights, so that the same ones can be made from its files."""
    parameters = {name: each for name, (_, each) in modules.quantized_parameters(module).items()}
    for parameter in parameters.values():
        if isinstance(parameter, DecodedOnUse) and parameter.quantization:
            return dataclasses.replace(parameter.quantization, is_stored=True)
    if not parameters and not getattr(module, "hf_quantizer", None):
        return None
    found = Quantization.read(getattr(module.config, "quantization_config", None), is_stored=True)
    if found and any(name.endswith(".experts") for name, _ in module.named_modules()):
        # bitsandbytes leaves stacks of experts as they are.
        return dataclasses.replace(found, skip_modules=(*(found.skip_modules or ["lm_head"]), "experts"))
    return found


def _files(name: str, options: Mapping[str, Any]) -> ModelFiles:
    """Makes a local subfolder part of the name, since other tools read only the name."""
    files = ModelFiles(name, options)
    if files.is_local and options.get("subfolder") and (folder := Path(name, options["subfolder"])).is_dir():
        return ModelFiles(str(folder), {key: value for key, value in options.items() if key != "subfolder"})
    return files


def _remote_config(files: ModelFiles) -> PreTrainedConfig:
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            files.name, trust_remote_code=True, **files.options
        )
    except Exception as error:  # The model's own code may raise anything.
        raise BurnishError(f"The code of {files.name!r} cannot read its config: {error}") from error
    return config


def _moved_base(adapter: ModelFiles, name: str) -> ModelFiles | None:
    """Finds the base that was saved with an adapter, if the two have since been moved or uploaded."""
    base = Path(name)
    if not re.fullmatch(BASE_MODEL, base.name) or not base.is_absolute() or base.is_dir():
        return None
    if adapter.is_local:  # The base of a checkpoint is in the run's folder.
        folder = Path(adapter.name).resolve()
        places = [ModelFiles(str(root / base.name)) for root in (folder, *folder.parents[:3])]
        return next((place for place in places if place.is_local), None)
    place = ModelFiles(adapter.name, {**adapter.options, "subfolder": base.name})
    return place if place.find("config.json") else None


def _with_kwargs(config: PreTrainedConfig, kwargs: Mapping[str, Any]) -> PreTrainedConfig:
    """Applies `kwargs` to the config, skipping the fields that only the generation config has."""
    own = {
        key: value
        for key, value in kwargs.items()
        if key not in generation_config.FIELDS or hasattr(config, key)
    }
    attention = own.pop("attn_implementation", None)
    config = overridden(config, own)
    if attention:
        config._attn_implementation = attention
    return config


def _are_config_values(changes: Mapping[str, Any], config: PreTrainedConfig) -> bool:
    declared = {each.name for each in dataclasses.fields(config)} | {
        *ARCHITECTURE_KEYS,
        *config.attribute_map,
    }
    return all(
        _are_config_values(value, getattr(config, key))
        if key in config.sub_configs and isinstance(value, Mapping)
        else key in declared
        for key, value in changes.items()
    )


def _changes(before: PreTrainedConfig, after: PreTrainedConfig) -> dict[str, Any]:
    old, new = architecture(before), architecture(after)
    return {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}


def _other_changes(before: PreTrainedConfig, after: PreTrainedConfig) -> dict[str, Any]:
    """For a family that is not native, any value may change the result."""
    changes: dict[str, Any] = {}
    for key, value in after.to_dict().items():
        if key in after.sub_configs and isinstance(value, dict):
            if inner := _other_changes(getattr(before, key), getattr(after, key)):
                changes[key] = inner
        elif key[0] != "_" and key not in generation_config.FIELDS and before.to_dict().get(key) != value:
            changes[key] = value
    return changes


def _dtype_name(dtype: torch.dtype | str | None) -> str:
    name = str(dtype or "float32").removeprefix("torch.")
    if name not in _DTYPES:
        raise BurnishError(f"The dtype {name} is not supported: use one of {', '.join(_DTYPES)}.")
    return name
