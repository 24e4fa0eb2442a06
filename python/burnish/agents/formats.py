"""Works out how a chat template writes tool calls, as a `response_template` for transformers' parser.

Each known format is tried on a call that the template has rendered, so the template's own text may vary.
"""

import re
from collections.abc import Iterator
from typing import Any

Field = dict[str, Any]

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE = {"type": "function", "function": "{content}"}


def _json_arguments(opening: str, closing: str, **dialect: Any) -> Field:
    parser = {"content": "json", "content_args": dialect}
    return {"open_pattern": opening, "close_pattern": closing, "transform": _NAMED, **parser}


def _tagged_arguments(opening: str, closing: str, argument: str) -> Field:
    """The values are text, which the parser converts to the types in the tool's schema."""
    parser = {"content": "xml-inline", "content_args": {"tag_pattern": argument}}
    return {"open_pattern": opening, "close_pattern": closing, "transform": _NAMED, **parser}


def call_formats(reply: str, turn_end: str) -> Iterator[Field]:
    """Yields candidates for the `tool_calls` field. `reply` is a rendered call, and `turn_end` a pattern."""
    # Qwen 2.5 and 3, Hermes, Granite and SmolLM3: one JSON object between tags, whatever those are.
    if tags := re.search(r"(<[^<>]+>)\s*\{.*\}\s*(<[^<>]+>)", reply, re.DOTALL):
        opening, closing = rf"\n?{re.escape(tags[1])}", rf"{re.escape(tags[2])}\s*"
        yield {"open_pattern": opening, "close_pattern": closing, "content": "json", "transform": _WHOLE}
    # Qwen 3.5, Qwen Coder and Nemotron 3.
    yield _tagged_arguments(
        r"<tool_call>\s*<function=(?P<name>[^>]+)>",
        r"</tool_call>\s*",
        r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    )
    # GLM.
    yield _tagged_arguments(
        r"<tool_call>(?P<name>[\w.-]+)",
        r"</tool_call>\s*",
        r"<arg_key>(?P<key>.+?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    )
    # Llama 3.
    yield _json_arguments(r'\{\s*"name":\s*"(?P<name>[^"]+)",\s*"parameters":', rf"\}}\s*(?:{turn_end}|$)")
    # Mistral.
    yield _json_arguments(r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]", rf"(?=\[TOOL_CALLS\])|{turn_end}")
    # gpt-oss, which may name the function before or after the channel.
    yield _json_arguments(r"to=functions\.(?P<name>[\w.-]+).*?<\|message\|>", r"<\|call\|>")
    # DeepSeek-V3 has a type and a code fence, which V3.1 has not.
    yield _json_arguments(
        r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?"
        r"(?P<name>[\w.-]+)(?:<｜tool▁sep｜>|\n```json)",
        r"(?:```)?<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?",
    )
    # Gemma 4.
    yield _json_arguments(
        r"<\|tool_call>call:(?P<name>[\w.-]+)",
        r"<tool_call\|>",
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    )
    # LFM2: a list of Python calls.
    yield {
        "open": "<|tool_call_start|>",
        "close": "<|tool_call_end|>",
        "repeats": False,
        "content": "python-call-list",
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        "transform_each": True,
    }


def response_template(calls: Field, turn_end: str) -> dict[str, Any]:
    """The template for a reply alone. Its prefix must be only what the chat template has begun of it."""
    reasoning: Field = {"open": "<think>", "close_pattern": r"</think>\s*"}
    content: Field = {"close_pattern": rf"(?:{turn_end})\s*"}
    if calls.get("close_pattern") == r"<\|call\|>":  # gpt-oss has a channel for each.
        reasoning = {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"}
        content["open"] = "<|channel|>final<|message|>"
    elif calls.get("close_pattern") == r"<tool_call\|>":  # Gemma 4.
        reasoning = {"open": "<|channel>thought\n", "close": "<channel|>"}
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": "\0",  # It is required, and never found.
        "fields": {
            "reasoning_content": reasoning,
            "tool_calls": {"repeats": True} | calls,
            "content": content,
        },
    }
