"""What the seven trainers share: models in, the engine's loop observed, models out."""

from __future__ import annotations

import importlib.util
import json
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.trainer_utils import set_seed

from burnish import _engine
from burnish.configs import TrainingConfig
from burnish.errors import BurnishError
from burnish.generation import Prompt, complete, sampling_options
from burnish.logs.preview import print_rows
from burnish.models import Placement, Source
from burnish.models.config import config_json
from burnish.models.tokens import align_special_tokens, load_tokenizer, stop_token_ids
from burnish.ranks import current_launch
from burnish.ranks.layout import Layout
from burnish.ranks.mesh import Mesh, agree_on_options
from burnish.trainers.arguments import refuse
from burnish.trainers.attributes import CheckedAttributes, refuse_overrides
from burnish.trainers.cast import Cast
from burnish.trainers.changes import DATA_OPTIONS, OptionChanges
from burnish.trainers.datasets import PreparedDatasets, dataset_version
from burnish.trainers.events import Callbacks
from burnish.trainers.habits import TrainerHabits
from burnish.trainers.reporting import Config
from burnish.trainers.training import Training


class Trainer(Training[Config], TrainerHabits, CheckedAttributes):
    """A subclass says how its rows are read (`_prepare`) and which models take part (`_load_models`)."""

    config_class: type[Config]
    _context_length: int  # the most tokens in a sequence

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
        _check_datasets(args, train_dataset, eval_dataset)
        layout = Layout.of(args, current_launch())
        source = Source.of(model, args.model_init_kwargs, args.trust_remote_code)
        is_adapted = peft_config is not None or source.lora is not None
        outline = Placement(use_cpu=args.use_cpu, bf16=args.bf16, trainable=not is_adapted)
        self._mesh = Mesh.open(args, layout, config_json(source.config), outline.engine_options)
        super().__init__(args, self._mesh.ranks)
        set_seed(args.seed)  # for reward functions and callbacks; the engine has its own generators
        self._now = datetime.now()
        self._options = OptionChanges(args)
        self._changed: set[str] = set()  # what has changed, and has not yet been taken up
        self._rewards_to_resume: list[str] | None = None
        self._data_changes = 0  # how often the options that tokenising reads have changed
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        with self._ranks.watching():
            self._check_output_dir()
            # Everything that can be wrong is tried before the slow part, which is loading the weights.
            self._load_tokenizer(source, tokenizer if processing_class is None else processing_class)
            self._sent_options = self._engine_options()
            if "reward_names" in self._sent_options:
                source.sampling(self._sent_options)
            _engine.check_options(args.kind, json.dumps(self._sent_options), layout.replicas)
            self.callback_handler = Callbacks(args, self._model_for_callbacks, self.processing_class)
            for callback in callbacks or ():
                self.add_callback(callback)
            self._prepared = PreparedDatasets(self._prepare)
            _ = self._train_rows, self._eval_rows
            self._prepare_to_publish()

            self._cast = Cast(args, len(self.processing_class), self._mesh)
            self._load_models(source, peft_config)
            if (positions := self._cast.context_length) < self._context_length:
                self._context_length, self._data_changes = positions, 1  # The rows must fit every model.
                _ = self._train_rows, self._eval_rows
            self._check_output_spares_models()
            self._cast.engine(self._sent_options)
            self._is_constructed = True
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
        """The engine's trainer, under the options and with the model as the script has left them."""
        self._follow_script()
        return self._cast.engine(self._sent_options)

    def preview(self) -> None:
        """Shows the first rows as tokens, with those that are trained on marked, and the memory plan."""
        if self._ranks.is_first:
            print_rows(self._train_rows, self.processing_class, paired=self.args.kind in ("dpo", "reward"))
        self._display.memory(self.engine_model.device, self.engine.memory_plan())

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Evaluates on the trainer's datasets, on one of them by name, or on those given."""
        self._follow_script()
        metrics: dict[str, float] = {}
        for name, rows in self._rows_to_evaluate(eval_dataset).items():
            prefix = f"{metric_key_prefix}_{name}" if name else metric_key_prefix
            scores = {f"{prefix}_{key}": value for key, value in self._evaluate_rows(rows).items()}
            self.log(scores)
            self._tell("evaluate", metrics=scores)
            metrics |= scores
        return metrics | {"epoch": self.state.epoch or 0.0}

    def generate(self, prompts: Sequence[Prompt], **sampling: Any) -> list[str]:
        """Completes texts or chats on the training weights, sampling as an RL trainer's rollouts do.

        `sampling` overrides max_new_tokens, num_generations, temperature (0 is greedy), top_k, top_p, min_p,
        repetition_penalty, stop_token_ids or seed.
        """
        self._follow_script()
        options = self._sent_options | {"num_generations": 1} | sampling_options(sampling)
        template = getattr(self.args, "chat_template_kwargs", None) or {}
        policy = self._cast.current_policy()
        return complete(policy.engine, self.processing_class, prompts, policy.sampling(options), **template)

    def _check_before_training(self) -> None:
        refuse_overrides(type(self))
        self._follow_script()
        _check_datasets(self.args, self.train_dataset, self.eval_dataset)
        agree_on_options(self._ranks, self.args, self._mesh.layout)
        self._options.begin_run()
        self._dataset_at_start = dataset_version(self.train_dataset)
        self._rewards_at_start, self._rewards_to_resume = self._reward_names(), None

    def _follow_script(self) -> None:
        """Takes up what a script or a callback has changed in the config or assigned to the trainer."""
        in_run = self._cast.is_training
        if not isinstance(self.args, self.config_class):
            self.args = self.config_class.adopt(self.args)
        if in_run and dataset_version(self.train_dataset) != self._dataset_at_start:
            raise BurnishError(
                "train_dataset cannot change during training: stop the run, assign it, and call train again."
            )
        self._changed |= self._options.take(self.args, in_run=in_run)
        self._follow_rewards(self._changed)
        if not in_run or self.callback_handler.has_own_callbacks():
            self._follow_tokens(self._changed)
        if self._changed:
            self._sent_options = self._engine_options()
            affects_rows = self._changed & {*DATA_OPTIONS, "reward_funcs", "processing_class"}
            self._data_changes += bool(affects_rows) and not in_run
            self._changed.clear()

    def _follow_tokens(self, changed: set[str]) -> None:
        """A script may edit the tokenizer, resize the model, or change the tokens at which it stops."""
        policy, tokenizer = self._cast.current_policy(), self.processing_class
        now, earlier = _token_settings(tokenizer, policy.source), self._token_settings
        if self._cast.is_training and now[0] != earlier[0]:
            raise BurnishError(
                "The tokenizer cannot change during training: stop the run, and call train again."
            )
        if now != earlier:
            self._read_tokens(policy.source)
            self._vocab_size = policy.engine.vocab_size
            changed.add("processing_class" if now[0] != earlier[0] else "stop_token_ids")

    def _follow_rewards(self, changed: set[str]) -> None:
        """Adds "reward_funcs" to the names of the changed options, if those were replaced."""

    def _apply_changes(self) -> None:
        _ = self.engine
        needed, self._rewards_to_resume = self._rewards_to_resume, None
        if needed and needed != self._reward_names() == self._rewards_at_start:
            raise BurnishError(
                f"A callback had changed reward_funcs to {', '.join(needed)} before this checkpoint. "
                "Assign those to the trainer before resuming it."
            )
        if self.callback_handler.has_own_callbacks():
            self._cast.follow_edits()
        if self._ranks.launch.size > 1:
            self._ranks.require_same({"what callbacks have changed": self._changes_in_run()})

    def _changes_in_run(self) -> dict[str, Any]:
        rewards = self._reward_names()
        return {
            "options": self._options.since_run_began(self.args),
            "frozen": self._cast.frozen(),
            "reward_names": None if rewards == self._rewards_at_start else rewards,
        }

    def _restore_changes(self, changes: Mapping[str, Any]) -> None:
        self._options.restore(self.args, changes.get("options", {}))
        self._cast.resume(changes.get("frozen", []))
        self._rewards_to_resume = changes.get("reward_names")  # Functions cannot be stored.

    def _reward_names(self) -> list[str] | None:
        return None

    @property
    def _train_rows(self) -> _engine.Dataset:
        return self._prepared.training(
            self.train_dataset, (self._now, self._data_changes), self.args.max_steps
        )

    @property
    def _eval_rows(self) -> dict[str, _engine.Dataset]:
        return self._prepared.evaluation(self.eval_dataset, (self._now, self._data_changes))

    def _load_tokenizer(self, source: Source, given: Any) -> None:
        if not isinstance(given, PreTrainedTokenizerBase | None):
            raise BurnishError(f"processing_class must be a tokenizer, not a {type(given).__name__}.")
        self.processing_class = (
            load_tokenizer(source, self.args.trust_remote_code) if given is None else given
        )
        self._context_length = source.context_length
        self._set_up_tokens()
        self._vocab_size = max(source.config.vocab_size, len(self.processing_class))
        self._read_tokens(source)

    def _read_tokens(self, source: Source) -> None:
        align_special_tokens(self.processing_class, source)
        self._stop_token_ids = stop_token_ids(self.processing_class, source)
        self._token_settings = _token_settings(self.processing_class, source)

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

    def _rows_to_evaluate(self, wanted: Any) -> dict[str, _engine.Dataset]:
        if wanted is not None and not isinstance(wanted, str):
            return PreparedDatasets(self._prepare).evaluation(wanted, None)
        if not self._eval_rows:
            raise BurnishError("There is no eval_dataset: give one to the trainer or to evaluate.")
        if wanted is not None and wanted not in self._eval_rows:
            raise BurnishError(f"eval_dataset has no {wanted!r}: choose from {list(self._eval_rows)}.")
        return self._eval_rows if wanted is None else {"": self._eval_rows[wanted]}

    def _evaluate_rows(self, rows: _engine.Dataset) -> dict[str, float]:
        started = time.perf_counter()
        metrics = self.engine.evaluate(rows)
        seconds, size = time.perf_counter() - started, rows.size()
        return metrics | {"runtime": seconds} | ({"samples_per_second": size / seconds} if size else {})


def _check_datasets(args: TrainingConfig, train_dataset: Any, eval_dataset: Any) -> None:
    if train_dataset is None:
        raise BurnishError("train_dataset is missing: give the rows to train on.")
    if eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
        raise BurnishError("There is no eval_dataset: give one, or unset eval_strategy and eval_on_start.")
    if args.saves_best and args.eval_strategy == "no":
        asking = "load_best_model_at_end" if args.load_best_model_at_end else "save_strategy best"
        raise BurnishError(f"{asking} needs evaluations to compare: set eval_strategy to steps or epoch.")


def _token_settings(tokenizer: Any, source: Source) -> list[str]:
    tokens = (tokenizer.chat_template, len(tokenizer.added_tokens_decoder), tokenizer.special_tokens_map)
    return [repr(tokens), repr(source.generation_config.eos_token_id)]
