"""The training commands. Each builds its trainer as a script would, trains, saves and evaluates."""

import json
from pathlib import Path
from typing import Any

import burnish
from burnish.cli.command import Command
from burnish.configs import (
    CPOConfig,
    DistillationConfig,
    DPOConfig,
    GRPOConfig,
    KTOConfig,
    ModelConfig,
    OnlineConfig,
    ORPOConfig,
    PPOConfig,
    PRIMEConfig,
    ReferenceArguments,
    RewardArguments,
    RewardConfig,
    RLOOConfig,
    ScriptArguments,
    SFTConfig,
    TrainingConfig,
    get_quantization_config,
)
from burnish.configs.ctr import CTRConfig
from burnish.configs.launch import CommandArguments
from burnish.configs.scripts import dataset_names, lora_settings
from burnish.errors import BurnishError
from burnish.ranks import current_launch


def train(config: TrainingConfig, model: ModelConfig, script: ScriptArguments, **inputs: Any) -> None:
    """Runs a training command. `inputs` are the constructor arguments that only some trainers take."""
    from burnish import _engine
    from burnish.mesh import Layout

    name = model.model_name_or_path or getattr(config, "sft_model_path", None)
    if not name:
        raise BurnishError("Give the model to train as --model_name_or_path: a hub id or a folder.")
    config.trust_remote_code |= model.trust_remote_code
    loading = {"revision": model.model_revision, "dtype": model.dtype}
    config.model_init_kwargs = loading | (config.model_init_kwargs or {})
    config.validate(model, script)
    replicas = Layout.of(config, current_launch()).replicas
    _engine.check_options(config.kind, json.dumps(config.engine_options()), replicas)

    from burnish.cli.splits import load_splits
    from burnish.runs.folder import claim_output_dir, elastic_agent_id

    # `train` checks this too, but only after the data and the weights have loaded.
    is_single_process = config.world_size == 1 and elastic_agent_id() is None
    if (folder := Path(config.output_dir)).is_dir() and is_single_process and not config.dry_run:
        with claim_output_dir(folder, config.resume_from_checkpoint, overwrite=config.overwrite_output_dir):
            pass

    from burnish.logs.progress import keep_bars_out_of_logs
    from burnish.trainers.base import train_and_save

    keep_bars_out_of_logs()
    has_no_data = config.device_memory or (
        getattr(config, "environment_factory", None) and not dataset_names(script)
    )
    evaluates = config.do_eval or config.eval_on_start
    train_rows, eval_rows = (None, None) if has_no_data else load_splits(script, evaluates)
    trainer = getattr(burnish, type(config).__name__.replace("Config", "Trainer"))(
        model=name,
        args=config,
        train_dataset=train_rows,
        eval_dataset=eval_rows,
        peft_config=lora_settings(model),
        quantization_config=get_quantization_config(model),
        **inputs,
    )
    if config.dry_run:
        trainer.preview()
        return

    for split, metrics in train_and_save(
        trainer, dataset_names(script), script.dataset_prompt_format
    ).items():
        trainer.log_metrics(split, metrics)
    if config.should_save:
        print(f"Saved to {config.output_dir}")


def train_with_reference(
    config: TrainingConfig, model: ModelConfig, script: ScriptArguments, reference: ReferenceArguments
) -> None:
    train(config, model, script, ref_model=reference.ref_model_name_or_path)


def train_online(
    config: OnlineConfig, model: ModelConfig, script: ScriptArguments, rewards: RewardArguments
) -> None:
    reward_model = rewards.reward_model_name_or_path or getattr(config, "reward_model_path", None)
    if (
        not reward_model
        and not rewards.reward_funcs
        and not config.environment_factory
        and not config.device_memory
    ):
        raise BurnishError("Give a reward, as --reward_funcs or --reward_model_name_or_path.")
    functions = [burnish.rewards.resolve(spec) for spec in rewards.reward_funcs or ()]
    train(config, model, script, reward_funcs=[reward_model, *functions] if reward_model else functions)


