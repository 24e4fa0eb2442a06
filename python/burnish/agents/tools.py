"""The user's tools and environments: their schemas, their instances, and calls with a timeout."""

import asyncio
import copy
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import (
    DocstringParsingException,
    TypeHintParsingException,
    get_json_schema,
)

from burnish.agents.threads import TaskGroup, on_new_thread
from burnish.configs import OnlineConfig
from burnish.data.messages import Message
from burnish.data.rows import Row, RowError
from burnish.data.tools import Tool
from burnish.errors import BurnishError
from burnish.notices import notice
from burnish.rewards.functions import RewardFunction, gather_or_cancel
from burnish.rewards.scorer import GRACE_SECONDS
from burnish.rewards.timeouts import (
    REWARD_ERRORS,
    RewardTimeout,
    await_with_timeout,
    call_with_timeout,
    describe_error,
)

Function = Callable[..., Any]


class Toolbox:
    """The tools that each row may call.

    `factory` is an `environment_factory`: None, one, or a dict of them.
    """

    def __init__(self, tools: Sequence[Function], factory: Any) -> None:
        self._tools = tools
        self._has_choice = isinstance(factory, Mapping)
        self._factories: dict[str | None, Function] = (
            dict(factory) if self._has_choice else {None: factory} if factory else {}
        )
        self._pools = {name: [self._make(name)] for name in self._factories}
        firsts = {name: pool[0] for name, pool in self._pools.items()} or {None: None}
        self._schemas = {
            name: list(map(_schema, self.functions(first).values())) for name, first in firsts.items()
        }
        found = (function for first in firsts.values() for function in self.functions(first).values())
        self.all_tools = list({id(function): function for function in found}.values())
        self.latest_environments: list[Any] | None = None
        kinds = dict.fromkeys(type(first) for first in firsts.values() if hasattr(first, "get_reward"))
        self.reward_funcs = [_reward_function(kind) for kind in kinds]

    @property
    def has_environments(self) -> bool:
        return bool(self._factories)

    @property
    def any_schema(self) -> Tool | None:
        return next((schemas[0] for schemas in self._schemas.values() if schemas), None)

    @property
    def description(self) -> str:
        """All that decides how a row becomes a prompt."""
        return repr((self._schemas, self._has_choice, self.has_environments))

    def schemas(self, row: Row) -> list[Tool]:
        return self._schemas[self._choice(row)]

    def functions(self, environment: Any) -> dict[str, Function]:
        """The tools by name, with the environment's public methods."""
        members = [] if environment is None else inspect.getmembers(type(environment), inspect.isfunction)
        names = [name for name, _ in members if name[0] != "_" and name not in ("reset", "get_reward")]
        found: dict[str, Function] = {}
        for function in [*self._tools, *(getattr(environment, name) for name in names)]:
            name = getattr(function, "__name__", None)
            if not callable(function) or name is None:
                raise BurnishError(f"tools has {function!r:.60}, which is not a function with a name.")
            if found.setdefault(name, function) is not function:
                raise BurnishError(f"Two tools are named {name}. Rename one.")
        return found

    def environments(self, rows: Sequence[Row]) -> list[Any]:
        """An instance for each episode of a rollout, or None. The next rollout uses them again."""
        if not self._factories:
            return [None] * len(rows)
        taken, instances = dict.fromkeys(self._pools, 0), []
        for name in map(self._choice, rows):
            if taken[name] == len(self._pools[name]):
                self._pools[name].append(self._make(name))
            instances.append(self._pools[name][taken[name]])
            taken[name] += 1
        self.latest_environments = list(instances)
        return instances

    def retire(self, environment: Any) -> None:
        """Keeps an instance out of later rollouts, since an abandoned call may still change it."""
        for pool in self._pools.values():
            pool[:] = [each for each in pool if each is not environment]

    def reset_arguments(self, row: Row) -> dict[str, Any]:
        """They are copies, so that an environment cannot change the dataset."""
        return {
            key: copy.deepcopy(value)
            for key, value in row.items()
            if key != "environment" or not self._has_choice
        }

    def _choice(self, row: Row) -> str | None:
        name: str | None = row.get("environment") if self._has_choice else None
        if self._has_choice and name not in self._factories:
            raise RowError(
                f"has {name!r} in `environment`, but environment_factory has only "
                f"{', '.join(map(str, self._factories))}."
            )
        return name

    def _make(self, name: str | None) -> Any:
        try:
            environment = self._factories[name]()
        except Exception as error:
            raise BurnishError(f"environment_factory failed: {describe_error(error)}") from error
        if not callable(getattr(environment, "reset", None)):
            raise BurnishError(
                f"The environment {type(environment).__name__} has no method reset(**row). Add one."
            )
        return environment


def _schema(function: Function) -> Tool:
    try:
        return dict(get_json_schema(function))
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise BurnishError(
            f"The tool {function.__name__} needs type hints and a Google-style docstring with each "
            f"argument: {error}"
        ) from None


def _reward_function(kind: type[Any]) -> RewardFunction:
    """An environment's `get_reward` is a reward function with the name of its class."""

    def plain(environments: list[Any]) -> list[Any]:
        return [each.get_reward() if type(each) is kind else None for each in environments]

    async def awaited(environments: list[Any]) -> list[Any]:
        return await gather_or_cancel([reward or asyncio.sleep(0) for reward in plain(environments)])

    function: RewardFunction = awaited if inspect.iscoroutinefunction(kind.get_reward) else plain
    function.__name__ = kind.__name__
    return function


