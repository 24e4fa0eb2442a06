"""A reward function that raises or hangs is stopped, with the row and the user's own frames."""

import asyncio
import contextlib
import json
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from burnish import BurnishError, GRPOConfig, data
from burnish.rewards import DatasetRewards, Scorer

ROWS = [{"prompt": "The sky", "answer": "007"}, {"prompt": "The sun", "answer": "bad"}]
SHORT, AMPLE = 0.3, 600


@pytest.fixture
def score(tokenizer):
    def score(functions, timeout=None):
        args = GRPOConfig(reward_timeout=timeout)
        scorer = Scorer(functions, tokenizer, args)
        dataset = data.PromptDataset(ROWS, tokenizer, args, scorer)
        dataset.fetch([0, 1])
        return DatasetRewards(scorer, dataset).rewards([0, 1], [[5], [6]])

    return score


def frames(caught):
    return re.findall(r'File ".*", line \d+, in (\w+)', str(caught.value))


def grader(fault):
    def grade(answer):
        if "bad" in answer:
            fault()
        return [0] * len(answer)

    return grade


def parses():
    json.loads("")


def exits():
    sys.exit(1)


def waits():
    threading.Event().wait()


def holds_the_gil():
    re.match(r"(a+)+$", "a" * 100 + "b")


def catches_everything():
    with contextlib.suppress(BaseException):
        waits()


@pytest.mark.parametrize("fault", [parses, exits])
def test_an_error_shows_all_of_the_users_frames_and_no_others(fault, score):
    with pytest.raises(BurnishError, match="grade failed on row 2 ") as caught:
        score(grader(fault))
    assert frames(caught) == ["grade", fault.__name__]


@pytest.mark.parametrize("fault", [waits, holds_the_gil, catches_everything])
def test_a_function_that_hangs_is_stopped_where_it_was(fault, score):
    with pytest.raises(
        BurnishError, match=f"grade exceeded reward_timeout={SHORT} seconds on row 2 "
    ) as caught:
        score(grader(fault), SHORT)
    assert fault.__name__ in frames(caught)
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


async def awaits(answer):
    await asyncio.Event().wait()


async def blocks_the_loop(answer):
    waits()


async def awaits_for_verl(solution_str, ground_truth):
    if ground_truth == "bad":
        await asyncio.Event().wait()
    return 0


def waits_for_verl(solution_str, ground_truth):
    return grader(waits)([ground_truth])[0]


@pytest.mark.parametrize(
    ("functions", "rows"),
    [
        ([awaits], "rows 1, 2"),
        ([awaits, blocks_the_loop], "rows 1, 2"),
        ([awaits_for_verl], "row 2"),
        ([waits_for_verl], "row 2"),
    ],
)
def test_every_kind_of_function_is_limited(functions, rows, score):
    name = functions[-1].__name__
    with pytest.raises(BurnishError, match=f"function {name} exceeded reward_timeout.* on {rows} ") as caught:
        score(functions, SHORT)
    assert frames(caught)[0] == name


def test_a_failure_cancels_the_other_async_functions(score):
    async def gives_up(answer):
        raise TimeoutError("The judge is away.")

    with pytest.raises(BurnishError, match=r"gives_up failed .*TimeoutError: The judge is away"):
        score([awaits, gives_up], AMPLE)


def test_a_grader_keeps_its_own_alarm(score):
    def ring(*_):
        raise TimeoutError

    def grade(answer):
        previous = signal.signal(signal.SIGALRM, ring)
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            waits()
        signal.signal(signal.SIGALRM, previous)
        return [1, 2]

    assert score(grade, AMPLE) == [[1], [2]]


def test_a_limit_needs_the_main_thread(score):
    with ThreadPoolExecutor(1) as thread, pytest.raises(BurnishError, match="only interrupt the main thread"):
        thread.submit(score, grader(parses), AMPLE).result()
