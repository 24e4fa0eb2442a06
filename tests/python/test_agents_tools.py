"""How tools and environments are called, what goes wrong with them, and the commands that use them."""

import asyncio
import functools
import inspect
import json
import signal
import threading
import time

import pytest
import runs
import tiny
import tool_use
import traces
from PIL import Image

import burnish
from burnish import BurnishError
from burnish.cli import main

ONE_STEP = {"max_steps": 1}


def as_add(function):
    """Gives a function the name and schema of the tool that the tiny model calls."""
    return functools.wraps(tool_use.add)(function)


def results(trace):
    return {
        message["content"]
        for _, _, messages, _ in trace.episodes
        for message in messages
        if message["role"] == "tool"
    }


def test_errors_become_results_and_are_counted(tmp_path):
    found = tool_use.train("GRPO", tmp_path, {"max_completion_length": 400})
    wrong_argument = str({"error": "add() got an unexpected keyword argument 'c'"})
    assert results(found) == {"5", "42", wrong_argument, str({"error": "Tool missing not found."})}
    assert all(0 < share < 1 for share in found.logged("tools/failure_frequency"))


def test_a_malformed_call_ends_its_episode_as_a_failure(tmp_path):
    calls = [tool_use.MALFORMED, tool_use.MALFORMED.replace("name", "other")]
    found = tool_use.train(
        "GRPO",
        tmp_path,
        ONE_STEP,
        model=tool_use.model(calls=calls),
        processing_class=tool_use.tokenizer(calls),
    )
    malformed = [
        messages for _, _, messages, ids in found.episodes if max(ids) >= tiny.VOCABULARY and ids[-1] == 2
    ]
    assert malformed and all(
        len(messages) == 1 and "<call>" in messages[0]["content"] for messages in malformed
    )
    assert found.logged("tools/call_frequency") == [len(malformed) / 8]
    assert found.logged("tools/failure_frequency") == [1]


async def hang(**_):
    await asyncio.sleep(60)


@traces.cases(
    "tool, options",
    plain=(lambda **_: time.sleep(60), {}),
    on_threads=(lambda **_: time.sleep(3), {"tool_threads": 8}),
    awaited=(hang, {}),
)
def test_a_tool_that_hangs_times_out(tool, options, tmp_path):
    options = options | ONE_STEP | {"tool_timeout": 0.02, "max_tool_calling_iterations": 1}
    found = tool_use.train("GRPO", tmp_path, options, tools=[as_add(tool)])
    assert str({"error": "The tool timed out after 0.02 seconds."}) in results(found)


async def exits_in_a_task(**_):
    async def inner():
        raise SystemExit("bye")

    await asyncio.create_task(inner())


async def awaits_a_cancelled_task(**_):
    task = asyncio.create_task(asyncio.sleep(9))
    task.cancel()
    await task


@traces.cases(
    "tool, error",
    exits=(exits_in_a_task, "bye"),
    cancelled=(awaits_a_cancelled_task, "was cancelled"),
    cannot_be_text=(lambda **_: 9**9999, "Exceeds the limit"),
)
def test_unusual_failures_become_results_too(tool, error, tmp_path):
    found = tool_use.train("GRPO", tmp_path, ONE_STEP | {"max_completion_length": 300}, tools=[as_add(tool)])
    assert any(error in text for text in results(found))


def test_reset_cannot_change_the_dataset(tmp_path):
    class Editing(tool_use.Counter):
        def reset(self, **row):
            row["prompt"][0]["content"] += "!"
            return super().reset(**row)

    found = tool_use.train("GRPO", tmp_path, ONE_STEP, environment_factory=Editing)
    assert not any("!" in prompt[0]["content"] for _, prompt, *_ in found.episodes)


def test_a_rollout_funcs_completion_may_end_at_a_stop_string(tmp_path):
    async def rollout(prompts, trainer):
        return trainer.generate_rollouts(prompts)

    found = tool_use.train("GRPO", tmp_path, ONE_STEP | {"stop_strings": ["</call>"]}, rollout_func=rollout)
    assert any(ids[-1] != 2 for *_, ids in found.episodes)
    assert found.logged("completions/clipped_ratio") == [0]


@traces.cases(
    "value", text="a" * 50 + "b" * 50, blocks=[{"type": "text", "text": letter * 4} for letter in "ab"]
)
def test_a_long_result_is_cut_in_the_middle(value, tmp_path):
    tool = as_add(lambda **_: value)
    found = tool_use.train("GRPO", tmp_path, ONE_STEP | {"max_tool_response_length": 5}, tools=[tool])
    assert "aaa...(truncated)...bb" in results(found)


