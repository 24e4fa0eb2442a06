"""Ctrl-C, SIGTERM and SIGKILL cost no more than the steps since the last checkpoint.

BURNISH_TEST_KILLS=100 runs the long version of the test of kills; `-s` shows its count.
"""

import ctypes
import json
import multiprocessing
import os
import random
import shlex
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import children
import pytest
import runs

from burnish.cli import main
from burnish.errors import Stopped
from burnish.models import saving
from burnish.redaction import without_secrets
from burnish.runs import signals

KILLS = int(os.environ.get("BURNISH_TEST_KILLS", "6"))
STEPS = 6


def sending(number, event="pre_optimizer_step", step=1, times=1):
    return runs.at(event, step, lambda: [signal.raise_signal(number) for _ in range(times)])


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eval_strategy": "steps"},
        {"eval_strategy": "epoch"},
        {"max_steps": 2},
        {"save_strategy": "steps", "save_steps": 2, "save_only_model": True},
    ],
    ids=str,
)
def test_a_signal_saves_the_step_and_says_how_to_resume(number, options, model_folder, tmp_path):
    def trainer(folder, *callbacks):
        arguments = {"eval_dataset": runs.TEXTS, "callbacks": callbacks}
        return runs.trainer("SFT", model_folder(), tmp_path / folder, {"max_steps": 4} | options, **arguments)

    before, checkpoint = handlers(), tmp_path / "stopped/checkpoint-2"
    with pytest.raises(Stopped) as stop:
        trainer("stopped", sending(number)).train()
    assert f"trainer.train(resume_from_checkpoint='{checkpoint}')" in stop.value.code
    assert handlers() == before
    resumed, whole = trainer("stopped"), trainer("whole")
    resumed.train(checkpoint)
    whole.train()
    assert not runs.changed(runs.weights(whole), runs.weights(resumed))
    assert runs.results(tmp_path / "stopped") == runs.results(tmp_path / "whole")


def test_a_signal_before_the_first_step_saves_nothing(model_folder, tmp_path):
    with pytest.raises(Stopped, match="nothing to save"):
        runs.trained("SFT", model_folder(), tmp_path, callbacks=[sending(signal.SIGINT, "train_begin", 0)])
    assert not runs.checkpoints(tmp_path)


def test_a_run_on_another_thread_leaves_signals_alone(model_folder, tmp_path):
    before, during = handlers(), []
    run = runs.trainer(
        "SFT", model_folder(), tmp_path, callbacks=[runs.at("step_end", 1, lambda: during.extend(handlers()))]
    )
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(run.train).result().global_step == 2
    assert during == before


def _interrupt_twice(pipe, model, folder):
    try:
        runs.trained("SFT", model, folder, callbacks=[sending(signal.SIGINT, "step_end", times=2)])
    except KeyboardInterrupt as interrupt:
        pipe.send(type(interrupt))


def test_a_second_ctrl_c_stops_without_saving(model_folder, tmp_path):
    assert children.answer(_interrupt_twice, model_folder(), tmp_path) is KeyboardInterrupt
    assert not runs.checkpoints(tmp_path)


def _stay_in_native_code(pipe, model, folder):
    def stay():
        # As in a long step of the engine: the GIL is free, and no handler of Python's can run.
        library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        library.pthread_mutex_lock(mutex)
        pipe.send("inside")
        library.pthread_mutex_lock(mutex)

    runs.trained("SFT", model, folder, callbacks=[runs.at("step_end", 1, stay)])


def test_a_second_ctrl_c_does_not_wait_for_the_step(model_folder, tmp_path):
    with children.started(_stay_in_native_code, model_folder(), tmp_path) as (process, pipe):
        children.receive(pipe)
        for _ in range(2):
            time.sleep(0.3)
            os.kill(process.pid, signal.SIGINT)
        process.join(children.PATIENCE)
        assert process.exitcode == 130


