"""Assembles the device kit from a finished build. `make device-kit` runs it."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
MOST_BYTES = 60 * 2**20
# The tests read the manual and the examples, so the kit has those too.
SOURCES = ("python/burnish", "tests/python", "tests/cuda_runtime", "benchmarks", "tools", "docs", "examples")
SOURCES_AT_TOP = ("pyproject.toml", "README.md", "LICENSE")


def assemble(build: Path, kit: Path) -> None:
    built_for = json.loads((build / "built_for.json").read_bytes())
    if built_for["torch"] != "2.11" or not built_for["cuda"]:
        sys.exit(
            f"The kit needs a build for torch 2.11 with the CUDA kernels, but {build} is for {built_for}."
        )
    shutil.rmtree(kit, ignore_errors=True)
    for name in (*SOURCES, "recipes"):
        shutil.copytree(ROOT / name, kit / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in SOURCES_AT_TOP:
        shutil.copy(ROOT / name, kit)
    shutil.copy(ROOT / "tools/device_kit/run.py", kit)
    # Python prefers any installed package of these names to a folder that has no __init__.py.
    for name in ("tests", "tools"):
        (kit / name / "__init__.py").touch()

    install = ["cmake", "--install", build, "--component", "device_kit", "--strip", "--prefix", kit]
    subprocess.run(list(map(str, install)), check=True, stdout=subprocess.DEVNULL)
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    download += ["--python-version=3.12", f"--requirement={ROOT / 'tools/device_kit/requirements.txt'}"]
    subprocess.run([*download, f"--dest={kit / 'wheels'}"], check=True)

    # A link counts as a copy, since some ways of transferring a folder make it one.
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    if size >= MOST_BYTES:
        sys.exit(f"{kit} takes {size / 2**20:.1f} MiB, but must stay under {MOST_BYTES // 2**20} MiB.")
    print(f"{kit} takes {size / 2**20:.1f} MiB. Copy it to the GPU host, and there run: python3 run.py")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the CMake build folder, with the target device_kit built")
    assemble(parser.parse_args().build, ROOT / "dist/device-kit")
