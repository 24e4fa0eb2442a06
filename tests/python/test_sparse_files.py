"""A table's checkpoints and exports."""

import copy
import io
import json
import zlib

import devices
import pytest
import torch
from clicks import assert_same, contents, needs_disk, ragged_batches, step, stored_rows

from burnish import BurnishError, SparseTable

pytestmark = pytest.mark.every_device

TIERS = [False, pytest.param(True, marks=needs_disk)]


@pytest.fixture(params=TIERS, ids=["in RAM", "over a disk"])
def make(request, tmp_path):
    tiers = {"host_memory": "4kB", "disk_path": tmp_path / "disk"} if request.param else {}
    usual = {
        "first_order": True,
        "sparse_optimizer": "adam",
        "admission_threshold": 2.05,
        "device": devices.current(),
    }
    return lambda widths=(3, 6), **options: SparseTable(widths, **usual | tiers | options)


def train(table, seed, steps=6):
    for batch in ragged_batches(steps, len(table.widths), seed):
        step(table, *batch)
    return table


def test_a_save_within_a_pass_has_the_rows_that_are_on_the_device(make, tmp_path):
    batches, saved = list(ragged_batches(10, 2)), make(pass_steps=4)
    for number, (batch, keys) in enumerate(saved.prefetch(batches, lambda batch: batch[:2]), 1):
        step(saved, keys, None, batch[2])
        if number == 6:
            saved.save(tmp_path / "saved")
            torch.save(torch.nn.Sequential(saved).state_dict(), state := io.BytesIO())
    from_folder, from_state = train(make(), seed=9), train(make(), seed=9)
    from_folder.load(tmp_path / "saved")
    torch.nn.Sequential(from_state).load_state_dict(torch.load(io.BytesIO(state.getvalue())))
    for resumed in (from_folder, from_state):
        for batch in batches[6:]:
            step(resumed, *batch)
        assert stored_rows(resumed) == stored_rows(saved)
        assert resumed.statistics()["table_rows"] == len(stored_rows(saved))


def worth_serving(table, least_score):
    def of_slot(rows):
        kept = 0.1 * (rows["shows"] - rows["clicks"]) + rows["clicks"] >= least_score
        return {name: rows[name][kept] for name in ("keys", "values")}

    return [of_slot(rows) for rows in contents(table)]


def test_a_base_and_its_deltas_replay_to_the_table_deletions_and_all(make, tmp_path):
    table = make(show_click_decay=0.5, base_threshold=1.47, delta_threshold=0, delete_threshold=0.9)
    served, sizes = make(sparse_optimizer="sgd"), []
    for day in range(5):
        train(table, day, steps=12 if day == 0 else 2)
        if day == 3:
            # The deletions that are owed survive a checkpoint.
            table.save(tmp_path / "saved")
            table.load(tmp_path / "saved")
        table.export(tmp_path / f"{day}", "delta" if day else "base")
        served.load(tmp_path / f"{day}")
        assert_same(worth_serving(served, 0), worth_serving(table, 1.47))
        sizes.append(served.statistics()["table_rows"])
        assert sizes[-1] == sum(len(rows["keys"]) for rows in contents(served))
        assert table.shrink() > 0
    assert sizes[0] > sizes[-1] > 0


def test_a_delta_has_only_the_rows_that_gained_enough(make, tmp_path):
    table = make([2], base_threshold=1.5, delta_threshold=0.25)
    step(table, torch.tensor([1] * 16 + [2] * 16 + [3] * 14))
    assert table.export(tmp_path / "base") == 2
    step(table, torch.tensor([1] * 3 + [2] * 2))
    assert table.export(tmp_path / "first", "delta") == 1
    step(table, torch.tensor([2, 3, 3]))
    assert table.export(tmp_path / "second", "delta") == 2
    assert table.export(tmp_path / "third", "delta") == 0


def test_a_delta_is_refused_out_of_order_and_changes_nothing(make, tmp_path):
    table, other, served = train(make(), 0), train(make(), 0), make()
    with pytest.raises(BurnishError, match="needs a base"):
        table.export(tmp_path / "none", "delta")
    other.export(tmp_path / "other")
    for number, kind in enumerate(["base", "delta", "delta"]):
        train(table, number).export(tmp_path / f"{number}", kind)
    for held, refused in [([], "1"), (["0"], "2"), (["0", "1"], "1"), (["other"], "1")]:
        served.load(*(tmp_path / name for name in held))
        before = stored_rows(served)
        with pytest.raises(BurnishError, match=r"is a delta on the export .* Load the base, then"):
            served.load(tmp_path / refused)
        assert stored_rows(served) == before
    served.load(tmp_path / "0")
    with pytest.raises(BurnishError, match="holds no export"):
        train(served, 0).load(tmp_path / "1")


def test_the_cache_model_has_the_most_shown_rows_and_leaves_the_deltas_alone(make, tmp_path):
    table, served = make([2], cache_rate=0.1), make([2])
    table.export(tmp_path / "base")
    # Counts that share their upper 16 bits.
    step(table, torch.arange(100).repeat_interleave(1024 + torch.arange(100)))
    assert table.export(tmp_path / "cache", "cache") == 10
    served.load(tmp_path / "cache")
    assert served.rows()["keys"].tolist() == list(range(90, 100))
    assert torch.equal(served.rows()["values"], table.rows()["values"][90:])
    assert table.export(tmp_path / "delta", "delta") == 100


def test_a_folder_that_does_not_fit_is_refused(make, tmp_path):
    table, folder = train(make(), 0), tmp_path / "saved"
    table.save(folder)
    with pytest.raises(BurnishError, match=r"saved with widths \[3,6\], but this table has \[3,7\]"):
        make([3, 7]).load(folder)
    with pytest.raises(BurnishError, match='saved with sparse_optimizer "adam"'):
        make(sparse_optimizer="sgd").load(folder)

    manifest = json.loads((folder / "checkpoint.json").read_text())
    manifest["state"] = manifest["state"].replace('"version":1', '"version":2')
    manifest["state_crc32"] = zlib.crc32(manifest["state"].encode())
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(BurnishError, match="table of version 2, and this Burnish reads version 1"):
        table.load(folder)

    table.save(folder)
    before, file = stored_rows(table), folder / "rows-00000.bin"
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(BurnishError, match=r"rows-00000\.bin has changed"):
        table.load(folder)
    assert stored_rows(table) == before


def test_saving_replaces_nothing_but_a_table(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt", tmp_path / "notes.txt" / "inside"):
        with pytest.raises(BurnishError, match=r"something other than a table|could not be saved"):
            SparseTable(2).save(target)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_save_replaces_only_one_of_its_own_kind(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    table = train(SparseTable([3, 6], device=devices.current()), seed=0)
    table.save("~/saved")
    table.save(tmp_path / "saved")
    with pytest.raises(BurnishError, match="holds a checkpoint, which a base would replace"):
        table.export(tmp_path / "saved")
    (tmp_path / "saved/head.pt").write_text("mine")
    with pytest.raises(BurnishError, match=r"head\.pt"):
        table.save(tmp_path / "saved")
    assert (tmp_path / "saved/head.pt").read_text() == "mine"
    with pytest.raises(BurnishError, match="state_dict"):
        copy.deepcopy(table)
