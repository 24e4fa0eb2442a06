"""What a click model's run gives: exports, the best model, predictions with ids, embeddings and reports."""

import csv
import json
import random
import shutil
from contextlib import nullcontext

import clicks
import pyarrow as pa
import pyarrow.parquet
import pytest
import runs
import torch
from clicks import COLUMNS, as_csv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_ctr_ranks import as_slot_text, small_blocks

from burnish import BurnishError, CTRConfig, CTRTrainer, SparseTable
from burnish.cli import main
from burnish.report.runs import Run

HELD = clicks.rows(300, seed=1)
# The model memorises its rows, so its best evaluation comes early.
OVERFITS = {
    "num_train_epochs": 6,
    "sparse_learning_rate": 0.5,
    "eval_steps": 10,
    "load_best_model_at_end": True,
}


def trainer_in(folder, data=None, **options):
    small = {"hidden_sizes": [8], "embedding_dim": 4, "per_device_train_batch_size": 32, "use_cpu": True}
    if data is None:
        return CTRTrainer(
            None, CTRConfig(output_dir=str(folder), **small | COLUMNS | options), clicks.rows(), HELD
        )
    return CTRTrainer(None, CTRConfig(output_dir=str(folder), **small | options), data)


def loaded(*folders, **options):
    return CTRTrainer(args=CTRConfig(model_name_or_path=list(map(str, folders)), use_cpu=True, **options))


@pytest.mark.parametrize("seed", range(6))
def test_default_exports_predict_exactly_as_the_trained_model(seed, tmp_path):
    pick = random.Random(seed).choice
    options = {
        "model": pick(["lr", "fm", "deepfm", "dcnv2"]),
        "export_steps": pick([2, 5]),
        "shrink_steps": pick([0, 7]),
    }
    options |= {
        "nonclick_weight": pick([0.1, 0.1, 0]),
        "admission_threshold": pick([0, 1]),
        "delete_threshold": pick([0, 0.8]),
    }
    (trainer := trainer_in(tmp_path, **options)).train()
    exports = sorted((tmp_path / "exports").iterdir(), key=lambda path: int(path.name.partition("-")[2]))
    base = max(at for at, path in enumerate(exports) if path.name.startswith("base"))
    assert exports[-1].name == "delta-19"
    assert torch.equal(loaded(*exports[base:]).predict(clicks.rows()), trainer.predict(clicks.rows()))


def test_a_default_export_keeps_old_rows_and_a_delta_has_only_the_changed(tmp_path):
    table = SparseTable([2], delete_threshold=0, delete_after_unseen_days=254, device="cpu")
    clicks.step(table, torch.arange(5))
    for _ in range(255):
        table.shrink()
    assert table.export(tmp_path / "base") == 5
    clicks.step(table, torch.tensor([1, 7]))
    table.assign(torch.tensor([2]), torch.ones(1, 2))
    assert table.export(tmp_path / "first", "delta") == 3
    assert table.export(tmp_path / "second", "delta") == 0


@pytest.mark.parametrize(("metric", "choose"), [("logloss", min), ("eval_auc", max)])
def test_a_run_ends_with_its_best_model(metric, choose, tmp_path):
    options = {"metric_for_best_model": metric, "save_steps": 7, "save_total_limit": 1, "export_steps": 50}
    (trainer := trainer_in(tmp_path, **OVERFITS | options)).train()
    name = "eval_" + metric.removeprefix("eval_")
    scores = {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}
    assert list(scores) == [*range(10, 114, 10), 114]
    best = choose(scores, key=scores.get)
    assert best < 100 and runs.checkpoints(tmp_path) == [best, 114]
    assert trainer.state.best_model_checkpoint == str(tmp_path / f"checkpoint-{best}")
    assert trainer.evaluate()[name] == scores[best]
    assert trainer.state.log_history[-1]["step"] == trainer.state.global_step == 114
    for folder in (tmp_path, tmp_path / f"exports/best-{best}"):
        assert torch.equal(loaded(folder).predict(HELD), trainer.predict(HELD))
    shutil.rmtree(tmp_path / f"checkpoint-{best}")
    with pytest.raises(BurnishError, match="which is gone"):
        loaded(tmp_path)


