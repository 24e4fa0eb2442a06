"""The commands that use a trained model or a run: generate, eval, export and report, and a few others."""

import sys
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from burnish.cli.check import CHECK_COMMAND
from burnish.cli.command import Command
from burnish.cli.schedule import SCHEDULE_COMMAND
from burnish.configs import TRAINER_CONFIGS, ModelConfig, RewardArguments
from burnish.configs.base import Options
from burnish.configs.declare import option
from burnish.configs.evaluation import EvalConfig
from burnish.configs.export import ExportConfig
from burnish.configs.launch import LaunchArguments
from burnish.configs.parser import positional
from burnish.configs.scripts import DataArguments
from burnish.errors import BurnishError
from burnish.installed import environment
from burnish.notices import printable


@dataclass
class EvalArguments(Options):
    """Options of the eval command, which can read the YAML file of a training command."""

    ignores_options_of: ClassVar[tuple[type, ...]] = (*TRAINER_CONFIGS, ModelConfig, LaunchArguments)

    model_name_or_path: str | None = option(
        None, "A hub id, or a model's or an adapter's folder.", also=["model"]
    )
    model_revision: str | None = option(None, "The branch, tag or commit of a hub model.")
    baseline: str | None = option(None, "Another model, to compare with on the same prompts.")
    output_file: str | None = option(
        None, "A JSON file for the scores, every completion and every row's loss."
    )

    def _problems(self) -> list[str]:
        return [] if self.model_name_or_path else ["model_name_or_path is needed. Give --model_name_or_path."]


def run_eval(
    arguments: EvalArguments, config: EvalConfig, script: DataArguments, rewards: RewardArguments
) -> None:
    from burnish.cli.splits import load_test_split
    from burnish.evaluation import Evaluation, evaluate
    from burnish.logs.files import prepare_output, protect_other_file, write_output
    from burnish.logs.progress import keep_bars_out_of_logs
    from burnish.rewards import resolve

    path = prepare_output(arguments.output_file) if arguments.output_file else None
    if path:
        protect_other_file(path, "the output of `burnish eval`", Evaluation.read)
    keep_bars_out_of_logs()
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


@dataclass
class ExportArguments(Options):
    """Options of the export command."""

    runs: list[str] = positional("RUN", "A run's output_dir, a checkpoint, or an adapter's folder or hub id.")  # noqa: RUF009
    output_dir: str | None = option(None, "The folder to write.")

    def _problems(self) -> list[str]:
        return [] if self.output_dir else ["output_dir is needed. Give --output_dir."]


def run_export(arguments: ExportArguments, config: ExportConfig) -> None:
    if len(arguments.runs) > 1:
        raise BurnishError(f"Export one run at a time, not {len(arguments.runs)}.")
    print(printable(f"Exporting {arguments.runs[0]}"), file=sys.stderr, flush=True)
    from burnish.export import export
    from burnish.logs.progress import keep_bars_out_of_logs

    keep_bars_out_of_logs()
    print(export(arguments.runs[0], str(arguments.output_dir), config))


@dataclass
class ReportArguments(Options):
    """Options of the report command."""

    runs: list[str] = positional("RUN", "The output_dir of a run, finished or not.")  # noqa: RUF009
    output_file: str | None = option(None, "The page to write. Unset: report.html in the first run's folder.")


def report(arguments: ReportArguments) -> None:
    from burnish.report import write_report

    print(printable(f"Wrote {write_report(arguments.runs, arguments.output_file)}"))


@dataclass
class GenerateArguments(Options):
    """Options of the generate command."""

    model_name_or_path: str | None = option(
        None, "A hub id, or a model's or an adapter's folder.", also=["model"]
    )
    prompt: str | None = option(
        None, "A user's message or, for a model with no chat template, text to continue."
    )
    system: str | None = option(None, "A system message to put before it.")
    max_new_tokens: int = option(
        256, "The maximum number of tokens in the reply.", also=["max_completion_length"]
    )
    temperature: float = option(0.0, "Logits are divided by this; 0 takes the likeliest token.")
    top_k: int = option(0, "As in the RL trainers.")
    top_p: float = option(1.0, "As in the RL trainers.")
    min_p: float = option(0.0, "As in the RL trainers.")
    repetition_penalty: float = option(1.0, "As in the RL trainers.")
    stop_strings: list[str] | None = option(None, "As in the RL trainers.")  # noqa: RUF009
    tools: list[str] | None = option(None, "As in the RL trainers. Their results are shown too.")  # noqa: RUF009
    environment_factory: str | None = option(None, "As in the RL trainers.")
    rollout_func: str | None = option(None, "As in the RL trainers.")
    max_tool_calling_iterations: int | None = option(None, "As in the RL trainers.")
    tool_timeout: float | None = option(300.0, "As in the RL trainers.")
    seed: int = option(42, "Seeds sampling.")
    model_init_kwargs: dict[str, Any] | None = option(None, "As in the trainers.")  # noqa: RUF009
    use_cpu: bool = option(False, "Run on the CPU even where there is a GPU.")
    bf16: bool | None = option(None, "Compute in bfloat16. Unset: where the hardware has it.")
    use_fused_kernels: bool = option(True, "As in the trainers.")

    def _problems(self) -> list[str]:
        needed = {"model_name_or_path": self.model_name_or_path, "prompt": self.prompt}
        return [f"{name} is needed. Give --{name}." for name, value in needed.items() if not value]


@dataclass
class QuickstartArguments(Options):
    """Options of the quickstart command."""

    output_dir: str = option("runs/quickstart", "Folder for the trained model and its metrics.")
    overwrite_output_dir: bool = option(
        False, "Move a run in that folder to previous-runs. The default folder always does."
    )


def generate(arguments: GenerateArguments) -> None:
    from burnish.generation import stream_reply
    from burnish.logs.progress import keep_bars_out_of_logs

    keep_bars_out_of_logs()
    settings = asdict(arguments)
    model, prompt = settings.pop("model_name_or_path"), settings.pop("prompt")
    of_agent = ("tools", "environment_factory", "rollout_func", "max_tool_calling_iterations", "tool_timeout")
    settings["agent_options"] = {name: settings.pop(name) for name in of_agent}
    stream_reply(model, prompt, **settings, write=lambda text: print(printable(text), end="", flush=True))
    print()


def env() -> None:
    facts = environment()
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:{width}}  {printable(value)}")


def quickstart(arguments: QuickstartArguments) -> None:
    from burnish.quickstart import run

    is_own_folder = arguments.output_dir == QuickstartArguments.output_dir
    run(arguments.output_dir, overwrite=is_own_folder or arguments.overwrite_output_dir)


TOOL_COMMANDS = (
    Command("generate", "Stream a model's reply to a prompt.", (GenerateArguments,), generate),
    Command(
        "eval",
        "Score a model by reward functions or by its loss, or compare two.",
        (EvalArguments, EvalConfig, DataArguments, RewardArguments),
        run_eval,
    ),
    Command(
        "export",
        "Write a run's model whole, with its adapter merged in, and perhaps as GGUF.",
        (ExportArguments, ExportConfig),
        run_export,
    ),
    Command(
        "report", "Write a page of curves, timings and completions for runs.", (ReportArguments,), report
    ),
    SCHEDULE_COMMAND,
    CHECK_COMMAND,
    Command("env", "Print the versions, the devices and what this build contains.", (), env),
    Command(
        "quickstart", "Teach a small model to answer in JSON, with GRPO.", (QuickstartArguments,), quickstart
    ),
)
