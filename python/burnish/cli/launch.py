"""Hands a command that asks for several processes to torchrun, as TRL's commands do."""

import os
import sys
from collections.abc import Sequence

from burnish.configs.launch import LaunchArguments


def hand_to_torchrun(words: Sequence[str], options: Sequence[object]) -> None:
    """Returns only if this process is to do the work: it is the only one asked for, or one of a launch."""
    flags = [flag for each in options if isinstance(each, LaunchArguments) for flag in each.torchrun_flags()]
    if flags and "RANK" not in os.environ:
        sys.stdout.flush()
        torchrun = [sys.executable, "-m", "torch.distributed.run", *flags]
        os.execv(sys.executable, [*torchrun, "--module", "--", "burnish", *words])
