"""How a launch's variables and a run's options become a layout."""

import itertools
import json
import os
import random
import types
from xml.etree import ElementTree

import pytest
import runs
import trl

from burnish import BurnishError, SFTConfig, TrlParser
from burnish.cli import main
from burnish.cli.launch import exec_torchrun
from burnish.configs.launch import LaunchArguments
from burnish.configs.pipelining import SCHEDULES
from burnish.configs.sharding import Sharding
from burnish.mesh import Layout
from burnish.ranks.launch import Launch, read_launch, rendezvous_address
from burnish.rewards.scorer import local_slice

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
SRUN = {
    "SLURM_PROCID": "2",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2)",
}
MPIRUN = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in [("RANK", "1"), ("SIZE", "3"), ("LOCAL_RANK", "1"), ("LOCAL_SIZE", "3")]
}
HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({}, Launch()),
        (SRUN | TORCHRUN, Launch(5, 8, 1, 4)),
        (SRUN | MPIRUN, Launch(1, 3, 1, 3)),
        (SRUN, Launch(2, 4, 0, 2)),
        (HYDRA, Launch(3, 4, 1, 2)),
        (SRUN | HYDRA, Launch(3, 4, 1, 2)),
        (SRUN | {"PMI_RANK": "2", "PMI_SIZE": "4", "PMIX_RANK": "2"}, Launch(2, 4, 0, 2)),
        ({name.replace("OMPI", "MV2"): value for name, value in MPIRUN.items()}, Launch(1, 3, 1, 3)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, Launch(1, 2, 1, 2)),
        ({"PMIX_RANK": "1", "WORLD_SIZE": "2"}, Launch(1, 2, 1, 2)),
        ({"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "2"}, Launch(1, 2, 1, 2)),
        ({"RANK": "16"}, Launch()),  # A shell script's LoRA rank.
        ({"WORLD_SIZE": "8"}, Launch()),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"}, Launch()),
    ],
)
def test_the_innermost_launcher_counts(variables, expected):
    assert read_launch(variables) == expected


def test_a_launch_that_cannot_be_read_is_named():
    with pytest.raises(BurnishError, match="WORLD_SIZE is 'two'"):
        read_launch({"RANK": "0", "WORLD_SIZE": "two"})
    with pytest.raises(BurnishError, match="Set MASTER_ADDR"):
        rendezvous_address(Launch(0, 4, 0, 2), {})


@pytest.mark.parametrize("rank", ["PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"])
def test_one_of_an_unknown_number_of_processes_does_not_train_alone(rank):
    with pytest.raises(BurnishError, match=f"{rank} is 1, so this is one of several processes"):
        read_launch({rank: "1"})


def test_a_process_that_knows_only_its_local_rank_does_not_train_alone():
    with pytest.raises(BurnishError, match="Set RANK in each"):
        read_launch({"LOCAL_RANK": "1", "WORLD_SIZE": "2"})


def test_each_process_of_mpirun_does_not_start_its_own_run(monkeypatch):
    for name, value in HYDRA.items():
        monkeypatch.setenv(name, value)
    started = []
    monkeypatch.setattr(os, "execv", lambda *words: started.append(words))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with pytest.raises(BurnishError, match="each would start a separate run"):
        exec_torchrun([], [LaunchArguments(nproc_per_node=2)])
    exec_torchrun([], [LaunchArguments(num_processes=4)])
    assert not started
    exec_torchrun([], [LaunchArguments(nproc_per_node=2, nnodes=4)])
    assert len(started) == 1


def test_slurm_names_the_first_machine(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho node3\necho node4\n")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (
        rendezvous_address(Launch(3, 4, 1, 2), {"SLURM_STEP_NODELIST": "node[3-4]"})["MASTER_ADDR"] == "node3"
    )


