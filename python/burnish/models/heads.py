"""Which head a model is loaded with, and where that head's weights come from."""

from typing import Literal, TypeAlias

from burnish.errors import BurnishError
from burnish.models.adapting import stored_rows
from burnish.models.source import Source
from burnish.models.tensors import Tensors, shapes_of, with_file
from burnish.notices import notice
from burnish.runs.contents import VALUE_HEAD

Head: TypeAlias = Literal["language", "scores", "language_and_value"]
# The engine refuses a checkpoint with any other weights that it has no place for.
_UNUSED_HEADS = {
    "language": ("score.", "v_head.", "value_head."),
    "scores": ("lm_head.", "v_head.", "value_head."),
    "language_and_value": ("score.", "v_head."),
}


def fit_head(
    source: Source, head: Head, weights: Tensors, adapter: Tensors | None, labels: int | None
) -> None:
    """Checks that the model has this head or can be given it, and sets a classifier's `num_labels`."""
    if source.is_classifier and head != "scores":
        raise BurnishError(f"{source.name!r} is a sequence classifier, but a language model is needed.")
    names = shapes_of(weights)
    if heads := [name for name in names if name.startswith(_UNUSED_HEADS[head])]:
        notice(f"{source.name!r} has weights of another head, which are not used: {', '.join(heads)}")
    if head != "scores":
        return
    if source.is_classifier and "score.weight" not in names and not stored_rows(adapter, "score"):
        raise BurnishError(
            f"{source.name!r} is a sequence classifier, but its weights have no score.weight, so its "
            "scores would be random: save it again with its head."
        )
    if source.module is not None and not source.is_classifier:
        raise BurnishError(
            "A reward or value model must be a sequence classifier: load it with "
            "AutoModelForSequenceClassification and num_labels=1, or give its name."
        )
    stored = (stored_rows(adapter, "score") or source.config.num_labels) if source.is_classifier else labels
    if stored is None:
        raise BurnishError(f"{source.name!r} has no head that scores: train one with `burnish reward`.")
    if labels not in (None, stored):
        raise BurnishError(f"{source.name!r} has {stored} labels: give a model with num_labels={labels}.")
    source.config.num_labels = stored


def with_value_head(source: Source, weights: Tensors) -> Tensors:
    """Adds the one that an earlier PPO run saved beside the model, if there is one."""
    files = source.adapter_files or source.files
    path = files.find(VALUE_HEAD) if source.module is None or files.is_local else None
    return weights if path is None else with_file(weights, str(path))
