"""Renders messages with one chat template, and learns its conventions by rendering sample chats."""

import json
import re
import string
from collections.abc import Mapping
from datetime import datetime
from functools import cache, cached_property
from typing import Any, TypeAlias

from jinja2 import TemplateError

from burnish.data.messages import REASONING_KEYS, Message, is_system, parsed, parts_of, text_of
from burnish.data.rows import RowError
from burnish.data.tokens import common_prefix_length
from burnish.data.tools import Tool, function_of, without_nulls

Options: TypeAlias = Mapping[str, Any]

# This replaces a message's text, to show where a template puts it. Letters and digits survive any quoting.
PLACEHOLDER = "burnish7f3q"
BLOCK_START, BLOCK_END = f"{PLACEHOLDER}start", f"{PLACEHOLDER}end"
# With this option, the messages' texts have markers for images, which become parts of their own.
HAS_IMAGES = f"{PLACEHOLDER}images"
GENERATION_TAG = re.compile(r"\{%(-?)\s*(end)?generation\s*(-?)%\}")
# This matches a special token such as <|im_end|> or [/INST], even if the vocabulary lacks it.
MARKUP = re.compile(r"<[^<>\s]+>|\[/?\w+\]")


def placeholder(name: object) -> str:
    return f"{PLACEHOLDER}{name}z"


def sample_chat(*roles: str) -> list[Message]:
    return [{"role": role, "content": placeholder(at)} for at, role in enumerate(roles)]


