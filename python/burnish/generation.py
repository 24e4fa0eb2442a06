"""Generates text with a model that the engine holds."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tokenizers.decoders import DecodeStream
from transformers import TrainerState

from burnish import _engine
from burnish.agents import Agent
from burnish.agents.single_turn import SingleTurn
from burnish.agents.tool_loop import ToolLoop
from burnish.configs import GRPOConfig
from burnish.configs.base import unknown_option
from burnish.data.chat import ChatFormatter
from burnish.data.images import ImageFormatter, ImageStore
from burnish.data.prompts import PromptDataset
from burnish.data.rows import RowError
from burnish.data.tokens import encode
from burnish.errors import BurnishError
from burnish.models import EngineModel, LoadOptions, ModelSource, load_model
from burnish.models.from_run import model_or_checkpoint
from burnish.models.tokens import load_tokenizer, stop_token_ids
from burnish.ranks.collectives import single_process
from burnish.rewards import Scorer

# A prompt is plain text or a list of chat messages.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_SAMPLING = (
    *("max_completion_length", "num_generations", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "stop_token_ids", "stop_strings", "seed"),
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
    episodes = _single_turns(model, tokenizer, prompts, options)
    return [_decode(tokenizer, episode.completion, options["stop_token_ids"]) for episode in episodes]


def _single_turns(
    model: EngineModel, tokenizer: Any, prompts: EncodedPrompts, options: Mapping[str, Any]
) -> "list[_engine.Episode]":
    environment = SingleTurn(tokenizer, lambda: options.get("stop_strings"))
    return model.engine.generate_episodes(
        prompts.tokens, json.dumps(options), images=prompts.images, environment=environment
    )


class Sampler:
    """Samples for a `rollout_func`.

    `owner` is what that gets as its trainer: it has `args`, `state` and `tokenizer`.
    """

    def __init__(
        self, owner: Any, model: Callable[[], EngineModel], options: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._owner, self._model, self.options = owner, model, options
        self._rollout, self._calls = [0, 0], 0

    @property
    def args(self) -> Any:
        return self._owner.args

    @property
    def is_distributed(self) -> bool:
        return self._model().engine.is_distributed

    def bind(self, rollout_func: Callable[[list[Any], Any], Any], rank: int) -> Callable[[list[Any]], Any]:
        """Equal prompts get other samples in each rollout of a step, and on each rank that samples alone."""
        rollouts = Counter[int]()

        def call(prompts: list[Any]) -> Any:
            step = self._owner.state.global_step
            rollouts[step] += 1
            self._rollout, self._calls = [0 if self.is_distributed else rank, rollouts[step]], 0
            return rollout_func(prompts, self._owner)

        return call

    def generate_rollouts(self, prompts: Sequence[Any], **sampling: Any) -> dict[str, list[Any]]:
        owner, model = self._owner, self._model()
        if (
            prompts
            and not isinstance(prompts[0], str)
            and all(isinstance(token, int) for token in prompts[0])
        ):
            encoded = EncodedPrompts(list(map(list, prompts)), [])
        else:
            encoded = encode_prompts(
                owner.tokenizer, prompts, owner.args.chat_template_kwargs or {}, model.load_options.images
            )
        # Each call needs new random numbers, and a resumed run the same ones.
        self._calls += 1
        key = [owner.args.seed, owner.state.global_step, self._rollout, self._calls, encoded.tokens]
        seed = zlib.crc32(json.dumps(key).encode())
        options = model.sampling(
            {**self.options(), "num_generations": 1, "seed": seed, **sampling_options(sampling)}
        )
        episodes = _single_turns(model, owner.tokenizer, encoded, options)
        return {
            "prompt_ids": [list(ids) for ids in encoded.tokens for _ in range(options["num_generations"])],
            "completion_ids": [episode.completion for episode in episodes],
            "logprobs": [episode.log_probs for episode in episodes],
        }


class Completion(NamedTuple):
    ids: list[int]
    sampled_tokens: int
    stopped: bool


class Rollouts:
    """Runs episodes outside a trainer, as its rollouts would be run.

    A `rollout_func` gets this as its trainer.
    """

    def __init__(
        self,
        agent: Agent,
        model: EngineModel,
        dataset: PromptDataset,
        args: GRPOConfig,
        scorer: Scorer | None,
        options: Mapping[str, Any],
    ) -> None:
        self.args, self.state = args, TrainerState()
        self.tokenizer = self.processing_class = dataset.tokenizer
        self._model, self._dataset, self._options = model, dataset, options
        sampler = Sampler(self, lambda: model, lambda: options)
        self.generate_rollouts = sampler.generate_rollouts
        self.environment = agent.environment(dataset, scorer, single_process(), sampler)

    @property
    def model(self) -> Any:
        return self._model.module

    def run(
        self, rows: list[int], seed: int, on_token: Callable[[int, int], None] | None = None
    ) -> list[Completion]:
        """`rows` are those of the dataset's latest fetch."""
        repeated = [row for row in rows for _ in range(self._options["num_generations"])]
        if given := self.environment.rollouts(repeated):
            return [Completion(ids, sum(mask), stopped) for _, ids, mask, stopped in given]
        prompts = [self._dataset.fetched(row) for row in rows]
        episodes = self._model.engine.generate_episodes(
            [prompt.ids for prompt in prompts],
            json.dumps({**self._options, "seed": seed}),
            on_token,
            [prompt.images for prompt in prompts],
            self.environment,
            rows,
        )
        return [Completion(each.completion, sum(each.is_sampled), each.stopped) for each in episodes]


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
    agent_options: Mapping[str, Any] | None = None,
    **sampling: Any,
) -> None:
    """Streams the reply of a model or adapter to `write`, never splitting a character.

    `sampling` may have max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty, stop_strings and
    seed. `agent_options` has `tools` and the other options of episodes, as in a trainer's config.
    """
    source = ModelSource.of(model_or_checkpoint(model, model_init_kwargs), model_init_kwargs)
    tokenizer = load_tokenizer(source)
    chat = _as_chat(tokenizer, prompt, system)
    encode_prompts(tokenizer, [chat], {})  # Its errors speak of a prompt, and the dataset's of a row.
    options = source.sampling(
        {"stop_token_ids": stop_token_ids(tokenizer, source), **sampling_options(sampling)}
    )
    options |= {"num_generations": 1}
    length = options.get("max_completion_length", 1)
    config = GRPOConfig(**agent_options or {}, max_completion_length=length, shuffle_dataset=False)
    agent = Agent(config)
    dataset = agent.prompts(
        [{"prompt": chat}],
        tokenizer,
        config,
        None,
        options["stop_token_ids"],
        context_length=source.context_length,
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

    rollouts = Rollouts(agent, live, dataset, config, None, options)
    if isinstance(rollouts.environment, ToolLoop):
        rollouts.environment.on_results = lambda results: write(
            "".join(f"\n[{each['name']}] {each['content']}" for each in results) + "\n"
        )
    dataset.fetch([0])
    [completion] = rollouts.run([0], options.get("seed", config.seed), on_token)
    if agent.rollout_func:
        write(_decode(tokenizer, completion.ids, options["stop_token_ids"]))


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
