"""Restarts a command under torchrun if it asks for several processes, as TRL's commands do."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from burnish.configs import TrlParser
from burnish.configs.accelerate import implied_options
from burnish.configs.launch import LaunchArguments
from burnish.errors import BurnishError
from burnish.notices import notice, printable
from burnish.ranks import current_launch
from burnish.ranks.launch import cores_per_rank
from burnish.redaction import redacted


def parse_with_launch(parser: TrlParser, words: Sequence[str]) -> tuple[Any, ...]:
    """Parses the options. The command's own file and flags override what `accelerate_config` implies."""
    options = parser.parse_args_and_config(words)
    launch = _launch_in(options)
    if launch is None or launch.accelerate_config is None:
        return options
    implied = implied_options(launch.accelerate_config)
    if launch.nproc_per_node is not None:
        implied.pop("num_processes", None)
    parser.set_defaults_with_config(**implied)
    return parser.parse_args_and_config(words)


def announce(command: str, options: Sequence[object]) -> None:
    """Says what is about to run, since importing PyTorch and transformers takes seconds."""
    model, dataset = (
        next(filter(None, (getattr(each, name, None) for each in options)), None)
        for name in ("model_name_or_path", "dataset_name")
    )
    if not (model or dataset or command == "quickstart") or "torch" in sys.modules:
        return
    if (launch := current_launch()).rank == 0:
        what = f"{launch.size} ranks of {command}" if launch.size > 1 else command
        model = ", ".join(map(redacted, model)) if isinstance(model, list) else model
        inputs = " on ".join(redacted(str(name)) for name in (model, dataset) if name)
        print(printable(f"Starting {what} with {inputs}" if inputs else f"Starting {what}"), file=sys.stderr)


def exec_torchrun(words: Sequence[str], options: Sequence[object]) -> None:
    """Replaces this process with torchrun, unless only one process is needed or a launcher started it."""
    launch = _launch_in(options)
    if launch is None or {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return
    if flags := launch.torchrun_flags():
        count = launch.nproc_per_node or (launch.num_processes or 0) // launch.nnodes
        # Under mpirun or srun, the processes form one run only if each machine starts a single torchrun.
        if (started := current_launch().size) > launch.nnodes:
            if isinstance(count, int) and count * launch.nnodes == started:
                return
            raise BurnishError(
                f"A launcher has started {started} processes, and each would start a separate run. Leave out "
                "nproc_per_node and num_processes, or start one process on each of nnodes machines."
            )
        if isinstance(count, int) and (count or not launch.multi_gpu):
            # torchrun would otherwise give each rank one thread.
            os.environ.setdefault("OMP_NUM_THREADS", str(cores_per_rank(count or 1)))
        sys.stdout.flush()
        torchrun = [sys.executable, "-m", "torch.distributed.run", *flags]
        os.execv(sys.executable, [*torchrun, "--module", "--", "burnish", *words])
    elif not launch.counts_processes and not any(getattr(each, "use_cpu", False) for each in options):
        _warn_about_idle_gpus()


def _launch_in(options: Sequence[object]) -> LaunchArguments | None:
    return next((each for each in options if isinstance(each, LaunchArguments)), None)


def _warn_about_idle_gpus() -> None:
    import torch

    if (gpus := torch.cuda.device_count()) > 1 and current_launch().size == 1:
        notice(f"this run uses one of {gpus} GPUs. To use them all, as TRL would, add --nproc_per_node gpu")