def test_a_resumed_run_keeps_the_best_model_from_before(tmp_path):
    (whole := trainer_in(tmp_path, **OVERFITS, save_steps=100, save_total_limit=None)).train()
    (resumed := trainer_in(tmp_path, **OVERFITS)).train(tmp_path / "checkpoint-100")
    assert resumed.state.best_model_checkpoint == whole.state.best_model_checkpoint
    assert torch.equal(resumed.predict(HELD), whole.predict(HELD))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_best_model_at_end": True}, "needs eval_steps"),
        ({"metric_for_best_model": "f1"}, "logloss or auc"),
        ({"report_to": "nowhere"}, "report_to"),
        ({"id_columns": ["row"]}, "two columns called 'row'"),
        (
            {"id_columns": ["request"], "predict_dataset_name": "new.csv"},
            "no column 'request', which id_columns",
        ),
    ],
)
def test_a_mistake_is_found_before_training(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.csv").write_text(as_csv(HELD))
    with pytest.raises(BurnishError, match=message):
        trainer_in("run", **options)


def test_a_tracker_and_the_report_get_the_options_and_the_logs(tmp_path):
    (trainer := trainer_in(tmp_path, report_to="tensorboard", logging_steps=5, eval_steps=10)).train()
    trainer.evaluate()
    assert main(["report", str(tmp_path)]) == 0
    run = Run.read(tmp_path)
    assert (run.options["trainer"], run.options["embedding_dim"], run.step) == ("ctr", 4, 19)
    events = [EventAccumulator(str(folder)).Reload() for folder in sorted(tmp_path.glob("runs/*"))]
    for ours, its, steps in [("loss", "train/loss", [5, 10, 15, 19]), ("eval_auc", "eval/auc", [10, 19])]:
        logged = [entry[ours] for entry in trainer.state.log_history if ours in entry]
        tracked = [point for each in events if its in each.Tags()["scalars"] for point in each.Scalars(its)]
        assert [point.step for point in tracked] == run.curves[ours].steps == steps
        assert [point.value for point in tracked] == pytest.approx(logged)
    assert (
        json.loads(events[0].Tensors("args/text_summary")[0].tensor_proto.string_val[0])["embedding_dim"] == 4
    )


def write_outputs(folder):
    with small_blocks():
        words = [
            "ctr",
            "--model_name_or_path",
            folder / "run",
            "--predict_dataset_name",
            folder / "new.csv",
            "--use_cpu",
        ]
        words += ["--id_columns", "Request", "user", "--save_embeddings", "--per_device_eval_batch_size", 7]
        assert main(list(map(str, [*words, "--output_dir", folder / "out"]))) == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_command_writes_ids_and_embeddings_by_their_categories(ranks, launch, tmp_path):
    rows = clicks.rows()
    (tmp_path / "train.csv").write_text(as_csv(rows))
    (
        trainer := trainer_in(
            tmp_path / "run", tmp_path / "train.csv", dataset_name=str(tmp_path / "train.csv"), **COLUMNS
        )
    ).train()
    ids = ["007", "-5", "=1+1", "@me", *(f"r{number}" for number in range(296))]
    (tmp_path / "new.csv").write_text(
        as_csv(HELD | {"request": ids}).replace("\n", "\n" + ",,,,,\n" * 200, 3)
    )
    write_outputs(tmp_path) if ranks == 1 else launch(ranks).run(write_outputs, tmp_path)

    written = list(csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines()))
    assert [row["Request"] for row in written] == ["007", "-5", "'=1+1", "'@me", *ids[4:]]
    assert [(int(row["row"]), int(row["user"])) for row in written] == list(enumerate(HELD["user"], 1))
    assert [float(row["prediction"]) for row in written] == pytest.approx(
        trainer.predict(HELD).tolist(), abs=1e-6
    )

    found = pyarrow.parquet.read_table(tmp_path / "out/embeddings.parquet").to_pylist()
    categories = {"user": map(str, rows["user"]), "item": rows["item"], "tags": "abc"}
    expected = {(name, value) for name, values in categories.items() for value in values}
    assert sorted((row["column"], row["value"]) for row in found) == sorted(expected)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"predictions.csv", "embeddings.parquet"}
    stored = {
        (name, key % 2**64): values
        for slot, name in enumerate(trainer.categories)
        for key, values in zip(
            *(trainer.table.rows(slot)[each].tolist() for each in ("keys", "values")), strict=True
        )
    }
    for row in found:
        assert [row["first_order_weight"], *row["embedding"]] == stored[row["column"], row["key"]]
        # The counts show that a value is beside its own row.
        cells = [str(cell).split("|") for cell in rows[row["column"]]]
        assert row["shows"] == sum(row["value"] in cell for cell in cells)