@pytest.mark.parametrize(
    "fsdp, config, expected",
    [
        ("", None, Sharding()),
        (True, None, Sharding("full_shard")),
        ("full_shard auto_wrap offload", None, Sharding("full_shard", offload=True)),
        (["shard_grad_op", "auto_wrap"], {"use_orig_params": True}, Sharding("shard_grad_op")),
        (
            True,
            {"reshard_after_forward": False, "cpu_offload": "true"},
            Sharding("shard_grad_op", offload=True),
        ),
        (True, '{"fsdp_reshard_after_forward": "HYBRID_SHARD", "fsdp_size": 2}', Sharding("hybrid_shard", 2)),
        ("hybrid_shard", "reshard_after_forward=false", Sharding("hybrid_shard_zero2")),
        (True, {"sharding_strategy": 3, "fsdp_size": -1}, Sharding("no_shard")),
    ],
)
def test_the_spellings_of_fsdp(fsdp, config, expected):
    assert SFTConfig(fsdp=fsdp, fsdp_config=config).sharding() == expected


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--fsdp", Sharding("full_shard")),
        ("--fsdp True", Sharding("full_shard")),
        ("--fsdp false", Sharding()),
        ("--fsdp no_shard offload --no_sync", Sharding("no_shard", offload=True)),
        ("--fsdp --fsdp_config cpu_offload=true fsdp_size=2", Sharding("full_shard", 2, offload=True)),
    ],
)
def test_fsdp_as_flags(flags, expected):
    assert TrlParser(SFTConfig).parse_args_and_config(flags.split())[0].sharding() == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_fsdp_config_may_be_a_file(encoding, tmp_path):
    values = {"fsdp_activation_checkpointing": True, "backward_prefetch": "backward_pre"}
    (tmp_path / "fsdp.json").write_text(json.dumps(values), encoding=encoding)
    config = SFTConfig(fsdp=True, fsdp_config=str(tmp_path / "fsdp.json"))
    assert config.engine_options()["activation_checkpointing"] is True
    assert config.without_effect() == ["fsdp_config's backward_prefetch"]


def test_trls_own_config_keeps_its_strategy():
    theirs = trl.SFTConfig("unused", fsdp="shard_grad_op offload", use_cpu=True, bf16=False)
    assert SFTConfig.adopt(theirs).sharding() == Sharding("shard_grad_op", offload=True)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"fsdp": "full_shrd"}, "The nearest is full_shard"),
        ({"fsdp": "full_shard no_shard"}, "Give one strategy"),
        ({"fsdp": True, "fsdp_config": {"cpu_ofload": True}}, "The nearest is cpu_offload"),
        ({"fsdp": True, "fsdp_config": {"cpu_offload": "perhaps"}}, "must be true or false"),
        ({"fsdp": True, "fsdp_config": {"xla": True}}, "XLA"),
        ({"fsdp": True, "fsdp_config": "absent.json"}, "fsdp_config cannot be read.*absent.json"),
        ({"pipeline_parallel_config": "use_dualpipe"}, "The nearest is use_dualpipev"),
        ({"pipeline_parallel_config": "use_dualpipev", "pipeline_schedule": "zbv"}, "Give one"),
        ({"pipeline_schedule": "zigzag"}, "pipeline_schedule must be"),
        ({"virtual_pp_degree": 0}, "virtual_pp_degree must be at least 1"),
        ({"ddp_timeout": 0}, "ddp_timeout must be"),
    ],
)
def test_a_mistake_is_named(options, words):
    with pytest.raises(BurnishError, match=words):
        SFTConfig(**options)


def test_a_pipelines_options_have_no_effect_without_one():
    config = SFTConfig(virtual_pp_degree=2, pipeline_parallel_config="enable_timer,enable_dynamic_shape")
    assert config.without_effect() == ["enable_dynamic_shape", "virtual_pp_degree", "enable_timer"]


def test_hybrid_shard_shards_within_a_machine():
    layout = Layout.of(SFTConfig(fsdp="hybrid_shard", pipeline_parallel_degree=2), Launch(0, 16, 0, 4))
    assert (layout.pipeline, layout.copies, layout.shards) == (2, 2, 4)


