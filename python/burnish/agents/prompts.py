"""Prompts that list the tools, and that an environment's `reset` may add to."""

from collections.abc import Iterable
from typing import Any

from burnish.agents.tools import Toolbox
from burnish.data.context import template_options
from burnish.data.messages import Content
from burnish.data.prompts import ColumnNeeds, Prompt, PromptDataset
from burnish.data.rows import Row, RowError, cell
from burnish.data.tokens import TokenizerInput
from burnish.data.tools import Tool, function_of


class AgentPrompts(PromptDataset):
    """A text prompt becomes a user's message if there are tools.

    With an environment, a row needs no prompt.
    """

    not_in_key = (*PromptDataset.not_in_key, "_toolbox")

    def __init__(
        self,
        toolbox: Toolbox,
        lists_tools: bool,
        dataset: Any,
        tokenizer: Any,
        args: Any,
        scorer: ColumnNeeds,
        **options: Any,
    ) -> None:
        self._toolbox, self._lists_tools, self._observation = toolbox, lists_tools, ""
        self._tools_in_key = toolbox.description
        super().__init__(dataset, tokenizer, args, scorer, **options)

    def observed(self, prompt: Prompt, observation: str) -> Prompt:
        """Returns the prompt with the observation joined to its last message."""
        self._observation = observation
        try:
            [(row, ids)] = self._read([(prompt.index, prompt.row)])
            return self._prompt(row, ids)
        finally:
            self._observation = ""

    def format_row(self, row: Row) -> list[TokenizerInput]:
        if cell(row, "prompt") is None and cell(row, "input_ids") is not None:
            raise RowError("has token ids, but tools and environments need its messages in `prompt`.")
        content, tools = self._content(row), self._toolbox.schemas(row)
        options = {"tools": tools} if self._lists_tools else {}
        own = template_options(row, content)
        if tools and "chat_template" in own:
            raise RowError("has a chat template of its own, but tools need one template for all rows.")
        if missing := tools and _names(own.get("tools", ())) - _names(tools):
            raise RowError(
                f"lists the tools {', '.join(sorted(missing))}, which the trainer does not have. Give it "
                "those, or remove the row's `tools`."
            )
        return [self.formatter.format_prompt(content, options | (self.args.chat_template_kwargs or {}) | own)]

    def _content(self, row: Row) -> Content:
        content: Content = [{"role": "user", "content": ""}]
        if not self._toolbox.has_environments or cell(row, "prompt") not in (None, "", content):
            content = super()._content(row)
        if isinstance(content, str):
            if not self._toolbox.schemas(row):
                return content + self._observation
            if self.formatter.is_templated(content):
                raise RowError("has the chat template applied already, but tools need its messages.")
            content = [{"role": "user", "content": content}]
        if not self._observation:
            return content
        last = content[-1]["content"]
        added = self._observation if isinstance(last, str) else [{"type": "text", "text": self._observation}]
        return [*content[:-1], content[-1] | {"content": last + added}]


def _names(tools: Iterable[Tool]) -> set[str]:
    return {str(function_of(tool).get("name")) for tool in tools}
