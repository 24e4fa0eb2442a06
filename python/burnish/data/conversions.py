"""TRL's helpers that convert a row or a dataset from one shape to another. The trainers need none of them."""

from collections.abc import Mapping
from typing import Any

from burnish.data.tokens import common_prefix_length
from burnish.errors import BurnishError

Row = dict[str, Any]
_ANSWERS = ("completion", "chosen", "rejected")
_CONTENT = ("messages", "prompt", *_ANSWERS)


def _starts_with_keys(value: Any, *keys: str) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], Mapping)
        and value[0].keys() >= {*keys}
    )


def is_conversational(example: Row) -> bool:
    return any(_starts_with_keys(example.get(name), "role") for name in _CONTENT)


def is_conversational_from_value(example: Row) -> bool:
    return _starts_with_keys(example.get("conversations"), "from", "value")


def maybe_convert_to_chatml(example: Row) -> Row:
    """Renames ShareGPT's `conversations`, `from` and `value`."""
    keys = {"from": "role", "value": "content"}
    converted = dict(example)
    for name in (*_CONTENT, "conversations"):
        if _starts_with_keys(example.get(name)):
            converted[name] = [{keys.get(key, key): each[key] for key in each} for each in example[name]]
    if "conversations" in converted:
        converted["messages"] = converted.pop("conversations")
    return converted


def apply_chat_template(
    example: Row,
    processing_class: Any = None,
    tools: Any = None,
    *,
    tokenizer: Any = None,
    **template_kwargs: Any,
) -> Row:
    """Turns chats into texts. `messages` becomes `text`, and an answer holds what follows its prompt.

    `tokenizer` is the older name of `processing_class`.
    """
    if (processing_class is None) == (tokenizer is None):
        raise BurnishError("apply_chat_template needs one tokenizer, as processing_class.")
    processing_class = tokenizer if processing_class is None else processing_class
    options = {"tools": tools or None, "tokenize": False} | (example.get("chat_template_kwargs") or {})

    def render(messages: list[Any], **more: Any) -> str:
        return str(processing_class.apply_chat_template(messages, **options | template_kwargs | more))

    if (present := [name for name in _CONTENT if name in example]) == ["messages"]:
        return {"text": render(example["messages"])}
    if not present or "messages" in present:
        raise BurnishError(
            f"A row needs `messages` alone, or a prompt or answers, but has {', '.join(example)}."
        )
    chat = example.get("prompt") or []
    texts = {name: render(chat + example[name]) for name in _ANSWERS if name in example}
    if chat:
        is_open = chat[-1]["role"] == "assistant"
        prompt = render(chat, add_generation_prompt=not is_open, continue_final_message=is_open)
        for text in texts.values():
            prompt = prompt[: common_prefix_length(prompt, text)]
        texts = {"prompt": prompt} | {name: text[len(prompt) :] for name, text in texts.items()}
    return texts | {name: example[name] for name in example.keys() & {"label"}}


def maybe_apply_chat_template(
    example: Row, processing_class: Any = None, tools: Any = None, **template_kwargs: Any
) -> Row:
    if not is_conversational(example):
        return example
    return apply_chat_template(example, processing_class, tools, **template_kwargs)


def extract_prompt(example: Row) -> Row:
    """Moves the start that `chosen` and `rejected` share into `prompt`. A space stays with the answers."""
    chosen, rejected = example["chosen"], example["rejected"]
    length = common_prefix_length(chosen[:-1], rejected[:-1])
    length -= chosen[:length][-1:] == " "
    return {"prompt": chosen[:length], "chosen": chosen[length:], "rejected": rejected[length:]}


def maybe_extract_prompt(example: Row) -> Row:
    is_pair = "chosen" in example and "rejected" in example
    if not is_pair or isinstance(example.get("prompt"), type(example["chosen"])):
        return example
    return extract_prompt(example)


def unpair_preference_dataset(dataset: Any, **map_kwargs: Any) -> Any:
    """Makes two rows of each pair, with `completion` and `label` in place of `chosen` and `rejected`."""

    def unpair(columns: Row) -> Row:
        chosen, rejected = columns["chosen"], columns["rejected"]
        others = {name: values * 2 for name, values in columns.items() if name not in ("chosen", "rejected")}
        return others | {
            "completion": chosen + rejected,
            "label": [True] * len(chosen) + [False] * len(rejected),
        }

    return dataset.map(unpair, batched=True, remove_columns=_columns(dataset), **map_kwargs)


def maybe_unpair_preference_dataset(dataset: Any, **map_kwargs: Any) -> Any:
    is_paired = {"chosen", "rejected"} <= {*_columns(dataset)}
    return unpair_preference_dataset(dataset, **map_kwargs) if is_paired else dataset


def _columns(dataset: Any) -> list[str]:
    split = next(iter(dataset.values())) if isinstance(dataset, Mapping) else dataset
    return list(split.column_names or next(iter(split)))
