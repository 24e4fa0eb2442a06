"""TRL's command lines and YAML files with the first word changed, and its scripts with the import changed."""

import importlib
import inspect
import json
import os
import shlex
import sys

import datasets
import pytest
import runs
import tiny
import torch
import trl
import yaml
from safetensors.torch import load_file
from torch.distributed.run import get_args_parser

import burnish
from burnish.cli import main
from burnish.configs.accelerate import implied_options

COMMANDS = ["sft", "reward", "dpo", "grpo", "rloo"]
KINDS = dict(zip(COMMANDS, runs.KINDS, strict=False))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def write_splits(folder, rows):
    folder.mkdir()
    for split, part in {"train": rows[:6], "test": rows[6:]}.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    return str(folder)


@pytest.fixture
def words(model_folder, classifier_folder, tmp_path):
    """What follows the command's name. Every step takes all the rows, so their order cannot matter."""

    def words(command, output):
        options = {
            "model_name_or_path": classifier_folder() if command == "reward" else model_folder(),
            "dataset_name": str(tmp_path / "data"),
            "attn_implementation": "eager",
            "learning_rate": "1e-3",
            "lr_scheduler_type": "cosine",
            "num_train_epochs": 3,
            "per_device_train_batch_size": 6,
            "gradient_checkpointing": False,
            "eval_strategy": "epoch",
            "save_strategy": "no",
            "bf16": False,
            "use_cpu": True,
            "report_to": [],
        }
        if command in ("grpo", "rloo"):
            options |= {"reward_funcs": ["think_format_reward", "runs.even"], "max_completion_length": 4}
            options |= {"num_generations": 2, "max_steps": 3, "per_device_eval_batch_size": 4}
        if not (tmp_path / "data").exists():
            write_splits(tmp_path / "data", runs.rows(KINDS[command]))
        (file := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(options))
        return shlex.split(f"--config {file} --output_dir {tmp_path / output} --logging_steps=1")

    return words


def run_script(command, library, words, monkeypatch):
    """Runs the file that `trl COMMAND` runs, on either library."""
    source = inspect.getsource(importlib.import_module(f"trl.scripts.{command}"))
    monkeypatch.setattr(sys, "argv", [command, *words])
    monkeypatch.setattr(sys, "path", list(sys.path))
    exec(source.replace("from trl", f"from {library}"), {"__name__": "__main__"})


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("command", COMMANDS)
def test_trls_script_on_our_import_does_what_our_command_does(command, words, tmp_path, monkeypatch):
    assert main([command, *words(command, "command")]) == 0
    run_script(command, "burnish", words(command, "script"), monkeypatch)
    logged = runs.results(tmp_path / "script")
    assert [entry["step"] for entry in logged if "loss" in entry] == [1, 2, 3]
    assert logged == runs.results(tmp_path / "command")[: len(logged)]
    assert not runs.changed(weights(tmp_path / "script"), weights(tmp_path / "command"))


@pytest.mark.parametrize("command", COMMANDS[:3])
def test_the_same_flags_log_the_same_losses_as_in_trl(command, words, tmp_path, monkeypatch):
    assert main([command, *words(command, "ours")]) == 0
    run_script(command, "trl", [*words(command, "theirs"), "--save_strategy", "epoch"], monkeypatch)
    theirs = json.loads((tmp_path / "theirs/checkpoint-3/trainer_state.json").read_text())["log_history"]
    ours = runs.results(tmp_path / "ours")
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        found, expected = ([entry[name] for entry in log if name in entry] for log in (ours, theirs))
        assert len(expected) == 3 and found[:3] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("fractions", [(None, None), (0.25, 0.75), (3, 1)])
def test_a_mixture_has_trls_rows(fractions, tmp_path):
    rows = [{"text": sentence, "number": number} for number, sentence in enumerate(tiny.SENTENCES)]
    paths = [write_splits(tmp_path / "a", rows), write_splits(tmp_path / "b", rows[::-1])]
    entries = [
        {"path": path, "columns": ["text"], "fraction": fraction}
        for path, fraction in zip(paths, fractions, strict=True)
    ]
    theirs = trl.DatasetMixtureConfig(datasets=list(entries))
    expected = trl.get_dataset(theirs)["train"].to_list()
    for config in (theirs, burnish.DatasetMixtureConfig(datasets=entries)):
        assert burnish.get_dataset(config)["train"].to_list() == expected


def test_a_command_trains_on_a_mixture_and_holds_out_the_same_rows(model_folder, tmp_path):
    (file := tmp_path / "more.csv").write_text("\ufefftext\r\n007\r\nNA\r\n")
    mixture = {"datasets": [{"path": write_splits(tmp_path / "a", runs.TEXTS)}, {"path": str(file)}]}
    mixture["test_split_size"] = 0.25
    first, second = (burnish.get_dataset(burnish.DatasetMixtureConfig(**mixture)) for _ in range(2))
    assert first["test"].to_list() == second["test"].to_list()
    assert {*first["train"]["text"], *first["test"]["text"]} == {*tiny.SENTENCES[:6], "007", "NA"}

    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(mixture))
    flags = f"--model_name_or_path {model_folder()} --output_dir {tmp_path}/out --use_cpu --do_eval"
    flags += " --per_device_train_batch_size 1 --num_train_epochs 1"
    assert main(["sft", "--config", str(recipe), *flags.split()]) == 0
    last = runs.results(tmp_path / "out")[-1]
    assert last["step"] == 6 and "eval_loss" in last