def test_a_layouts_groups_vary_one_coordinate_each():
    for pipeline, copies, shards in itertools.product(range(1, 5), repeat=3):
        places = list(itertools.product(range(pipeline), range(copies), range(shards)))
        groups = Layout(pipeline, copies, shards, {}).groups()
        for role, axes in {"pipeline": [0], "replicate": [1], "shard": [2], "data_parallel": [1, 2]}.items():
            assert sorted(rank for members in groups[role] for rank in members) == list(range(len(places)))
            kept = [
                {tuple(places[rank][axis] for axis in {0, 1, 2} - {*axes}) for rank in members}
                for members in groups[role]
            ]
            assert all(len(each) == 1 for each in kept)
            assert len(set().union(*kept)) == len(kept)
        assert [list(ends) for ends in groups["embedding"]] == [
            sorted({way[0], way[-1]}) for way in groups["pipeline"]
        ]


def test_reward_slices_cover_a_batch_and_split_no_group():
    draw = random.Random(0)
    for _ in range(200):
        rows = [row for row in range(draw.randint(0, 9)) for _ in range(draw.randint(1, 4))]
        size = draw.randint(1, 6)
        shares = [rows[local_slice(rows, Launch(rank, size))] for rank in range(size)]
        assert [row for share in shares for row in share] == rows
        counts = [len(set(share)) for share in shares]
        assert sum(counts) == len(set(rows))
        assert max(counts) - min(counts) <= 1


def schedule(capsys, *words):
    assert main(["schedule", *words]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("name, time", [*zip(SCHEDULES, (33, 33, 28.5, 27, 25.5, 25.5), strict=True)])
def test_the_schedule_commands_json_follows_from_its_actions(name, time, capsys):
    sizes = ("--pipeline_parallel_degree", "4", "--micro_batches", "8")
    step = json.loads(schedule(capsys, "--pipeline_schedule", name, *sizes, "--json"))
    actions = [action for rank in step["actions"] for action in rank]
    assert step["step_time"] == max(action["end"] for action in actions) == time
    assert sum(action["end"] - action["start"] for action in actions) == 4 * 8 * 3
    assert step["idle_share"] == pytest.approx(1 - 24 / time)


def test_the_schedule_command_draws_and_compares(capsys, tmp_path):
    lines = schedule(capsys, "--pipeline_parallel_degree=2", "--micro_batches=2").splitlines()
    assert lines[1].split() == ["rank", "0", "F0", "F1", "........B0", "....B1"]
    assert [line.split()[0] for line in lines[-6:]] == list(SCHEDULES)
    schedule(capsys, "--pipeline_schedule=zbv", f"--svg={tmp_path}/zbv.svg")
    assert len(ElementTree.parse(tmp_path / "zbv.svg").findall("*/{*}title")) == 8 * 8 * 3


def test_auto_takes_the_fastest_that_fits(capsys):
    def chosen(*words):
        return json.loads(schedule(capsys, "--pipeline_schedule=auto", "--json", *words))

    assert chosen()["step_time"] == 25.5
    assert chosen("--transfer_cost=4")["schedule"] == "gpipe"
    assert chosen("--transfer_cost=4", "--most_activations=4")["peak_activations"] == 4
    assert chosen("--most_activations=3")["peak_activations"] <= 4


@pytest.mark.parametrize(
    "words, said",
    [
        (["--micro_batches=1000000"], "at most 100,000"),
        (["--micro_batches=0"], "micro_batches"),
        (["--forward_cost=-1"], "forward_cost"),
        (["--layers=3"], "needs 4 layers"),
        (["--svg=."], "it is a folder"),
    ],
)
def test_the_schedule_command_refuses(words, said, capsys):
    assert main(["schedule", *words]) == 2
    assert said in capsys.readouterr().err


def test_a_restart_takes_only_its_own_launchs_checkpoints(model_folder, tmp_path, monkeypatch):
    def train(pid, **options):
        monkeypatch.setattr(
            "burnish.runs.folder.os", types.SimpleNamespace(**vars(os) | {"getpid": lambda: pid})
        )
        run = runs.trainer("SFT", model_folder(), tmp_path, options)
        steps = []
        run.add_callback(runs.at("step_end", 1, lambda: steps.append(1)))
        run.train()
        return "from the start" if steps else "resumed"

    train(1, save_strategy="steps", max_steps=3)
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    assert train(2) == train(3, save_strategy="steps") == "from the start"
    assert train(4, overwrite_output_dir=False) == "resumed"
    assert train(4) == "from the start"
    with pytest.raises(BurnishError, match="trained more than once"):
        train(5)
