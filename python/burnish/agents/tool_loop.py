"""The engine's `Environment` for episodes with tools: it answers each turn, and scores finished groups."""

import asyncio
import dataclasses
import inspect
import statistics
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from burnish.agents.chat import ToolChat, calls_of
from burnish.agents.prompts import AgentPrompts
from burnish.agents.single_turn import SingleTurn
from burnish.agents.threads import TaskGroup
from burnish.agents.tools import Toolbox, ToolCaller
from burnish.configs import OnlineConfig
from burnish.data.context import template_options
from burnish.data.messages import Content, Message
from burnish.data.prompts import Prompt
from burnish.errors import BurnishError
from burnish.ranks.collectives import Ranks
from burnish.rewards.functions import describe_rows
from burnish.rewards.scorer import RewardResults, Scorer, Transcripts
from burnish.rewards.timeouts import describe_error


@dataclass
class Record:
    """What has happened in an episode. It holds only JSON values, for the other ranks."""

    observation: str = ""
    ids: list[int] = field(default_factory=list)
    is_sampled: list[bool] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    rounds: int = 0
    calls: int = 0
    failures: int = 0
    wait_time: float = 0.0

    def add(self, ids: list[int], messages: list[Message], *, is_sampled: bool) -> None:
        self.ids += ids
        self.is_sampled += [is_sampled] * len(ids)
        self.messages += messages


@dataclass(eq=False)
class Episode:
    prompt: Prompt
    environment: Any
    record: Record
    last_inserted: list[int]
    group: "list[Episode]" = field(default_factory=list)
    has_ended: bool = False


