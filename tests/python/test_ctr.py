"""Click models: against plain PyTorch, through the command, and across stops and faults."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import children
import clicks
import pytest
import torch
import torch.nn.functional as F
from clicks import COLUMNS, as_csv, assert_same, contents, needs_disk, stored_rows, trained_state

from burnish import BurnishError, CTRConfig, CTRTrainer
from burnish.cli import main
from burnish.configs import ctr
from burnish.data import files
from burnish.errors import Stopped
from burnish.sparse import training_data
from burnish.sparse.record import ModelRecord

MODELS = ["lr", "fm", "dnn", "deepfm", "dcnv2"]
FIXTURE = Path(__file__).parent / "fixtures" / "ctr-1"
SMALL = COLUMNS | {
    "hidden_sizes": [8, 4],
    "embedding_dim": 4,
    "per_device_train_batch_size": 32,
    "use_cpu": True,
}


def trainer_in(folder, data=None, held=None, **options):
    return CTRTrainer(None, CTRConfig(output_dir=str(folder), **SMALL | options), data or clicks.rows(), held)


def logs(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def plain_logits(model, dense, pooled, numbers):
    """As the papers have it. `pooled` has a tensor for each slot."""

    def layer(name, inputs):
        return F.linear(inputs, dense[f"{name}.weight"], dense[f"{name}.bias"])

    numbers = numbers.sign() * (1 + numbers.abs()).log()
    logits = torch.zeros(len(numbers), 1)
    if model in ("lr", "fm", "deepfm"):
        logits = layer("linear", numbers) + sum(slot[:, :1] for slot in pooled)
        for later, one in enumerate(pooled, 1):
            for other in pooled[later:]:
                shared = min(one.shape[1], other.shape[1])
                logits = logits + (one[:, 1:shared] * other[:, 1:shared]).sum(1, keepdim=True)
    if model in ("dnn", "deepfm", "dcnv2"):
        crossed = inputs = torch.cat([*pooled, numbers], 1)
        features = layer("hidden.1", layer("hidden.0", inputs).relu()).relu()
        if model == "dcnv2":
            for name in ("cross.0", "cross.1"):
                crossed = inputs * layer(name, crossed) + crossed
            features = torch.cat([features, crossed], 1)
        logits = logits + layer("output", features)
    return logits[:, 0]


@pytest.mark.parametrize("widths", [{}, {"item": 7}], ids=["one width", "mixed widths"])
@pytest.mark.parametrize("model", MODELS)
def test_training_equals_plain_pytorch(model, widths, tmp_path):
    torch.manual_seed(0)
    keys, bags = torch.randint(20, (96, 2)), torch.randint(20, (96, 3))
    labels, numbers = torch.randint(2, (96,)).float(), torch.randn(96, 1) * 50
    data = {"label": labels.tolist(), "user": keys[:, 0].tolist(), "item": keys[:, 1].tolist()}
    data |= {"tags": bags.tolist(), "price": numbers[:, 0].tolist()}
    rates = {
        "sparse_optimizer": "sgd",
        "sparse_learning_rate": 0.02,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
    }
    trainer = trainer_in(
        tmp_path, data, model=model, slot_widths=widths, shuffle_rows=0, logging_steps=1, **rates
    )
    table = trainer.table
    tables = [torch.randn(20, width + (model in ("lr", "fm", "deepfm"))) / 4 for width in table.widths]
    for slot, weight in enumerate(tables):
        table.assign(torch.arange(20), weight.requires_grad_(), slot)
    dense = {name: weight.clone().requires_grad_() for name, weight in trainer.parameters().items()}
    # The rows get each example's own gradient, and the dense part their mean.
    optimizers = torch.optim.SGD(tables, 0.02 * 32), torch.optim.AdamW(dense.values(), 0.01, weight_decay=0.1)

    def logits(rows):
        pooled = [tables[0][keys[rows, 0]], tables[1][keys[rows, 1]], tables[2][bags[rows]].sum(1)]
        return plain_logits(model, dense, pooled, numbers[rows])

    losses = []
    for rows in torch.arange(96).split(32):
        losses.append(F.binary_cross_entropy_with_logits(logits(rows), labels[rows]))
        losses[-1].backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    trainer.train()
    assert_same(torch.tensor([entry["loss"] for entry in logs(tmp_path)[:3]]), torch.stack(losses), 1e-5)
    assert_same(trainer.parameters(), dense, 1e-5)
    assert_same([rows["values"] for rows in contents(table)], tables, 1e-5)
    assert_same(trainer.predict(data), logits(torch.arange(96)).sigmoid(), 1e-5)


def test_evaluation_gives_the_auc_by_pairs_and_changes_nothing(tmp_path):
    held = clicks.rows(seed=1)
    trainer = trainer_in(tmp_path, held=held, per_device_eval_batch_size=77, num_train_epochs=2)
    trainer.train()
    before, scores = stored_rows(trainer.table), trainer.evaluate()
    chances, labels = trainer.predict(held).double(), torch.tensor(held["label"]).double()
    pairs = (chances[labels == 1, None] - chances[labels == 0]).sign().mean()
    assert scores["eval_auc"] == pytest.approx((1 + float(pairs)) / 2, abs=1e-4) and scores["eval_auc"] > 0.7
    assert scores["eval_logloss"] == pytest.approx(float(F.binary_cross_entropy(chances, labels)), abs=1e-6)
    assert stored_rows(trainer.table) == before
    assert math.isnan(trainer.evaluate(held | {"label": [1] * 600})["eval_auc"])
    assert logs(tmp_path)[-1]["eval_auc"] is None


@needs_disk
def test_capacity_evaluation_and_saving_never_change_a_run(tmp_path):
    runs = []
    for number, options in enumerate([
        {"pass_steps": 1, "prefetch": False},
        {"pass_steps": 5, "host_memory": 1, "eval_steps": 3},
        {"pass_steps": 64, "host_memory": "4kB", "device_memory": "9kB", "save_steps": 7},
    ]):  # fmt: skip
        trainer = trainer_in(
            tmp_path / f"{number}", held=clicks.rows(seed=1), num_train_epochs=2, shrink_steps=13, **options
        )
        result = trainer.train()
        runs.append(
            (stored_rows(trainer.table), trainer.parameters()["output.weight"].tolist(), result.training_loss)
        )
        assert (result.metrics["disk_reads"] > 0) == (number > 0)
    assert runs[0] == runs[1] == runs[2]


def test_each_epoch_shows_every_row_once_in_an_order_that_the_seed_gives(tmp_path):
    data = {"label": [0, 1] * 50, "row": list(range(100))}

    def seen(name, **options):
        trainer = trainer_in(
            tmp_path / name, data, list_columns=None, numeric_columns=None, shuffle_rows=48, **options
        )
        trainer.train()
        return trainer.table.rows()

    assert seen("whole", num_train_epochs=3)["shows"].tolist() == [3] * 100
    first, second = (seen(f"{seed}", max_steps=1, seed=seed)["keys"].tolist() for seed in (1, 2))
    assert first != second and len(first) == 32 and 32 <= max(first) < 48


@pytest.mark.parametrize("step", [7, 19, 21], ids=["within an epoch", "at its end", "in the next"])
def test_a_resumed_run_equals_an_uninterrupted_one(step, tmp_path):
    options = {
        "num_train_epochs": 2,
        "shuffle_rows": 250,
        "logging_steps": 4,
        "shrink_steps": 9,
        "export_steps": 5,
    }
    whole = trainer_in(tmp_path, save_steps=step, save_total_limit=None, **options)
    whole.train()
    losses = [entry.get("loss") for entry in logs(tmp_path)]
    resumed = trainer_in(tmp_path, pass_steps=3, **options)
    assert resumed.train(tmp_path / f"checkpoint-{step}").global_step == 38
    assert stored_rows(resumed.table) == stored_rows(whole.table)
    assert_same(resumed.parameters(), whole.parameters())
    assert [entry.get("loss") for entry in logs(tmp_path)] == losses


def test_another_run_is_neither_resumed_nor_replaced_unasked(tmp_path):
    trainer_in(tmp_path, save_steps=5).train()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-15", "checkpoint-19"]
    with pytest.raises(BurnishError, match="holds another run"):
        trainer_in(tmp_path).train()
    for change, message in [
        ({"seed": 1}, "seed was 42"),
        ({"model": "fm"}, "model was"),
        ({"embedding_dim": 5}, "widths"),
    ]:
        with pytest.raises(BurnishError, match=f"belongs to another run.*{message}"):
            trainer_in(tmp_path, **change).train(True)
    with pytest.raises(BurnishError, match="after 480 rows of the dataset, which now has only 100"):
        trainer_in(tmp_path / "b", clicks.rows(100), allow_dataset_change=True).train(
            tmp_path / "checkpoint-15"
        )
    trainer_in(tmp_path, max_steps=16, save_total_limit=1).train(tmp_path / "checkpoint-15")
    assert saved_in(tmp_path) == ["checkpoint-16", "previous-runs/run-1/checkpoint-19"]
    assert trainer_in(tmp_path).train(True).global_step == 19
    assert trainer_in(tmp_path, num_train_epochs=2).train(True).global_step == 38
    trainer_in(tmp_path, max_steps=2, overwrite_output_dir=True).train()
    assert saved_in(tmp_path, "run-2") == [
        "checkpoint-2",
        *(f"previous-runs/run-2/checkpoint-{n}" for n in (19, 38)),
    ]


def saved_in(folder, run="run-1"):
    paths = [*folder.glob("checkpoint-*"), *folder.glob(f"previous-runs/{run}/checkpoint-*")]
    return sorted(str(path.relative_to(folder)) for path in paths)


def test_a_second_run_archives_all_of_the_first(tmp_path):
    trainer = trainer_in(tmp_path, max_steps=3, export_steps=3)
    trainer.train()
    first = trainer.predict(clicks.rows())
    trainer.train()
    second = trainer.predict(clicks.rows())
    # Its own folder is the model that it starts from.
    trainer_in(tmp_path, max_steps=1, model_name_or_path=[str(tmp_path)], overwrite_output_dir=True).train()
    for name, expected in {"run-1": first, "run-2": second}.items():
        folder = tmp_path / "previous-runs" / name
        assert torch.equal(CTRTrainer(folder, CTRConfig(use_cpu=True)).predict(clicks.rows()), expected)
        assert logs(folder)[-1]["step"] == 3 and (folder / "exports/base-3/ctr.json").exists()


def test_a_signal_waits_for_the_model_to_be_saved(tmp_path, monkeypatch):
    trainer = trainer_in(tmp_path, max_steps=2, save_strategy="no")
    trainer.train()
    texts = ModelRecord.texts
    monkeypatch.setattr(ModelRecord, "texts", lambda self: signal.raise_signal(signal.SIGTERM) or texts(self))
    with pytest.raises(Stopped):
        trainer.save_model()
    assert_same(CTRTrainer(tmp_path, CTRConfig(use_cpu=True)).parameters(), trainer.parameters())


@pytest.mark.parametrize("shuffle_rows", [None, 100])
def test_a_resume_needs_the_same_rows_and_not_the_same_file(shuffle_rows, tmp_path):
    def run(text, name="a.csv", **options):
        (tmp_path / name).write_text(text)
        return trainer_in(tmp_path / "run", tmp_path / name, shuffle_rows=shuffle_rows, **options).train(True)

    rows = clicks.rows()
    run(as_csv(rows), max_steps=3)
    flipped = rows | {"label": [1 - rows["label"][0], *rows["label"][1:]]}
    for other in (flipped, clicks.rows(seed=1), {name: cells[:-1] for name, cells in rows.items()}):
        with pytest.raises(BurnishError, match=r"trained on different rows.*allow_dataset_change"):
            run(as_csv(other))
    assert run(as_csv(rows, ";").replace("user", "User"), "b.csv", max_steps=5).global_step == 5
    assert run(as_csv(flipped), max_steps=7, allow_dataset_change=True).global_step == 7
    assert run(as_csv(flipped)).global_step == 19


def test_rows_sorted_by_label_train_as_well_as_mixed_ones_and_resume_exactly(tmp_path, monkeypatch):
    for module in (training_data, ctr):
        monkeypatch.setattr(module, "SHUFFLE_BUFFER_ROWS", 512)
    monkeypatch.setattr(training_data, "_CHUNK_ROWS", 8)
    rows, held = clicks.rows(8000), clicks.rows(2000, seed=1)
    header, *lines = as_csv(rows).splitlines(keepends=True)
    (file := tmp_path / "sorted.csv").write_text("".join([header, *sorted(lines, key=lambda line: line[0])]))
    mixed = trainer_in(tmp_path / "mixed", rows, held, shuffle_rows=0)
    whole = trainer_in(tmp_path / "whole", file, held, save_steps=130)
    for trainer in (mixed, whole):
        trainer.train()
    for name in ("eval_auc", "eval_logloss"):
        assert whole.evaluate()[name] == pytest.approx(mixed.evaluate()[name], abs=0.02)
    assert whole.table.rows(0)["shows"].sum() == 8000
    monkeypatch.setattr(files, "BLOCK_BYTES", 1000)
    resumed = trainer_in(tmp_path / "resumed", file)
    resumed.train(tmp_path / "whole/checkpoint-130")
    assert_same(trained_state(resumed), trained_state(whole))


@pytest.mark.parametrize("others", [[], ["id"]])
def test_decimals_are_learned_as_numbers_and_a_saved_model_keeps_them_so(others, tmp_path):
    def rows(seed):
        values = torch.randn(3000, generator=torch.Generator().manual_seed(seed))
        return {"label": (values > 0).long().tolist(), "x": values.tolist()} | {
            name: [5] * 3000 for name in others
        }

    config = CTRConfig(output_dir=str(tmp_path), use_cpu=True, per_device_train_batch_size=32)
    trainer = CTRTrainer(None, config, rows(0), rows(1))
    trainer.train()
    assert trainer.evaluate()["eval_auc"] > 0.95
    new = {"x": [-2, 2]} | {name: [5, 0.5] for name in others}
    low, high = CTRTrainer(tmp_path, CTRConfig(use_cpu=True, numeric_columns=["x"])).predict(new)
    assert low < 0.2 and high > 0.8


def test_click_models_do_not_import_transformers():
    code = "import sys, burnish.cli.train, burnish.sparse.trainer; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_signal_stops_the_run_at_a_checkpoint(tmp_path, monkeypatch):
    whole, stopped = trainer_in(tmp_path / "whole"), trainer_in(tmp_path, held=clicks.rows(9), eval_steps=5)
    whole.train()
    monkeypatch.setattr(stopped, "evaluate", lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Stopped) as stop:
        stopped.train()
    assert stop.value.checkpoint == tmp_path / "checkpoint-6"
    resumed = trainer_in(tmp_path)
    resumed.train(True)
    assert_same(trained_state(resumed), trained_state(whole))


LONG = {"num_train_epochs": 3, "host_memory": "4kB", "pass_steps": 3}


def train_until_killed(pipe, folder):
    trainer = trainer_in(folder, held=clicks.rows(9), eval_steps=12, save_steps=1, **LONG)
    trainer.evaluate = lambda: pipe.send("under way")
    trainer.train()
    signal.pause()


@needs_disk
def test_a_kill_loses_nothing_that_was_saved_and_leaves_no_temporary_files(tmp_path):
    with children.started(train_until_killed, tmp_path / "run") as (_, pipe):
        children.receive(pipe)
    assert list((tmp_path / "run").glob("burnish-rows-*"))
    whole, resumed = trainer_in(tmp_path / "whole", **LONG), trainer_in(tmp_path / "run", **LONG)
    whole.train()
    resumed.train(True)
    assert stored_rows(resumed.table) == stored_rows(whole.table)
    assert len(list((tmp_path / "run").glob("burnish-rows-*"))) == 1


def wide_rows():
    return {"label": [0, 1] * 2000, "row": list(range(4000))}


WIDE = {
    "list_columns": None,
    "numeric_columns": None,
    "embedding_dim": 512,
    "hidden_sizes": [2],
    "pass_steps": 2,
}


def train_on_a_small_disk(pipe, folder, options):
    trainer_in(folder, wide_rows(), max_steps=4, **WIDE).train()
    children.limit_file_size(500_000)
    try:
        trainer_in(folder, wide_rows(), **WIDE | options).train(True)
    except BurnishError as error:
        pipe.send(str(error))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "earlier checkpoints are"),
        pytest.param({"host_memory": 0}, "cannot be written or read", marks=needs_disk),
    ],
    ids=["a checkpoint", "the disk tier"],
)
def test_a_full_disk_loses_nothing_that_was_saved(options, message, tmp_path):
    assert message in children.answer(train_on_a_small_disk, tmp_path / "run", options)
    assert [path.name for path in (tmp_path / "run").glob("*checkpoint*")] == ["checkpoint-4"]
    whole, resumed = (trainer_in(tmp_path / name, wide_rows(), **WIDE) for name in ("whole", "run"))
    whole.train()
    resumed.train(True)
    assert stored_rows(resumed.table) == stored_rows(whole.table)


def test_a_bad_line_late_in_the_data_saves_the_run_so_far(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.csv").write_text(as_csv(clicks.rows()))
    (data / "b.csv").write_text(as_csv(clicks.rows(seed=1)) + "7,1,x,a,1\n")
    options = {"shuffle_rows": 100, "pass_steps": 2}
    with pytest.raises(BurnishError, match=r"b\.csv, line 602: the label is '7'"):
        trainer_in(tmp_path / "run", data, **options).train()
    assert len(list((tmp_path / "run").glob("checkpoint-1?"))) == 1
    (data / "b.csv").write_text(as_csv(clicks.rows(seed=1)))
    whole, resumed = (trainer_in(tmp_path / name, data, **options) for name in ("whole", "run"))
    whole.train()
    resumed.train(True)
    assert_same(trained_state(resumed), trained_state(whole))


def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_learned(tmp_path):
    trainer = trainer_in(tmp_path, sparse_optimizer="sgd", sparse_learning_rate=1e25)
    with pytest.raises(BurnishError, match="At step 2 the loss or its gradient is not finite"):
        trainer.train()
    assert all(weight.isfinite().all() for weight in trainer.parameters().values())


def test_days_end_in_a_shrink_and_a_base_from_which_deltas_serve(tmp_path):
    for seed, name in enumerate(["20240101/0000", "20240101/1200", "20240102/0000", "20240102/1200"]):
        (folder := tmp_path / "data" / name).mkdir(parents=True)
        (folder / "part-0.csv").write_text(as_csv(clicks.rows(100, seed)))
        if seed < 3:
            (folder / "done").write_text("ok")
    exports = {"export_steps": 3, "save_cache_model": True}
    options = {
        "done_file": "done",
        "show_click_decay": 0.5,
        "delete_threshold": 0,
        "shuffle_rows": 0,
    } | exports
    trainer = trainer_in(tmp_path / "run", tmp_path / "data", save_steps=9, **options)
    assert trainer.train().global_step == 7 + 4
    assert trainer.table.rows(0)["shows"].sum() == 200 / 4 + 100 / 2
    written = tmp_path / "run" / "exports"
    assert {path.name for path in written.iterdir()} == {
        "base-3",
        "delta-6",
        "base-7",
        "delta-9",
        "base-11",
        "cache-11",
    }

    held = clicks.rows(50, seed=9)
    served = CTRTrainer(
        args=CTRConfig(model_name_or_path=[written / "base-7", written / "delta-9"], use_cpu=True)
    )
    saved = CTRTrainer(tmp_path / "run" / "checkpoint-9", CTRConfig(use_cpu=True))
    assert torch.equal(served.predict(held), saved.predict(held))
    resumed = trainer_in(tmp_path / "again", tmp_path / "data", **options)
    resumed.train(tmp_path / "run" / "checkpoint-9")
    assert stored_rows(resumed.table) == stored_rows(trainer.table)


def test_a_saved_model_continues_from_its_weights(tmp_path):
    first = trainer_in(tmp_path / "first", model="dcnv2")
    first.train()
    first.save_model(tmp_path / "model")
    second = CTRTrainer(
        tmp_path / "model", CTRConfig(output_dir=str(tmp_path / "second"), use_cpu=True), clicks.rows(40)
    )
    assert_same(trained_state(second), trained_state(first))
    assert second.train().global_step == 1 and second.table.rows(0)["shows"].sum() == 640
    with pytest.raises(BurnishError, match=r"model is 'fm', but the model in .* has 'dcnv2'"):
        CTRTrainer(tmp_path / "model", CTRConfig(model="fm"))
    with pytest.raises(BurnishError, match="another model's checkpoints"):
        second.save_model(tmp_path / "model")


def command(*words):
    return main(["ctr", "--use_cpu", *map(str, words)])


def test_the_command_trains_evaluates_and_predicts_for_new_rows(tmp_path, capsys):
    held = clicks.rows(50, seed=1)
    files = {
        "train": clicks.rows(),
        "held": held,
        "new": {name: held[name] for name in ("price", "tags", "item", "user")},
    }
    for name, columns in files.items():
        (tmp_path / f"{name}.csv").write_text(as_csv(columns))
    data = ["--dataset_name", tmp_path / "train.csv", "--eval_dataset_name", tmp_path / "held.csv"]
    columns = ["--label_column", "label", "--list_columns", "tags", "--numeric_columns", "price"]
    assert command("--model", "fm", *data, *columns, "--output_dir", tmp_path / "run") == 0
    assert "eval_auc" in capsys.readouterr().out
    tiers = {f"{tier}_{figure}" for tier in ("device", "ram", "disk") for figure in ("rows", "hit_rate")}
    assert logs(tmp_path / "run")[-1].keys() >= {"eval_auc", "eval_logloss", "disk_reads", *tiers}

    new = ["--predict_dataset_name", tmp_path / "new.csv", "--output_dir", tmp_path / "run"]
    assert command("--model_name_or_path", tmp_path / "run", *new) == 0
    header, *lines = (tmp_path / "run" / "predictions.csv").read_text().splitlines()
    assert header == "row,prediction" and [line.split(",")[0] for line in lines] == list(
        map(str, range(1, 51))
    )
    chances = torch.tensor([float(line.split(",")[1]) for line in lines])
    loss = F.binary_cross_entropy(chances, torch.tensor(held["label"]).float())
    assert float(loss) == pytest.approx(logs(tmp_path / "run")[-1]["eval_logloss"], abs=1e-6)


def test_generated_clicks_need_one_command_and_no_gpu(tmp_path):
    assert command("--dataset_name", "generated", "--max_steps", 300, "--output_dir", tmp_path) == 0
    assert logs(tmp_path)[-1]["eval_auc"] > 0.7


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "--dataset_name generated"),
        (["--dataset_name", "missing.csv"], "no file or folder missing.csv"),
        (["--dataset_name", "generated", "--model", "gbdt"], "one of: lr, fm, dnn, deepfm, dcnv2"),
        (["--dataset_name", "generated", "--label_column", "y"], "no column 'y', which label_column names"),
        (["--dataset_name", "generated", "--slot_widths", "usr=3"], "slot_widths names 'usr'"),
        (["--dataset_name", "generated", "--ignored_columns", "label"], "label_column and ignored_columns"),
        (["--dataset_name", "generated", "--eval_dataset_name", "gone"], "no file or folder gone"),
        (["--dataset_name", "generated", "--per_device_train_batch_size", 0], "must be at least 1"),
        (["--model_name_or_path", ".", "--predict_dataset_name", "generated"], "not a saved click model"),
    ],
)
def test_a_mistake_ends_the_command_with_one_message(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert command(*words) == 2
    assert message in capsys.readouterr().err and not os.listdir()


def test_what_the_first_release_saved_still_opens(tmp_path):
    """fixtures/ctr-1 was written by it, and is never written again."""
    expected = torch.tensor(json.loads((FIXTURE / "predictions.json").read_text()))
    exports = [FIXTURE / "exports" / name for name in ("base-2", "delta-3")]
    for folders in ([FIXTURE], exports):
        trainer = CTRTrainer(args=CTRConfig(model_name_or_path=folders, use_cpu=True))
        assert_same(trainer.predict(FIXTURE / "rows.csv"), expected, 1e-6)
    shutil.copytree(FIXTURE, tmp_path / "run")
    options = json.loads((FIXTURE / "checkpoint-3" / "ctr.json").read_text())["options"] | {
        "num_train_epochs": 2
    }
    trainer = CTRTrainer(None, CTRConfig(output_dir=str(tmp_path / "run"), **options), FIXTURE / "rows.csv")
    assert trainer.train(True).global_step == 6


@pytest.mark.parametrize("name", ["ctr-1-categories", "ctr-2"])
def test_a_stored_run_keeps_its_column_types(name, tmp_path):
    """Both were trained on decimals and NULL. Version 1 took those for categories."""
    folder = FIXTURE.with_name(name)
    expected = {
        key: torch.tensor(value)
        for key, value in json.loads((folder / "predictions.json").read_text()).items()
    }
    assert_same(
        CTRTrainer(folder, CTRConfig(use_cpu=True)).predict(folder / "rows.csv"), expected["saved"], 1e-6
    )
    options = {"embedding_dim": 2, "hidden_sizes": [3], "per_device_train_batch_size": 4, "use_cpu": True}

    def resumed(data):
        trainer = CTRTrainer(args=CTRConfig(output_dir=str(tmp_path), dataset_name=str(data), **options))
        trainer.train(folder / "checkpoint-2")
        return trainer

    (other := tmp_path / "other.csv").write_text((folder / "rows.csv").read_text().replace("NULL", "x", 1))
    with pytest.raises(BurnishError, match="allow_dataset_change"):
        resumed(other)
    assert_same(resumed(folder / "rows.csv").predict(folder / "rows.csv"), expected["finished"], 1e-6)


def test_an_error_in_the_evaluation_data_saves_the_run(tmp_path):
    (held := tmp_path / "held").mkdir()
    (held / "1.csv").write_text(as_csv(clicks.rows(40)))
    (held / "2.csv").write_text(as_csv(clicks.rows(1) | {"label": [7]}))
    with pytest.raises(BurnishError, match=r"2\.csv, line 2"):
        trainer_in(tmp_path / "run", held=held, eval_steps=9).train()
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-9"]


def test_a_run_folder_resolves_to_its_final_checkpoint(tmp_path):
    options = {"save_steps": 5, "save_total_limit": None, "export_steps": 5}
    trainer_in(tmp_path, max_steps=10, **options).train()
    shorter = trainer_in(tmp_path, max_steps=7, **options)
    shorter.train(tmp_path / "checkpoint-5")
    assert_same(CTRTrainer(tmp_path, CTRConfig(use_cpu=True)).parameters(), shorter.parameters())
    trainer_in(tmp_path, max_steps=4, export_steps=2, overwrite_output_dir=True).train()
    assert sorted(path.name for path in tmp_path.glob("exports/*")) == ["base-2", "delta-4"]


def test_continuing_from_a_saved_model_says_what_differs(tmp_path, caplog):
    trainer_in(tmp_path / "run", max_steps=2, admission_threshold=3.0).train()
    trainer_in(tmp_path / "run", max_steps=2, resume_from_checkpoint="true").train()
    assert "had already ended at step 2" in caplog.text
    trainer_in(tmp_path / "next", model_name_or_path=[str(tmp_path / "run")])
    assert "saved model's: admission_threshold was 3.0" in caplog.text
    with pytest.raises(BurnishError, match="ignored_columns has 'user'"):
        trainer_in(tmp_path / "next", model_name_or_path=[str(tmp_path / "run")], ignored_columns=["user"])


def test_switches_read_as_yaml_and_flags_give_them():
    config = CTRConfig(save_strategy=False, resume_from_checkpoint="true")
    assert (config.save_strategy, config.resume_from_checkpoint) == ("no", True)
    with pytest.raises(BurnishError, match="ddp_timeout must be from 1"):
        CTRConfig(ddp_timeout=0)
