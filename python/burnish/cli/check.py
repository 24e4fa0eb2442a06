"""The check command."""

from dataclasses import dataclass
from pathlib import Path

from burnish.check.runner import STAGES, run_check
from burnish.cli.command import Command
from burnish.configs.base import Options
from burnish.configs.declare import option
from burnish.logs.files import protect_other_file

_NAMES = [stage.name for stage in STAGES]


@dataclass
class CheckArguments(Options):
    """Options of the check command."""

    output_file: str = option("burnish-check.json", "Where to write the report.")
    stages: list[str] | None = option(None, f"Run only these, of: {', '.join(_NAMES)}.")  # noqa: RUF009
    timeout: float = option(180.0, "Seconds after which a check is stopped and counted as failed.")
    use_cpu: bool = option(False, "Check the CPU even where there is a GPU.")

    def _problems(self) -> list[str]:
        problems = [
            f"There is no stage {name!r}. Choose from: {', '.join(_NAMES)}."
            for name in self.stages or ()
            if name not in _NAMES
        ]
        return (
            problems if self.timeout > 0 else [*problems, f"timeout must be positive, but is {self.timeout}."]
        )


def check(arguments: CheckArguments) -> int:
    stages = [stage for stage in STAGES if stage.name in (arguments.stages or _NAMES)]
    path = Path(arguments.output_file).expanduser()
    protect_other_file(path, "a check's report", lambda file: b'"format_version"' in file.read_bytes()[:32])
    return run_check(stages, path, use_cpu=arguments.use_cpu, timeout=arguments.timeout)


CHECK_COMMAND = Command(
    "check", "Test the kernels, decoding and training on this device.", (CheckArguments,), check
)
