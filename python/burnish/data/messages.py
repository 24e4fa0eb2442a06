"""Reads a cell as text or as chat messages, in the spellings of TRL, OpenAI and ShareGPT."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from burnish.data.cells import as_text
from burnish.data.rows import Row, RowError, cell, required_cell
from burnish.data.tools import from_json, function_of, read_calls, read_tools

Message: TypeAlias = dict[str, Any]
Content: TypeAlias = str | list[Message]

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
CHAT_COLUMNS = ("messages", "conversations")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# OpenAI's, axolotl's and verl's names for whether a message is trained on. All become `weight`.
WEIGHT_KEYS = ("weight", "train", "training", "loss_mask", "loss")
UNSUPPORTED_KEYS = ("train_detail", "training_detail", "image", "images", "audio", "video")


def read_content(row: Row, name: str, *, tool_calls: bool = True) -> Content:
    """`tool_calls` is whether the chat template writes them. If not, ShareGPT's function calls stay text."""
    value = as_text(required_cell(row, name))
    if name in CHAT_COLUMNS:
        value = from_json(value, name)
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):  # ShareGPT's `chosen` and `rejected` are single messages.
        value = [value]
    if not isinstance(value, list | tuple):
        raise RowError(f"has {value!r:.60} in `{name}`, which is not text or a list of messages.")
    if not value:
        raise RowError(f"has no messages in `{name}`. Fill it in or remove the row.")
    # Messages that came through Arrow all have the same keys. A null in any others is the author's own.
    null_filled = len({frozenset(message) for message in value if isinstance(message, Mapping)}) == 1
    return [_read_message(message, name, tool_calls, null_filled) for message in value]


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def reasoning_of(message: Message) -> str:
    return next((str(message[key]) for key in REASONING_KEYS if message.get(key)), "")


def with_text(message: Message, text: str) -> Message:
    """The message with this text, and with no separate reasoning."""
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": text}


def doubts(content: Content, name: str) -> Iterator[str]:
    """What can be trained on, but is unlikely to be meant."""
    if isinstance(content, str):
        if not content.strip():
            yield f"`{name}` is empty."
        return
    for message in content:
        if message["role"] not in KNOWN_ROLES:
            yield f"a message in `{name}` has a role other than system, user, assistant and tool."
        elif message["role"] != "system" and not (text_of(message) or message.get("tool_calls")):
            yield f"a message in `{name}` is empty."


def with_context(row: Row, content: Content) -> Content:
    """A prompt or a whole chat, preceded by the row's `system` and `history` as in LLaMA-Factory.

    What `content` already includes is not added again. Plain text has no place for them, or for `tools`.
    """
    system, history, tools = as_text(cell(row, "system")), cell(row, "history"), cell(row, "tools")
    if not (system or history or tools):
        return content
    system = system if isinstance(system, str) else ""
    pairs = history if isinstance(history, list) and all(map(_is_text_pair, history)) else []
    earlier = [text for pair in pairs for text in pair]
    if isinstance(content, str):
        names = [str(function_of(tool).get("name", "")) for tool in read_tools(tools)]
        for column, texts in {"system": [system], "history": earlier, "tools": names}.items():
            if not all(text.strip() in content for text in texts):
                raise RowError(
                    f"has `{column}` beside plain text, which has no place for it. "
                    "Give the text as a list of messages, or remove or rename the column."
                )
        return content
    start = int(content[0]["role"] in ("system", "developer"))
    if system.strip() in text_of(content[0]):
        first = content[:start]
    elif start:
        raise RowError("has a `system` column that differs from its system message. Remove one of them.")
    else:
        first = [{"role": "system", "content": system}]
    whole = "".join(map(text_of, content)) if earlier else ""
    if all(text in whole for text in earlier):
        earlier = []
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(earlier)]
    return first + turns + content[start:]


