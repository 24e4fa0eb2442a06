"""The file names that belong to a run or to a saved model. Any other file in a folder is the user's."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from burnish.logs.files import read_lines

PREVIOUS_RUNS = "previous-runs"
MANIFEST = "checkpoint.json"
BASE_MODEL = r"base_model(-\d+)?"  # This is the folder of a base that was saved with its adapter.
VALUE_MODEL, PRM_MODEL = "value_model", "prm_model"
# The value head is in a subfolder, because servers load every safetensors file next to a model.
VALUE_HEAD = f"{VALUE_MODEL}/value_head.safetensors"
CARD_MARK = "<!-- Burnish writes this card again at each save. Remove this line to keep your own changes. -->"

_FULL_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"),
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_FILES = (*_ADAPTER_WEIGHTS, "adapter_config.json")
# These are all the files that transformers, PEFT or a later run would read as part of the model.
MODEL_FILES = (
    *(*_FULL_WEIGHTS, "config.json", "generation_config.json", *ADAPTER_FILES),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", "tekken.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
AUXILIARY_MODELS = (VALUE_MODEL, PRM_MODEL)
LOGS = ("metrics.jsonl", "completions.jsonl", "run.json")
RESULTS = (
    *("trainer_state.json", "trace.json", "report.html"),
    *(f"{split}_results.json" for split in ("train", "eval", "test", "predict", "all")),
)


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def is_user_file(log: Path) -> bool:
    """Whether a file has the name of one of `LOGS`, but was not written by Burnish."""
    if not log.is_file() or not log.stat().st_size:
        return False
    keys = {"metrics.jsonl": {"step", "epoch"}, "completions.jsonl": {"step", "split"}}
    with log.open("rb") as file:
        try:
            first = dict(json.loads(file.readline() if log.name in keys else file.read()))
        except (ValueError, TypeError, RecursionError):
            return True
    return not first.keys() >= keys.get(log.name, {"version", "trainer", "options"})


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Returns the folder's checkpoints by step, the earliest first. They may be damaged."""
    named = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*"))
    paths = sorted((int(found[1]), folder / found[0]) for found in named if found)
    return {step: path for step, path in paths if any(path.glob("*"))}


def is_inside(checkpoint: Path, folder: Path) -> bool:
    """Whether the checkpoint is one of the folder's, even if the folder only has a link to it."""
    return checkpoint.resolve() in (path.resolve() for path in folder.glob("checkpoint-*"))


def weights_in(folder: Path) -> list[Path]:
    return matching(folder, (*_FULL_WEIGHTS, *_ADAPTER_WEIGHTS))


def model_files_in(folder: Path) -> list[Path]:
    """Returns the model's files, including those of a critic or a process reward model."""
    auxiliary = [f"{name}/{pattern}" for name in AUXILIARY_MODELS for pattern in MODEL_FILES]
    return matching(folder, (*MODEL_FILES, VALUE_HEAD, *auxiliary))


def card_in(folder: Path) -> list[Path]:
    """Returns a list with the README if Burnish wrote it, and otherwise an empty list."""
    return [path for path in folder.glob("README.md") if CARD_MARK.encode() in path.read_bytes()]


def own_card(folder: Path) -> str:
    """The model card that Burnish wrote in a folder, if any. A folder of `save_model` has no other record."""
    return "".join(path.read_text(encoding="utf-8") for path in card_in(folder))


def step_in_card(folder: Path) -> int | None:
    """The step at which the folder's model was saved."""
    found = re.search(r"^\| step \| (\d+) \|$", own_card(folder), re.MULTILINE)
    return int(found[1]) if found else None


def holds_run(folder: Path) -> bool:
    logs = read_lines(folder / "metrics.jsonl")
    return bool(checkpoints_in(folder)) or any(entry.get("step") for entry in logs)


def final_step(folder: Path) -> int | None:
    """Returns the step at which the folder's run ended, or None if it has not ended."""
    ends = [
        entry.get("step", 0) for entry in read_lines(folder / "metrics.jsonl") if "train_runtime" in entry
    ]
    return ends[-1] if ends else None
