"""Writes Ollama's Modelfile. Its template is in Go's language, and is derived from what Jinja renders."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from burnish.models import ModelSource
from burnish.models.tokens import stop_token_ids
from burnish.notices import notice

_CONTENT = "BurnishContent"
_SYSTEM, _USER, _ASSISTANT = "system", "user", "assistant"


class _Separators(NamedTuple):
    """The text that a chat template puts around the contents of messages whose roles alternate."""

    before_user: str  # This starts a chat that has no system message, and holds any default one.
    before_system: str
    after_system: str
    after_user: str
    after_assistant: str
    after_last_user: str

    def around(self, turns: int, *, has_system: bool) -> list[str]:
        start = [self.before_system, self.after_system] if has_system else [self.before_user]
        return [*start, *[self.after_user, self.after_assistant] * (turns - 1), self.after_last_user]

    def go_template(self) -> str:
        text = _Separators(*map(_literal, self))
        return (
            "{{ if .System }}" + text.before_system + "{{ .System }}" + text.after_system
            + "{{ else }}" + text.before_user + "{{ end }}"
            + "{{ range $index, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $index)) 1 }}"
            + '{{ if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}'
            + text.after_assistant + "{{ end }}"
            + '{{ else if ne .Role "system" }}{{ .Content }}{{ if $last }}' + text.after_last_user
            + "{{ else }}" + text.after_user + "{{ end }}{{ end }}{{ end }}"
        )  # fmt: skip


def modelfile(
    gguf_name: str,
    source: ModelSource,
    tokenizer: Any,
    template_options: Mapping[str, Any],
    stop_strings: Sequence[str] = (),
) -> str:
    lines = [f"FROM ./{gguf_name}"]
    if template := _template(tokenizer, template_options):
        lines.append(f'TEMPLATE """{template}"""')
    for stop in [*tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer, source)), *stop_strings]:
        if stop and '"' not in stop and stop.isprintable():
            lines.append(f'PARAMETER stop "{stop}"')
        else:
            notice(f"the Modelfile does not stop at {stop!r}, which it cannot quote")
    # Ollama would otherwise apply a repetition penalty of 1.1, which the model was not trained under.
    generation = source.generation_config
    lines.append(f"PARAMETER repeat_penalty {float(generation.repetition_penalty or 1):g}")
    for name in ("temperature", "top_k", "top_p", "min_p") if generation.do_sample else ():
        if (value := getattr(generation, name)) is not None:
            lines.append(f"PARAMETER {name} {float(value):g}")
    return "\n".join(lines) + "\n"


def without_added_bos(tokenizer: Any, prompt: str) -> str:
    """llama.cpp and Ollama add the BOS token wherever the tokenizer would, so the text must not repeat it."""
    adds_bos = tokenizer.bos_token is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return prompt.removeprefix(tokenizer.bos_token) if adds_bos else prompt


def _template(tokenizer: Any, options: Mapping[str, Any]) -> str | None:
    if not tokenizer.chat_template:
        return "{{ .Prompt }}"

    def rendered(turns: int, *, has_system: bool) -> list[str]:
        """Returns the pieces between the messages, or none if the template refuses or moves a message."""
        roles = [_SYSTEM] * has_system + [_USER, _ASSISTANT] * (turns - 1) + [_USER]
        return _pieces(tokenizer, roles, options)

    if plain := rendered(2, has_system=False):
        with_system = rendered(1, has_system=True)
        # For a template that takes no system message, that text starts the user's.
        before_system, after_system = with_system[:2] or (plain[0], "\n\n")
        separators = _Separators(plain[0], before_system, after_system, *plain[1:])
        chats = [(turns, has_system) for turns in (1, 3) for has_system in {False, bool(with_system)}]
        if any(
            rendered(turns, has_system=has) != separators.around(turns, has_system=has)
            for turns, has in chats
        ):
            notice("the Modelfile's TEMPLATE differs from the chat template for some chats, so check it")
        return separators.go_template()
    notice(
        "the chat template does not repeat each message in turn, so the Modelfile has no TEMPLATE. Write one"
    )
    return None


def _pieces(tokenizer: Any, roles: Sequence[str], options: Mapping[str, Any]) -> list[str]:
    messages = [{"role": role, "content": f"{_CONTENT}{index}x"} for index, role in enumerate(roles)]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    except TemplateError:
        return []
    pieces = re.split(rf"{_CONTENT}(\d+)x", without_added_bos(tokenizer, text))
    return pieces[::2] if pieces[1::2] == [str(index) for index in range(len(roles))] else []


def _literal(text: str) -> str:
    """Escapes what would start an action of the template, or end its quotation in the Modelfile."""
    return re.sub(
        r'\{+(?:\{|\Z)|"{3,}|\r',
        lambda found: '{{ "' + "".join(f"\\x{ord(each):02x}" for each in found[0]) + '" }}',
        text,
    )
