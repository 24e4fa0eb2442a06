"""Reward functions in TRL's convention and verl's, called as the engine calls them."""

import asyncio
import functools
import math
import sys
import threading

import numpy
import pyarrow
import pyarrow.parquet
import pytest
import torch

from burnish import BurnishError, GRPOConfig, data, rewards
from burnish.rewards import DatasetRewards, Scorer, resolve

ROWS = [{"prompt": "The sky", "Answer": "007"}, {"prompt": "The sun", "Answer": "NA", "level": 2}]


@pytest.fixture
def start(tokenizer):
    """Gives a scorer, and a function that scores two completions for the second row and two for the first."""

    def start(functions, rows=ROWS, **options):
        args = GRPOConfig(**options)
        scorer = Scorer(functions, tokenizer, args, trainer_state="state")
        dataset = data.PromptDataset(rows, tokenizer, args, scorer)
        completions = tokenizer([" is", " is blue<|end|>", "#### 7", "?"])["input_ids"]

        def score(advantages=None):
            dataset.fetch([1, 0])
            rewards = DatasetRewards(scorer, dataset)
            scores = rewards.rewards([1, 1, 0, 0], completions)
            if advantages:
                rewards.log_advantages(advantages)
            return scores

        return scorer, score

    return start


def length(completions, scale=1):
    return [scale * len(completion) for completion in completions]


def test_a_function_gets_everything_by_keyword_on_the_main_thread(start, tokenizer):
    given = {}

    def record(answer, **keywords):
        given.update(keywords, answer=answer, thread=threading.current_thread())
        return [0, None, True, numpy.float32(0.5)]

    scores = start(record)[1]()
    numpy.testing.assert_equal(scores, [[0.0], [math.nan], [1.0], [0.5]])
    assert given["prompts"] == ["The sun", "The sun", "The sky", "The sky"]
    assert given["completions"] == [" is", " is blue", "#### 7", "?"]
    assert given["completion_ids"][1][-1] == tokenizer.eos_token_id
    assert given["answer"] == given["Answer"] == ["NA", "NA", "007", "007"]
    assert given["level"] == [2, 2, None, None]
    assert given["trainer_state"] == "state"
    assert given["thread"] is threading.main_thread()


def test_keywords_hold_each_column_in_lower_case_too(start):
    def is_missing(**keywords):
        return [answer == "NA" for answer in keywords["answer"]]

    assert start(is_missing)[1]() == [[1], [1], [0], [0]]


def test_callables_are_named_and_their_logs_kept(start):
    class Logger:
        def __call__(self, completions, log_metric, log_extra, **_):
            log_metric("words", 1)
            log_metric("words", 2)
            log_extra("note", list("abcd"))
            return torch.ones(4)

    scorer, score = start([length, functools.partial(length, scale=2), Logger()])
    assert score(advantages=[1.0, 2.0, 3.0, 4.0])[0] == [3.0, 6.0, 1.0]
    assert scorer.names == ["length", "length_2", "Logger"]
    assert list(scorer.last_batch) == ["prompt", "completion", *scorer.names, "advantage", "note"]
    assert [column[1] for column in scorer.last_batch.values()] == ["The sun", " is blue", 8, 16, 1, 2, "b"]
    assert scorer.take_metrics() == {"words": 1.5}
    assert scorer.take_metrics() == {}


@pytest.mark.parametrize("in_notebook", [False, True])
def test_async_functions_run_together_in_one_lasting_loop(in_notebook, start):
    both = asyncio.Barrier(2)

    async def meet(completions, **_):
        await asyncio.wait_for(both.wait(), 30)
        return length(completions)

    score = start([meet, length, meet])[1]

    async def cell():
        return score()

    for _ in range(2):
        assert (asyncio.run(cell()) if in_notebook else score())[0] == [3.0, 3.0, 3.0]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "openai/gsm8k"
    return {"score": solution_str.endswith(ground_truth), "index": extra_info["index"], "said": solution_str}


async def compute_score_later(solution_str, ground_truth, **_):
    return float(solution_str.endswith(ground_truth))


