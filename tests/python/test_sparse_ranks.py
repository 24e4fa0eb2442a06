"""Tables and click models on several ranks."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import children
import clicks
import launches
import pytest
import torch
from clicks import COLUMNS, assert_same, contents, ragged_batches, trained_state

from burnish import BurnishError, CTRConfig, CTRTrainer, SparseTable, _sparse


def run_as_rank(pipe, environment, function, *arguments):
    os.environ.update(environment)
    try:
        answer = function(int(environment["RANK"]), int(environment["WORLD_SIZE"]), *arguments)
    except BurnishError as error:
        answer = str(error)
    torch.save(answer, environment["ANSWER"])
    pipe.send("done")
    time.sleep(children.PATIENCE)


def on_ranks(size, folder, function, *arguments):
    """What each rank's `function(rank, size, *arguments)` gives, or its error's message."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": str(size),
        }
    files = [folder / f"answer-{rank}" for rank in range(size)]
    with contextlib.ExitStack() as stack:
        environments = [shared | {"RANK": str(rank), "ANSWER": str(file)} for rank, file in enumerate(files)]
        ranks = [
            stack.enter_context(children.started(run_as_rank, one, function, *arguments))
            for one in environments
        ]
        for _, pipe in ranks:
            children.receive(pipe)
    return [torch.load(file) for file in files]


def joined(shards):
    """The ranks' rows, as one rank would have them."""
    slots = [
        {name: torch.cat([rows[name] for rows in slot]) for name in slot[0]}
        for slot in zip(*shards, strict=True)
    ]
    return [{name: values[rows["keys"].argsort()] for name, values in rows.items()} for rows in slots]


def train(rank, size, folder, resume=None, **options):
    """601 rows in steps of 60, so that an epoch's last step leaves all ranks but one with nothing."""
    options |= {"host_memory": "3kB"} if _sparse.has_disk_tier() and size > 1 else {}
    options |= {"num_train_epochs": 2, "pass_steps": 1 + size, "save_steps": 7, "save_total_limit": None}
    options |= {"shrink_steps": 9, "export_steps": 4, "admission_threshold": 0.55, "delete_threshold": 0.25}
    shape = {"hidden_sizes": [8], "embedding_dim": 4, "slot_widths": {"item": 6}, "use_cpu": True}
    config = CTRConfig(
        output_dir=str(folder), per_device_train_batch_size=60 // size, **COLUMNS | shape | options
    )
    held = clicks.rows(50, seed=1)
    trainer = CTRTrainer(None, config, clicks.rows(601), held)
    loss = trainer.train(resume).training_loss
    scores = trainer.evaluate()
    figures = [loss, *(scores[name] for name in ("eval_auc", "eval_logloss", "table_rows"))]
    return trained_state(trainer) | {"figures": torch.tensor(figures), "predictions": trainer.predict(held)}