def test_plain_tools_and_rewards_have_the_main_thread_while_others_decode(tmp_path, monkeypatch):
    from burnish.agents.tool_loop import ToolLoop

    turns, step, overlapped = [], ToolLoop.step, []
    monkeypatch.setattr(ToolLoop, "step", lambda *arguments: (turns.append(1), step(*arguments))[1])

    def add(**_):
        signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGUSR2))
        if not overlapped:  # No other turn could end if this call stalled decoding.
            deadline = time.monotonic() + 20
            while len(turns) < 8 and time.monotonic() < deadline:
                time.sleep(0.01)
            overlapped.append(len(turns))
        return "done"

    def reward(completion_ids, **_):
        assert threading.current_thread() is threading.main_thread()
        return traces.varied(completion_ids)

    found = tool_use.train(
        "GRPO", tmp_path, ONE_STEP, tools=[as_add(add)], reward_funcs=[tool_use.Recorder(), reward]
    )
    assert overlapped[0] >= 8
    assert found.logged("tools/failure_frequency")[0] < 1


def test_a_finished_group_is_scored_while_another_waits_for_its_tool(tmp_path):
    scored = threading.Event()

    class Blocking(tool_use.Counter):
        def reset(self, waits, **row):
            self.waits = waits
            return super().reset(**row)

        @as_add
        async def add(self, **_):
            return await asyncio.to_thread(scored.wait, 20) if self.waits else 0

    recorder = tool_use.Recorder()

    def reward(environments, **_):
        scored.set()
        return [float(each.waits) for each in environments]

    rows = [row | {"waits": at == 0} for at, row in enumerate(tool_use.PROMPTS[:2])]
    tool_use.train(
        "GRPO",
        tmp_path,
        ONE_STEP,
        environment_factory=Blocking,
        train_dataset=rows,
        reward_funcs=[recorder, reward],
    )
    found = {message["content"] for _, _, messages, _ in recorder.episodes for message in messages}
    assert "True" in found and "False" not in found


def test_rows_choose_among_environments_whose_instances_are_reused(tmp_path):
    made = []

    class Quiz:
        def __init__(self):
            made.append(self)

        async def reset(self, **row):
            assert "environment" not in row

        async def get_reward(self):
            return 0.25

    rows = [
        row | {"environment": name} for row, name in zip(tool_use.PROMPTS, ["count", "quiz"], strict=False)
    ]
    factories = {"count": tool_use.Counter, "quiz": Quiz}
    found = tool_use.train("GRPO", tmp_path, environment_factory=factories, train_dataset=rows)
    assert len(made) == 4
    assert found.logged("rewards/Quiz/mean") == [0.25, 0.25]
    assert all(
        len(messages) == 1 for _, prompt, messages, _ in found.episodes if "Start" not in prompt[0]["content"]
    )
    with pytest.raises(
        BurnishError, match="has 'other' in `environment`, but environment_factory has only count, quiz"
    ):
        tool_use.train(
            "GRPO",
            tmp_path,
            environment_factory=factories,
            train_dataset=[rows[0] | {"environment": "other"}],
        )


def test_an_environment_needs_no_dataset_or_other_reward(tmp_path):
    class Tasks(tool_use.Counter):
        made = 0

        def reset(self, **_):
            self.total = Tasks.made = Tasks.made + 1
            return f"Task {self.total}"

    options = {"log_completions": True, "num_completions_to_print": 0}
    found = tool_use.train(
        "GRPO", tmp_path, options, environment_factory=Tasks, train_dataset=None, reward_funcs=None
    )
    rows = runs.read_lines(tmp_path / "completions.jsonl")
    assert [f"Task {at}\n" in row["prompt"] for at, row in enumerate(rows, 1)] == [True] * 16
    assert all("".join(part["text"] for part in row["segments"]) == row["completion"] for row in rows)
    assert all(found.logged("grad_norm"))


def undocumented(a):
    return a


class FailingReset(tool_use.Counter):
    def reset(self, **_):
        raise KeyError("lost")


class OutOfTasks:
    def reset(self, **_):
        return next(iter(()))


async def blocking_reward(completions, **_):
    time.sleep(0.1)
    return [0.0] * len(completions)


def returning(ids, **more):
    keys = ["prompt_ids", "completion_ids", "logprobs"]
    return lambda prompts, _: dict.fromkeys(keys, [ids] * len(prompts)) | more


def failing_reward(**_):
    raise KeyError("lost")