def _hang(pipe, model, folder, way):
    def reward(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 1:
            library, mutex = (
                (ctypes.PyDLL if way == "gil" else ctypes.CDLL)(None),
                ctypes.create_string_buffer(64),
            )
            library.pthread_mutex_lock(mutex)
            pipe.send("inside")
            time.sleep(1000) if way == "python" else library.pthread_mutex_lock(mutex)
        return runs.even(completion_ids)

    signals._SECONDS_TO_UNWIND, signals._SECONDS_HUNG = 0.25, 1.0
    try:
        runs.trained("GRPO", model, folder, reward_funcs=reward)
    except Stopped as stop:
        raise SystemExit(128 + stop.signal) from stop


@pytest.mark.parametrize("way", ["python", "c", "gil"])
def test_a_second_sigterm_ends_a_hung_reward_function(way, model_folder, tmp_path):
    with children.started(_hang, model_folder(), tmp_path, way) as (process, pipe):
        children.receive(pipe)
        for _ in range(2):
            time.sleep(0.3)
            os.kill(process.pid, signal.SIGTERM)
        process.join(children.PATIENCE)
        assert process.exitcode == (-signal.SIGKILL if way == "gil" else 143)
    assert runs.checkpoints(tmp_path) == ([1] if way == "python" else [])


@pytest.fixture
def signalled_save(monkeypatch):
    """Two SIGTERMs, as a launcher delivers them, arrive in the middle of each final save."""

    def save_weights(*arguments, **keywords):
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
        original(*arguments, **keywords)

    original = saving._save_weights
    monkeypatch.setattr(saving, "_save_weights", save_weights)


@pytest.fixture
def command(model_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in runs.TEXTS))
    words = ["sft", "--model_name_or_path", model_folder(), "--dataset_name", f"{tmp_path}/rows.jsonl"]
    return [*words, "--output_dir", str(tmp_path), "--max_steps", "2", "--save_strategy", "no"]


def test_a_command_finishes_its_final_save(command, signalled_save, tmp_path, capsys):
    assert main(command) == 143
    assert capsys.readouterr().err.endswith(f"stopped after saving the model in {tmp_path}.\n")
    assert {"model.safetensors", "README.md", "train_results.json"} <= set(os.listdir(tmp_path))


def test_a_script_finishes_its_save(signalled_save, model_folder, tmp_path):
    before, run = handlers(), runs.trained("SFT", model_folder(), tmp_path)
    with pytest.raises(Stopped, match="after saving the model"):
        run.save_model()
    assert handlers() == before
    assert not runs.changed(runs.weights(run), runs.weights(runs.trainer("SFT", tmp_path, tmp_path)))


def test_a_signal_after_the_last_step_leaves_the_model(model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder(), tmp_path, callbacks=[sending(signal.SIGTERM, "train_end", 2)])
    with pytest.raises(Stopped, match="after saving the model"):
        run.train()
    assert not runs.changed(runs.weights(run), runs.weights(runs.trainer("SFT", tmp_path, tmp_path)))


def test_the_command_that_resumes_shows_no_token(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("burnish.logs.display.Display.step", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert main([*command, "--hub-token=s3cret", "--model_init_kwargs", "token=s3cret", "dtype=auto"]) == 143
    shown = capsys.readouterr().err
    assert "s3cret" not in shown
    assert not [path for path in tmp_path.rglob("*.json*") if "s3cret" in path.read_text()]
    monkeypatch.undo()
    assert main(shlex.split(shown.splitlines()[-1])[1:]) == 0


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--hub_token s3cret --eos_token x", "--eos_token x"),
        ("--push-to-hub-token=s3cret --seed=1", "--seed=1"),
        ("--model_init_kwargs=token=s3cret", ""),
        ("--model_init_kwargs use_auth_token=s3cret dtype=auto", "--model_init_kwargs dtype=auto"),
        ("""--kwargs='{"token": "s3cret", "a": 1}'""", """--kwargs '{"a": 1}'"""),
        ("""--kwargs '{"token":' '"s3cret"}'""", "--kwargs '{}'"),
        ("""--kwargs 'a={"api_key": "s3cret"}'""", "--kwargs 'a={}'"),
        ("--dataset_name https://me:s3cret@host/rows", "--dataset_name 'https://<hidden>@host/rows'"),
        ("--stop_token 1.0 --fsdp --name token", "--stop_token 1.0 --fsdp --name token"),
    ],
)
def test_every_spelling_of_a_secret_is_left_out(given, shown):
    assert without_secrets(["sft", *shlex.split(given)]) == ["sft", *shlex.split(shown)]


