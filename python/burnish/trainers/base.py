"""What the seven trainers share: models in, the engine's loop observed, models out."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.trainer_utils import TrainOutput, set_seed

from burnish import _engine
from burnish.errors import BurnishError
from burnish.generation import Prompt, complete, sampling_options
from burnish.logs.preview import print_rows
from burnish.models import Placement, Source
from burnish.models.saving import check_spares_base, make_writable, save_model
from burnish.models.source import config_json
from burnish.models.tokens import align_special_tokens, load_tokenizer, stop_token_ids
from burnish.ranks import current_launch
from burnish.ranks.layout import Layout
from burnish.ranks.mesh import Mesh, agree_on_options
from burnish.runs.folder import Resume
from burnish.trainers.arguments import refuse, refuse_overrides
from burnish.trainers.cast import Cast
from burnish.trainers.events import Callbacks
from burnish.trainers.habits import TrainerHabits
from burnish.trainers.identity import Identity
from burnish.trainers.opening import opened, require_shared
from burnish.trainers.publishing import Publishing
from burnish.trainers.reporting import Config
from burnish.trainers.run import Run


class Trainer(Publishing[Config], TrainerHabits):
    """A subclass says how its rows are read (`_prepare`) and which models take part (`_load_models`)."""

    def __init__(
        self,
        model: Any,
        args: Config,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        *,
        callbacks: Sequence[Any] | None = None,
        peft_config: Any = None,
        tokenizer: Any = None,
        **lacking: Any,
    ) -> None:
        refuse(lacking, type(self).__name__)
        refuse_overrides(type(self))
        args.validate()
        if train_dataset is None:
            raise BurnishError("train_dataset is missing: give the rows to train on.")
        if eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise BurnishError(
                "There is no eval_dataset: give one, or unset eval_strategy and eval_on_start."
            )
        if args.saves_best and args.eval_strategy == "no":
            asking = "load_best_model_at_end" if args.load_best_model_at_end else "save_strategy best"
            raise BurnishError(f"{asking} needs evaluations to compare: set eval_strategy to steps or epoch.")
        layout = Layout.of(args, current_launch())
        source = Source.of(model, args.model_init_kwargs)
        is_adapted = peft_config is not None or source.lora is not None
        outline = Placement(use_cpu=args.use_cpu, bf16=args.bf16, trainable=not is_adapted)
        self._mesh = Mesh.open(args, layout, config_json(source.config), outline.engine_options)
        super().__init__(args, self._mesh.ranks)
        set_seed(args.seed)  # for reward functions and callbacks; the engine has its own generators
        self._identity: Identity | None = None  # of the latest call of `train`
        self._trained_in: Path | None = None
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        with self._ranks.watching():
            if not args.dry_run:
                self._ranks.on_first("opening output_dir", lambda: make_writable(self._folder))
            # Everything that can be wrong is tried before the slow part, which is loading the weights.
            self._load_tokenizer(source, tokenizer if processing_class is None else processing_class)
            _engine.check_options(args.kind, json.dumps(self._engine_options()), layout.replicas)
            self.callback_handler = Callbacks(args, self._model_for_callbacks, self.processing_class)
            for callback in callbacks or ():
                self.add_callback(callback)
            self._train_rows = self._prepare(train_dataset, evaluation=False)
            self._eval_rows = {} if eval_dataset is None else self._prepare_evaluation(eval_dataset)
            self._prepare_to_publish()

            self._cast = Cast(args, len(self.processing_class), self._mesh)
            self._load_models(source, peft_config)
            check_spares_base(self._cast.policy, self._folder)
            self._cast.engine(self._engine_options())
            self._tell("init_end")

    @property
    def model(self) -> Any:
        """A transformers or PEFT model whose parameters are the very weights that train.

        Where those are spread over ranks, it has a copy of them after `gather_model`.
        """
        return self._cast.policy.module

    @model.setter
    def model(self, module: Any) -> None:
        self._cast.replace_policy(module)

    def gather_model(self) -> Any:
        """`model`, with all of its weights on every rank. All ranks must call this."""
        return self._cast.current_policy().gather()

    @property
    def engine_model(self) -> _engine.Model:
        return self._cast.current_policy().engine

    @property
    def engine(self) -> _engine.Trainer:
        return self._cast.engine(self._engine_options())

    def train(
        self, resume_from_checkpoint: Resume = None, *, ignore_keys_for_eval: Any = None, **lacking: Any
    ) -> TrainOutput:
        """`resume_from_checkpoint` is a checkpoint, or True for the newest. None takes the config's."""
        refuse(lacking, "train")
        if self.args.dry_run:
            self.preview()
            raise SystemExit(0)  # The rest of a script would save an untrained model.
        if Layout.of(self.args, self._ranks.launch) != self._mesh.layout:
            raise BurnishError(
                "The options that spread the model cannot change once it is loaded: make a new trainer."
            )
        agree_on_options(self._ranks, self.args, self._mesh.layout)
        resume = (
            self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        )
        overwrite = self.args.overwrite_output_dir or self._folder == self._trained_in
        with self._ranks.watching():
            with opened(self._folder, self._ranks, resume, overwrite=overwrite) as checkpoint:
                summary = self._run(checkpoint)
            self.state.total_flos = summary["total_flos"]
            self.log(summary)
            self._tell("train_end")
        metrics = summary | {"epoch": self.state.epoch or 0.0}
        return TrainOutput(self.state.global_step, summary["train_loss"], metrics)

    def preview(self) -> None:
        """Shows the first rows as tokens, with those that are trained on marked, and the memory plan."""
        if self._ranks.is_first:
            print_rows(self._train_rows, self.processing_class, paired=self.args.kind in ("dpo", "reward"))
        self._display.memory(self.engine_model.device, self.engine.memory_plan())

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Evaluates on the trainer's datasets, on one of them by name, or on those given."""
        metrics: dict[str, float] = {}
        for name, rows in self._rows_to_evaluate(eval_dataset).items():
            prefix = f"{metric_key_prefix}_{name}" if name else metric_key_prefix
            scores = {f"{prefix}_{key}": value for key, value in self._evaluate(rows).items()}
            self.log(scores)
            self._tell("evaluate", metrics=scores)
            metrics |= scores
        return metrics | {"epoch": self.state.epoch or 0.0}

    def generate(self, prompts: Sequence[Prompt], **sampling: Any) -> list[str]:
        """Completes texts or chats on the training weights, sampling as an RL trainer's rollouts do.

        `sampling` overrides max_new_tokens, num_generations, temperature (0 is greedy), top_k, top_p, min_p,
        repetition_penalty, stop_token_ids or seed.
        """
        options = self._engine_options() | {"num_generations": 1} | sampling_options(sampling)
        template = getattr(self.args, "chat_template_kwargs", None) or {}
        return complete(self.engine_model, self.processing_class, prompts, options, **template)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Writes a folder that transformers loads: an adapter alone, unless `save_merged_model` is set."""
        folder = Path(output_dir or self._folder)
        self._write_model(folder)
        self._publish(folder)

    def _write_model(self, folder: Path) -> None:
        policy = self._cast.current_policy()
        save_model(policy, self.processing_class, folder, merged=self.args.save_merged_model)

    def _run(self, checkpoint: Path | None) -> dict[str, float]:
        engine = self.engine
        if self.engine_model.is_spread:
            require_shared(self._folder, self._ranks)
        self._identity = self._identify(checkpoint)
        run, self._trained_in = Run(self, self._identity, checkpoint), self._folder
        self._display.memory(self.engine_model.device, engine.memory_plan())
        if self._ranks.is_first:
            self._identity.write(self._folder, memory_plan=engine.memory_plan())  # for `burnish report`
        with self._cast.training(), self._display.training():
            for rows in self._eval_rows.values():
                engine.prepare(rows)
            return run.train(self._train_rows)

    def _identify(self, checkpoint: Path | None) -> Identity:
        rewards = self._engine_options().get("reward_names")
        identity = Identity.of(self.args, self._cast, self._train_rows, rewards)
        fingerprints = {
            "model": identity.model,
            "ref_model": identity.reference,
            "train_dataset": identity.dataset,
        }
        self._ranks.require_same(
            {f"the fingerprint of {name}": value for name, value in fingerprints.items()}
            | {"the adapter": identity.lora, "reward_funcs": rewards, "bf16": identity.options["bf16"]}
        )
        if checkpoint is None:
            return identity
        if earlier := self._identity:  # The weights have moved since this trainer began.
            identity = dataclasses.replace(identity, model=earlier.model, reference=earlier.reference)
        return identity.resuming(checkpoint)

    def _load_tokenizer(self, source: Source, given: Any) -> None:
        if not isinstance(given, PreTrainedTokenizerBase | None):
            raise BurnishError(f"processing_class must be a tokenizer, not a {type(given).__name__}.")
        self.processing_class = (
            load_tokenizer(source, self.args.trust_remote_code) if given is None else given
        )
        self._context_length: int = source.config.max_position_embeddings
        self._set_up_tokens()
        align_special_tokens(self.processing_class, source)
        self._stop_token_ids = stop_token_ids(self.processing_class, source)

    def _set_up_tokens(self) -> None:
        """Runs once the tokenizer is loaded, before anything reads it."""

    def _prepare(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        raise NotImplementedError

    def _load_models(self, source: Source, peft_config: Any) -> None:
        self._cast.load_policy(source, peft_config)

    def _engine_options(self) -> dict[str, Any]:
        trace = {"profile_path": str(self._folder / "trace.json")} if self.args.profile else {}
        return self.args.engine_options() | trace | {"stop_token_ids": self._stop_token_ids}

    def _model_for_callbacks(self) -> Any:
        """None for an adapter where PEFT is not installed, since trackers do well without a model."""
        policy = self._cast.policy
        return policy.module if policy.lora is None or importlib.util.find_spec("peft") else None

    def _prepare_evaluation(self, datasets: Any) -> dict[str, _engine.Dataset]:
        named = datasets if isinstance(datasets, Mapping) else {"": datasets}
        return {name: self._prepare(dataset, evaluation=True) for name, dataset in named.items()}

    def _rows_to_evaluate(self, wanted: Any) -> dict[str, _engine.Dataset]:
        if wanted is not None and not isinstance(wanted, str):
            return self._prepare_evaluation(wanted)
        if not self._eval_rows:
            raise BurnishError("There is no eval_dataset: give one to the trainer or to evaluate.")
        if wanted is not None and wanted not in self._eval_rows:
            raise BurnishError(f"eval_dataset has no {wanted!r}: choose from {list(self._eval_rows)}.")
        return self._eval_rows if wanted is None else {"": self._eval_rows[wanted]}

    def _evaluate(self, rows: _engine.Dataset) -> dict[str, float]:
        started = time.perf_counter()
        metrics = self.engine.evaluate(rows)
        seconds, size = time.perf_counter() - started, rows.size()
        return metrics | {"runtime": seconds} | ({"samples_per_second": size / seconds} if size else {})
