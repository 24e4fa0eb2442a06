"""Renders a chat so that each message's text appears exactly once, and finds the assistant's turns in it.

A template may drop the reasoning of earlier answers, and their text next to tool calls, since it also does so
when the model is served. Any other dropped text is restored, or the row is refused.
"""

import json
import re
from typing import TypeAlias

from burnish.data.messages import IMAGE, Message, reasoning_of, text_of, with_text
from burnish.data.rows import RowError
from burnish.data.template import (
    BLOCK_END,
    BLOCK_START,
    PLACEHOLDER,
    ChatTemplate,
    Options,
    placeholder,
    with_json_arguments,
)
from burnish.data.tokens import Span, common_prefix_length

# This is a chat's text, and the character range of each of the assistant's turns in it.
Rendered: TypeAlias = tuple[str, list[Span]]

ANCHOR = placeholder("anchor")
THINK_TAG = re.compile(r"</?think>")
EMPTY_THINK_BLOCK = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")
BLOCK_MARKER = re.compile(f"{BLOCK_START}|{BLOCK_END}")
# Each turn is rendered after at most this many earlier ones, so that the time is linear in a chat's length.
CONTEXT_TURNS = 3
ADVICE = "Set chat_template_path to a template that writes it, or remove it from the row."


class LostTextError(RowError):
    """The chat template leaves out or repeats part of a row."""


def render_chat(
    template: ChatTemplate, messages: list[Message], options: Options, is_prompt: bool
) -> Rendered:
    """Renders the chat in one call.

    The turns are found only if `options` has the source with block markers.
    """
    if is_prompt or messages[-1]["role"] != "assistant":
        text = template.render(messages, options, generation_prompt=is_prompt)
    else:
        text = _render_answer(template, messages, options)
    parts, spans, length = BLOCK_MARKER.split(text) if "chat_template" in options else [text], [], 0
    for at, part in enumerate(parts):
        if at % 2:
            spans.append((length, length + len(part)))
        length += len(part)
    return "".join(parts), spans


def render_by_turn(
    template: ChatTemplate, messages: list[Message], options: Options, is_prompt: bool
) -> Rendered:
    """Renders one turn at a time, taking an assistant turn to be what the template adds to its prompt.

    Each turn is kept as it renders when it comes last, since that is how the model generates it. Qwen3's
    template, for example, strips the reasoning from earlier turns. The previous turn is rendered as a
    placeholder, the anchor, which shows where the new text begins.
    """
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    is_open = is_prompt or messages[-1]["role"] != "assistant"
    parts: list[str] = []
    spans: list[Span] = []
    length = 0
    for number, turn in enumerate([*turns, *[len(messages)] * is_open]):
        history = _context(template, messages, turns, number) if number else []
        ending = _ending(template, history, options, parts[-1]) if number else ""
        history += messages[turns[number - 1] + 1 if number else 0 : turn]
        if turn == len(messages):
            written = prompt = template.render(history, options, generation_prompt=is_prompt)
        else:
            written = _render_answer(template, [*history, messages[turn]], options, turn == len(messages) - 1)
            prompt = template.render(history, options, generation_prompt=True) if history else ""
        if number:
            written, prompt = _after_anchor(written), _after_anchor(prompt)
            # The text that closed the chat after the previous turn is replaced by what follows that turn
            # here.
            shared = common_prefix_length(ending, written)
            previous = parts.pop()
            parts.append(previous.removesuffix(ending[shared:]))
            length -= len(previous) - len(parts[-1])
            written, prompt = written[shared:], prompt[shared:]
        if turn < len(messages):
            start = _divergence(prompt, written) if history else written.rfind(messages[0]["content"].strip())
            if PLACEHOLDER in prompt[start:]:
                raise _turns_not_found_error()
            end = len(written)
            if written.endswith(template.last_ending):
                is_last = turn == len(messages) - 1
                end += len(template.trained_ending if is_last else template.history_ending)
                end -= len(template.last_ending)
            spans.append((length + start, length + end))
        parts.append(written)
        length += len(written)
    return "".join(parts), spans


def with_placeholders(
    template: ChatTemplate, messages: list[Message]
) -> tuple[list[Message], dict[str, str]]:
    """Returns the chat with a placeholder for each text, and those that must appear exactly once."""
    sample, required = [], {}
    for at, message in enumerate(messages):
        role, calls = message["role"], message.get("tool_calls") or []
        sample.append(with_text(message, placeholder(at) if message["content"].strip() else ""))
        if sample[-1]["content"] and not calls:
            required[placeholder(at)] = f"message {at + 1}, whose role is {role!r}"
        if calls:
            names = [placeholder(f"{at}call{number}") for number in range(len(calls))]
            sample[-1]["tool_calls"] = [
                _call_with(template, *pair) for pair in zip(calls, names, strict=True)
            ]
            required |= {
                name: f"tool call {place + 1} of message {at + 1}" for place, name in enumerate(names)
            }
    return sample, required


