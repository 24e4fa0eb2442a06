"""Loads a module with transformers, and gives it its adapter and any new tokens."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from burnish.errors import BurnishError
from burnish.models import modules
from burnish.models.files import ModelFiles
from burnish.models.lora import LoraSettings
from burnish.models.source import ModelSource
from burnish.notices import notice

_NAMES_SHOWN = 4


def load_module(source: ModelSource, *, scores: bool, bf16: bool, files: ModelFiles | None = None) -> Any:
    """Loads the source's base model, or the one with its config that is in `files`."""
    files, config = files or source.files, copy.deepcopy(source.config)
    # The engine copies the weights, so they are loaded in a dtype that loses nothing and costs least.
    dtype = torch.bfloat16 if bf16 and config.dtype == torch.bfloat16 else torch.float32
    files.weights()  # This fetches them, and refuses pickled weights and shards outside the folder.
    text_config = config.get_text_config()
    pad_token, text_config.pad_token_id = getattr(text_config, "pad_token_id", None), source.padding_idx
    with _explained(f"transformers cannot load {files.name!r}"):
        module, report = modules.auto_class(config, classifier=scores).from_pretrained(
            files.name,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
            **{**files.options, "force_download": False},
        )
    module.config.get_text_config().pad_token_id = pad_token
    has_new_head = scores and not modules.names_classifier(source.config.architectures)
    body = f"{module.base_model_prefix}."
    missing = [name for name in report["missing_keys"] if not has_new_head or name.startswith(body)]
    if missing := [name for name in missing if not (has_new_head and ".pooler." in name)]:
        raise BurnishError(
            f"The weights of {files.name!r} have no {_listed(missing)}, which would be random."
        )
    if unused := [name for name in report["unexpected_keys"] if not (scores and name.startswith("lm_head."))]:
        notice(f"{files.name!r} has weights that {type(module).__name__} does not use: {_listed(unused)}")
    return module


def grow_vocabulary(module: Any, tokens: int) -> None:
    """New rows start at the mean of the old ones, as on the native path."""
    base = modules.base_of(module)
    if (rows := len(base.get_input_embeddings().weight)) >= tokens:
        return
    with _explained(f"{type(base).__name__} cannot grow to the tokenizer's {tokens:,} tokens"):
        base.resize_token_embeddings(tokens, mean_resizing=False)
    for table in filter(None, (base.get_input_embeddings(), base.get_output_embeddings())):
        table.weight.data[rows:] = table.weight.data[:rows].float().mean(0)


def table_names(module: Any) -> list[str]:
    """Returns the names of the embedding and of any language head."""
    tables = (module.get_input_embeddings(), module.get_output_embeddings())
    return [name.rpartition(".")[2] for name, each in module.named_modules() if each in tables]


def with_adapter(module: Any, source: ModelSource, lora: LoraSettings) -> Any:
    """Adds a new adapter, or the one in the source's files."""
    peft = modules.import_peft()
    with _explained("PEFT cannot add the adapter"):
        config = lora.to_peft(peft)
        if (files := source.adapter_files) is None:
            return peft.get_peft_model(module, config)
        folder = files.require("adapter_model.safetensors", "save it again with PEFT").parent
        # PEFT saves a learnt prompt without the encoder that made it, so from here on the prompt itself
        # trains.
        config.inference_mode = config.is_prompt_learning
        adapted = peft.get_peft_model(module, config)
        report = adapted.load_adapter(
            str(folder), "default", is_trainable=not config.inference_mode, torch_device="cpu"
        )
        if config.is_prompt_learning:
            adapted.prompt_encoder.requires_grad_(True)
    if wrong := [*report.missing_keys, *report.unexpected_keys]:
        raise BurnishError(
            f"The adapter {source.name!r} is for another base model: see its {_listed(wrong)}."
        )
    return adapted


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Also keeps the libraries' own reports off the screen, since ours say the same."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            yield
    except BurnishError:
        raise
    except Exception as error:  # These libraries raise many unrelated types.
        raise BurnishError(f"{what}: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
