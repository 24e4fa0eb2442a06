"""Runs a command in which every Python process sees one stand-in GPU."""

import argparse
import json
import os
import sys
from pathlib import Path

from tests.cuda_runtime.runtime import LIBRARY, NOT_BUILT, is_built

parser = argparse.ArgumentParser("python -m tests.cuda_runtime", description=__doc__)
parser.add_argument("--gib", type=float, default=80, help="the GPU's memory")
parser.add_argument("--no-values", action="store_true", help="compute nothing, so that real models run")
parser.add_argument("command", nargs=argparse.REMAINDER, help="a program and its arguments")
arguments = parser.parse_args()
if not arguments.command:
    parser.error("give a command, such as: burnish check")
if not is_built():
    sys.exit(NOT_BUILT)

folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ.update(
    LD_PRELOAD=str(LIBRARY),
    PYTHONPATH=os.pathsep.join(filter(None, folders)),
    CUDA_STAND_IN=json.dumps({"gib": arguments.gib, "has_values": not arguments.no_values}),
)
os.execvp(arguments.command[0], arguments.command)