def require_once(text: str, required: dict[str, str]) -> None:
    counts = dict.fromkeys(required, 0)
    for name in re.findall(f"{PLACEHOLDER}[0-9a-y]+z", text):
        counts[name] = counts.get(name, 0) + 1
    for name, what in required.items():
        if counts[name] != 1:
            verb = "repeats" if counts[name] else "leaves out"
            raise LostTextError(f"is a chat, but the chat template {verb} {what}. {ADVICE}")


def require_other_messages(template: ChatTemplate, messages: list[Message], text: str) -> None:
    """Checks that the template has not dropped part of a message other than the assistant's."""
    position = 0
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            continue
        found = text.find(message["content"].strip(), position)
        position = max(found, position)
        if found < 0 and not _has_words(template, text, message["content"]):
            raise LostTextError(
                f"is a chat, but the chat template cuts the text of message {at + 1}. {ADVICE}"
            )


def _render_answer(
    template: ChatTemplate, messages: list[Message], options: Options, strict: bool = True
) -> str:
    """Renders a chat that ends in an answer, and restores any part of the answer that the template drops.

    If that is not possible, it raises only when `strict`.
    """
    text, answer = template.render(messages, options), messages[-1]
    content, reasoning = text_of(answer), reasoning_of(answer)
    tail = BLOCK_MARKER.sub("", text[-len(content) - len(template.last_ending) - 100 :])
    if not reasoning and tail.removesuffix(template.last_ending).rstrip().endswith(content.strip()):
        return text
    frame = template.render([*messages[:-1], with_text(answer, placeholder("answer"))], options)
    before, found, after = frame.partition(placeholder("answer"))
    written = text[_divergence(before, text) :]
    has_reasoning = _has_words(template, written, reasoning)
    if has_reasoning and _has_words(template, written, content):
        return text
    if not found or not (has_reasoning or "</think>" in template.source):
        if strict:
            what = "text" if has_reasoning else "reasoning"
            raise LostTextError(
                f"is a chat, but the chat template leaves out the {what} of its last answer. {ADVICE}"
            )
        return text
    # The template strips the reasoning from every answer, as DeepSeek-R1's does, but the model still
    # generates it.
    if reasoning:
        content = f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"
    if "</think>" not in content:
        return before + content + after
    if "<think>" not in content:
        prompt = template.render(messages[:-1], options, generation_prompt=True)
        opener = prompt[prompt.rfind("<think>") :] if prompt.rstrip().endswith("<think>") else ""
        content = opener + content
    return without_empty_thinking(before) + content + after


def without_empty_thinking(text: str) -> str:
    return text[:-40] + EMPTY_THINK_BLOCK.sub("", text[-40:])


def _has_words(template: ChatTemplate, text: str, content: str) -> bool:
    """Whether `text` has the words of `content` in order, perhaps quoted as JSON.

    It ignores images, think tags, and any switch such as /no_think that the template's source names in
    quotes.
    """
    words = THINK_TAG.sub(" ", content).replace(IMAGE, " ").split()
    for escape in (
        str,
        lambda word: json.dumps(word, ensure_ascii=False)[1:-1],
        lambda word: json.dumps(word)[1:-1],
    ):
        position = 0
        for word in words:
            found = text.find(escape(word), position)
            if found >= 0:
                position = found + len(escape(word))
            elif word.isalnum() or not re.search(f"['\"]{re.escape(word)}['\"]", template.source):
                break
        else:
            return True
    return False


def _divergence(first: str, second: str) -> int:
    """Returns where two renderings first differ, or the start of the special token in which they do."""
    shared = common_prefix_length(first, second)
    if shared == len(first):
        return shared
    inside = re.search(r"<[^<>\s]*\Z", first[max(shared - 40, 0) : shared])
    return shared - len(inside[0]) if inside else shared


def _context(template: ChatTemplate, messages: list[Message], turns: list[int], number: int) -> list[Message]:
    """Returns the chat's start and its latest turns before turn `number`, with the anchor in the last."""
    first = turns[0 if template.numbers_turns else max(number - CONTEXT_TURNS, 0)]
    previous = messages[turns[number - 1]]
    if calls := previous.get("tool_calls"):
        anchored = with_text(previous, "") | {
            "tool_calls": [*calls[:-1], _call_with(template, calls[-1], ANCHOR)]
        }
    else:
        anchored = with_text(previous, ANCHOR)
    return [*messages[: turns[0]], *messages[first : turns[number - 1]], anchored]


def _ending(template: ChatTemplate, context: list[Message], options: Options, written: str) -> str:
    """Returns the template's text after the placeholder, when that message ends the chat."""
    if not context[-1].get("tool_calls") and written.endswith(template.last_ending):
        return template.last_ending
    return _after_anchor(template.render(context, options))


def _call_with(template: ChatTemplate, call: Message, value: str) -> Message:
    call = call | {"function": call["function"] | {"arguments": {"a": value}}}
    return with_json_arguments(call) if template.argument_form is str else call


def _after_anchor(text: str) -> str:
    _, found, rest = text.partition(ANCHOR)
    if not found:
        raise _turns_not_found_error()
    return rest


def _turns_not_found_error() -> RowError:
    return RowError(
        "has assistant turns that cannot be found, because the chat template rewrites earlier ones. "
        "Put {% generation %} blocks in the template, or turn off assistant_only_loss."
    )
