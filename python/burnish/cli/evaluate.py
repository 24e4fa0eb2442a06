"""The eval command."""

from dataclasses import dataclass
from typing import ClassVar

from burnish.cli.command import Command
from burnish.configs import TRAINER_CONFIGS, ModelConfig, RewardArguments
from burnish.configs.base import Options
from burnish.configs.declare import option
from burnish.configs.evaluation import EvalConfig
from burnish.configs.launch import LaunchArguments
from burnish.configs.scripts import DataArguments
from burnish.notices import printable


@dataclass
class EvalArguments(Options):
    """Options of the eval command, which can read the YAML file of a training command."""

    passes_over: ClassVar[tuple[type, ...]] = (*TRAINER_CONFIGS, ModelConfig, LaunchArguments)

    model_name_or_path: str | None = option(
        None, "A hub id, or a model's or an adapter's folder.", also=["model"]
    )
    model_revision: str | None = option(None, "The branch, tag or commit of a hub model.")
    baseline: str | None = option(None, "Another model, to compare with on the same prompts.")
    output_file: str | None = option(None, "A JSON file for the scores and every completion.")

    def _problems(self) -> list[str]:
        return [] if self.model_name_or_path else ["model_name_or_path is needed. Give --model_name_or_path."]


def run(
    arguments: EvalArguments, config: EvalConfig, script: DataArguments, rewards: RewardArguments
) -> None:
    from burnish.cli.splits import load_test_split
    from burnish.evaluation import evaluate
    from burnish.logs.files import prepare_output, write_output
    from burnish.rewards import resolve

    path = prepare_output(arguments.output_file) if arguments.output_file else None
    config.validate(script)
    config.model_init_kwargs = {"revision": arguments.model_revision} | (config.model_init_kwargs or {})
    functions = [
        *filter(None, [rewards.reward_model_name_or_path]),
        *map(resolve, rewards.reward_funcs or ()),
    ]
    rows = load_test_split(script)
    evaluation = evaluate(arguments.model_name_or_path, rows, functions, config, baseline=arguments.baseline)
    print(evaluation, flush=True)
    if path:
        write_output(path, evaluation.to_json_string() + "\n")
        print(printable(f"Wrote {path}"))


EVAL_COMMAND = Command(
    "eval",
    "Score a model on a dataset with reward functions, or compare two.",
    (EvalArguments, EvalConfig, DataArguments, RewardArguments),
    run,
)
