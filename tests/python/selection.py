"""A pytest plugin that chooses which tests run: the quick tests, and each commit's share of a large grid."""

import functools
import inspect
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


@functools.cache
def quick_tests():
    """Maps each test in quick.txt to the layers that it is there to cover."""
    lines = (line.partition("#")[0].split() for line in (FOLDER / "quick.txt").read_text().splitlines())
    return {words[0]: words[1:] for words in lines if words}


def seed_of_checkout(folder=FOLDER):
    """A number that depends on the commit or, outside a git checkout, on the text of the tests."""
    try:
        version = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        version = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    return zlib.crc32(version)


def share(cases, step, seed, cost=None):
    """Every `step`th case, starting where the seed says. Sorting by `cost` first evens out the shares."""
    return (sorted(cases, key=cost) if cost else list(cases))[seed % step :: step]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Run the tests in tests/python/quick.txt.")
    parser.addoption("--whole-grid", action="store_true", help="Run every case of the large grids.")
    parser.addoption(
        "--grid-seed", type=int, help="Chooses the cases of the large grids. By default the commit does."
    )


def pytest_configure(config):
    if config.option.grid_seed is None:
        config.option.grid_seed = seed_of_checkout()
    if config.option.quick:
        config.args[:] = [f"{FOLDER}/{test}" for test in quick_tests()]


def pytest_report_header(config):
    return "grids: " + (
        "--whole-grid" if config.option.whole_grid else f"--grid-seed {config.option.grid_seed}"
    )


@pytest.fixture
def share_of(request):
    """`share_of(cases, step)` is one in `step` of the cases, or all of them with --whole-grid.

    Calls with consecutive values of `first` get different shares, which together are all the cases.
    """
    options = request.config.option
    if options.whole_grid:
        return lambda cases, *_, **__: list(cases)
    print(f"To run the same cases again, pass --grid-seed {options.grid_seed}")
    return lambda cases, step, first=0, cost=None: share(cases, step, options.grid_seed + first, cost)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """With --quick, a test fails unless it calls a function in each Python layer that it is listed for."""
    names = (f"{item.path.name}::{name}" for name in (item.name, item.originalname))
    listed = [layer for name in names for layer in quick_tests().get(name, ())]
    unused = {layer for layer in listed if layer.startswith("burnish.")}
    if not (item.config.option.quick and unused):
        return (yield)

    def on_call(frame, *_):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # A function, and not a module or a class body.
            unused.discard(".".join(frame.f_globals.get("__name__", "").split(".")[:2]))
            if not unused:
                sys.settrace(None)

    sys.settrace(on_call)
    try:
        result = yield
    finally:
        sys.settrace(None)
    assert not unused, f"quick.txt lists this test for {sorted(unused)}, but it does not call them"
    return result
