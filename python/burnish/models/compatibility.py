"""Saves configs and tokenizers so that transformers 4, which many servers use, reads them rightly too."""

import json
from pathlib import Path
from typing import Any

from burnish.models.files import read_json

# transformers 4 loads these from tokenizer.json as it is. Others it lacks, or rebuilds with its own defaults.
_SAME_IN_BOTH = ("GPT2Tokenizer", "Qwen2Tokenizer")


def save_config(config: Any, folder: Path) -> None:
    """Given only `rope_parameters`, transformers 4 silently takes a base of 10,000 and no scaling."""
    config.save_pretrained(folder)
    values = read_json(folder / "config.json")
    if rope := dict(values.get("rope_parameters") or {}):
        values["rope_theta"] = rope.pop("rope_theta")
        values["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
        _write(folder / "config.json", values)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    for path in folder.glob("tokenizer_config.json"):
        _write(path, _for_both_versions(read_json(path), tokenizer))


def _for_both_versions(values: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    if isinstance(values.get("extra_special_tokens"), list):  # In transformers 4 this name is a dictionary's.
        values["additional_special_tokens"] = values.pop("extra_special_tokens")
    has_own_code = "auto_map" in values
    if tokenizer.is_fast and not has_own_code and values["tokenizer_class"] not in _SAME_IN_BOTH:
        values["tokenizer_class"] = "PreTrainedTokenizerFast"
        values |= {name: getattr(tokenizer, name) for name in ("model_input_names", "padding_side")}
    return values


def _write(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