@traces.cases(
    "arguments, message",
    no_docstring=({"tools": [undocumented]}, "The tool undocumented needs type hints"),
    same_name=({"tools": [tool_use.add], "environment_factory": tool_use.Counter}, "Two tools are named add"),
    no_reset=({"environment_factory": dict}, "dict has no method reset"),
    failing_reset=({"environment_factory": FailingReset}, r"FailingReset.reset failed on row \d"),
    failing_reward=({"reward_funcs": failing_reward}, "failing_reward failed on row"),
    image=({"tools": [as_add(lambda **_: [{"type": "image", "image": None}])]}, "add returned an image"),
    bare_image=({"tools": [as_add(lambda **_: Image.new("RGB", (1, 1)))]}, "add returned an image"),
    tasks_run_out=({"environment_factory": OutOfTasks}, "OutOfTasks.reset failed on .* has run out"),
    blocking_reward=(
        {"reward_funcs": blocking_reward, "options": {"reward_timeout": 0.05}},
        "exceeded reward_timeout",
    ),
    other_tools=(
        {"train_dataset": [tool_use.PROMPTS[0] | {"tools": [{"name": "other", "parameters": {}}]}] * 2},
        "lists the tools other, which the trainer does not have",
    ),
    flat_mask=({"rollout_func": returning([3], env_mask=[1] * 8)}, "of 0 or 1 in env_mask"),
    one_mask=({"rollout_func": returning([3], env_mask=1)}, "must return lists in"),
    huge_id=({"rollout_func": returning([2**40])}, "token id 1099511627776"),
    remax=({"rollout_func": returning([3]), "options": {"adv_estimator": "remax"}}, "remax needs greedy"),
    no_calls_in_template=({"processing_class": tiny.tokenizer()}, "does not write tool calls"),
    unused_tools=({"tools": [tool_use.add], "rollout_func": print}, "rollout_func replaces generation"),
    missing_keys=({"rollout_func": lambda *_: {"prompt_ids": []}}, r"keys \['completion_ids', 'logprobs'\]"),
    too_long=(
        {
            "rollout_func": lambda *_: dict.fromkeys(
                ["prompt_ids", "completion_ids", "logprobs"], [[3] * 300] * 8
            )
        },
        "600 tokens, but the model has 512",
    ),
    texts=(
        {"rollout_func": lambda *_: dict.fromkeys(["prompt_ids", "completion_ids", "logprobs"], ["a"] * 8)},
        "lists of token ids",
    ),
    too_few=(
        {"rollout_func": lambda *_: dict.fromkeys(["prompt_ids", "completion_ids", "logprobs"], ((3,),))},
        "1 items in prompt_ids for 8 prompts",
    ),
)
def test_mistakes_are_named(arguments, message, tmp_path):
    with pytest.raises(BurnishError, match=message):
        tool_use.train("GRPO", tmp_path, **arguments)


@pytest.mark.parametrize("stop", ["e", " t", "s i", "\N{DEGREE SIGN}"])
def test_a_stop_string_ends_a_completion_at_the_token_that_completes_it(stop, model_folder, tmp_path):
    run = runs.trainer("GRPO", model_folder(), tmp_path)
    sampling = {"max_new_tokens": 200, "num_generations": 64, "temperature": 3.0, "seed": 1}
    expected = []
    whole = run.generate_rollouts(["The"], **sampling)["completion_ids"]
    for ids in whole:
        ends = (end for end in range(1, len(ids)) if stop in run.tokenizer.decode(ids[:end]))
        expected.append(ids[: next(ends, None) if stop in run.tokenizer.decode(ids) else None])
    assert run.generate_rollouts(["The"], stop_strings=[stop], **sampling)["completion_ids"] == expected
    assert expected != whole or len(stop.encode()) > 1


def test_a_stop_string_counts_as_a_stop_and_a_call_that_it_ends_gets_the_templates_end(tmp_path):
    found = tool_use.train("GRPO", tmp_path, ONE_STEP | {"generation_kwargs": {"stop_strings": "</call>"}})
    following = {
        ids[at + 1] for *_, ids in found.episodes for at in range(len(ids) - 1) if ids[at] >= tiny.VOCABULARY
    }
    assert following == {2}
    assert found.logged("tools/turns")[0] > 1.2


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_with_no_max_completion_length_a_completion_may_fill_the_context(family, tmp_path):
    positions = {"n_positions" if family == "gpt2" else "max_position_embeddings": 70}
    options = ONE_STEP | {"max_completion_length": None}
    trace = traces.ours("GRPO", tiny.model(family, **positions), tmp_path, traces.ROLLOUT | options)
    [(prompts, completions)] = trace.rollouts
    assert (
        max(
            len(tiny.tokenizer().encode(prompt)) + len(ids)
            for prompt, ids in zip(prompts, completions, strict=True)
        )
        == 70
    )
    with pytest.raises(BurnishError, match="dr_grpo is relative to max_completion_length"):
        burnish.GRPOConfig(max_completion_length=None, loss_type="dr_grpo")


