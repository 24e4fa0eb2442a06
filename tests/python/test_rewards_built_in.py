"""The built-in rewards equal TRL's and verl's, and the quickstart's reward ranks answers sensibly."""

import random

import pytest
import trl.rewards

from burnish import quickstart, rewards


def chats(texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


def test_every_reward_of_trl_is_here():
    assert {name for name in trl.rewards.__all__ if not name.endswith("_rewards")} <= set(rewards.__all__)


def test_think_format_equals_trl():
    draw = random.Random(0)
    texts = [
        "".join(draw.choices(["<think>", "</think>", "a", "\n"], k=draw.randint(0, 5))) for _ in range(500)
    ]
    assert rewards.think_format_reward(chats(texts)) == trl.rewards.think_format_reward(chats(texts))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("get_repetition_penalty_reward", ()),
        ("get_repetition_penalty_reward", (2, -0.5)),
        ("get_soft_overlong_punishment", (12, 5)),
        ("get_soft_overlong_punishment", (12, 0)),
    ],
)
def test_penalties_equal_trl(name, arguments):
    ids = [random.Random(length).choices(range(3), k=length) for length in range(20)]
    ours, theirs = (getattr(module, name)(*arguments) for module in (rewards, trl.rewards))
    assert ours(completion_ids=ids) == theirs(completion_ids=ids)
    assert ours.__name__ == theirs.__name__


@pytest.mark.parametrize(
    "make",
    [
        lambda module: module.accuracy_reward,
        lambda module: module.reasoning_accuracy_reward,
        lambda module: module.get_cosine_scaled_reward(4),
    ],
)
def test_mathematical_rewards_equal_trl(make):
    pytest.importorskip("math_verify")
    texts = [
        r"\boxed{0.5}",
        r"\boxed{2} </think> \boxed{\frac{1}{2}}",
        r"</think>\boxed{3}",
        "No.",
        "</think>",
    ]
    results = []
    for module in (rewards, trl.rewards):
        logged = {}
        scores = make(module)(
            completions=chats(texts),
            solution=[r"$\frac{1}{2}$"] * 4 + ["none"],
            completion_ids=[[0] * length for length in range(1, 6)],
            log_extra=logged.__setitem__,
        )
        results.append((scores, logged))
    assert results[0] == (pytest.approx(results[1][0]), results[1][1])


@pytest.mark.parametrize(
    ("text", "strict", "lenient"),
    [
        ("So #### 1800", 1, 1),
        ("#### 5 no, #### 1,800", 1, 1),
        ("#### 1800.", 0, 1),
        ("#### 1800.0", 0, 1),
        ("####1800", 0, 1),
        ("She makes $1,800.", 0, 1),
        ("#### 1800" + " and so on" * 40, 0, 1),
        ("#### 1800, from 2 days", 1, 0),
        ("#### -1800", 0, 0),
        ("", 0, 0),
    ],
)
def test_gsm8k(text, strict, lenient):
    for column in ({"answer": ["2 * 900\n#### 1,800"]}, {"reward_model": [{"ground_truth": "1800"}]}):
        assert rewards.gsm8k_reward([text], **column) == [strict]
        assert rewards.gsm8k_lenient_reward(chats([text]), **column) == [lenient]


def test_gsm8k_needs_a_number_to_compare_with():
    with pytest.raises(ValueError, match="`answer` column"):
        rewards.gsm8k_reward(["#### 1"], solution=["1"])


def test_the_quickstart_rewards_each_step_towards_strict_json():
    answers = [
        "Anna lives in Oslo.",
        'Sure: "name" is Anna',
        'Here: {"name": "Anna", "city": "Oslo"}',
        '{"name": "Anna", "city": "Oslo"} I hope',
        '{"name": "Anna", "city": "Oslo", "age": 3}',
        '{\n  "city": "Oslo",\n  "name": "Anna"\n}\n',
    ]
    scores = quickstart.json_reward(chats(answers), name=["Anna"] * 6, city=["Oslo"] * 6)
    assert scores == sorted(set(scores))
    assert (scores[0], scores[-1]) == (0, 1)
    assert [quickstart.is_correct(answer, "Anna", "Oslo") for answer in answers] == [False] * 5 + [True]


def test_the_quickstart_tests_on_unseen_names():
    train, test = quickstart.make_rows(500), quickstart.make_rows(200, "test")
    assert not {row["name"] for row in train} & {row["name"] for row in test}
