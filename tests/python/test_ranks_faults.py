"""No rank waits for ever, every message names the one at fault, and a run recovers."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import launches
import multi_rank
import pytest
import runs
import tiny
import traces
from launches import Failed, Launch
from multi_rank import Case

from burnish import BurnishError

SAVING = {"fsdp": True, "save_strategy": "steps", "save_steps": 1}


def messages(results):
    assert all(isinstance(result, Failed) for result in results), results
    return [str(result) for result in results]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_when_writing(folder):
    def watch():
        while not any(Path(folder).glob(".checkpoint-2.partial/*.safetensors*")):
            time.sleep(0)
        die()

    threading.Thread(target=watch, daemon=True).start()


def train_until_killed(case, folder, layout, victim, moment):
    run = multi_rank.trainer(case, folder, layout)
    if launches.rank() == victim and moment == "step":
        run.add_callback(runs.at("pre_optimizer_step", 1, die))
    if launches.rank() == victim and moment == "save":
        run.add_callback(runs.at("step_end", 2, lambda: die_when_writing(folder)))
    run.train()


@pytest.mark.parametrize(
    "moment, victim, layout", [("step", 1, SAVING), ("save", 2, SAVING | {"pipeline_parallel_degree": 3})]
)
def test_a_killed_rank_ends_the_others_and_the_run_recovers(
    moment, victim, layout, launch, deep_folder, tmp_path
):
    case = Case("SFT", deep_folder("qwen2"))
    with Launch(3) as doomed:
        results = doomed.attempt(train_until_killed, case, str(tmp_path), layout, victim, moment)
    assert results.pop(victim) is None
    for message in messages(results):
        assert f"rank {victim} stopped answering" in message
        assert "stops while" in message
    assert runs.checkpoints(tmp_path) == [1]
    recovered = launch(2).run(multi_rank.train, case, str(tmp_path), {"fsdp": True}, True)[0]
    multi_rank.assert_same(recovered, multi_rank.alone(case))
    assert not list(tmp_path.glob(".*"))


def train_with_reward(case, folder, behaviour, timeout):
    def reward(completion_ids, trainer_state, **_):
        if launches.rank() == 1 and trainer_state.global_step == 1:
            if behaviour == "throws":
                raise KeyError("no such answer")
            if behaviour == "freezes":
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(1.5 * timeout)
        return traces.varied(completion_ids)

    run = multi_rank.trainer(case, folder, {"fsdp": True, "ddp_timeout": timeout}, reward_funcs=reward)
    return run.train().global_step


def test_a_reward_that_throws_on_one_rank_ends_all_with_a_checkpoint(launch, deep_folder, tmp_path):
    case = Case("RLOO", deep_folder("qwen2"))
    first, own, third = messages(launch(3).attempt(train_with_reward, case, str(tmp_path), "throws", 30))
    assert first == third
    assert "Rank 1 failed while computing rewards" in first
    assert all("no such answer" in message and "Step 1 is saved" in message for message in (first, own))
    assert runs.checkpoints(tmp_path) == [1]


def test_a_slow_reward_does_not_trip_the_timeout_and_a_frozen_rank_does(deep_folder, tmp_path):
    case, timeout = Case("RLOO", deep_folder("qwen2")), 5
    with Launch(2) as pair:
        assert pair.run(train_with_reward, case, str(tmp_path), "dawdles", timeout) == [3, 3]
        pair.order(train_with_reward, case, str(tmp_path), "freezes", timeout)
        assert "Rank 0 stops while computing rewards, because rank 1 stopped answering" in str(pair.result(0))


def train_with_a_fault_outside_the_engine(case, folder):
    class Rows(list):
        def __getitem__(self, index):
            if launches.rank() == 1 and is_training:
                raise OSError("the share is gone")
            return super().__getitem__(index)

    is_training = False
    run = multi_rank.trainer(case, folder, {}, train_dataset=Rows(multi_rank.rows(case.kind)))
    is_training = True
    run.train()


def test_a_rank_that_fails_alone_tells_the_others(deep_folder, tmp_path):
    with Launch(2) as pair:
        results = pair.attempt(
            train_with_a_fault_outside_the_engine, Case("RLOO", deep_folder("qwen2")), str(tmp_path)
        )
    first, own = messages(results)
    assert "rank 1 failed" in first
    assert "the share is gone" in first
    assert "the share is gone" in own


def train_differently(case, folder, difference):
    rank = launches.rank()
    layout = {"learning_rate": 0.01 * (1 + rank)} if difference == "learning_rate" else {}
    rows = multi_rank.rows("SFT")[rank::2] if difference == "train_dataset" else multi_rank.rows("SFT")
    model = case.model if difference != "model" or rank == 0 else dict(case.others)["other"]
    multi_rank.trainer(Case("SFT", model), f"{folder}/{rank}", layout, train_dataset=rows).train()


@pytest.mark.parametrize("difference", ["learning_rate", "train_dataset", "model"])
def test_ranks_that_differ_are_all_refused(difference, launch, deep_folder, tmp_path):
    case = Case("SFT", deep_folder("qwen2"), others=(("other", deep_folder("qwen3")),))
    for message in messages(launch(2).attempt(train_differently, case, str(tmp_path), difference)):
        assert "The ranks must agree" in message
        assert difference in message


def test_all_ranks_take_the_first_ones_output_dir(launch, deep_folder, tmp_path):
    launch(2).run(train_differently, Case("SFT", deep_folder("qwen2")), str(tmp_path), None)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert [line["step"] for line in runs.read_lines(tmp_path / "0/metrics.jsonl")] == [1, 2, 3, 3]


def train_in_a_folder_of_its_own(case, folder):
    own = Path(folder, str(launches.rank()))
    own.mkdir()
    with contextlib.chdir(own):
        multi_rank.trainer(case, "run", {"fsdp": True}).train()


def test_a_sharded_run_needs_a_shared_folder(launch, deep_folder, tmp_path):
    results = launch(2).attempt(
        train_in_a_folder_of_its_own, Case("SFT", deep_folder("qwen2")), str(tmp_path)
    )
    assert all("file system that all the machines share" in message for message in messages(results))


def train_until_signalled(case, folder):
    run = multi_rank.trainer(case, folder, {"fsdp": True})
    if launches.rank() == 1:
        run.add_callback(runs.at("step_end", 2, lambda: os.kill(os.getpid(), signal.SIGTERM)))
    run.train()


def test_a_signal_to_one_rank_stops_all_after_a_save(launch, deep_folder, tmp_path):
    results = launch(2).attempt(train_until_signalled, Case("SFT", deep_folder("qwen2")), str(tmp_path))
    assert all("stopped after step 2" in message for message in messages(results))
    assert runs.checkpoints(tmp_path) == [2]


@pytest.mark.parametrize(
    "size, options, words",
    [
        (3, {"pipeline_parallel_degree": 2}, "pipeline_parallel_degree is 2, which does not divide"),
        (1, {"pipeline_parallel_degree": 2}, "start a multiple of 2 ranks"),
        (
            4,
            {"pipeline_parallel_degree": 4},
            "needs 4 layers, and the model has 2. Lower pipeline_parallel_degree",
        ),
        (2, {"pipeline_parallel_degree": 2, "virtual_pp_degree": 2}, "or virtual_pp_degree"),
        (2, {"pipeline_parallel_degree": 2, "pipeline_schedule": "zbv"}, "choose a pipeline_schedule"),
        (
            2,
            {"pipeline_parallel_degree": 2, "pipeline_schedule": "1f1b", "virtual_pp_degree": 3},
            "virtual_pp_degree is 3",
        ),
        (4, {"fsdp": "hybrid_shard", "fsdp_config": {"fsdp_size": 3}}, "Set fsdp_size"),
    ],
)
def test_an_impossible_layout_is_refused_before_any_transfer(size, options, words, monkeypatch, tmp_path):
    """The other ranks are never started."""
    monkeypatch.setenv("WORLD_SIZE", str(size))
    monkeypatch.setattr("burnish.mesh.init_distributed", lambda **_: pytest.fail("it connected"))
    for rank in range(size):
        monkeypatch.setenv("RANK", str(rank))
        with pytest.raises(ValueError, match=words):
            runs.trainer("SFT", tiny.model(), tmp_path, options, processing_class=tiny.tokenizer())


def test_the_layout_cannot_change_under_a_loaded_model(model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder(), tmp_path)
    run.args.fsdp = "offload"
    with pytest.raises(BurnishError, match="make a new trainer"):
        run.train()
