"""Writes folders that transformers or PEFT can load, including transformers 4, which many servers use."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, cast

import safetensors.torch
import torch

from burnish.errors import BurnishError
from burnish.models.config import with_older_rope_keys
from burnish.models.engine_model import EngineModel
from burnish.models.files import read_json
from burnish.models.modules import reads_images
from burnish.models.tokens import tokenizer_of
from burnish.ranks.collectives import single_process
from burnish.runs.contents import VALUE_HEAD

Dtype = Literal["float32", "bfloat16", "float16"]
SHARD_BYTES = 5 * 10**9
# transformers 4 loads these classes unchanged from tokenizer.json. It lacks the others, or rebuilds them with
# its own defaults.
_SAME_IN_BOTH = ("GPT2Tokenizer", "Qwen2Tokenizer")


def save_models(
    models: Mapping[str, EngineModel],
    tokenizer: Any,
    folder: Path,
    staging: Callable[[], AbstractContextManager[Path]],
    *,
    merged: bool,
) -> None:
    """Writes each model in the subfolder that its key names. Unless `merged`, LoRA saves only the adapter.

    `staging` yields an empty folder, and moves its files into `folder` if the block succeeds. If a model is
    sharded or pipelined, all ranks must call this. Otherwise the main process saves without the others.
    """
    mesh = models[""].load_options.mesh
    is_distributed = any(model.engine.is_distributed for model in models.values())
    if mesh and not mesh.ranks.is_main_process and not is_distributed:
        return
    ranks, operation = mesh.ranks if mesh and is_distributed else single_process(), "saving the model"
    writers = {name: model.gather_for_saving(merged=merged) for name, model in models.items()}
    with _explain_save_errors(folder), ExitStack() as held:

        def stage() -> str:
            with _explain_save_errors(folder):
                staged = held.enter_context(staging())
                for name, model in models.items():
                    (staged / name).mkdir(exist_ok=True)
                    if write := writers[name]:
                        write(staged / name)
                    else:
                        write_configs(model, staged / name, cast(Dtype, model.source.dtype), merged=merged)
                    save_tokenizer(tokenizer, staged / name)
            return str(staged)

        def finish() -> None:
            with _explain_save_errors(folder):
                if value_head:
                    (staged / VALUE_HEAD).parent.mkdir()
                    (staged / VALUE_HEAD).write_bytes(safetensors.torch.save(value_head))
                held.close()

        staged = Path(ranks.run_on_main(operation, stage))
        for name, model in models.items():
            if not writers[name] and (model.engine.is_distributed or ranks.is_main_process):
                _save_weights(model, staged / name, merged=merged)
        policy = models[""].engine
        names = sorted(name for name in policy.shapes() if name.startswith("value_head."))
        value_head = {name: policy.gather(name).to("cpu", torch.float32, copy=True) for name in names}
        ranks.run_on_main(operation, finish)


def _save_weights(model: EngineModel, folder: Path, *, merged: bool) -> None:
    if model.lora is not None and not merged:
        model.engine.save_adapter(str(folder))
    else:
        model.engine.save(str(folder), cast(Dtype, model.source.dtype), SHARD_BYTES)


@contextmanager
def _explain_save_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BurnishError(
            f"The model cannot be saved in {folder} ({error}): choose another folder."
        ) from error


def write_configs(model: EngineModel, folder: Path, dtype: Dtype, *, merged: bool = False) -> None:
    """Writes the config files that a model's or an adapter's weights need."""
    if not model.is_classifier:
        # `save_pretrained` would refuse sampling values together with do_sample=False, which many hub models
        # have.
        model.source.generation_config.to_json_file(folder / "generation_config.json")
    if model.lora is not None and not merged:
        settings = model.lora.peft_settings(model.config.model_type) | {"inference_mode": True}
        (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        return
    config = copy.deepcopy(model.config)
    for key in (
        "transformers_weights",
        "auto_map",
        "quantization_config",
    ):  # These describe files that are not saved.
        vars(config).pop(key, None)
    for each in (config, *(getattr(config, key) for key in config.sub_configs)):
        each.dtype = getattr(torch, dtype)
    config.architectures = [_architecture(config, model.is_classifier)]
    if not model.is_classifier:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = model.engine.tied
    save_config(config, folder)


def _architecture(config: Any, is_classifier: bool) -> str:
    from transformers.models.auto import modeling_auto as auto

    if is_classifier:
        names = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    elif reads_images(config):
        names = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    else:
        names = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return str(names[config.model_type])


def save_config(config: Any, folder: Path) -> None:
    config.save_pretrained(folder)
    _write(folder / "config.json", with_older_rope_keys(read_json(folder / "config.json")))


def save_tokenizer(processing_class: Any, folder: Path) -> None:
    processing_class.save_pretrained(folder)
    tokenizer = tokenizer_of(processing_class)
    for path in folder.glob("tokenizer_config.json"):
        _write(path, _for_both_versions(read_json(path), tokenizer))


def _for_both_versions(values: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    if isinstance(values.get("extra_special_tokens"), list):  # transformers 4 expects a dictionary here.
        values["additional_special_tokens"] = values.pop("extra_special_tokens")
    # A processor may need its tokenizer's own class.
    has_own_code = "auto_map" in values or "processor_class" in values
    if tokenizer.is_fast and not has_own_code and values["tokenizer_class"] not in _SAME_IN_BOTH:
        values["tokenizer_class"] = "PreTrainedTokenizerFast"
        values |= {name: getattr(tokenizer, name) for name in ("model_input_names", "padding_side")}
    return values


def _write(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
