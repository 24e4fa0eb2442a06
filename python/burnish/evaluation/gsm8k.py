"""The defaults for GSM8K: a prompt, and both the strict and the lenient score."""

import re
from typing import Any

from burnish.data import map_columns
from burnish.data.rows import Row, Rows, cell
from burnish.errors import BurnishError
from burnish.notices import notice
from burnish.rewards import gsm8k_lenient_reward, gsm8k_reward, resolve
from burnish.rewards.functions import ground_truth

PROMPT_FORMAT = '{question} Let\'s think step by step and output the final answer after "####".'
TITLES = {gsm8k_reward.__name__: "strict accuracy", gsm8k_lenient_reward.__name__: "lenient accuracy"}


def is_gsm8k(row: Row) -> bool:
    """Whether the row has GSM8K's answer format, or names GSM8K as its `data_source` as verl's rows do."""
    is_marked = re.search(r"#### -?[\d,.]+\s*$", str(ground_truth(row)))
    return bool(is_marked) or "gsm8k" in str(cell(row, "data_source"))


def with_prompts(rows: Rows, first: Row) -> Rows:
    if not is_gsm8k(first) or cell(first, "prompt") is not None or cell(first, "question") is None:
        return rows
    notice(f"the rows have no prompt, so each is a user's message of {PROMPT_FORMAT!r}")
    return map_columns(rows, {}, PROMPT_FORMAT)


def with_both_scores(
    reward_funcs: Any, weights: list[float] | None, first: Row
) -> tuple[list[Any], list[float] | None]:
    """Returns the functions and their weights. Given one GSM8K reward, it adds the other with weight 0."""
    given = reward_funcs or gsm8k_reward
    listed = list(given) if isinstance(given, list | tuple) else [given]
    functions = [resolve(each) if isinstance(each, str) else each for each in listed]
    if weights is not None and len(weights) != len(functions):
        raise BurnishError(f"reward_weights has {len(weights)} items, but reward_funcs has {len(functions)}.")
    missing = [each for each in (gsm8k_reward, gsm8k_lenient_reward) if each not in functions]
    if len(missing) != 1:
        return functions, weights
    return functions + missing, [*(weights or [1.0] * len(functions)), 0.0]
