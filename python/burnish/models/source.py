"""What a model is made of before the engine holds it: a config, weights, and perhaps an adapter."""

import copy
import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig

from burnish import _engine
from burnish.errors import BurnishError
from burnish.models import modules
from burnish.models.files import HUB_OPTIONS, Files, read_json
from burnish.models.lora import Lora
from burnish.models.tensors import Tensors
from burnish.notices import notice

_DTYPES = ("float32", "bfloat16", "float16")
_QUANTISATION = ("quantization_config", "load_in_4bit", "load_in_8bit", "gguf_file")
# These choose how transformers would load or run a model, not what it computes.
_INERT = (
    *("attn_implementation", "device_map", "low_cpu_mem_usage", "trust_remote_code", "use_safetensors"),
    *("use_kernels", "max_memory", "offload_folder", "weights_only"),
)


@dataclass(frozen=True)
class Source:
    """A model as the user gave it. Either `module` is the loaded model, or the weights are in `files`."""

    files: Files
    config: PreTrainedConfig
    generation_config: GenerationConfig
    dtype: str = "float32"  # of the weights that are saved
    # transformers gives no gradient to this row of the embedding. It is the pad token that the model was
    # built with, whatever its config says later.
    padding_idx: int | None = None
    module: Any = None
    lora: Lora | None = None
    adapter_files: Files | None = None

    @classmethod
    def of(cls, model: Any, init_kwargs: Mapping[str, Any] | None = None) -> Self:
        """From a hub id, a model's or an adapter's folder, or a loaded transformers or PEFT model."""
        if isinstance(model, str | os.PathLike):
            given = {name: value for name, value in (init_kwargs or {}).items() if value is not None}
            return cls._of_name(os.fspath(model), given)
        if not isinstance(getattr(model, "config", None), PreTrainedConfig):
            raise BurnishError(
                f"A model is a hub id, a folder or a loaded transformers model, not {type(model).__name__}."
            )
        if init_kwargs:
            notice("model_init_kwargs does not apply to a model that is already loaded")
        return cls._of_module(model)

    @classmethod
    def _of_module(cls, module: Any) -> Self:
        modules.require_weights(module)
        _engine.check_config(config_json(module.config))
        module, lora = modules.split_adapter(module)
        generation = getattr(module, "generation_config", None) or GenerationConfig.from_model_config(
            module.config
        )
        files = Files(module.config.name_or_path)
        padding_idx = module.get_input_embeddings().padding_idx
        return cls(files, module.config, generation, _dtype_name(module.dtype), padding_idx, module, lora)

    @classmethod
    def _of_name(cls, name: str, kwargs: dict[str, Any]) -> Self:
        if quantised := [option for option in _QUANTISATION if kwargs.pop(option, None)]:
            raise BurnishError(f"Quantisation is not supported: remove {', '.join(quantised)}.")
        files = Files(name, {option: kwargs.pop(option) for option in HUB_OPTIONS if option in kwargs})
        if files.find("adapter_config.json"):
            return cls._of_adapter(files, kwargs)
        dtype = kwargs.pop("torch_dtype", kwargs.pop("dtype", "float32"))
        config = _read_config(files, {key: value for key, value in kwargs.items() if key not in _INERT})
        generation = _read_generation_config(files, config)
        saved_dtype = _dtype_name(config.dtype if dtype == "auto" else dtype)
        padding_idx = None if config.model_type == "gpt2" else config.pad_token_id
        return cls(files, config, generation, saved_dtype, padding_idx)

    @classmethod
    def _of_adapter(cls, files: Files, kwargs: dict[str, Any]) -> Self:
        path = files.require("adapter_config.json", "give the folder that PEFT saved")
        lora = Lora.read(read_json(path), has_weights=True)
        if not lora.base_model_name_or_path:
            raise BurnishError(f"{path} names no base model: set its base_model_name_or_path.")
        access = {key: value for key, value in files.options.items() if key not in ("revision", "subfolder")}
        base = Files(lora.base_model_name_or_path, access | {"revision": lora.revision})
        if base.find("adapter_config.json"):
            raise BurnishError(f"The base model that {path} names is an adapter: name a whole model there.")
        source = cls._of_name(base.name, {**kwargs, **base.options})
        return dataclasses.replace(source, lora=lora, adapter_files=files)

    @property
    def name(self) -> str:
        return (self.adapter_files or self.files).name

    @property
    def is_classifier(self) -> bool:
        kinds = [type(modules.base_of(self.module)).__name__] if self.module else self.config.architectures
        adapts_scores = self.lora is not None and self.lora.task_type == "SEQ_CLS"
        return adapts_scores or any(kind.endswith("ForSequenceClassification") for kind in kinds or ())

    def weights(self) -> Tensors:
        return self.files.weights() if self.module is None else modules.base_tensors(self.module)

    def adapter(self) -> Tensors | None:
        if self.adapter_files:
            return [str(self.adapter_files.require("adapter_model.safetensors", "save it again with PEFT"))]
        return modules.adapter_tensors(self.module) if self.module and self.lora else None

    def copied(self) -> Self:
        """With configs of its own, for a second model made from the same weights."""
        configs = {name: copy.deepcopy(getattr(self, name)) for name in ("config", "generation_config")}
        return dataclasses.replace(self, **configs)


def config_json(config: PreTrainedConfig, **more: Any) -> str:
    return json.dumps(config.to_dict() | more, default=str)


def is_supported(config: PreTrainedConfig) -> bool:
    """Whether the engine implements this architecture, with these values."""
    try:
        _engine.check_config(config_json(config))
    except _engine.Error:
        return False
    return True


def _read_config(files: Files, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    path = files.require("config.json", "give the folder that save_pretrained wrote")
    values = read_json(path)
    if values.get("model_type") not in CONFIG_MAPPING:
        raise BurnishError(f"{path} has model_type {values.get('model_type')!r}, which is not supported.")
    kind = CONFIG_MAPPING[values["model_type"]]
    config: PreTrainedConfig
    try:
        config, unknown = kind.from_dict(values, return_unused_kwargs=True, **overrides)
    except Exception as error:  # transformers' checks of a config share no narrower type
        raise BurnishError(f"{path} is not a valid config: {error}") from error
    if unknown:
        raise BurnishError(f"model_init_kwargs has options that this model lacks: {', '.join(unknown)}.")
    config.name_or_path = files.name
    _engine.check_config(config_json(config))
    return config


def _read_generation_config(files: Files, config: PreTrainedConfig) -> GenerationConfig:
    path = files.find("generation_config.json")
    return GenerationConfig.from_dict(read_json(path)) if path else GenerationConfig.from_model_config(config)


def _dtype_name(dtype: torch.dtype | str | None) -> str:
    name = str(dtype or "float32").removeprefix("torch.")
    if name not in _DTYPES:
        raise BurnishError(f"The dtype {name} is not supported: use one of {', '.join(_DTYPES)}.")
    return name
