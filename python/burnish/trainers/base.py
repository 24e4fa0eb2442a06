"""The `Trainer` class, which has TRL's public methods and hands each job to a collaborator."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, TypeVar

from huggingface_hub import CommitInfo
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_utils import PredictionOutput, TrainOutput, set_seed

from burnish import _engine
from burnish.configs import TrainingConfig
from burnish.configs.batches import check_rollout_size
from burnish.data.images import ImageStore
from burnish.errors import BurnishError, BurnishTypeError
from burnish.generation import Prompt, complete, encode_prompts, sampling_options
from burnish.logs.display import print_metrics, print_plan
from burnish.logs.files import make_writable
from burnish.logs.progress import showing
from burnish.mesh import Layout, Mesh
from burnish.models import LoadOptions, ModelSource
from burnish.models.config import config_json
from burnish.models.merging import for_new_adapter
from burnish.models.tokens import load_processor, load_tokenizer, tokenizer_of
from burnish.ranks import current_launch
from burnish.runs.folder import Resume
from burnish.trainers.callbacks import Callbacks, call_event, set_best_metric_defaults
from burnish.trainers.changes import ChangeTracker
from burnish.trainers.collators import DefaultCollator
from burnish.trainers.compatibility import (
    AcceleratorView,
    refuse_arguments,
    refuse_overrides,
)
from burnish.trainers.custom_loss import CustomLoss, check_custom_loss
from burnish.trainers.datasets import PreparedData, check_datasets, print_rows
from burnish.trainers.hub import HubUploader
from burnish.trainers.logger import RunLogger
from burnish.trainers.loop import TrainingLoop
from burnish.trainers.models import ModelSet
from burnish.trainers.optimizer import TorchOptimizer
from burnish.trainers.outputs import OutputDir
from burnish.trainers.predictions import check_predicts, predict
from burnish.trainers.prepared import PreparedRows, UntokenizedRows, is_for_collator
from burnish.trainers.record import RunRecorder
from burnish.trainers.rewards import TrainerRewards
from burnish.trainers.saving import ModelSaver
from burnish.trainers.torch_api import TorchMembers

Config = TypeVar("Config", bound=TrainingConfig)


class Trainer(TorchMembers, Generic[Config]):
    """The base of the language-model trainers.

    A subclass says how its rows are tokenised (`_tokenize_dataset`) and which models it needs
    (`_load_models`). The loss and the training loop are in the engine.
    """

    config_class: type[Config]
    # Scripts test these to work around those libraries' wrappers. No model is wrapped here.
    is_fsdp_enabled = is_deepspeed_enabled = False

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
        quantization_config: Any = None,
        tokenizer: Any = None,
        data_collator: Any = None,
        compute_loss_func: Any = None,
        compute_metrics: Any = None,
        preprocess_logits_for_metrics: Any = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        **unsupported: Any,
    ) -> None:
        refuse_arguments(unsupported, type(self).__name__)
        refuse_overrides(type(self))
        args.validate()
        if optimizers[0] is not None and optimizer_cls_and_kwargs is not None:
            raise BurnishError(
                "optimizers and optimizer_cls_and_kwargs each give an optimizer. Give only one."
            )
        if args.device_memory is None:
            check_datasets(args, train_dataset, eval_dataset)
        layout = Layout.of(args, current_launch())
        source = ModelSource.of(
            model, _init_kwargs(args, quantization_config), args.trust_remote_code, args.model_impl
        )
        if peft_config is not None and source.lora is not None:
            source, peft_config = for_new_adapter(source, peft_config)
        if layout.pipeline > 1:
            _require_native(source)
        has_adapter = peft_config is not None or source.lora is not None
        load_options = LoadOptions.for_training(args, trainable=not has_adapter)
        self._mesh = mesh = Mesh.open(args, layout, config_json(source.config), load_options.engine_options)
        if args.device_memory is not None:
            self.args, self._models = args, ModelSet(args, 0, mesh, None)
            self._load_models(source, peft_config)
            self._show_plan_for_device()
            raise SystemExit(0)  # The model has no weights, so the rest of a script could not use it.

        set_best_metric_defaults(args)
        set_seed(args.seed)  # This is for reward functions and callbacks. The engine has its own generators.
        self.args, self.train_dataset, self.eval_dataset = args, train_dataset, eval_dataset
        self.accelerator = AcceleratorView(mesh.ranks, args.device)
        self.compute_loss_func, self.compute_metrics = compute_loss_func, compute_metrics
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        (self.optimizer, self.lr_scheduler), self.optimizer_cls_and_kwargs = (
            optimizers,
            optimizer_cls_and_kwargs,
        )
        self.control = TrainerControl()
        self.state = TrainerState(
            train_batch_size=args.per_device_train_batch_size,
            is_world_process_zero=self.accelerator.is_main_process,
            is_local_process_zero=self.accelerator.is_local_main_process,
        )
        with mesh.ranks.propagate_errors(), showing(wants_bar=not args.disable_tqdm):
            # Everything that can be checked is checked before the slow part, which is loading the weights.
            self._output = output = OutputDir(self)
            now = datetime.fromisoformat(mesh.ranks.run_on_main("sharing the time", datetime.now().isoformat))
            if not args.dry_run:
                mesh.ranks.run_on_main("opening output_dir", lambda: make_writable(output.path))
            given = tokenizer if processing_class is None else processing_class
            images = load_processor(source, given)
            given = (images and images.processor) or given
            self.processing_class = self._load_tokenizer(source, given)
            self.data_collator = data_collator or self._default_collator(source, images)
            is_distributed = layout.pipeline > 1 or mesh.layout.shards > 1
            check_custom_loss(self, is_distributed=is_distributed)
            if compute_metrics is not None:
                check_predicts("compute_metrics", args, is_distributed=is_distributed)
            self._rewards = rewards = self._make_rewards()
            self._data = data = PreparedData(self, source, self._prepare_rows, now, images)
            self._models = models = ModelSet(args, len(self.tokenizer), mesh, images)
            self._custom_loss = CustomLoss(self, mesh.ranks, models)
            self._torch_optimizer = TorchOptimizer(self, models)
            self._changes = ChangeTracker(
                self, mesh.ranks, models, data, rewards, output, self._torch_optimizer
            )
            if rewards:
                source.sampling(self._changes.engine_options)
            check_rollout_size(self._changes.engine_options, layout.replicas)
            _engine.check_options(args.kind, json.dumps(self._changes.engine_options), layout.replicas)
            self._run_logger = RunLogger(self, mesh.ranks, output, rewards)
            self._hub = HubUploader(self, mesh.ranks, models, output, source)
            self._saver = ModelSaver(self, mesh.ranks, models, output, self._hub)
            self._recorder = RunRecorder(self, mesh.ranks, models, data, rewards)
            self.callback_handler = Callbacks(args, models.module_for_callbacks, self.processing_class)
            for callback in callbacks or ():
                self.add_callback(callback)
            data.prepare()
            if uploads := self._hub.connect():
                self.add_callback(uploads)

            self._load_models(source, peft_config)
            data.limit_context(models.context_length)
            self._saver.check_keeps_adapter_bases()
            models.engine(self._changes.engine_options)
            self._torch_optimizer.check()
            self._is_constructed = True
            call_event(self, "init_end")

    # Training and evaluation

    def train(
        self, resume_from_checkpoint: Resume = None, *, ignore_keys_for_eval: Any = None, **unsupported: Any
    ) -> TrainOutput:
        """Trains. `resume_from_checkpoint` is a checkpoint, True for the newest, or None for the config's."""
        refuse_arguments(unsupported, "train")
        if self.args.dry_run:
            self.preview()
            raise SystemExit(0)  # The rest of a script would save an untrained model.
        return self._run_training(resume_from_checkpoint)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Evaluates on the trainer's datasets, on one of them by name, or on the given ones."""
        self._changes.sync()
        metrics: dict[str, float] = {}
        for name, (rows, given) in self._to_evaluate(eval_dataset).items():
            started = time.perf_counter()
            scores = self._score(rows, given)
            if self.compute_metrics is not None and not self.args.prediction_loss_only:
                scores = (self._predict("compute_metrics", rows, given).metrics or {}) | scores
            scores["runtime"] = time.perf_counter() - started
            if size := rows.size():
                scores["samples_per_second"] = size / scores["runtime"]
            scores |= self._run_logger.end_evaluation()
            prefix = f"{metric_key_prefix}_{name}" if name else metric_key_prefix
            scores = _with_prefix(prefix, scores)
            self.log(scores)
            call_event(self, "evaluate", metrics=scores)
            metrics |= scores
        return metrics | {"epoch": self.state.epoch or 0.0}

    def predict(
        self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """Returns a dataset's logits, labels and metrics. The logits go through any preprocessing first."""
        self._changes.sync()
        started, (rows, given) = time.perf_counter(), self._to_evaluate({"": test_dataset})[""]
        output = self._predict("predict", rows, given)
        scores = (
            (output.metrics or {}) | self._score(rows, given) | {"runtime": time.perf_counter() - started}
        )
        metrics = _with_prefix(metric_key_prefix, scores)
        call_event(self, "predict", metrics=metrics)
        return output._replace(metrics=metrics)

    def generate(self, prompts: Sequence[Prompt], **sampling: Any) -> list[str]:
        """Completes texts or chats with the weights that train, sampling as an RL trainer's rollouts do.

        `sampling` overrides max_new_tokens, num_generations, temperature (0 is greedy), top_k, top_p, min_p,
        repetition_penalty, stop_token_ids, stop_strings or seed.
        """
        self._changes.sync()
        options = self._changes.engine_options | {"num_generations": 1} | sampling_options(sampling)
        template = getattr(self.args, "chat_template_kwargs", None) or {}
        # Images may move the model to the general path, so they are read first.
        encoded = encode_prompts(self.tokenizer, prompts, template, self._models.policy.load_options.images)
        policy = self._models.current_policy()
        return complete(policy, self.tokenizer, encoded, policy.sampling(options))

    def preview(self) -> None:
        """Shows the first rows as tokens, with those that are trained on marked, and the memory plan."""
        if self.accelerator.is_main_process:
            print_rows(self._data.train, self.tokenizer, kind=self.args.kind)
        self._run_logger.display.memory(self.engine_model.device, self.engine.memory_plan())

    # The model

    @property
    def model(self) -> Any:
        """A transformers or PEFT model whose parameters are the weights that train, not a copy.

        A sharded or pipelined model has no weights here until `gather_model` copies them in.
        """
        module, kind = self._models.policy.module, self.args.kind
        if (tag := "reward-trainer" if kind == "reward" else kind) not in (module.model_tags or ()):
            module.add_model_tags(["burnish", "trl", tag])
        return module

    @model.setter
    def model(self, module: Any) -> None:
        self._models.replace_policy(module)

    @property
    def model_wrapped(self) -> Any:
        return self.model

    @property
    def tokenizer(self) -> Any:
        """`processing_class`, or its tokenizer if it is a processor."""
        return tokenizer_of(self.processing_class)

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.processing_class = tokenizer

    @property
    def engine_model(self) -> _engine.Model:
        return self._models.current_policy().engine

    @property
    def engine(self) -> _engine.Trainer:
        """The engine's trainer, updated with the script's changes to the options and the model."""
        return self._changes.engine()

    def gather_model(self) -> Any:
        """Returns `model` with all of its weights on every rank. All ranks must call this."""
        return self._models.current_policy().gather()

    def get_num_trainable_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)

    # Saving and uploading

    def save_model(
        self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False
    ) -> None:
        """Writes a folder that transformers loads. LoRA saves only the adapter, unless `save_merged_model`.

        Another model in the folder is first moved to previous-runs. `_internal_call` skips the hub upload.
        """
        self._saver.save(Path(output_dir or self._output.path), upload=not _internal_call)

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | Sequence[str] | None = None,
        tags: str | Sequence[str] | None = None,
    ) -> None:
        """Writes README.md in output_dir. The card of every later save has these details too."""
        self._hub.set_card_details(model_name, dataset_name, tags)
        self._output.check_not_refused(self._output.path)
        self._hub.write_card(self._output.path)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Saves the model in output_dir and uploads it. `card` has the arguments of `create_model_card`."""
        self._hub.set_card_details(**card)
        call_event(self, "push_begin")
        self._saver.save(self._output.path)
        upload = self._hub.push(commit_message, token, revision, private)
        return upload.result() if upload and blocking else upload

    @property
    def hub_model_id(self) -> str | None:
        """The repository's full id, once it has been created."""
        return self._hub.repository_id

    def end(self) -> None:
        """Waits for any upload. TRL's scripts end with this."""
        self._hub.wait()

    # Logging and callbacks

    def log(self, logs: Mapping[str, Any], start_time: float | None = None) -> None:
        """Sends metrics to the history, metrics.jsonl, the terminal and the callbacks."""
        self._run_logger.log(logs)

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        if self.accelerator.is_main_process:
            print_metrics(split, metrics)

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Writes `<split>_results.json` and, if `combined`, adds the metrics to `all_results.json`."""
        if self.accelerator.is_main_process:
            self._output.save_metrics(split, metrics, combined=combined)

    def save_state(self) -> None:
        if self.accelerator.is_main_process:
            self._output.save_state(self.state)

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return self.accelerator.is_main_process

    def is_local_process_zero(self) -> bool:
        return self.accelerator.is_local_main_process

    # What subclasses define

    def _tokenize_dataset(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        raise NotImplementedError

    def _load_models(self, source: ModelSource, peft_config: Any) -> None:
        self._models.load_policy(source, peft_config)

    def _load_tokenizer(self, source: ModelSource, given: Any) -> Any:
        if not isinstance(getattr(given, "tokenizer", given), PreTrainedTokenizerBase | None):
            raise BurnishTypeError(
                f"processing_class must be a tokenizer or a processor, not a {type(given).__name__}."
            )
        return load_tokenizer(source, self.args.trust_remote_code) if given is None else given

    def _default_collator(self, source: ModelSource, images: ImageStore | None) -> DefaultCollator:
        return DefaultCollator(self.args.kind, self.tokenizer)

    def _make_rewards(self) -> TrainerRewards | None:
        return None

    def _prepare_rows(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        if is_for_collator(self, dataset):
            return UntokenizedRows(dataset)
        return self._tokenize_dataset(dataset, evaluation=evaluation)

    def _score(self, rows: _engine.Dataset, given: Any) -> dict[str, float]:
        engine = self.engine
        self._torch_optimizer.set_mode("eval")
        rewards = self._rewards.for_dataset(rows) if self._rewards else None
        with (
            self._custom_loss.over(engine, rows, given, evaluation=True) as dataset,
            self._run_logger.display.counting("Evaluating", dataset) as counted,
        ):
            return engine.evaluate(counted, rewards)

    def _predict(self, what: str, rows: _engine.Dataset, given: Any) -> PredictionOutput:
        check_predicts(what, self.args, is_distributed=self.engine_model.is_distributed)
        self._torch_optimizer.set_mode("eval")
        prepared = PreparedRows(self.args, rows, given, evaluation=True)
        output = predict(self, self._models.policy, prepared, self._custom_loss.batch)
        self._metrics["eval"].clear()
        return output

    def _show_plan_for_device(self) -> None:
        options = self.args.engine_options()
        plan = self._models.engine(options | {"reward_names": ["reward"]}).memory_plan()
        if self._mesh.ranks.is_main_process:
            print_plan(f"a GPU of {options['device_memory'] / 2**30:g} GiB", plan)

    def _run_training(self, resume: Resume, save: Callable[[TrainOutput], None] | None = None) -> TrainOutput:
        collaborators = self._models, self._data, self._changes, self._output, self._saver, self._recorder
        hooks = self._rewards, self._torch_optimizer, self._custom_loss
        return TrainingLoop(self, self._mesh, *collaborators, self._run_logger, *hooks).run(resume, save)


def _with_prefix(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}_{name.removeprefix(f'{prefix}_')}": value for name, value in metrics.items()}


def _init_kwargs(args: TrainingConfig, quantization_config: Any) -> dict[str, Any]:
    kwargs = dict(args.model_init_kwargs or {})
    if quantization_config is None:
        return kwargs
    if kwargs.get("quantization_config"):
        raise BurnishError("quantization_config is both an argument and in model_init_kwargs. Give it once.")
    return kwargs | {"quantization_config": quantization_config}


def _require_native(source: ModelSource) -> None:
    if source.unsupported or source.model_impl == "transformers":
        raise BurnishError(
            "A pipeline needs the native path, because the general path runs a model as one block. Use fsdp "
            f"instead. {source.unsupported.cause if source.unsupported else 'model_impl is transformers.'}"
        )


def train_and_save(
    trainer: Trainer[Any], dataset_names: Sequence[str], prompt_format: str | None = None
) -> dict[str, dict[str, float]]:
    """Trains, saves, evaluates and uploads, as a training command does. Returns each split's metrics."""

    def save(output: TrainOutput) -> None:
        # Saving comes before the evaluation and the upload, so that a failure in either loses no training.
        trainer._saver.save(trainer._output.path)
        trainer.save_state()
        trainer.save_metrics("train", output.metrics)

    trainer._hub.set_card_details(dataset_name=dataset_names)
    trainer._hub.prompt_format = prompt_format
    results = {"train": trainer._run_training(None, save).metrics}
    trainer._hub.upload_if_enabled(trainer._output.path)
    if trainer.given_eval_dataset is not None:
        results["eval"] = trainer.evaluate()
        trainer.save_metrics("eval", results["eval"])
        trainer.create_model_card()
        trainer._hub.upload_if_enabled(trainer._output.path, "End of training")
    return results