@pytest.mark.parametrize(
    ("mixture", "message"),
    [
        ({"datasets": [{"name": "main"}]}, "needs a path"),
        ({"datasets": [{"path": "a", "colums": []}]}, "nearest is columns"),
        ({"datasets": [{"path": "a", "fraction": 1}, "b"]}, "to all of datasets, or to none"),
        ({"datasets": [7]}, "must be a path"),
        ({"datasets": [{"path": "a", "columns": ["absent"]}]}, "Cannot load the dataset a: .*absent"),
        ({"datasets": ["a"], "test_split_size": 6}, "cannot be held out"),
        ({"test_split_size": 0.1}, "apply to datasets, which is empty"),
    ],
)
def test_a_bad_mixture_is_named(mixture, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_splits(tmp_path / "a", runs.TEXTS)
    with pytest.raises(burnish.BurnishError, match=message):
        burnish.get_dataset(burnish.DatasetMixtureConfig(**mixture))


@pytest.fixture
def torchrun_call(monkeypatch):
    """Gives what torchrun would make of the command line that it is handed."""

    def execv(_program, words):
        raise SystemExit(get_args_parser().parse_args(words[3:]))

    def torchrun_call(line):
        with pytest.raises(SystemExit) as raised:
            main(line.split())
        given = raised.value.code
        assert (given.module, given.training_script) == (True, "burnish")
        assert given.training_script_args == line.split()
        return vars(given)

    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(os, "execv", execv)
    return torchrun_call


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--nproc_per_node 4 --tee 3 --log_dir logs", {"nproc_per_node": "4", "tee": "3", "log_dir": "logs"}),
        ("--nproc-per-node=gpu --standalone --mixed_precision bf16", {"nproc_per_node": "gpu"}),
        (
            "--num_processes 16 --num_machines 2 --machine_rank 1 --main_process_ip first",
            {"nproc_per_node": "8", "nnodes": "2", "node_rank": 1, "master_addr": "first"},
        ),
        ("--accelerate_config multi_gpu", {"nproc_per_node": "8"}),
        ("--accelerate_config multi_gpu --num_processes 2", {"nproc_per_node": "2"}),
        ("--accelerate_config multi_gpu --nproc_per_node 3", {"nproc_per_node": "3"}),
    ],
)
def test_several_processes_are_started_by_torchrun(flags, expected, torchrun_call):
    assert torchrun_call(f"sft --model_name_or_path m {flags}").items() >= expected.items()


def test_trls_names_for_launch_files_mean_what_its_files_do():
    files = sorted((importlib.resources.files("trl") / "accelerate_configs").glob("*.yaml"))
    assert len(files) >= 7
    for file in files:
        read = implied_options(str(file))
        assert read.pop("fsdp_config", {}).get("fsdp_reshard_after_forward") in (None, True, "FULL_SHARD")
        assert read == implied_options(file.stem) | ({"nnodes": 1, "node_rank": 0} if read else {})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("distributed_type: NO\nnum_processes: 8", {}),
        ("distributed_type: MULTI_CPU\nnum_processes: 2", {"use_cpu": True, "num_processes": 2}),
        (
            "distributed_type: FSDP\nfsdp_config: {fsdp_offload_params: yes}",
            {"fsdp": "full_shard", "fsdp_config": {"fsdp_offload_params": True}},
        ),
        (
            "\ufeffdistributed_type: DEEPSPEED\r\n"
            "deepspeed_config: {zero_stage: 3, offload_param_device: cpu}",
            {"fsdp": "full_shard offload"},
        ),
    ],
)
def test_a_launch_file_is_read_as_options(text, expected, tmp_path):
    (file := tmp_path / "launch.yaml").write_text(text)
    assert implied_options(str(file)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "neither a file nor one of single_gpu"),
        ("distributed_type: XLA", "distributed_type is XLA"),
        ("distributed_type: FSDP\nfsdp_config: 3", "fsdp_config must be a mapping"),
        ("distributed_type: FSDP\nparallelism_config: {tp_size: 2}", "parallelism_config is set"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 9}", "zero_stage must be"),
        ("distributed_type: MULTI_GPU\nnum_processes: many", "num_processes must be a whole number"),
        ("distributed_type: MULTI_GPU\nnum_processes: 3\nnum_machines: 2", "cannot share evenly"),
    ],
)
def test_a_bad_launch_file_is_one_message_and_status_2(text, message, tmp_path, capsys):
    if text:
        (tmp_path / "launch.yaml").write_text(text)
    assert main(["sft", "--accelerate_config", str(tmp_path / "launch.yaml")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "is_told"), [("", True), ("--use_cpu", False), ("--nproc_per_node 1", False)]
)
def test_gpus_that_trl_would_use_are_mentioned(flags, is_told, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert main(["sft", *flags.split()]) == 2  # for want of a model
    assert ("one of 4 GPUs" in caplog.text) == is_told