def test_the_commands_take_tools_and_environments(tmp_path, capsys):
    model, data = tool_use.save(tmp_path / "model"), tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in tool_use.PROMPTS))
    common = ["--model_name_or_path", model, "--max_completion_length", "150", "--use_cpu", "--bf16", "false"]
    agent = [
        *common,
        "--dataset_name",
        str(data),
        "--environment_factory",
        "tool_use.Counter",
        "--num_generations",
        "4",
    ]
    assert not main(
        ["rloo", *agent, "--max_steps", "1", "--logging_steps", "1", "--output_dir", str(tmp_path / "run")]
    )
    assert runs.read_lines(tmp_path / "run/metrics.jsonl")[0]["tools/turns"] > 1
    assert not main(["eval", *agent, "--output_file", str(tmp_path / "eval.json")])
    assert "Counter" in capsys.readouterr().out
    assert "tool\\n" in (tmp_path / "eval.json").read_text()
    assert not main(
        [
            "eval",
            *common,
            "--dataset_name",
            str(data),
            "--reward_funcs",
            "traces.varied",
            "--rollout_func",
            "test_agents.two_turns",
        ]
    )
    for seed in "0123":
        assert not main(
            [
                "generate",
                *common,
                "--prompt",
                "Add.",
                "--tools",
                "tool_use.add",
                "--temperature",
                "1",
                "--seed",
                seed,
            ]
        )
    assert "\n[add] " in capsys.readouterr().out


def test_the_cache_of_a_large_dataset_knows_the_tools(tmp_path):
    rows = tool_use.PROMPTS * 250

    def fingerprint(*tools):
        given = {"train_dataset": rows, "processing_class": tool_use.tokenizer(), "tools": list(tools)}
        return runs.trainer("GRPO", tool_use.model(), tmp_path, **given)._data.train.fingerprint()

    def other() -> None:
        """Does nothing."""

    assert fingerprint(tool_use.add) == fingerprint(tool_use.add) != fingerprint(other)


def test_a_list_of_records_is_not_taken_for_content_blocks(tmp_path):
    files = [{"type": "text", "name": "a.txt"}, {"type": "image", "name": "b.png"}]
    found = tool_use.train("GRPO", tmp_path, ONE_STEP, tools=[as_add(lambda **_: files)])
    assert str(files) in results(found)


def test_a_rows_template_arguments_hold_for_every_turn(tmp_path):
    tokenizer = tool_use.tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt and enable_thinking is false %}Quick:{% endif %}"
    rows = [row | {"enable_thinking": False} for row in tool_use.PROMPTS]
    found = tool_use.train("GRPO", tmp_path, ONE_STEP, processing_class=tokenizer, train_dataset=rows)
    rounds = [tokenizer.decode(ids).count("<|start|>assistant\n") for *_, ids in found.episodes]
    assert [tokenizer.decode(ids).count("Quick:") for *_, ids in found.episodes] == rounds
    assert any(rounds)


def test_an_environment_with_an_abandoned_call_is_not_used_again(tmp_path):
    stuck, reset_while_stuck, release = [], [], threading.Event()

    class Slow(tool_use.Counter):
        def reset(self, **row):
            reset_while_stuck.append(self in stuck)
            return super().reset(**row)

        @as_add
        def add(self, **_):
            stuck.append(self)
            release.wait(60)

    options = {"tool_threads": 8, "tool_timeout": 0.05, "max_tool_calling_iterations": 1}
    Slow.add.__signature__ = inspect.signature(tool_use.Counter.add)
    tool_use.train("GRPO", tmp_path, options, environment_factory=Slow)
    release.set()
    assert stuck and reset_while_stuck == [False] * 16


def samples_of_one_prompt(model, folder):
    """Each rollout's samples. Their rewards are all equal, so `filter_groups` asks for several."""
    samples = []

    def rollout(prompts, trainer):
        episodes = trainer.generate_rollouts(prompts)
        samples.append(repr(episodes["completion_ids"]))
        return episodes

    options = ONE_STEP | {"filter_groups": True, "max_num_gen_batches": 3}
    rows, constant = [{"prompt": "The"}] * 16, lambda completions, **_: [0.0] * len(completions)
    runs.trained(
        "GRPO", model, folder, options, train_dataset=rows, rollout_func=rollout, reward_funcs=constant
    )
    return samples


def test_a_rollout_func_gets_new_samples_in_each_rollout_and_on_each_rank(launch, model_folder, tmp_path):
    one, other = launch(2).run(samples_of_one_prompt, str(model_folder()), str(tmp_path))
    assert len({*one, *other}) == 6