def test_parquet_predictions_keep_the_ids_as_they_are(tmp_path):
    ids = {
        "text": ["=1+1", None, *map(str, range(298))],
        "number": pa.array(range(2**64 - 300, 2**64), pa.uint64()),
    }
    trainer = trainer_in(tmp_path, id_columns=list(ids))
    trainer.write_predictions(HELD | ids, tmp_path / "predictions.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "predictions.parquet")
    assert table.select(list(ids)).equals(pa.table(ids))
    assert table["prediction"].to_pylist() == trainer.predict(HELD).tolist()


@pytest.mark.parametrize(("form", "model"), [("criteo", "dnn"), ("slots", "lr"), ("integers", "fm")])
def test_embeddings_have_the_values_of_each_format(form, model, tmp_path):
    rows, data = clicks.rows(100), tmp_path / "data"
    column, values = "user", list(map(str, rows["user"]))
    if form == "criteo":
        column, values = "C26", [f"{user:02x}e{user}f" for user in rows["user"]]
        data.write_text(
            "".join(
                f"{label}" + "\t" * 39 + f"{value}\r\n"
                for label, value in zip(rows["label"], values, strict=True)
            )
        )
    elif form == "slots":
        data.write_text(as_slot_text(rows))
    else:
        data, values = (
            {"label": rows["label"], "user": [-user for user in rows["user"]]},
            [f"-{each}" for each in values],
        )
    (trainer := trainer_in(tmp_path / "run", data, model=model)).train()
    trainer.write_embeddings(tmp_path / "rows.parquet")
    found = [
        row
        for row in pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pylist()
        if row["column"] == column
    ]
    assert {row["value"]: row["shows"] for row in found} == {value: values.count(value) for value in values}
    assert {(len(row["embedding"]), row["first_order_weight"] is None) for row in found} == {
        (4 * (model != "lr"), model == "dnn")
    }
    before = (tmp_path / "rows.parquet").read_bytes()
    with nullcontext() if form == "slots" else pytest.raises(BurnishError, match="embeddings_dataset_name"):
        loaded(tmp_path / "run").write_embeddings(tmp_path / "rows.parquet")
    assert form == "slots" or (tmp_path / "rows.parquet").read_bytes() == before


def test_the_command_archives_the_outputs_that_it_replaces(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    trainer_in("run").train()
    (out := tmp_path / "out").mkdir()
    mine = {"predictions.csv": as_csv(HELD), "embeddings.parquet": "mine"}
    for name, text in mine.items():
        (out / name).write_text(text)
    (tmp_path / "few.csv").write_text(as_csv(clicks.rows(3)))
    words = "ctr --use_cpu --model_name_or_path run --output_dir out --predict_dataset_name"
    assert (
        main(f"{words} out/predictions.csv --save_embeddings --embeddings_dataset_name few.csv".split()) == 0
    )
    assert "have a key but no value" in caplog.text
    first = (out / "predictions.csv").read_text()
    assert len(first.splitlines()) == 301
    assert main(f"{words} few.csv".split()) == 0
    assert {path.name: path.read_text() for path in out.glob("previous-runs/run-1/*")} == mine
    assert (out / "previous-runs/run-2/predictions.csv").read_text() == first


@pytest.mark.parametrize(
    ("options", "features"),
    [
        ({}, ["user"]),
        ({"category_columns": ["user", "rid"]}, ["user", "rid"]),
        ({"slot_widths": {"rid": 2}}, ["user", "rid"]),
    ],
)
def test_an_id_is_a_feature_only_if_an_option_says_so(options, features, tmp_path):
    rows = {"label": HELD["label"], "user": HELD["user"], "rid": list(range(300)), "Pair": ["3,17"] * 300}
    assert trainer_in(tmp_path, rows, id_columns=["rid", "pair"], **options).categories == features


@pytest.mark.parametrize(
    "flags",
    [
        "--id_columns user",
        "--predictions_format parquet",
        "--embeddings_dataset_name new.csv",
        "--load_best_model_at_end --eval_steps 2",
        "--save_cache_model",
    ],
)
def test_an_option_of_a_stage_that_does_not_run_is_refused(flags, capsys):
    assert main(f"ctr --model_name_or_path run --eval_dataset_name new.csv {flags}".split()) == 2
    assert f"{flags.split()[0][2:]} has no effect without" in capsys.readouterr().err
