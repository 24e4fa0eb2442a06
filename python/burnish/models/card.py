"""The README.md of a saved model."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from burnish.logs.files import replace_text
from burnish.notices import notice
from burnish.redaction import redacted
from burnish.runs.contents import CARD_MARK

_METHODS = {
    "sft": "supervised fine-tuning",
    "reward": "preference pairs, as a reward model",
    "dpo": "direct preference optimization (DPO)",
    "grpo": "group relative policy optimization (GRPO)",
    "rloo": "REINFORCE with a leave-one-out baseline (RLOO)",
    "ppo": "proximal policy optimization (PPO)",
    "prime": "process reinforcement through implicit rewards (PRIME)",
}


@dataclass(frozen=True)
class Card:
    """`base` and `datasets` are hub ids or paths. Of a path, the card shows only the last part."""

    name: str
    repository: str | None
    kind: str
    base: str
    base_version: Mapping[str, str]  # its revision and subfolder on the hub, where they were given
    is_adapter: bool
    datasets: Sequence[str]
    tags: Sequence[str]
    options: Mapping[str, Any]
    results: Mapping[str, Any]

    def write(self, folder: Path) -> None:
        path = folder / "README.md"
        if path.exists() and CARD_MARK.encode() not in path.read_bytes():
            notice(f"{path} is not a card of Burnish's, and is left as it is")
        else:
            replace_text(path, self._text())

    def _text(self) -> str:
        task = "text-classification" if self.kind == "reward" else "text-generation"
        metadata = ModelCardData(
            model_name=self.name,
            base_model=self.base if _is_hub_id(self.base) else None,
            datasets=list(filter(_is_hub_id, self.datasets)) or None,
            library_name="peft" if self.is_adapter else "transformers",
            pipeline_tag=task,
            tags=list(dict.fromkeys(["generated_from_trainer", "burnish", self.kind, *self.tags])),
        )
        base = _named(self.base, "") if self.base else "a model"
        if self.base_version:
            base += f" ({', '.join(f'{key} {_plain(value)}' for key, value in self.base_version.items())})"
        data = (
            f" on {', '.join(_named(name, 'datasets/') for name in self.datasets)}" if self.datasets else ""
        )
        origin = f"A LoRA adapter for {base}," if self.is_adapter else f"A version of {base},"
        sections = [
            f"---\n{metadata.to_yaml()}\n---\n{CARD_MARK}",
            f"# {_plain(self.name)}",
            f"{origin} trained with Burnish{data} by {_METHODS[self.kind]}.",
            "## Use",
            "```python\nfrom transformers import pipeline\n\n"
            f"model = pipeline({task!r}, model={self.repository or '.'!r})\n"
            'print(model("The capital of France is"))\n```',
            *_table("Training", "Option", self.options),
            *_table("Last logged", "Metric", self.results),
            *_table("Versions", "Package", _versions()),
        ]
        return "\n\n".join(sections) + "\n"


def _is_hub_id(name: str) -> bool:
    is_file = Path(name).exists() or re.search(r"\.(jsonl?|[ct]sv|txt|parquet|gz)$", name)
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII)) and not is_file


def _named(name: str, section: str) -> str:
    if _is_hub_id(name):
        return f"[{_plain(name)}](https://huggingface.co/{section}{name})"
    return _plain(Path(redacted(name).partition("?")[0]).absolute().name)


def _plain(value: Any) -> str:
    """One line that Markdown shows as it is."""
    text = (
        value if isinstance(value, str) else f"{value:.6g}" if isinstance(value, float) else json.dumps(value)
    )
    return re.sub(r"[\\`*\[\]<>|&#~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _table(title: str, head: str, values: Mapping[str, Any]) -> list[str]:
    rows = (f"| {_plain(name)} | {_plain(value)} |" for name, value in values.items())
    return [f"## {title}", "\n".join([f"| {head} | Value |", "|---|---|", *rows])] if values else []


def _versions() -> dict[str, str]:
    names = ("burnish", "transformers", "torch", "tokenizers")
    return {name: found.version for name in names for found in distributions(name=name)}
