"""The commands other than the trainers'."""

from dataclasses import asdict, dataclass
from typing import Any

from burnish.cli.check import CHECK_COMMAND
from burnish.cli.command import Command
from burnish.cli.evaluate import EVAL_COMMAND
from burnish.cli.report import REPORT_COMMAND
from burnish.cli.schedule import SCHEDULE_COMMAND
from burnish.configs.base import Options
from burnish.configs.declare import option
from burnish.installed import environment
from burnish.notices import printable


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
    max_new_tokens: int = option(256, "Most tokens in the reply.", also=["max_completion_length"])
    temperature: float = option(0.0, "Logits are divided by this; 0 takes the likeliest token.")
    top_k: int = option(0, "As in the RL trainers.")
    top_p: float = option(1.0, "As in the RL trainers.")
    min_p: float = option(0.0, "As in the RL trainers.")
    repetition_penalty: float = option(1.0, "As in the RL trainers.")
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
        False, "Set aside a run in that folder, as is always done in the default one."
    )


def generate(arguments: GenerateArguments) -> None:
    from burnish.generation import stream_reply

    settings = asdict(arguments)
    model, prompt = settings.pop("model_name_or_path"), settings.pop("prompt")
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
    EVAL_COMMAND,
    REPORT_COMMAND,
    SCHEDULE_COMMAND,
    CHECK_COMMAND,
    Command("env", "Print the versions, the devices and what this build contains.", (), env),
    Command(
        "quickstart", "Teach a small model to answer in JSON, with GRPO.", (QuickstartArguments,), quickstart
    ),
)