def _command(config: type[TrainingConfig], summary: str) -> Command:
    options: tuple[type, ...] = (config, ModelConfig, CommandArguments)
    if issubclass(config, OnlineConfig) and not issubclass(config, DistillationConfig):
        return Command(config.kind, summary, (*options, RewardArguments), train_online)
    if issubclass(config, DPOConfig | KTOConfig):
        return Command(config.kind, summary, (*options, ReferenceArguments), train_with_reference)
    return Command(config.kind, summary, options, train)


def _refuse_unused(config: CTRConfig) -> None:
    """Refuses the options of a stage that the command will skip."""
    of_training = ("load_best_model_at_end", "eval_steps", "export_steps", "save_cache_model", "report_to")
    needs = dict.fromkeys((*of_training, "resume_from_checkpoint"), "dataset_name") | {
        "predictions_format": "predict_dataset_name",
        "embeddings_dataset_name": "save_embeddings",
        "metric_for_best_model": "load_best_model_at_end",
    }
    if config.model_name_or_path:  # For a new model, it also keeps those columns out of the features.
        needs["id_columns"] = "predict_dataset_name"
    defaults = CTRConfig()
    for name, needed in needs.items():
        if (
            (value := getattr(config, name))
            and value != getattr(defaults, name)
            and not getattr(config, needed)
        ):
            raise BurnishError(f"{name} has no effect without {needed}. Set that too, or leave it out.")


def train_ctr(config: CTRConfig) -> None:
    """Trains, evaluates and predicts, skipping each stage that has no dataset."""
    if config.model_name_or_path and not (
        config.dataset_name
        or config.eval_dataset_name
        or config.predict_dataset_name
        or config.save_embeddings
    ):
        raise BurnishError("Give a dataset_name, an eval_dataset_name or a predict_dataset_name.")
    _refuse_unused(config)

    from burnish.logs.display import print_metrics
    from burnish.sparse.trainer import CTRTrainer

    trainer = CTRTrainer(args=config)
    results, written = {}, []
    if config.dataset_name:
        results["train"] = trainer.train().metrics
        written.append(f"Saved to {config.output_dir}")
        if config.save_strategy == "no":
            trainer.save_model()
    if trainer.evaluates:
        scores = trainer.evaluate()
        results["eval"] = {name: value for name, value in scores.items() if name.startswith("eval_")}
    if config.predict_dataset_name:
        file = Path(config.output_dir).expanduser() / f"predictions.{config.predictions_format}"
        trainer.write_predictions(config.predict_dataset_name, file)
        written.append(f"Wrote {file}")
    if config.save_embeddings:
        trainer.write_embeddings(file := Path(config.output_dir).expanduser() / "embeddings.parquet")
        written.append(f"Wrote {file}")
    if trainer.is_world_process_zero():
        for split, metrics in results.items():
            print_metrics(split, metrics)
        print(*written, sep="\n")


TRAINING_COMMANDS = (
    _command(SFTConfig, "Fine-tune on text or conversations."),
    _command(RewardConfig, "Train a reward model on chosen and rejected answers."),
    _command(DPOConfig, "Align a model with chosen and rejected answers."),
    _command(KTOConfig, "Align a model with answers that are labelled good or bad."),
    _command(ORPOConfig, "Fine-tune and align at once, by odds ratios, with no reference."),
    _command(CPOConfig, "Align with no reference, by CPO, SimPO or AlphaPO."),
    _command(GRPOConfig, "Learn from rewards, comparing the completions of a prompt."),
    _command(RLOOConfig, "Learn from rewards, with a leave-one-out baseline."),
    _command(PPOConfig, "Learn from rewards, with a critic."),
    _command(PRIMEConfig, "Learn from outcomes, with a process reward model trained alongside."),
    _command(DistillationConfig, "Learn a teacher's distribution on the student's own completions."),
    Command("ctr", "Train a click model on sparse tables, or predict with one.", (CTRConfig,), train_ctr),
)
