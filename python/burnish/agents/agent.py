"""What a user gives for episodes of several turns, and the datasets and environments that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.agents.chat import ToolChat
from burnish.agents.prompts import AgentPrompts
from burnish.agents.rollout_func import RolloutFunction
from burnish.agents.single_turn import SingleTurn
from burnish.agents.tool_loop import ToolLoop
from burnish.agents.tools import Toolbox
from burnish.configs import OnlineConfig
from burnish.data.prompts import PromptDataset
from burnish.data.rows import Row
from burnish.errors import BurnishError
from burnish.ranks.collectives import Ranks
from burnish.rewards.names import given_or_named
from burnish.rewards.scorer import Scorer, as_list


class Agent:
    """TRL's `tools`, `environment_factory` and `rollout_func`, each given as an argument or named in
    `args`."""

    def __init__(
        self, args: OnlineConfig, tools: Any = None, environment_factory: Any = None, rollout_func: Any = None
    ) -> None:
        self.tools: list[Any] = as_list(given_or_named("tools", tools or None, args.tools))
        factory = given_or_named("environment_factory", environment_factory, args.environment_factory)
        self.rollout_func = given_or_named("rollout_func", rollout_func, args.rollout_func)
        if self.rollout_func and (self.tools or factory):
            raise BurnishError(
                "rollout_func replaces generation, so tools and environment_factory would not be used. Call "
                "them inside it, and mark their tokens with 0 in env_mask."
            )
        self.makes_own_prompts = bool(factory) and not isinstance(factory, Mapping)
        self._toolbox = Toolbox(self.tools, factory) if self.tools or factory else None
        self.reward_funcs = self._toolbox.reward_funcs if self._toolbox else []
        self.all_tools = self._toolbox.all_tools if self._toolbox else []
        self._chats: dict[str, ToolChat] = {}

    @property
    def latest_environments(self) -> list[Any] | None:
        return self._toolbox.latest_environments if self._toolbox else None

    def prompts(
        self,
        dataset: Any,
        tokenizer: Any,
        args: OnlineConfig,
        scorer: Scorer | None,
        stop_ids: Sequence[int],
        **options: Any,
    ) -> PromptDataset:
        """`options` are those of `PromptDataset`."""
        if self._toolbox is None:
            # Which columns a rollout_func adds is not known until it has run.
            return PromptDataset(
                dataset, tokenizer, args, _Needs(None if self.rollout_func else scorer), **options
            )
        chat, schema = self._chat(tokenizer, args, stop_ids), self._toolbox.any_schema
        needs = _Needs(scorer, ("environments",) if self._toolbox.has_environments else ())
        lists_tools = bool(chat and schema and chat.shows(schema))
        return AgentPrompts(self._toolbox, lists_tools, dataset, tokenizer, args, needs, **options)

    def environment(
        self, dataset: PromptDataset, scorer: Scorer | None, ranks: Ranks, sampler: Any
    ) -> SingleTurn:
        """`sampler` is the `generation.Sampler` of the model that generates."""

        def stop_strings() -> list[str] | None:
            strings: list[str] | None = sampler.options().get("stop_strings")
            return strings

        stop_ids = sampler.options()["stop_token_ids"]
        if self.rollout_func:
            function = sampler.bind(self.rollout_func, ranks.launch.rank)
            return RolloutFunction(
                function, dataset, ranks, stop_ids, stop_strings, is_distributed=sampler.is_distributed
            )
        if self._toolbox and isinstance(dataset, AgentPrompts):
            chat = self._chat(dataset.tokenizer, sampler.args, stop_ids)
            return ToolLoop(self._toolbox, chat, dataset, sampler.args, scorer, ranks, stop_strings)
        return SingleTurn(dataset.tokenizer, stop_strings)

    def _chat(self, tokenizer: Any, args: OnlineConfig, stop_ids: Sequence[int]) -> ToolChat | None:
        if self._toolbox is None or self._toolbox.any_schema is None:
            return None
        options = args.chat_template_kwargs or {}
        templates = tokenizer.chat_template, getattr(tokenizer, "response_template", None)
        key = repr((id(tokenizer), len(tokenizer), templates, options, stop_ids))
        if key not in self._chats:
            self._chats = {key: ToolChat(tokenizer, options, stop_ids)}
        return self._chats[key]


@dataclass
class _Needs:
    """The columns that the reward functions need from the dataset, which are not those in `supplied`."""

    scorer: Scorer | None
    supplied: Sequence[str] = ()

    def check_columns(self, columns: list[str]) -> None:
        if self.scorer:
            self.scorer.check_columns([*columns, *self.supplied])

    def missing_columns(self, row: Row) -> list[str]:
        return (
            [name for name in self.scorer.missing_columns(row) if name not in self.supplied]
            if self.scorer
            else []
        )