class ToolLoop(SingleTurn):
    """`chat` is None for an environment with no tools. `on_results` sees each turn's results."""

    is_multi_turn = True
    on_results: Callable[[list[Message]], object] | None = None

    def __init__(
        self,
        toolbox: Toolbox,
        chat: ToolChat | None,
        dataset: AgentPrompts,
        args: OnlineConfig,
        scorer: Scorer | None,
        ranks: Ranks,
        stop_strings: Callable[[], list[str] | None],
    ) -> None:
        super().__init__(dataset.tokenizer, stop_strings)
        self._toolbox, self._chat, self._dataset, self._scorer, self._ranks = (
            toolbox,
            chat,
            dataset,
            scorer,
            ranks,
        )
        self._args, self._tasks = args, TaskGroup()

    def reset(self, rows: list[int], first: int, end: int) -> list[list[int]]:
        self._tasks.cancel()
        self._tasks = TaskGroup()
        self._caller = ToolCaller(self._args, self._tasks, self._toolbox.retire)
        self._prompts, self._own = [self._dataset.fetched(row) for row in rows], slice(first, end)
        own = self._prompts[self._own]
        environments = self._toolbox.environments([prompt.row for prompt in own])
        self._episodes = []
        for prompt, environment, text in zip(
            own, environments, self._observations(own, environments), strict=True
        ):
            prompt = self._dataset.observed(prompt, text) if text else prompt
            self._episodes.append(Episode(prompt, environment, Record(text), prompt.ids))
        self._groups = [list(group) for _, group in groupby(self._episodes, lambda each: each.prompt.index)]
        for group in self._groups:
            for episode in group:
                episode.group = group
        self._scores: dict[Episode, Future[RewardResults]] = {}
        return [episode.prompt.ids for episode in self._episodes]

    def step(
        self,
        index: int,
        tokens: list[int],
        stopped: bool,
        room: int,
        reply: Callable[[list[int] | None], None],
    ) -> None:
        episode = self._episodes[index - self._own.start]

        async def answer() -> None:
            inserted = await self._answer(episode, tokens, stopped, room)
            episode.has_ended = inserted is None
            # With full_determinism, reward functions must not race with tools for a random generator.
            if all(each.has_ended for each in episode.group) and not self._args.full_determinism:
                self._scores[episode.group[0]] = self._tasks.start(self._score(episode.group))
            reply(inserted)

        self._tasks.start(answer())

    def serve(self) -> None:
        self._tasks.serve()

    def stop_serving(self) -> None:
        self._tasks.stop()

    def transcripts(self) -> Transcripts:
        operation = "computing rewards"
        scored = self._ranks.run_on_all(operation, lambda: self._tasks.run(self._all_scores()))
        records = [episode.record for episode in self._episodes]
        prompts = [episode.prompt for episode in self._episodes]
        if self._ranks.launch.size > 1:
            shares = self._ranks.all_gather(list(map(dataclasses.asdict, records)), operation)
            records = [Record(**values) for share in shares for values in share]
            prompts = [
                self._dataset.observed(prompt, record.observation) if record.observation else prompt
                for prompt, record in zip(self._prompts, records, strict=True)
            ]
        return Transcripts(
            prompts=prompts,
            contents=[_content(*pair) for pair in zip(prompts, records, strict=True)],
            is_sampled=[record.is_sampled for record in records],
            own=self._own,
            scored=scored,
            metrics=_metrics(records) if self._chat else {},
        )

    def _observations(self, prompts: list[Prompt], environments: list[Any]) -> list[str]:
        """Resets the environments: the plain ones in turn, and the async ones together."""

        async def reset(prompt: Prompt, environment: Any) -> str:
            where = f"{type(environment).__name__}.reset"
            arguments = self._toolbox.reset_arguments(prompt.row)
            try:
                given = await self._tasks.on_main_thread(lambda: environment.reset(**arguments))
                given = await given if inspect.isawaitable(given) else given
            except Exception as error:
                raise BurnishError(
                    f"{where} failed on {describe_rows([prompt.index])}: {describe_error(error)}"
                ) from error
            if isinstance(given, list) and all(isinstance(each, dict) and "text" in each for each in given):
                given = "".join(block["text"] for block in given)
            if not isinstance(given, str | None):
                raise BurnishError(
                    f"{where} returned {given!r:.60}. It must return text to add to the prompt, or None."
                )
            return given or ""

        async def reset_all() -> list[str]:
            return await asyncio.gather(*map(reset, prompts, environments))

        return self._tasks.run(reset_all()) if self._toolbox.has_environments else [""] * len(prompts)

    async def _answer(
        self, episode: Episode, tokens: list[int], stopped: bool, room: int
    ) -> list[int] | None:
        """Returns the tokens to insert after a turn, or None if it was the last."""
        record, chat, dataset = episode.record, self._chat, self._dataset
        if not tokens:  # The results have filled the completion.
            return None
        if chat is None or not (schemas := self._toolbox.schemas(episode.prompt.row)):
            text = self._tokenizer.decode(tokens, skip_special_tokens=True)
            record.add(tokens, [{"role": "assistant", "content": text}], is_sampled=True)
            return None
        message, is_malformed = chat.parse(tokens, episode.last_inserted, schemas)
        record.add(tokens, [message], is_sampled=True)
        if record.rounds == self._args.max_tool_calling_iterations:
            return None
        record.calls += is_malformed and stopped
        record.failures += is_malformed and stopped
        if not (calls := calls_of(message)):
            return None
        started = time.perf_counter()
        results, failures = await self._caller.call_all(calls, self._toolbox.functions(episode.environment))
        record.wait_time += time.perf_counter() - started
        record.rounds += 1
        record.calls += len(calls)
        record.failures += failures
        inserted = chat.results_ids(
            results, tokens[-1], template_options(episode.prompt.row, episode.prompt.content)
        )
        length = len(episode.prompt.ids) + len(record.ids) + len(inserted)
        if len(inserted) > room or length >= (dataset.context_length or length + 1):
            return None
        record.add(inserted, results, is_sampled=False)
        episode.last_inserted = inserted
        if self.on_results:
            self.on_results(results)
        return inserted

    async def _score(self, group: list[Episode]) -> RewardResults:
        if self._scorer is None:
            return RewardResults(len(group))
        given: dict[str, list[Any]] = {"completions": [_content(each.prompt, each.record) for each in group]}
        if self._toolbox.has_environments:
            given["environments"] = [episode.environment for episode in group]
        prompts, ids = [each.prompt for each in group], [each.record.ids for each in group]
        return await self._scorer.score_group(
            prompts, ids, self._dataset.columns, given, self._tasks.on_main_thread
        )

    async def _all_scores(self) -> RewardResults:
        def scores(group: list[Episode]) -> Awaitable[RewardResults]:
            started = self._scores.get(group[0])
            return asyncio.wrap_future(started) if started else self._score(group)

        return RewardResults.joined(await asyncio.gather(*map(scores, self._groups)))


def _content(prompt: Prompt, record: Record) -> Content:
    return record.messages[0]["content"] if isinstance(prompt.content, str) else record.messages


def _metrics(records: list[Record]) -> dict[str, float]:
    calls = sum(record.calls for record in records)
    turns = (sum(message["role"] == "assistant" for message in record.messages) for record in records)
    return {
        "tools/call_frequency": calls / len(records),
        "tools/failure_frequency": sum(record.failures for record in records) / max(calls, 1),
        "tools/turns": statistics.fmean(turns),
        "tools/wait_time": statistics.fmean(record.wait_time for record in records),
    }
