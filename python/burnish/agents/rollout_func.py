"""The engine's `Environment` for a user's `rollout_func`, which replaces generation."""

import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from burnish.agents.single_turn import GivenEpisode, SingleTurn
from burnish.agents.threads import TaskGroup
from burnish.data.prompts import Prompt, PromptDataset
from burnish.errors import BurnishError
from burnish.ranks.collectives import Ranks
from burnish.rewards.functions import describe_rows
from burnish.rewards.scorer import Transcripts, local_slice
from burnish.rewards.timeouts import describe_error

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


class RolloutFunction(SingleTurn):
    """Each rank rolls out a share of the prompts. The ranks of a sharded or pipelined model can generate only
    together, so if it `is_distributed` they all get all the prompts, and the main process's result counts."""

    def __init__(
        self,
        function: Callable[[list[Any]], Any],
        dataset: PromptDataset,
        ranks: Ranks,
        stop_ids: Sequence[int],
        stop_strings: Callable[[], list[str] | None],
        *,
        is_distributed: bool,
    ) -> None:
        super().__init__(dataset.tokenizer, stop_strings)
        self._function, self._dataset, self._ranks, self._is_distributed = (
            function,
            dataset,
            ranks,
            is_distributed,
        )
        self._stop_ids = {*stop_ids, dataset.tokenizer.pad_token_id}

    def rollouts(self, rows: list[int]) -> list[GivenEpisode]:
        prompts, operation = [self._dataset.fetched(row) for row in rows], "running rollout_func"
        called = slice(0, len(rows)) if self._is_distributed else local_slice(rows, self._ranks.launch)
        own = called if self._ranks.is_main_process or not self._is_distributed else slice(0, 0)
        episodes, columns = self._ranks.run_on_all(operation, lambda: self._call(prompts[called]))
        shares = self._ranks.all_gather(episodes[: own.stop - own.start], operation)
        everything: list[GivenEpisode] = [tuple(episode) for share in shares for episode in share]
        prompts = [
            dataclasses.replace(prompt, ids=episode[0])
            for prompt, episode in zip(prompts, everything, strict=True)
        ]
        self._transcripts = Transcripts(prompts, None, [episode[2] for episode in everything], own, columns)
        return everything

    def transcripts(self) -> Transcripts:
        return self._transcripts

    def _call(self, prompts: list[Prompt]) -> tuple[list[GivenEpisode], dict[str, list[Any]]]:
        if not prompts:
            return [], {}
        try:
            output = self._function([copy.deepcopy(prompt.content) for prompt in prompts])
            output = TaskGroup().run(output) if inspect.iscoroutine(output) else output
        except Exception as error:
            rows = describe_rows([prompt.index for prompt in prompts])
            raise BurnishError(f"rollout_func failed on {rows}: {describe_error(error)}") from error
        if missing := [key for key in _REQUIRED if not isinstance(output, Mapping) or key not in output]:
            raise BurnishError(f"rollout_func must return a dict with the keys {missing}.")
        given = {key: value for key, value in output.items() if key != "logprobs" and value is not None}
        if not all(
            isinstance(each, Sized) for each in (*map(given.get, _REQUIRED[:2]), given.get("env_mask", ()))
        ):
            raise BurnishError(
                "rollout_func must return lists in prompt_ids, completion_ids and any env_mask."
            )
        for key, value in given.items():
            if key not in (*_REQUIRED, "env_mask") and (
                isinstance(value, str | Mapping) or not isinstance(value, Sized)
            ):
                given[key] = [value] * len(prompts)
            elif len(value) != len(prompts):
                raise BurnishError(
                    f"rollout_func returned {len(value)} items in {key} for {len(prompts)} prompts. Return "
                    f"one for "
                    "each: a prompt is already repeated num_generations times."
                )
        masks = given.pop("env_mask", [None] * len(prompts))
        episodes = list(map(self._episode, given.pop("prompt_ids"), given.pop("completion_ids"), masks))
        return episodes, {key: list(values) for key, values in given.items()}

    def _episode(self, prompt: Any, completion: Any, mask: Any) -> GivenEpisode:
        try:
            prompt, completion = (list(map(operator.index, ids)) for ids in (prompt, completion))
            is_sampled = [True] * len(completion) if mask is None else list(map(bool, mask))
        except TypeError as error:
            raise BurnishError(
                f"rollout_func must return lists of token ids, and of 0 or 1 in env_mask: {error}."
            ) from None
        size = self._dataset.vocab_size or len(self._tokenizer)
        if wrong := [token for token in prompt + completion if not 0 <= token < size]:
            raise BurnishError(
                f"rollout_func returned the token id {wrong[0]}, but the model has {size:,} tokens."
            )
        if (length := len(prompt) + len(completion)) > (self._dataset.context_length or length):
            raise BurnishError(
                f"rollout_func returned an episode of {length:,} tokens, but the model has "
                f"{self._dataset.context_length:,} positions."
            )
        if not prompt or not completion:
            raise BurnishError("rollout_func returned a prompt or a completion with no tokens.")
        if len(is_sampled) != len(completion):
            raise BurnishError(
                f"rollout_func returned an env_mask of {len(is_sampled)} for a completion of "
                f"{len(completion)} tokens."
            )
        has_stop_string = self._has_stop_string(completion, self._read_stop_strings() or [])
        return prompt, completion, is_sampled, completion[-1] in self._stop_ids or has_stop_string
