"""A model's repository on the Hugging Face Hub, and its model card."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, HfApi, ModelCardData
from huggingface_hub.errors import HfHubHTTPError

from burnish.errors import BurnishError
from burnish.logs.files import replace_text
from burnish.notices import notice
from burnish.redaction import redacted
from burnish.runs.contents import ADAPTER_FILES, AUXILIARY_MODELS, CARD_MARK, MODEL_FILES, PREVIOUS_RUNS

# These stay local: checkpoints, earlier runs, temporary files, and files with dataset text or local paths.
_NOT_UPLOADED = [
    *("checkpoint-*", "last-checkpoint/*", ".*", "_*", "*.old", f"{PREVIOUS_RUNS}/*", f"*/{PREVIOUS_RUNS}/*"),
    *("completions.jsonl", "report.html", "run.json", "trace.json"),
]
_METHODS = {
    "sft": "supervised fine-tuning",
    "reward": "preference pairs, as a reward model",
    "dpo": "direct preference optimization (DPO)",
    "kto": "Kahneman-Tversky optimization (KTO)",
    "orpo": "odds ratio preference optimization (ORPO)",
    "cpo": "contrastive preference optimization (CPO)",
    "grpo": "group relative policy optimization (GRPO)",
    "rloo": "REINFORCE with a leave-one-out baseline (RLOO)",
    "ppo": "proximal policy optimization (PPO)",
    "prime": "process reinforcement through implicit rewards (PRIME)",
    "distillation": "on-policy distillation",
}


class Repository:
    """A hub repository, which is created with its branch if it does not exist. `name` is its full id."""

    def __init__(self, name: str, *, token: str | None, private: bool | None, revision: str | None) -> None:
        self._api, self._revision = HfApi(token=token), revision
        with _explain_hub_error(f"The repository {name!r} cannot be created on the hub"):
            self.name = self._api.create_repo(name, private=private, exist_ok=True).repo_id
            if revision not in (None, "main") and not str(revision).startswith("refs/"):
                self._api.create_branch(self.name, branch=str(revision), exist_ok=True)

    def upload_model(self, folder: Path, message: str | None, *, base: str) -> CommitInfo:
        """Uploads a model, and deletes an earlier model's files, which loaders would otherwise pick up."""
        holds_base = base.lower() == self.name.lower() and (folder / "adapter_config.json").exists()
        replaced = [
            *(ADAPTER_FILES if holds_base else MODEL_FILES),
            *(f"{name}/*" for name in AUXILIARY_MODELS),
        ]
        return self._upload(folder, "", message, _NOT_UPLOADED, replaced)

    def upload_checkpoint(self, folder: Path, name: str, message: str) -> CommitInfo:
        return self._upload(folder, name, message, None, ["*"])

    def _upload(
        self,
        folder: Path,
        place: str,
        message: str | None,
        ignored: list[str] | None,
        replaced: list[str] | None,
    ) -> CommitInfo:
        with _explain_hub_error(f"The upload to {self.name!r} failed, and the local copy is intact"):
            return self._api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                path_in_repo=place,
                commit_message=message,
                revision=self._revision,
                ignore_patterns=ignored,
                delete_patterns=replaced,
            )


@contextmanager
def _explain_hub_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client, its HTTP library and its uploader share no error type.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            reason = (
                "access was denied. Run `hf auth login` or set hub_token, with a token that may write there."
            )
        else:
            reason = " ".join(str(error).split())
        raise BurnishError(f"{what}: {reason}") from error


@dataclass(frozen=True)
class ModelCard:
    """A model's README.md. `base` and `datasets` are hub ids, or paths whose last part is shown."""

    name: str
    repository: str | None
    kind: str | None
    base: str
    base_version: Mapping[str, str]  # This has the base's revision and subfolder, if they were given.
    is_adapter: bool
    datasets: Sequence[str]
    tags: Sequence[str]
    options: Mapping[str, Any]
    results: Mapping[str, Any]
    is_chat: bool = False
    prompt_format: str | None = None
    training: str | None = None  # This replaces the `training_phrase` of `kind` and `datasets`.
    sections: Sequence[str] = ()  # This Markdown follows the example.

    def write(self, folder: Path) -> None:
        path = folder / "README.md"
        if path.exists() and CARD_MARK.encode() not in path.read_bytes():
            notice(f"{path} was not written by Burnish, so it is left unchanged")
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
            tags=list(
                dict.fromkeys(filter(None, ["generated_from_trainer", "burnish", self.kind, *self.tags]))
            ),
        )
        base = _named(self.base, "") if self.base else "a model"
        if self.base_version:
            base += (
                f" ({', '.join(f'{key} {plain_text(value)}' for key, value in self.base_version.items())})"
            )
        training = training_phrase(self.kind or "", self.datasets) if self.training is None else self.training
        question = self.prompt_format or "What is the capital of France?"
        is_chat = self.is_chat and task == "text-generation"
        prompt = [{"role": "user", "content": question}] if is_chat else "The capital of France is"
        origin = f"A LoRA adapter for {base}," if self.is_adapter else f"A version of {base},"
        formats = {"dataset_prompt_format": self.prompt_format} if self.prompt_format else {}
        sections = [
            f"---\n{metadata.to_yaml()}\n---\n{CARD_MARK}",
            f"# {plain_text(self.name)}",
            f"{origin} {'trained' if training else 'exported'} with Burnish{training}.",
            "## Use",
            *["It was trained on prompts of the form below. Fill in the fields that are in braces."]
            * bool(is_chat and self.prompt_format),
            *([] if self.repository else ["In this folder:"]),
            "```python\nfrom transformers import pipeline\n\n"
            f"model = pipeline({task!r}, model={self.repository or '.'!r})\n"
            f"print(model({prompt!r}))\n```",
            *self.sections,
            *_table("Training", "Option", {**formats, **self.options}),
            *_table("Last logged", "Metric", self.results),
            *_table("Versions", "Package", _versions()),
        ]
        return "\n\n".join(sections) + "\n"


def training_phrase(kind: str, datasets: Sequence[str]) -> str:
    data = f" on {', '.join(_named(name, 'datasets/') for name in datasets)}" if datasets else ""
    return f"{data} by {_METHODS[kind]}"


def _is_hub_id(name: str) -> bool:
    is_file = Path(name).exists() or re.search(r"\.(jsonl?|[ct]sv|txt|parquet|gz)$", name)
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII)) and not is_file


def _named(name: str, section: str) -> str:
    if _is_hub_id(name):
        return f"[{plain_text(name)}](https://huggingface.co/{section}{name})"
    return plain_text(Path(redacted(name).partition("?")[0]).absolute().name)


def plain_text(value: Any) -> str:
    """Formats a value as one line with Markdown's special characters escaped."""
    text = (
        value if isinstance(value, str) else f"{value:.6g}" if isinstance(value, float) else json.dumps(value)
    )
    return re.sub(r"[\\`*\[\]<>|&#~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _table(title: str, head: str, values: Mapping[str, Any]) -> list[str]:
    return [f"## {title}", markdown_table([(head, "Value"), *values.items()])] if values else []


def markdown_table(rows: Sequence[Sequence[Any]]) -> str:
    heading, *lines = (f"| {' | '.join(map(plain_text, row))} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *lines])


def _versions() -> dict[str, str]:
    names = ("burnish", "transformers", "torch", "tokenizers")
    return {name: found.version for name in names for found in distributions(name=name)}