def _is_text_block(value: Any) -> bool:
    """A dict with any other key is data, which joining the texts would lose."""
    return isinstance(value, dict) and value.keys() == {"type", "text"} and value["type"] == "text"


def _is_image(value: Any) -> bool:
    if not isinstance(value, dict):
        return type(value).__module__.startswith("PIL.")
    is_reference = value.keys() - {"type"} in ({"url"}, {"path"})
    return value.get("type") == "image" and (is_reference or bool(value.keys() & {"image", "data", "source"}))


class Outcome(NamedTuple):
    value: Any
    has_failed: bool = False


class ToolCaller:
    """Makes the calls of one rollout. Whatever goes wrong in one becomes the result that the model sees."""

    def __init__(self, args: OnlineConfig, tasks: TaskGroup, on_abandoned: Callable[[Any], None]) -> None:
        """`on_abandoned` gets the object whose method has timed out on a thread."""
        self._on_abandoned = on_abandoned
        self._timeout, self._limit, self._tasks = args.tool_timeout, args.max_tool_response_length, tasks
        # Only the main thread can be interrupted.
        threads = args.tool_threads or int(threading.current_thread() is not threading.main_thread())
        self._threads = asyncio.Semaphore(threads) if threads else None

    async def call_all(
        self, calls: Sequence[Tool], functions: Mapping[str, Function]
    ) -> tuple[list[Message], int]:
        """Returns a turn's results, in the order of its calls, and how many failed.

        Its plain tools run in turn.
        """
        in_turn = asyncio.Lock()
        outcomes = await asyncio.gather(*(self._call(call, functions, in_turn) for call in calls))
        results = [
            {"role": "tool", "name": call["name"], "content": outcome.value}
            for call, outcome in zip(calls, outcomes, strict=True)
        ]
        return results, sum(outcome.has_failed for outcome in outcomes)

    async def _call(self, call: Tool, functions: Mapping[str, Function], in_turn: asyncio.Lock) -> Outcome:
        name, function = call["name"], functions.get(call["name"])

        def invoke() -> Any:
            if function is None:
                raise LookupError(f"Tool {name} not found.")
            return function(**call["arguments"])

        if function is None or inspect.iscoroutinefunction(function):
            outcome = self._attempt(invoke)
        else:
            async with in_turn:
                outcome = await self._call_plain(function, invoke)
        if inspect.isawaitable(outcome.value):
            outcome = await self._awaited(outcome.value)
        is_list = isinstance(outcome.value, list) and bool(outcome.value)
        if any(map(_is_image, outcome.value if is_list else [outcome.value])):
            raise BurnishError(
                f"The tool {name} returned an image, but Burnish inserts only text into an episode."
            )
        if is_list and all(map(_is_text_block, outcome.value)):
            return Outcome(self._text_blocks(outcome.value))
        text = self._attempt(partial(str, outcome.value))
        return Outcome(self._shortened(str(text.value)), outcome.has_failed or text.has_failed)

    async def _call_plain(self, function: Function, invoke: Callable[[], Any]) -> Outcome:
        if self._threads is None:
            return await self._tasks.on_main_thread(partial(self._interruptible, function.__name__, invoke))
        async with self._threads:
            waited = await self._awaited(on_new_thread(partial(self._attempt, invoke)))
        if waited.has_failed:
            self._on_abandoned(getattr(function, "__self__", None))
            return waited
        outcome: Outcome = waited.value
        return outcome

    def _interruptible(self, name: str, invoke: Callable[[], Any]) -> Outcome:
        if self._timeout is None:
            return self._attempt(invoke)
        stuck = (
            f"the tool {name} is past tool_timeout, in compiled code that cannot be interrupted. With "
            "tool_threads above 0, such a call is abandoned"
        )
        warning = threading.Timer(self._timeout + GRACE_SECONDS, notice, [stuck])
        warning.start()
        try:
            return self._attempt(partial(call_with_timeout, self._timeout, invoke))
        finally:
            warning.cancel()

    def _attempt(self, invoke: Callable[[], Any]) -> Outcome:
        try:
            return Outcome(invoke())
        except REWARD_ERRORS as error:
            return self._failure(error)

    async def _awaited(self, pending: Awaitable[Any]) -> Outcome:
        try:
            return Outcome(await await_with_timeout(self._timeout, pending))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return self._failure(RuntimeError("The tool was cancelled."))
        except REWARD_ERRORS as error:
            return self._failure(error)

    def _failure(self, error: BaseException) -> Outcome:
        is_late = isinstance(error, RewardTimeout)
        return Outcome(
            {"error": f"The tool timed out after {self._timeout:g} seconds." if is_late else str(error)},
            has_failed=True,
        )

    def _text_blocks(self, blocks: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
        blocks = [block | {"text": str(block["text"])} for block in blocks]
        whole = "".join(block["text"] for block in blocks)
        return blocks if (shortened := self._shortened(whole)) == whole else shortened

    def _shortened(self, text: str) -> str:
        if self._limit is None or len(text) <= self._limit:
            return text
        half = self._limit // 2
        return f"{text[: self._limit - half]}...(truncated)...{text[len(text) - half :]}"