def template_options(row: Row) -> dict[str, Any]:
    """What a row hands to the chat template. `enable_thinking` is a column in verl's files."""
    given = from_json(cell(row, "chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(given, Mapping):
        raise RowError(f"needs a dict in `chat_template_kwargs`, but has {given!r:.60}.")
    thinking = cell(row, "enable_thinking")
    if isinstance(thinking, str):  # from a CSV file
        thinking = from_json(thinking.lower(), "enable_thinking")
    options = {"tools": cell(row, "tools") or None, "enable_thinking": thinking}
    return {name: value for each in (options, given) for name, value in each.items() if value is not None}


def continues(prompt: Content, answer: Content) -> bool:
    """Whether the answer goes on from one that the prompt has started."""
    return isinstance(answer, list) and ends_in_answer(prompt) and answer[0]["role"] == "assistant"


def ends_in_answer(prompt: Content) -> bool:
    return isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")


def joined(prompt: Content, answer: Content) -> Content:
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer
    if isinstance(prompt, str) or isinstance(answer, str):
        raise RowError(
            "mixes plain text with lists of messages. Write its prompt and answers in the same form."
        )
    if not continues(prompt, answer):
        return prompt + answer
    merged = prompt[-1] | answer[0] | {"content": text_of(prompt[-1]) + text_of(answer[0])}
    return [*prompt[:-1], merged, *answer[1:]]


def split_repeat(prompt: list[Message], answer: list[Message]) -> tuple[list[Message], list[Message]]:
    """The prompt and the answer, with any messages of the prompt that the answer repeats only in the prompt.

    Either may have a system message that the other lacks.
    """
    own, other = (int(each[0]["role"] in ("system", "developer")) for each in (prompt, answer))
    end = other + len(prompt) - own
    if len(answer) <= end or len(prompt) == own:
        return prompt, answer
    repeated = _outline(answer[other:end])
    if repeated == _outline(prompt[own:]):
        if own and other and _outline(prompt[:1]) != _outline(answer[:1]):
            raise RowError("has one system message in its prompt and another in its answer. Remove one.")
        return (prompt[:own] or answer[:other]) + prompt[own:], answer[end:]
    return prompt, answer


def _outline(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], text_of(message).strip()) for message in messages]


def _is_text_pair(value: Any) -> bool:
    return (
        isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) for text in value)
    )


def _read_message(given: Any, name: str, tool_calls: bool, null_filled: bool) -> Message:
    fields = given.items() if isinstance(given, Mapping) else ()
    message = {str(key).lower(): value for key, value in fields if value is not None}
    for old, new in (("from", "role"), ("value", "content")):
        if old in message:
            message[new] = message.pop(old)
    if len(message) > 2 or "content" not in message:
        _read_other_keys(message, name, null_filled)
    if not isinstance(message.get("content"), str):
        message["content"] = as_text(message.get("content"))
    if not isinstance(message.get("role"), str) or not _is_text(message["content"]):
        raise RowError(
            f"has {given!r:.80} in `{name}`. Each message needs a `role`, and text as its `content`."
        )
    role = message["role"].strip().lower()
    message["role"] = SHAREGPT_ROLES.get(role, role)
    if role == "function_call" and tool_calls:
        calls = read_calls(from_json(text_of(message), "function_call"), null_filled=False)
        message.update(content="", tool_calls=calls)
    return message


def _read_other_keys(message: Message, name: str, null_filled: bool) -> None:
    for key, value in message.items():
        if hasattr(value, "tolist"):  # pandas reads nested lists as arrays.
            message[key] = value.tolist()
    if key := next((key for key in UNSUPPORTED_KEYS if message.get(key)), ""):
        raise RowError(f"has a message with `{key}` in `{name}`, which Burnish cannot use. Remove the key.")
    given = [message.pop(key) for key in ("tool_calls", "function_call") if key in message]
    if calls := next((read_calls(each, null_filled=null_filled) for each in given if each), None):
        message["tool_calls"] = calls
    if calls or reasoning_of(message):
        message.setdefault("content", "")
    weights = [message.pop(key) for key in WEIGHT_KEYS if key in message]
    if any(weight not in (0, 1) for weight in weights):
        raise RowError(f"has a message in `{name}` whose weight is {weights[0]!r:.40}. It must be 0 or 1.")
    if weights:
        message["weight"] = int(all(weights))


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(
            isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
            for part in content
        )
    return isinstance(content, str)