def test_verls_files_and_functions_work_unchanged(start, tmp_path):
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": "How many?"}],
            "reward_model": {"style": "rule", "ground_truth": truth},
            "extra_info": {"split": "train", "index": index},
        }
        for index, truth in enumerate(["7", "8"])
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    dataset = list(data.load_dataset(str(tmp_path / "train.parquet"), None, "train", True))
    scorer, score = start([compute_score, compute_score_later, "gsm8k_reward"], dataset)
    assert score() == [[0, 0, 0], [0, 0, 0], [1, 1, 1], [0, 0, 0]]
    assert scorer.take_metrics() == {"rewards/compute_score/index": 0.5}
    assert scorer.last_batch["said"] == [" is", " is blue", "#### 7", "?"]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1.0], "1 rewards for the 4 completions of rows 1, 2"),
        (None, "None for rows 1, 2 .*must return a list"),
        (0.5, "0.5 for rows 1, 2 .*must return a list"),
        ([0, 0, math.nan, 0], "nan for row 1 "),
        ([0, -math.inf, 0, 0], "-inf for row 2 "),
        ([1e39, 0, 0, 0], r"1e\+39 for row 2 "),
        ([0, 0, 0, "1"], "'1' for row 1 "),
        ([[0, 1]] * 4, r"\[0, 1\] for row 2 "),
    ],
)
def test_a_bad_result_names_the_function_and_row(result, message, start):
    def broken(**_):
        return result

    with pytest.raises(BurnishError, match=f"The reward function broken returned {message}"):
        start([length, broken])[1]()


def as_number(answer, **_):
    return [int(each) for each in answer]


async def as_number_later(answer, **_):
    return [int(each) for each in answer]


def as_number_for_verl(solution_str, ground_truth):
    return int(ground_truth)


@pytest.mark.parametrize(
    ("function", "rows"),
    [(as_number, "row 2"), (as_number_later, "rows 1, 2"), (as_number_for_verl, "row 2")],
)
def test_a_function_that_raises_is_traced_to_its_line(function, rows, start):
    line = function.__code__.co_firstlineno + 1
    message = f"{function.__name__} failed on {rows} of the dataset: ValueError.*\n.*, line {line}"
    with pytest.raises(BurnishError, match=message) as caught:
        start(function)[1]()
    assert type(caught.value.__cause__) is ValueError


@pytest.mark.parametrize(
    ("functions", "options", "message"),
    [
        ([], {}, "reward_funcs is empty"),
        ([length], {"reward_timeout": 0}, "reward_timeout"),
        ([7], {}, "not a function"),
        ([length], {"reward_weights": [1.0, 2.0]}, "reward_weights has 2 items"),
        ([rewards.accuracy_reward], {}, "needs `solution`.*Its columns are: prompt, Answer, level"),
    ],
)
def test_mistakes_are_found_before_training(functions, options, message, start):
    with pytest.raises(BurnishError, match=message):
        start(functions, **options)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text("def correct(): return 1\ndef compute_score(): return 2\n")
    (tmp_path / "my_broken.py").write_text("import json\njson.loads('')\n")
    (tmp_path / "model.v2").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_rewards", None)


@pytest.mark.usefixtures("project")
def test_names_resolve():
    assert [resolve(spec)() for spec in ("my_rewards.correct", "my_rewards.py:correct", "my_rewards.py")] == [
        1,
        1,
        2,
    ]
    assert resolve("trl.rewards.think_format_reward") is rewards.think_format_reward
    assert resolve("get_soft_overlong_punishment(4, soft_punish_cache=2)")([[0] * 3]) == [-0.5]
    assert resolve("get_soft_overlong_punishment")([[0] * 1152]) == [-0.5]
    for model in ("Qwen/Qwen2.5-0.5B", "gpt2", "model.v2"):
        assert resolve(model) == model


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("gsm8k", "Did you mean gsm8k_reward"),
        ("think_fromat_reward", "Did you mean think_format_reward"),
        ("my_rewards.corect", "no function corect. Did you mean correct"),
        ("missing.py:correct", "There is no file missing.py"),
        ("missing.correct", "No module named 'missing'"),
        ("my_broken.py:correct", 'JSONDecodeError.*\n.*my_broken.py", line 2'),
        ("get_cosine_scaled_reward", "max_len"),
    ],
)
def test_a_bad_name_is_explained(spec, message):
    with pytest.raises(BurnishError, match=message):
        resolve(spec)
