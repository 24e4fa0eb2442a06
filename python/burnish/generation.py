"""Generates text with a model that the engine holds."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tokenizers.decoders import DecodeStream

from burnish.configs.base import unknown_option
from burnish.data.chat import ChatFormatter
from burnish.data.images import ImageFormatter, ImageStore
from burnish.data.rows import RowError
from burnish.data.tokens import encode
from burnish.errors import BurnishError
from burnish.models import EngineModel, LoadOptions, ModelSource, load_model
from burnish.models.tokens import load_tokenizer, stop_token_ids

# A prompt is plain text or a list of chat messages.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_SAMPLING = (
    *("max_completion_length", "num_generations", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "stop_token_ids", "seed"),
)


class EncodedPrompts(NamedTuple):
    tokens: list[list[int]]
    images: list[int]  # These are ids in an `ImageStore`, or 0.


def sampling_options(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """Converts sampling arguments to the engine's options. `max_new_tokens` is transformers' name."""
    names = {name: name for name in _SAMPLING} | {"max_new_tokens": "max_completion_length"}
    if unknown := [name for name in sampling if name not in names]:
        raise BurnishError(" ".join(unknown_option(name, names, "generate") for name in unknown))
    return {names[name]: value for name, value in sampling.items()}


def complete(
    model: EngineModel, tokenizer: Any, prompts: EncodedPrompts, options: Mapping[str, Any]
) -> list[str]:
    """Returns the completions of each prompt in order, without their stop tokens."""
    completions = model.engine.generate(prompts.tokens, json.dumps(options), images=prompts.images)
    return [_decode(tokenizer, tokens, options["stop_token_ids"]) for tokens in completions]


def stream_reply(
    model: str | os.PathLike[str],
    prompt: str,
    *,
    system: str | None = None,
    use_cpu: bool = False,
    bf16: bool | None = None,
    use_fused_kernels: bool = True,
    model_init_kwargs: Mapping[str, Any] | None = None,
    write: Callable[[str], object],
    **sampling: Any,
) -> None:
    """Streams the reply of a model or adapter to `write`, never splitting a character.

    `sampling` may have max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty and seed.
    """
    source = ModelSource.of(model, model_init_kwargs)
    tokenizer = load_tokenizer(source)
    encoded, _ = encode_prompts(tokenizer, [_as_chat(tokenizer, prompt, system)], {})
    options = source.sampling(
        {"stop_token_ids": stop_token_ids(tokenizer, source), **sampling_options(sampling)}
    )
    load_options = LoadOptions(
        use_cpu=use_cpu, bf16=bf16, use_fused_kernels=use_fused_kernels, trainable=False
    )
    live = load_model(source, load_options, tokens=len(tokenizer))
    stream = DecodeStream(skip_special_tokens=True)

    def on_token(_completion: int, token: int) -> None:
        if token not in options["stop_token_ids"] and (
            text := stream.step(tokenizer.backend_tokenizer, token)
        ):
            write(text)

    live.engine.generate(encoded, json.dumps(options | {"num_generations": 1}), on_token)


def _as_chat(tokenizer: Any, prompt: str, system: str | None) -> Prompt:
    is_templated = system is None and ChatFormatter(tokenizer).is_templated(prompt)
    if tokenizer.chat_template is not None and not is_templated:
        turns = {"system": system, "user": prompt}
        return [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    if system is not None:
        raise BurnishError(
            "This model has no chat template, so it takes no system message: put that text in the prompt."
        )
    return prompt


def encode_prompts(
    tokenizer: Any, prompts: Sequence[Prompt], template: Mapping[str, Any], store: ImageStore | None = None
) -> EncodedPrompts:
    """Tokenises the prompts exactly as an RL trainer would."""
    if isinstance(prompts, str):
        raise BurnishError("prompts must be a list: put a single prompt in brackets.")
    formatter, pieces, images = ImageFormatter(store, tokenizer), [], []
    for number, prompt in enumerate(prompts, 1):
        try:
            row = formatter.begin_row({"prompt": prompt})
            pieces.append(formatter.format_prompt(formatter.read(row, "prompt"), template))
        except RowError as error:
            raise BurnishError(f"Prompt {number} {error}") from None
        images.append(formatter.images_id)
    return EncodedPrompts([ids for ids, _ in encode(pieces, tokenizer)], images)


def _decode(tokenizer: Any, tokens: Sequence[int], stops: Sequence[int]) -> str:
    kept = [token for token in tokens if token not in stops]
    return str(tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False))
