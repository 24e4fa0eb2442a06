"""TRL's helpers for models and tokenizers, including older ones that scripts still call."""

import copy
import logging
from itertools import count
from typing import Any

from transformers import TrainerCallback

from burnish.errors import BurnishError
from burnish.models.tokens import set_chat_template

_START, _END = "<|im_start|>", "<|im_end|>"
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)


def setup_chat_format(
    model: Any, tokenizer: Any, format: str = "chatml", resize_to_multiple_of: int | None = None
) -> tuple[Any, Any]:
    """Gives a base model and its tokenizer ChatML's template and tokens."""
    if format != "chatml":
        raise BurnishError(f"setup_chat_format has only chatml, not {format!r}. Use clone_chat_template.")
    if tokenizer.chat_template is not None:
        raise BurnishError("The tokenizer already has a chat template. To replace it, first set it to None.")
    tokenizer.add_special_tokens({"bos_token": _START, "eos_token": _END, "pad_token": _END})
    tokenizer.chat_template = _CHATML
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=resize_to_multiple_of)
    _copy_token_ids(model, tokenizer, "bos_token_id", "eos_token_id", "pad_token_id")
    return model, tokenizer


def clone_chat_template(
    model: Any, tokenizer: Any, source_tokenizer_path: str, resize_to_multiple_of: int | None = 64
) -> tuple[Any, Any, list[int]]:
    """Copies another tokenizer's template, added tokens and EOS. It also returns the new tokens' ids."""
    known = len(tokenizer)
    set_chat_template(tokenizer, source_tokenizer_path)
    rows = model.resize_token_embeddings(
        len(tokenizer), pad_to_multiple_of=resize_to_multiple_of
    ).num_embeddings
    spare = (f"<extra_id_{number}>" for number in count())
    while len(tokenizer) < rows:
        tokenizer.add_tokens(next(spare))
    _copy_token_ids(model, tokenizer, "eos_token_id")
    return model, tokenizer, list(range(known, len(tokenizer)))


def _copy_token_ids(model: Any, tokenizer: Any, *names: str) -> None:
    for config in filter(None, (model.config.get_text_config(), getattr(model, "generation_config", None))):
        for name in names:
            setattr(config, name, getattr(tokenizer, name))


def create_reference_model(
    model: Any, num_shared_layers: int | None = None, pattern: str | None = None
) -> Any:
    """Returns a frozen copy. A trainer that is given no `ref_model` makes its own, in less memory."""
    if num_shared_layers is not None:
        raise BurnishError("num_shared_layers is not supported. Freeze those layers, and give no ref_model.")
    return copy.deepcopy(model).eval().requires_grad_(False)


def init_zero_verbose() -> None:
    """Makes Python's logging show only errors. Burnish's own notices are still shown."""
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    logging.getLogger("burnish").setLevel(logging.WARNING)


class RichProgressCallback(TrainerCallback):
    """Does nothing more, since every trainer already shows its progress with rich."""
