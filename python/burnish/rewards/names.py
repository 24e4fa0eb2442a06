"""Finds a reward function, or another function of the user's, by the name that a command line or a recipe
gives it."""

import ast
import difflib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from burnish.errors import BurnishError
from burnish.rewards import builtin
from burnish.rewards.functions import RewardFunction
from burnish.rewards.timeouts import describe_error

BUILT_IN: dict[str, RewardFunction] = {
    function.__name__: function
    for function in (
        builtin.gsm8k_reward,
        builtin.gsm8k_lenient_reward,
        builtin.accuracy_reward,
        builtin.reasoning_accuracy_reward,
        builtin.get_cosine_scaled_reward,
        builtin.think_format_reward,
        builtin.get_repetition_penalty_reward,
        builtin.get_soft_overlong_punishment,
    )
}
# TRL's command line uses these arguments for the bare name.
DEFAULT_ARGUMENTS = {"get_soft_overlong_punishment": "(max_completion_len=1280, soft_punish_cache=256)"}


def resolve(spec: str) -> RewardFunction | str:
    """Returns the function that `spec` names, or `spec` itself if it names a model."""
    call = re.fullmatch(r"(?:(?:trl|burnish)\.rewards\.)?(\w+)(\(.*\))?", spec)
    if call and call[1] in BUILT_IN:
        return _built_in(call[1], call[2])
    if Path(spec).is_dir():
        return spec
    if call and (near := _nearest(call[1], BUILT_IN, cutoff=0.75)):
        raise BurnishError(f"There is no built-in reward {call[1]}.{near}")
    return _find(spec, "reward_funcs", "compute_score") or spec


def given_or_named(option: str, given: Any, names: str | list[str] | None) -> Any:
    """Returns a trainer's argument, or else what the option of the same name names. Either may have names."""
    if given is not None and names:
        raise BurnishError(f"{option} is both an argument and an option of the config. Give it once.")
    given = names if given is None else given
    if isinstance(given, list | tuple):
        return [given_or_named(option, each, None) for each in given]
    if not isinstance(given, str):
        return given
    if function := _find(given, option, option):
        return function
    raise BurnishError(f"{option} has {given!r}. Name a function as module.name or file.py:name.")


def _find(spec: str, option: str, default_name: str) -> RewardFunction | None:
    if in_file := re.fullmatch(r"(.+\.py)(?::(\w+))?", spec):
        path = Path(in_file[1]).expanduser()
        if not path.is_file():
            raise BurnishError(
                f"There is no file {path} for {option} (the working directory is {Path.cwd()})."
            )
        return _function(
            _imported(spec, option, path.parent, lambda: _run_file(path)), in_file[2] or default_name, spec
        )
    if dotted := re.fullmatch(r"([A-Za-z_][\w.]*)[.:]([A-Za-z_]\w*)", spec):
        return _function(
            _imported(spec, option, Path(), lambda: importlib.import_module(dotted[1])), dotted[2], spec
        )
    return None


def _built_in(name: str, arguments: str | None) -> RewardFunction:
    """Returns a built-in reward. A `get_` name is a factory, which is called with the given arguments."""
    if not name.startswith("get_"):
        if arguments:
            raise BurnishError(f"The reward {name} takes no arguments. Name it alone.")
        return BUILT_IN[name]
    try:
        call = ast.parse(name + (arguments or DEFAULT_ARGUMENTS.get(name, "()")), mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError("this is not one call")
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        function: RewardFunction = BUILT_IN[name](*map(ast.literal_eval, call.args), **keywords)
    except (SyntaxError, TypeError, ValueError) as error:
        raise BurnishError(
            f"Cannot make the reward {name}: {error}. Write it as '{name}(name=value, ...)'."
        ) from None
    return function


def _imported(spec: str, option: str, folder: Path, load: Callable[[], ModuleType]) -> ModuleType:
    # The folder stays importable, since the function may import its neighbours only when it is called.
    if str(folder.absolute()) not in sys.path:
        sys.path.insert(0, str(folder.absolute()))
    try:
        return load()
    except Exception as error:
        what = f"the reward function {spec}" if option == "reward_funcs" else f"{spec} for {option}"
        raise BurnishError(f"Cannot import {what}: {describe_error(error)}") from error


def _run_file(path: Path) -> ModuleType:
    name = f"burnish_rewards_{path.stem}"
    loaded = sys.modules.get(name)
    if loaded is not None and loaded.__file__ == str(path.absolute()):
        return loaded
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _function(module: ModuleType, name: str, spec: str) -> RewardFunction:
    function: RewardFunction | None = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise BurnishError(
            f"Cannot find {spec}: {module.__file__} has no function {name}.{_nearest(name, functions)}"
        )
    return function


def _nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str:
    names = list(names)
    matches = difflib.get_close_matches(name, names, 1, cutoff) or [
        each for each in names if each == f"{name}_reward"
    ]
    return f" Did you mean {matches[0]}?" if matches else ""
