"""`report_to`, against each tracker's real client, offline. One run logs to all four."""

import json
import os
import struct

import children
import pytest
import runs

from burnish.cli import main

# Nothing leaves the machine, and no client asks a cloud where it runs.
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "HF_HUB_OFFLINE": "1",
}
FOLDERS = ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "TRACKIO_DIR")
TOKEN = "hf_never_logged"
LOG_BLOCK = 32768


def _wandb_records(path):
    """Its file is a LevelDB log: blocks of fragments, each after a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if -at % LOG_BLOCK < 7:
            at += -at % LOG_BLOCK
        _, length, kind = struct.unpack_from("<IHB", content, at)
        whole, at = whole + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the end of one
            yield Record.FromString(whole)
            whole = b""


def _read_wandb(folder):
    import wandb

    options = dict(wandb.config)
    wandb.finish()
    wandb.teardown()
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    records = list(_wandb_records(path))
    logs = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    found = _by_name(logs, options)
    found["files"] = [each.path for record in records for each in record.artifact.manifest.contents]
    return found


def _read_trackio(_folder):
    import trackio
    from trackio.sqlite_storage import SQLiteStorage

    trackio.finish()
    (run,) = SQLiteStorage.get_runs("tests")
    return _by_name(SQLiteStorage.get_logs("tests", run), SQLiteStorage.get_run_config("tests", run))


def _by_name(logs, options):
    names = {"reward": "train/reward", "eval_reward": "eval/reward"}
    curves = {
        ours: [(log["train/global_step"], log[its]) for log in logs if its in log]
        for ours, its in names.items()
    }
    return curves | {"options": options}


def _read_mlflow(_folder):
    import mlflow

    mlflow.flush_async_logging()
    client = mlflow.MlflowClient()
    (run,) = client.search_runs(["0"])
    assert run.info.status == "FINISHED"
    history = {name: client.get_metric_history(run.info.run_id, name) for name in ("reward", "eval_reward")}
    curves = {name: sorted((each.step, each.value) for each in values) for name, values in history.items()}
    return curves | {"options": run.data.params}


def _read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run,) = folder.glob("out/runs/*")
    events = EventAccumulator(str(run)).Reload()
    names = {"reward": "train/reward", "eval_reward": "eval/reward"}
    curves = {ours: [(each.step, each.value) for each in events.Scalars(its)] for ours, its in names.items()}
    return curves | {"options": json.loads(events.Tensors("args/text_summary")[0].tensor_proto.string_val[0])}


READERS = {
    "tensorboard": _read_tensorboard,
    "wandb": _read_wandb,
    "mlflow": _read_mlflow,
    "trackio": _read_trackio,
}


def _train_and_read(pipe, model, folder):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "TRACKIO_"))]:
        del os.environ[name]
    os.environ.update(OFFLINE | dict.fromkeys(FOLDERS, str(folder)))
    os.environ.update(MLFLOW_TRACKING_URI=(folder / "mlruns").as_uri(), WANDB_LOG_MODEL="end")
    (rows := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in runs.PROMPTS))
    words = [
        "grpo",
        "--model_name_or_path",
        model,
        "--output_dir",
        folder / "out",
        "--reward_funcs",
        "runs.even",
    ]
    words += [
        "--dataset_name",
        rows,
        "--eval_dataset_name",
        rows,
        "--eval_strategy",
        "steps",
        "--eval_steps",
        2,
    ]
    words += ["--max_steps", 3, "--logging_steps", 1, "--max_completion_length", 3, "--learning_rate", 0.01]
    words += ["--use_cpu", "--use_peft", "--hub_token", TOKEN, "--project", "tests", "--report_to", *READERS]
    assert main(list(map(str, words))) == 0
    pipe.send({tracker: read(folder) for tracker, read in READERS.items()})


@pytest.fixture(scope="module")
def tracked(model_folder, tmp_path_factory):
    """What each client reads back, and the run's own log. The clients' threads stay in another process."""
    folder = tmp_path_factory.mktemp("tracked")
    return children.answer(_train_and_read, model_folder(), folder), runs.read_lines(
        folder / "out/metrics.jsonl"
    )


@pytest.mark.parametrize("tracker", READERS)
def test_one_run_holds_the_options_and_every_log(tracker, tracked):
    found, logged = tracked[0][tracker], tracked[1]
    # The command evaluates once more after training has ended.
    for name, steps in {"reward": [1, 2, 3], "eval_reward": [2, 3, 3]}.items():
        assert [step for step, _ in found[name]] == steps
        assert [value for _, value in found[name]] == pytest.approx(
            [each[name] for each in logged if name in each]
        )
    assert float(found["options"]["learning_rate"]) == 0.01
    assert TOKEN not in str(found["options"])


def test_wandb_gets_the_trained_model_if_it_asks(tracked):
    assert {"adapter_model.safetensors", "tokenizer.json"} <= set(tracked[0]["wandb"]["files"])