def _end_a_worker(pipe, model, folder):
    def fork_and_terminate():
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        worker = context.Process(target=lambda: (ready.set(), time.sleep(30)))
        worker.start()
        ready.wait()
        worker.terminate()
        worker.join()
        statuses.append(worker.exitcode)

    statuses = []
    run = runs.trained("SFT", model, folder, callbacks=[runs.at("step_end", 1, fork_and_terminate)])
    pipe.send((statuses, run.state.global_step))


def test_a_scripts_own_workers_can_still_be_terminated(model_folder, tmp_path):
    assert children.answer(_end_a_worker, model_folder(), tmp_path) == ([-signal.SIGTERM], 2)


def _train(pipe, kind, lora, model, folder, save_steps=1, telling_step=None):
    """The one command line of a machine that can be taken away."""
    options = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": save_steps, "save_total_limit": 1}
    options |= {"resume_from_checkpoint": True, "overwrite_output_dir": False}
    options |= {"num_iterations": 2} if kind == "GRPO" else {}
    tell = runs.at("step_begin", telling_step, lambda: pipe.send("training"))
    run = runs.trained(
        kind, model, folder, options, peft_config=runs.LORA if lora else None, callbacks=[tell]
    )
    pipe.send({name: weight.numpy().tobytes() for name, weight in runs.weights(run).items()})


def _is_saving(folder):
    return any(folder.glob(".checkpoint-*.partial"))


def _kill(draw, *arguments):
    """Soon after a random step begins or, half of the time, soon after the next save does."""
    folder, aims = arguments[-1], draw.random() < 0.5
    with children.started(_train, *arguments, draw.choice([1, 3]), draw.randrange(STEPS)) as (process, pipe):
        children.receive(pipe)
        while aims and not _is_saving(folder) and process.is_alive():
            time.sleep(0.0005)
        time.sleep(draw.uniform(0, 0.02))


def test_a_killed_run_resumes_to_the_same_weights(model_folder, tmp_path):
    draw, expected, kills, during_a_save = random.Random(0), {}, 0, 0
    for attempt in range(5 * KILLS):
        if kills >= KILLS and during_a_save >= 0.3 * KILLS:
            break
        kind, lora = draw.choice(runs.KINDS if KILLS > 20 else ["SFT", "GRPO"]), draw.random() < 0.5
        if (kind, lora) not in expected:
            whole = tmp_path / f"{kind}-{lora}"
            expected[kind, lora] = (
                children.answer(_train, kind, lora, model_folder(), whole),
                runs.results(whole),
            )
        folder = tmp_path / str(attempt)
        _kill(draw, kind, lora, model_folder(), folder)
        kills += "train_runtime" not in (folder / "metrics.jsonl").read_text()
        during_a_save += _is_saving(folder)
        weights = children.answer(_train, kind, lora, model_folder(), folder)
        assert (weights, runs.results(folder)) == expected[kind, lora], (attempt, kind, lora)
        assert not list(folder.glob(".checkpoint-*"))
    print(f"{kills} kills in training, {during_a_save} of them during a save")
    assert kills >= KILLS and during_a_save >= 0.3 * KILLS
