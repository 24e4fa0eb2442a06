"""Each rank of a click model parses its own share of the data, and that changes no result."""

import contextlib
import json
import zlib
from pathlib import Path
from unittest import mock

import clicks
import launches
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from clicks import as_csv, assert_same, stored_rows

from burnish import BurnishError, CTRConfig, CTRTrainer
from burnish.configs import ctr
from burnish.data import files
from burnish.ranks.launch import current_launch
from burnish.sparse import blocks, sources, training_data

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = clicks.rows(601)


@contextlib.contextmanager
def small_blocks(block_bytes=700):
    """A few hundred rows then span many blocks, chunks and shuffle buffers."""
    with (
        mock.patch.object(files, "BLOCK_BYTES", block_bytes),
        mock.patch.multiple(sources, _BATCH_ROWS=25, _MAX_UNSPLIT_ROWS=100),
        mock.patch.multiple(training_data, _CHUNK_ROWS=8, SHUFFLE_BUFFER_ROWS=128),
        mock.patch.object(ctr, "SHUFFLE_BUFFER_ROWS", 128),
    ):
        yield


def trainer_in(folder, data, **options):
    shape = {"hidden_sizes": [8], "embedding_dim": 4, "use_cpu": True, "delete_threshold": 0}
    shape |= {"per_device_train_batch_size": 30 // current_launch().size, "pass_steps": 2, "logging_steps": 1}
    return CTRTrainer(None, CTRConfig(output_dir=str(folder), **shape | options), data)


def as_slot_text(rows):
    cells = zip(rows["label"], rows["user"], rows["tags"], strict=True)
    return "".join(
        f"click:{label} user:{user}{''.join(f' tag:{ord(tag)}' for tag in tags[::2])}\n"
        for label, user, tags in cells
    )


def write(form, folder, rows=ROWS):
    """Returns the dataset, and its options."""
    if form == "csv":
        # Some blocks have only blank rows.
        (folder / "a.csv").write_text(as_csv(rows).replace("\n", "\n" + ",,,,\n" * 200, 3))
        return folder / "a.csv", clicks.COLUMNS
    if form == "slots":
        (folder / "a").write_text(as_slot_text(rows))
        return folder / "a", {}
    if form == "parquet":
        table = pa.table(rows)
        with pyarrow.parquet.ParquetWriter(folder / "a.parquet", table.schema) as writer:
            writer.write_table(table[:130])
            writer.write_table(table[130:], row_group_size=11)
        return folder / "a.parquet", clicks.COLUMNS
    for day, count in enumerate([203, 1, 97], 1):
        (day_folder := folder / f"days/2024010{day}").mkdir(parents=True)
        (day_folder / "a.csv").write_text(as_csv(clicks.rows(count, day)))
    return folder / "days", clicks.COLUMNS


def fingerprint_in(checkpoint):
    return json.loads((checkpoint / "ctr.json").read_text())["fingerprint"]


def train(folder, data, options):
    with small_blocks():
        trainer = trainer_in(folder, data, num_train_epochs=2, **options)
        steps = trainer.train().global_step
        losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history[:-1]])
        scores = torch.tensor(trainer.evaluate(data)["eval_logloss"])
        return (losses, scores, trainer.predict(data)), fingerprint_in(folder / f"checkpoint-{steps}")


@pytest.mark.parametrize(
    ("form", "size", "more"),
    [
        ("csv", 2, {}),
        ("csv", 3, {"shuffle_rows": 0, "prefetch": False}),
        ("slots", 3, {}),
        ("parquet", 2, {"shuffle_rows": 100}),
        ("days", 3, {}),
        ("days", 2, {"shuffle_rows": 50}),
    ],
    ids=str,
)
def test_every_step_and_prediction_is_that_of_one_rank(form, size, more, launch, tmp_path):
    data, options = write(form, tmp_path)
    expected, fingerprint = train(tmp_path / "one", data, options | more)
    for found, their_fingerprint in launch(size).run(train, tmp_path / "many", data, options | more):
        assert_same(found, expected, 1e-4)
        assert their_fingerprint == fingerprint


def count_parsed_rows(folder, data, options):
    counts, parse = [], blocks._parse

    def counting(raw):
        block = parse(raw)
        counts.append(block.rows if block else 0)
        return block

    with small_blocks():
        trainer = trainer_in(folder, data, **options)
        with mock.patch.object(blocks, "_parse", counting):
            trainer.train()
    return sum(counts)


@pytest.mark.parametrize("form", ["csv", "slots", "parquet"])
def test_each_row_is_parsed_by_one_rank(form, launch, tmp_path):
    counts = launch(3).run(count_parsed_rows, tmp_path / "run", *write(form, tmp_path))
    assert sum(counts) == 601 and max(counts) < 250


def run_to_the_end(folder, data, options, resume=None, block_bytes=700):
    """Returns this rank's rows and the dense weights, or else the error's message."""
    with small_blocks(block_bytes):
        try:
            trainer = trainer_in(folder, data, **options)
            trainer.train(resume)
        except BurnishError as error:
            return str(error)
    return stored_rows(trainer.table), {name: value.tolist() for name, value in trainer.parameters().items()}