class ChatTemplate:
    """A Jinja chat template. `now` is the time that its `strftime_now` returns."""

    def __init__(self, tokenizer: Any, source: str, now: datetime) -> None:
        self._tokenizer = tokenizer
        self.source = source
        self._dated = _with_fixed_time(source, now)
        self._writes_tools = cache(self._probe_tools)
        self._needs_parts = False
        if placeholder(1) not in self._probe(sample_chat("user", "assistant")):
            self._needs_parts = True  # Vision models' templates read only lists of parts.
            self._needs_parts = placeholder(1) in self._probe(sample_chat("user", "assistant"))

    def render(self, messages: list[Message], options: Options, *, generation_prompt: bool = False) -> str:
        return str(self.apply(messages, options, add_generation_prompt=generation_prompt, tokenize=False))

    def apply(self, messages: list[Message], options: Options, **flags: Any) -> Any:
        if options.get(HAS_IMAGES):
            messages = [each | {"content": parts_of(each["content"])} for each in messages]
        elif self._needs_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages, **{"chat_template": self._dated, **options, **flags}
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise RowError(f"was refused by the chat template: {error}") from error

    def adapted(self, messages: list[Message], options: Options) -> tuple[list[Message], dict[str, Any]]:
        """Converts the messages and options to the forms that this template reads."""
        messages = [self._adapted_message(message) for message in messages]
        options = {name: value for name, value in options.items() if name != "chat_template"}
        has_system = is_system(messages[0])
        if (documents := options.pop("documents", None)) and self._reads_documents:
            options["documents"] = without_nulls(parsed(documents, "documents"))
        if tools := options.pop("tools", None):
            is_wrapped = all("function" in tool for tool in tools)
            if self._writes_tools(has_system, is_wrapped):
                options["tools"] = tools
            elif self._writes_tools(has_system, True):
                options["tools"] = [{"type": "function", "function": function_of(tool)} for tool in tools]
            else:
                messages = _with_tools_as_text(messages, tools, has_system)
        if messages[0]["role"] == "system" and self._writes_system_in_last_message:
            messages = _with_system_in_last_question(messages)
        return messages, options

    @cached_property
    def with_block_markers(self) -> str | None:
        """The source changed to print markers around its {% generation %} blocks, or None if it has none.

        transformers' own tracking of these blocks takes time that is quadratic in the number of turns.
        """

        def marker(tag: re.Match[str]) -> str:
            if tag[2]:
                return f"{{%{tag[1]} print '{BLOCK_END}' %}}{{% endwith {tag[3]}%}}"
            return f"{{%{tag[1]} with %}}{{% print '{BLOCK_START}' {tag[3]}%}}"

        source, count = GENERATION_TAG.subn(marker, self._dated)
        return source if count else None

    @cached_property
    def argument_form(self) -> type | None:
        """The type in which the template takes a tool call's arguments, or None if it writes no calls."""
        arguments = {"a": placeholder("argument")}
        for given in (arguments, json.dumps(arguments)):
            call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": given}}
            text = self._probe(
                [*sample_chat("user"), {"role": "assistant", "content": "", "tool_calls": [call]}]
            )
            if arguments["a"] in text and repr(arguments) not in text:
                return type(given)
        return None

    @cached_property
    def start_token(self) -> str:
        """The special token with which the template begins a chat, if any."""
        found = MARKUP.match(self._probe(sample_chat("user")).lstrip())
        return found[0] if found else ""

    @cached_property
    def last_ending(self) -> str:
        """The text that follows the assistant's message when it is the last one."""
        return self._probe(sample_chat("user", "assistant")).partition(placeholder(1))[2]

    @cached_property
    def history_ending(self) -> str:
        """The text that ends the assistant's turn when another message follows."""
        following = self._between[1]
        return self.last_ending if following.startswith(self.last_ending) else self._turn_end(following)

    @cached_property
    def chat_suffix(self) -> str:
        """The part of `last_ending` that closes the chat and not the turn, such as Phi-3's EOS token."""
        if self.history_ending == self.last_ending:
            return ""
        return self.last_ending.removeprefix(self._turn_end(self.last_ending))

    @cached_property
    def trained_ending(self) -> str:
        """The part of `last_ending` that is trained on.

        It includes `chat_suffix` only if that is the EOS token.
        """
        is_eos = self.chat_suffix.strip() == self._tokenizer.eos_token
        return self.last_ending if is_eos else self.last_ending.removesuffix(self.chat_suffix)

    @cached_property
    def end_of_turn_tokens(self) -> list[str]:
        """The added tokens that end the assistant's turn."""
        added = [token for token in self._tokenizer.get_added_vocab() if token.strip()]
        endings = [self.last_ending.removesuffix(self.chat_suffix)]
        thought = dict.fromkeys(REASONING_KEYS, placeholder("thought"))
        question, answer = sample_chat("user", "assistant")
        inside = self._probe([question, answer | thought]).partition(placeholder("thought"))[2]
        # gpt-oss ends an earlier turn with the token that also ends its reasoning.
        if self.history_ending.strip() not in inside.partition(placeholder(1))[0]:
            endings.append(self.history_ending)
        if not self.last_ending.strip() and (header := MARKUP.match(self._between[1].lstrip())):
            endings.append(header[0])  # GLM's turn lasts until the next one begins.
        last = (max((each for each in added if each in text), key=text.rfind, default="") for text in endings)
        return [token for token in dict.fromkeys(last) if token]

    @cached_property
    def numbers_turns(self) -> bool:
        """Whether a turn is written differently further into a chat, as with "Round 3"."""
        return self._between[3] != self._between[5]

    @cached_property
    def _between(self) -> list[str]:
        """The text between each message of a sample chat and the next."""
        text = self._probe(sample_chat(*("user", "assistant") * 4))
        return [text.partition(placeholder(at))[2].partition(PLACEHOLDER)[0] for at in range(8)]

    def _turn_end(self, following: str) -> str:
        """Returns `following` up to the token that ends every turn, or else up to its first special token."""
        shared = following[: common_prefix_length(following, self.last_ending)]
        tokens = MARKUP.findall(shared) or MARKUP.findall(following)
        if not tokens:
            return shared
        end = next((token for token in MARKUP.findall(self._between[0])[:1] if token in tokens), tokens[0])
        rest = following.partition(end)[2].lstrip()
        return following[: len(following) - len(rest)]

    @cached_property
    def _writes_system_in_last_message(self) -> bool:
        """Whether the system message is lost once an answer follows, as with Mistral 7B v0.3's template."""
        chat = sample_chat("system", "user", "assistant")
        whole = self._probe(chat)
        return bool(whole) and placeholder(0) not in whole and placeholder(0) in self._probe(chat[:2])

    @cached_property
    def _reads_documents(self) -> bool:
        chat, documents = sample_chat("user"), [{"title": "A", "text": "B"}]
        return self._probe(chat, documents=documents) != self._probe(chat)

    def _probe_tools(self, has_system: bool, is_wrapped: bool) -> bool:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
        tool = {"name": placeholder("tool"), "description": "A.", "parameters": parameters}
        chat = sample_chat(*["system"] * has_system, "user")
        tools = [{"type": "function", "function": tool} if is_wrapped else tool]
        return placeholder("tool") in self._probe(chat, tools=tools)

    def _probe(self, messages: list[Message], **options: Any) -> str:
        try:
            return self.render(messages, options)
        except RowError:
            return ""

    def _adapted_message(self, message: Message) -> Message:
        if not isinstance(message["content"], str):
            message = message | {"content": text_of(message)}
        if message["role"] == "tool" and "<tool_response>" in self.source:
            # Hermes' data already has the tags that the template would add.
            tagged = re.fullmatch(
                r"<tool_response>(.*)</tool_response>", message["content"].strip(), re.DOTALL
            )
            message = message | {"content": tagged[1].strip()} if tagged else message
        calls = message.get("tool_calls")
        if not calls or self.argument_form is dict:
            return message
        if self.argument_form is str:
            return message | {"tool_calls": list(map(with_json_arguments, calls))}
        lines = [message["content"], *(_as_json(call["function"]) for call in calls)]
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        return plain | {"content": "\n".join(filter(None, lines))}


def with_json_arguments(call: Tool) -> Tool:
    return call | {"function": call["function"] | {"arguments": _as_json(call["function"]["arguments"])}}


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_tools_as_text(messages: list[Message], tools: list[Tool], has_system: bool) -> list[Message]:
    first = messages[0] if has_system else {"role": "system", "content": ""}
    listing = "\n".join(["Tools:", *map(_as_json, tools)])
    return [
        first | {"content": "\n\n".join(filter(None, [first["content"], listing]))},
        *messages[has_system:],
    ]


def _with_system_in_last_question(messages: list[Message]) -> list[Message]:
    system, *rest = messages
    for at in reversed(range(len(rest))):
        if rest[at]["role"] == "user":
            rest[at] = rest[at] | {"content": f"{system['content']}\n\n{rest[at]['content']}"}
            return rest
    return messages


def _with_fixed_time(source: str, now: datetime) -> str:
    """Overrides `strftime_now` with a macro, since transformers cannot pass a function to a template."""
    if "strftime_now" not in source:
        return source
    codes = {*re.findall(r"%[-_^]?[a-zA-Z]", source), *(f"%{letter}" for letter in string.ascii_letters)}
    filters = "".join(f" | replace('{code}', {json.dumps(now.strftime(code))})" for code in sorted(codes))
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{source}"
