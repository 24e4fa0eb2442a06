"""The training commands. Each builds its trainer as a script would, trains, saves and evaluates."""

import json
from pathlib import Path
from typing import Any

import burnish
from burnish.cli.command import Command
from burnish.configs import (
    DPOConfig,
    GRPOConfig,
    ModelConfig,
    OnlineConfig,
    PPOConfig,
    PRIMEConfig,
    ReferenceArguments,
    RewardArguments,
    RewardConfig,
    RLOOConfig,
    ScriptArguments,
    SFTConfig,
    TrainingConfig,
    get_peft_config,
)
from burnish.configs.launch import CommandArguments
from burnish.configs.scripts import dataset_names
from burnish.errors import BurnishError
from burnish.ranks import current_launch
from burnish.ranks.layout import Layout


def train(config: TrainingConfig, model: ModelConfig, script: ScriptArguments, **inputs: Any) -> None:
    """`inputs` are the arguments that only some trainers have."""
    from burnish import _engine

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
    from burnish.runs.folder import claimed
    from burnish.trainers.restarts import own_agent

    # `train` checks this too, but only after the data and the weights have loaded.
    is_alone = config.world_size == 1 and own_agent() is None
    if (folder := Path(config.output_dir)).is_dir() and is_alone and not config.dry_run:
        with claimed(folder, config.resume_from_checkpoint, overwrite=config.overwrite_output_dir):
            pass

    train_rows, eval_rows = load_splits(script, evaluates=config.do_eval or config.eval_on_start)
    trainer = getattr(burnish, type(config).__name__.replace("Config", "Trainer"))(
        model=name,
        args=config,
        train_dataset=train_rows,
        eval_dataset=eval_rows,
        peft_config=get_peft_config(model),
        **inputs,
    )
    if config.dry_run:
        trainer.preview()
        return

    def save(output: Any) -> None:
        """Before the evaluation and the upload, so that a fault in either loses no training."""
        trainer._describe_as(dataset_name=dataset_names(script))
        trainer._write_model(folder)
        trainer.save_state()
        trainer.save_metrics("train", output.metrics)

    results = {"train": trainer._train(None, save).metrics}
    trainer._publish(folder)
    if eval_rows is not None:
        results["eval"] = trainer.evaluate()
        trainer.save_metrics("eval", results["eval"])
        trainer.create_model_card()
        trainer._publish(folder, "End of training")
    for split, metrics in results.items():
        trainer.log_metrics(split, metrics)
    if config.should_save:
        print(f"Saved to {config.output_dir}")


def train_dpo(
    config: DPOConfig, model: ModelConfig, script: ScriptArguments, reference: ReferenceArguments
) -> None:
    train(config, model, script, ref_model=reference.ref_model_name_or_path)


def train_online(
    config: OnlineConfig, model: ModelConfig, script: ScriptArguments, rewards: RewardArguments
) -> None:
    reward_model = rewards.reward_model_name_or_path or getattr(config, "reward_model_path", None)
    if not reward_model and not rewards.reward_funcs:
        raise BurnishError("Give a reward, as --reward_funcs or --reward_model_name_or_path.")
    functions = [burnish.rewards.resolve(spec) for spec in rewards.reward_funcs or ()]
    train(config, model, script, reward_funcs=[reward_model, *functions] if reward_model else functions)


def _command(config: type[TrainingConfig], summary: str) -> Command:
    options: tuple[type, ...] = (config, ModelConfig, CommandArguments)
    if issubclass(config, OnlineConfig):
        return Command(config.kind, summary, (*options, RewardArguments), train_online)
    if issubclass(config, DPOConfig):
        return Command(config.kind, summary, (*options, ReferenceArguments), train_dpo)
    return Command(config.kind, summary, options, train)


TRAINING_COMMANDS = (
    _command(SFTConfig, "Fine-tune on text or conversations."),
    _command(RewardConfig, "Train a reward model on chosen and rejected answers."),
    _command(DPOConfig, "Align a model with chosen and rejected answers."),
    _command(GRPOConfig, "Learn from rewards, comparing the completions of a prompt."),
    _command(RLOOConfig, "Learn from rewards, with a leave-one-out baseline."),
    _command(PPOConfig, "Learn from rewards, with a critic."),
    _command(PRIMEConfig, "Learn from outcomes, with a process reward model trained alongside."),
)
