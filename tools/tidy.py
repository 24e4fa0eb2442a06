"""Runs clang-tidy on the C++ code, a folder at a time.

Parsing ATen is most of clang-tidy's work, so a folder's .cpp files are checked as one translation unit.
A unit that has passed is skipped until one of its inputs changes.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / ".clang-tidy"
STAMPS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "burnish" / "tidy"

# Only flags that bear on parsing are kept: clang cannot read GCC's precompiled header or its omp.h.
PARSING_FLAG = re.compile(r"-(I|D|m|std=|isystem)")


def output_of(*command: str, text: str | None = None) -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


@dataclass
class Unit:
    """The .cpp files of one folder, with the compiler and flags of the first."""

    folder: Path
    compiler: str
    flags: list[str]
    sources: set[Path] = field(default_factory=set)

    def text(self) -> str:
        return "".join(f'#include "{source}"  // NOLINT\n' for source in sorted(self.sources))

    def project_files(self) -> list[Path]:
        """The sources, and each header that they reach outside the system's and torch's folders."""
        rule = output_of(self.compiler, *self.flags, "-MM", "-x", "c++", "-", text=self.text())
        return sorted(Path(word) for word in shlex.split(rule.replace("\\\n", " "))[1:])

    def stamp(self) -> Path:
        """The file that exists once these very inputs have passed, in this checkout or another."""
        inputs = [output_of("clang-tidy", "--version"), version("torch"), self.text(), *self.flags]
        inputs += [file.read_text(encoding="utf-8") for file in [CONFIG, *self.project_files()]]
        return STAMPS / hashlib.sha256("\0".join(inputs).replace(str(ROOT), "").encode()).hexdigest()


def sources_of(compiled: Path) -> list[Path]:
    """CMake's file for a whole folder includes them."""
    if compiled.parent.name != "Unity":
        return [compiled]
    return [Path(name) for name in re.findall(r'#include "(.*)"', compiled.read_text(encoding="utf-8"))]


def read_units(build: Path) -> list[Unit]:
    units: dict[Path, Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text(encoding="utf-8")):
        compiler, *words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
        flags = [word for word in words if PARSING_FLAG.match(word)]
        for source in sources_of(Path(entry["file"])):
            if source.suffix == ".cpp" and source.is_relative_to(ROOT) and not source.is_relative_to(build):
                units.setdefault(source.parent, Unit(source.parent, compiler, flags)).sources.add(source)
    return list(units.values())


def check(unit: Unit) -> bool:
    name = unit.folder.relative_to(ROOT)
    stamp = unit.stamp()
    if stamp.exists():
        print(f"{name}: unchanged since it passed", flush=True)
        return True
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as file:
        print(unit.text(), file=file, flush=True)
        command = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", file.name, "--", *unit.flags]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(f"{name}: FAILED\n{result.stdout}{result.stderr}", flush=True)
        return False
    STAMPS.mkdir(parents=True, exist_ok=True)
    stamp.touch()
    print(f"{name}: passed", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="default: every folder that is built")
    parser.add_argument("--jobs", type=int, default=2, help="units checked at once")
    arguments = parser.parse_args()

    units = {unit.folder: unit for unit in read_units(ROOT / "build")}
    folders = [folder.resolve() for folder in arguments.folders] or list(units)
    for folder in folders:
        if folder not in units:
            parser.error(f"no .cpp file in {folder} is built")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = list(pool.map(check, [units[folder] for folder in folders]))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