@pytest.mark.parametrize("shuffle_rows", [None, 50])
def test_ranks_resume_exactly_wherever_the_blocks_end(shuffle_rows, launch, tmp_path):
    data, options = write("csv", tmp_path)
    options = options | {"shuffle_rows": shuffle_rows, "num_train_epochs": 2}
    saving = {"save_steps": 5, "save_total_limit": None}
    whole = launch(2).run(run_to_the_end, tmp_path / "whole", data, options | saving)
    assert len(whole[1][0]) > 50
    for step in (5, 25):
        checkpoint = tmp_path / f"whole/checkpoint-{step}"
        assert launch(2).run(run_to_the_end, tmp_path / f"{step}", data, options, checkpoint, 1100) == whole
    write("csv", tmp_path, ROWS | {"price": [*ROWS["price"][:40], 0.125, *ROWS["price"][41:]]})
    checkpoint = tmp_path / "whole/checkpoint-5"
    for message in launch(2).run(run_to_the_end, tmp_path / "changed", data, options, checkpoint):
        assert "trained on different rows" in message


def test_the_fingerprint_is_the_crc_of_all_the_rows(tmp_path):
    data, options = write("slots", tmp_path)
    _, fingerprint = train(tmp_path / "run", data, options)
    trainer = trainer_in(tmp_path / "unused", data)
    (block,) = trainer._train.blocks(trainer._record.schema, trainer._ranks)
    assert fingerprint == {"rows": 601, "crc32": zlib.crc32(block.serialized[0]), "is_whole": True}


@pytest.mark.parametrize("row", [430, 460], ids=["in one block", "in a later one"])
@pytest.mark.parametrize(
    ("form", "place"), [("csv", "a.csv, line"), ("slots", "a, line"), ("parquet", "a.parquet, row")]
)
def test_every_rank_names_a_bad_row_that_one_rank_parsed(form, place, row, launch, tmp_path):
    labels = [7 if index == row else label for index, label in enumerate(ROWS["label"])]
    data, options = write(form, tmp_path, ROWS | {"label": labels})
    line = row + (602 if form == "csv" else 1)
    for message in launch(3).run(run_to_the_end, tmp_path / "run", data, options):
        assert f"{place} {line}: the label is" in message


def test_a_bad_row_during_training_saves_a_run_that_the_ranks_resume(launch, tmp_path):
    data, options = write("slots", tmp_path, ROWS | {"label": [*ROWS["label"][:-1], 7]})
    options = options | {"shuffle_rows": 50}
    for message in launch(2).run(run_to_the_end, tmp_path / "run", data, options):
        assert "a, line 601: the label is '7'" in message
    assert len(list((tmp_path / "run").glob("checkpoint-1?"))) == 1
    write("slots", tmp_path)
    whole = launch(2).run(run_to_the_end, tmp_path / "whole", data, options)
    assert launch(2).run(run_to_the_end, tmp_path / "run", data, options, True) == whole


def train_on_own_file(folder):
    return run_to_the_end(folder / "run", folder / f"{launches.rank()}", {"shuffle_rows": 50})


@pytest.mark.parametrize("ending", ["", "\xff"], ids=["is shorter", "is not text"])
def test_all_ranks_stop_if_one_has_another_copy_of_the_file(ending, launch, tmp_path):
    text = as_slot_text(ROWS)
    (tmp_path / "0").write_text(text)
    (tmp_path / "1").write_bytes((text[: text.index("\n", 9000) + 1] + ending).encode("latin-1"))
    for message in launch(2).run(train_on_own_file, tmp_path):
        assert ("this is not UTF-8" if ending else "The ranks read different rows") in message


def finish_stored_run(folder, output):
    options = {"embedding_dim": 2, "hidden_sizes": [3], "per_device_train_batch_size": 2, "use_cpu": True}
    config = CTRConfig(output_dir=str(output), dataset_name=str(folder / "rows.csv"), **options)
    trainer = CTRTrainer(args=config)
    trainer.train(folder / "checkpoint-2")
    return trainer.predict(folder / "rows.csv")


@pytest.mark.parametrize("name", ["ctr-1-categories", "ctr-2"])
def test_ranks_resume_a_stored_run_in_its_own_order(name, launch, tmp_path):
    expected = torch.tensor(json.loads((FIXTURES / name / "predictions.json").read_text())["finished"])
    assert_same(launch(2).run(finish_stored_run, FIXTURES / name, tmp_path), [expected] * 2, 1e-6)


def predict_after_training(folder, file):
    trainer = trainer_in(folder, file, ignored_columns=["until"])
    trainer.train()
    return trainer.predict(file)


@pytest.mark.parametrize("in_memory", [False, True])
def test_parquet_dictionaries_and_unprintable_dates_read_like_plain_columns(in_memory, launch, tmp_path):
    """Together the row groups' dictionaries overflow int8. The ignored dates are past the year 9999."""
    groups = []
    for group in range(3):
        names = pa.array([f"user {group} {index}" for index in range(100)])
        users = pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), names)
        until = pa.array([3_000_000] * 100, pa.date32())
        groups.append(pa.table({"label": [0, 1] * 50, "user": users, "until": until}))
    plain = pa.concat_tables(group.set_column(1, "user", group["user"].cast(pa.string())) for group in groups)
    pyarrow.parquet.write_table(plain, tmp_path / "plain.parquet")
    with pyarrow.parquet.ParquetWriter(tmp_path / "groups.parquet", groups[0].schema) as writer:
        for group in groups:
            writer.write_table(group)
    expected = predict_after_training(tmp_path / "one", tmp_path / "plain.parquet")
    data = plain if in_memory else tmp_path / "groups.parquet"
    for found in launch(2).run(predict_after_training, tmp_path / "two", data):
        torch.testing.assert_close(found, expected)