def assert_agree(answers, expected):
    assert_same(joined([answer.pop("rows") for answer in answers]), expected["rows"], 1e-4)
    assert_same(answers, [answers[0]] * len(answers))
    assert_same(answers[0], {name: expected[name] for name in answers[0]}, 1e-4)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(0, 1, tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_agree_with_one(size, alone, tmp_path):
    answers = on_ranks(size, tmp_path, train, tmp_path / "run")
    assert all(len(answer["rows"][1]["keys"]) > 20 for answer in answers)
    assert_agree(answers, alone)


def test_what_three_ranks_save_resumes_on_two_and_serves_from_one(alone, tmp_path):
    assert_agree(on_ranks(3, tmp_path, train, tmp_path / "three"), alone)
    assert_agree(on_ranks(2, tmp_path, train, tmp_path / "two", tmp_path / "three" / "checkpoint-14"), alone)
    # The first delta after the change of ranks follows the base from before it.
    chain = [tmp_path / "three/exports/base-9", tmp_path / "three/exports/delta-12"]
    served = [
        CTRTrainer(args=CTRConfig(model_name_or_path=[*chain, tmp_path / run / "exports/delta-16"]))
        for run in ("two", "three")
    ]
    assert_same(*map(trained_state, served), 1e-4)


def own_model(rank, size):
    """Under DDP. The batches differ in size, and in the last steps a rank owns no key, or has no example."""
    os.environ["NCCL_LAUNCH_MODE"] = "PARALLEL"
    torch.manual_seed(0)
    table = SparseTable([3, 5], device="cpu", sparse_optimizer="sgd", pass_steps=2)
    model = torch.nn.Sequential(table, torch.nn.Linear(8, 1))
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if size > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batches = [keys[:60].view(30, 2) for keys, _, _ in ragged_batches(4, 2)]
    batches += [torch.full((30, 2), 5), torch.full((3, 2), 6), torch.zeros(0, 2, dtype=torch.long)]
    shares = [batch.tensor_split([4])[rank] if size > 1 else batch for batch in batches]
    for _, keys in table.prefetch(shares, lambda share: share):
        optimizer.zero_grad()
        (wrapped(keys).sin().sum() * size).backward()
        optimizer.step()
    return contents(table), model[1].weight.detach(), os.environ.pop("NCCL_LAUNCH_MODE")


def test_a_sharded_table_in_ones_own_model_takes_uneven_and_empty_batches(tmp_path):
    rows, weight, _ = own_model(0, 1)
    shards, weights, modes = zip(*on_ranks(2, tmp_path, own_model), strict=True)
    assert_same(joined(shards), rows, 1e-5)
    assert_same(weights, (weight, weight), 1e-5)
    assert modes == ("PARALLEL", "PARALLEL")


def stall(rank, size, folder):
    options = {"ddp_timeout": 5, "eval_steps": 2, "per_device_train_batch_size": 8, "use_cpu": True}
    trainer = CTRTrainer(
        None, CTRConfig(output_dir=str(folder), **COLUMNS | options), clicks.rows(), clicks.rows(9)
    )
    trainer.evaluate = lambda: time.sleep(7 * rank)
    trainer.train()


def test_an_absent_rank_is_a_timeout_that_names_the_collective(tmp_path):
    assert "while exchanging a table's rows" in on_ranks(2, tmp_path, stall, tmp_path / "run")[0]


def disagree(rank, size):
    table, messages = SparseTable(2, device="cpu"), []
    for attempt in (
        lambda: list(table.prefetch([torch.arange(3)] * (1 + rank), lambda keys: keys)),
        lambda: SparseTable(2, device="cpu", sharded=False).load_state_dict(table.state_dict()),
        lambda: SparseTable(2 + rank, device="cpu"),
    ):
        with pytest.raises(BurnishError) as raised:
            attempt()
        messages.append(str(raised.value))
    return messages


def test_ranks_that_disagree_all_get_an_error(tmp_path):
    for batches, state, widths in on_ranks(2, tmp_path, disagree):
        assert "same number of batches" in batches
        assert "only the rows of rank" in state and "widths is [2]" in widths


def train_on_own_rows(folder):
    config = CTRConfig(output_dir=str(folder), use_cpu=True, **clicks.COLUMNS)
    with pytest.raises(BurnishError, match="The ranks read different rows"):
        CTRTrainer(None, config, clicks.rows(64, seed=launches.rank())).train()


def test_ranks_that_read_different_rows_all_get_an_error(launch, tmp_path):
    assert launch(2).run(train_on_own_rows, tmp_path) == [None, None]


def test_the_command_runs_under_torchrun(tmp_path):
    (tmp_path / "rows.csv").write_text(clicks.as_csv(clicks.rows()))
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node",
        "2",
        "--rdzv_backend",
        "c10d",
    ]
    launcher += ["--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1"]
    words = [word for name in ("", "eval_", "predict_") for word in (f"--{name}dataset_name", "rows.csv")]
    done = subprocess.run(
        [*launcher, "-m", "burnish", "ctr", *words, "--use_cpu", "--output_dir", "run"],
        cwd=tmp_path, capture_output=True, text=True, timeout=children.PATIENCE,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("eval_auc") == 1
    lines = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line.get("eval_examples")) for line in lines] == [(2, None), (2, None), (2, 600)]
    assert len((tmp_path / "run" / "predictions.csv").read_text().splitlines()) == 601
