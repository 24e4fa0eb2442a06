"""On-policy distillation: the student samples, and learns a teacher's distribution at each token."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from burnish import _engine
from burnish.configs import DistillationConfig
from burnish.data.rows import RowError, cell, enumerate_rows, is_stream
from burnish.errors import BurnishError
from burnish.models import ModelSource
from burnish.models.loading import Head
from burnish.models.tokens import load_tokenizer
from burnish.trainers.online import OnlineTrainer


class DistillationTrainer(OnlineTrainer[DistillationConfig]):
    """`teacher_model` is a model, its name, or a dict of those from which a row's `teacher_id` chooses."""

    config_class = DistillationConfig

    def __init__(
        self,
        model: Any,
        teacher_model: Any = None,
        args: DistillationConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **common: Any,
    ) -> None:
        args = DistillationConfig.adopt(args)
        if (teacher_model is None) == (args.teacher_model_name_or_path is None):
            raise BurnishError("Give the teacher once: as teacher_model, or as teacher_model_name_or_path.")
        for name in ("policy_loss", "reward_funcs"):
            if common.pop(name, None) is not None:
                raise BurnishError(
                    f"{name} is given, but the loss of distillation is a divergence. Leave it out."
                )
        self.teacher_model = args.teacher_model_name_or_path if teacher_model is None else teacher_model
        self.teacher_names = list(self.teacher_model) if isinstance(self.teacher_model, Mapping) else []
        super().__init__(model, None, args, train_dataset, eval_dataset, processing_class, **common)

    def _tokenize_dataset(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        prompts: Any = super()._tokenize_dataset(dataset, evaluation=evaluation)
        return cast(
            "_engine.Dataset", RoutedPrompts(prompts, self.teacher_names) if self.teacher_names else prompts
        )

    def _load_models(self, source: ModelSource, peft_config: Any, head: Head = "language") -> None:
        args, given = self.args, self.teacher_model
        revision = {"revision": args.teacher_model_revision} if args.teacher_model_revision else {}
        for teacher in given.values() if isinstance(given, Mapping) else [given]:
            if teacher is source.module:
                raise BurnishError("teacher_model is the student itself, which will change: give a copy.")
            options = revision | (args.teacher_model_init_kwargs or {})
            found = ModelSource.of(teacher, options, args.trust_remote_code, args.model_impl)
            _require_same_tokens(found, self.tokenizer)
            self._models.load_teacher(found)
        self._models.teacher_names = list(map(str, self.teacher_names))
        super()._load_models(source, peft_config)


def _require_same_tokens(teacher: ModelSource, students: Any) -> None:
    """Added tokens are not compared, since a base model and its chat model often name them differently."""
    try:
        teachers = load_tokenizer(teacher, teacher.trust_remote_code)
    except BurnishError:  # A teacher needs no tokenizer, and a loaded one may have no files at all.
        return
    added = {*teachers.get_added_vocab().values(), *students.get_added_vocab().values()}
    if differing := [
        id_ for _, id_ in teachers.get_vocab().items() ^ students.get_vocab().items() if id_ not in added
    ]:
        raise BurnishError(
            f"The teacher {teacher.name!r} has another tokenizer than the student: token {min(differing)} "
            "differs. Choose a teacher of the student's family."
        )


class RoutedExample(NamedTuple):
    sequences: Any
    margin: float
    teacher: int


class RoutedPrompts:
    """A dataset of prompts, each with the index of the teacher that its `teacher_id` names."""

    def __init__(self, prompts: Any, names: list[Any]) -> None:
        self._prompts, self._names = prompts, names
        for index, row in () if is_stream(prompts.rows) else enumerate_rows(prompts.rows):
            self._teacher_of(index, row)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._prompts, name)

    def fetch(self, rows: list[int]) -> list[RoutedExample]:
        examples = self._prompts.fetch(rows)
        fetched = map(self._prompts.fetched, rows[: len(examples)])
        return [
            RoutedExample(example.sequences, 0.0, self._teacher_of(prompt.index, prompt.row))
            for example, prompt in zip(examples, fetched, strict=True)
        ]

    def _teacher_of(self, index: int, row: Any) -> int:
        if (name := cell(row, "teacher_id")) not in self._names:
            raise RowError(f"has {name!r} in `teacher_id`, but the teachers are {self._names}.").in_row(index)
        return self._names.index(name)
