"""Refuses the columns to which TRL, verl, LLaMA-Factory or a tokenizer give a meaning that Burnish lacks."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from burnish.data.rows import Row, RowError, Rows, cell, enumerate_rows, filled_cell, is_stream
from burnish.data.tokenized import IGNORED_LABEL, LOSS_MASKS
from burnish.errors import BurnishError
from burnish.logs.progress import counted, task


class Rule(NamedTuple):
    """A reason to refuse some columns.

    `applies` gets the row and the cell. Empty `kinds` means all trainers.
    """

    columns: tuple[str, ...]
    reason: str
    kinds: tuple[str, ...] = ()
    applies: Callable[[Row, Any], bool] = lambda row, value: True


def _has_agent_settings(row: Row, info: Any) -> bool:
    names = ("need_tools_kwargs", "tools_kwargs", "interaction_kwargs")
    return isinstance(info, Mapping) and any(info.get(name) for name in names)


def _is_false(value: Any) -> bool:
    return str(value).strip().lower() in ("false", "0", "0.0")


def _is_undesirable_label(row: Row, label: Any) -> bool:
    """Whether this is a KTO row with a false label.

    In BoolQ, a completion that spells the label is correct.
    """
    if (answer := cell(row, "completion")) is None or not _is_false(label):
        return False
    if isinstance(answer, list) and answer and isinstance(answer[-1], Mapping):
        answer = answer[-1].get("content")
    word = str(answer).strip().lower().removesuffix(".")
    return not (word == "no" or _is_false(word))


_UNDESIRABLE = "False or 0 there marks an undesirable answer in KTO's format, and SFT would learn to give it"
RULES = (
    Rule(("image", "images"), "images need a vision-language model, and a reward model cannot be one"),
    Rule(
        ("video", "videos", "audio", "audios", "pixel_values", "multi_modal_data"),
        "Burnish trains only on text and on the columns `image` and `images`",
    ),
    Rule(
        ("inputs_embeds", "shift_labels", "cu_seqlens", "cu_seq_lens_q"),
        "Burnish reads only `input_ids`, `labels`, masks and `seq_lengths`",
    ),
    Rule(
        ("completion_mask", "seq_lengths", "position_ids", *LOSS_MASKS),
        "it describes `input_ids`, which the row lacks",
        ("sft",),
        lambda row, value: cell(row, "input_ids") is None,
    ),
    Rule(
        ("labels",),
        "it describes `input_ids`, which the row lacks",
        ("sft",),
        lambda row, value: (
            isinstance(value, list) and IGNORED_LABEL in value and cell(row, "input_ids") is None
        ),
    ),
    Rule(("label",), _UNDESIRABLE, ("sft",), _is_undesirable_label),
    Rule(("kto_tag",), _UNDESIRABLE, ("sft",), lambda row, value: _is_false(value)),
    Rule(
        ("ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_kl_logps"),
        "Burnish computes these from the reference model",
        ("dpo", "kto"),
    ),
    Rule(
        ("agent_name",),
        "verl's agent loops are not read: give tools or environment_factory",
        ("prompt",),
        lambda row, value: (
            isinstance(value, str) and value.endswith("_agent") and value != "single_turn_agent"
        ),
    ),
    Rule(
        ("extra_info",),
        "verl's tools and interactions are not read: give tools or environment_factory",
        ("prompt",),
        _has_agent_settings,
    ),
)


def refuse_columns(row: Row, kind: str) -> None:
    """Raises if the row has an unsupported column. `kind` is sft, dpo, reward or prompt."""
    for column, rule in _rules_for(tuple(row), kind):
        if (value := filled_cell(row, column)) is not None and rule.applies(row, value):
            raise RowError(
                f"has `{column}`, but {rule.reason}. Remove the row or, if the column means something else, "
                "remove or rename it."
            )


@lru_cache(maxsize=256)
def _rules_for(columns: tuple[str, ...], kind: str) -> list[tuple[str, Rule]]:
    rules = [rule for rule in RULES if kind in (rule.kinds or (kind,))]
    return [(name, rule) for name in columns for rule in rules if str(name).strip().lower() in rule.columns]


def has_transform(rows: Rows) -> bool:
    form = getattr(rows, "format", None)
    return isinstance(form, Mapping) and form.get("type") == "custom"


def refuse_random_transform(rows: Rows, advice: str = "") -> None:
    """Refuses a random `with_transform`, since tokenising once would freeze a single draw of it."""
    if is_stream(rows) or not has_transform(rows):
        return
    with task("Checking the transform", len(rows)) as progress:
        pairs = counted(zip(enumerate_rows(rows), enumerate_rows(rows), strict=True), progress)
        if any(
            _differ(cell(first, name), cell(again, name))
            for (_, first), (_, again) in pairs
            for name in first
        ):
            raise BurnishError(
                "The dataset's transform gives different rows each time, but rows are tokenised once. "
                f"Apply it with Dataset.map{advice}."
            )


def _differ(first: Any, again: Any) -> bool:
    return isinstance(first, str | list) and first != again
