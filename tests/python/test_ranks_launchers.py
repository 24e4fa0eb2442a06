"""The real launchers, each of which must give the single process's run."""

import json
import os
import shutil
import subprocess
import sys
import uuid

import launches
import multi_rank
import pytest
import runs
import traces

from burnish.cli import main

# Kills rank 1 in the third step, once.
REWARDS = """
import os, pathlib, signal

def varied(completion_ids, trainer_state, **_):
    trigger = pathlib.Path("kill")
    if os.environ.get("RANK") == "1" and trainer_state.global_step == 2 and trigger.exists():
        trigger.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return [sum(ids) % 11 / 10 for ids in completion_ids]
"""
SCRIPT = """
import sys
from burnish.cli import main
sys.exit(main())
"""


class Command:
    """A `burnish grpo` of four steps, in a folder of its own."""

    def __init__(self, model, folder):
        self.folder = folder
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, multi_rank.rows("GRPO"))))
        (folder / "rewards.py").write_text(REWARDS)
        (folder / "script.py").write_text(SCRIPT)
        options = traces.settings("GRPO", {"max_steps": 4, "save_strategy": "steps", "save_steps": 1})
        options |= {"model_name_or_path": model, "dataset_name": folder / "rows.jsonl"}
        self.options = options | {"reward_funcs": f"{folder}/rewards.py:varied", "ddp_timeout": 120}

    def words(self, name, replicas, **more):
        options = self.options | {
            "output_dir": self.folder / name,
            "per_device_train_batch_size": 8 // replicas,
        }
        return ["grpo", *(f"--{key}={value}" for key, value in (options | more).items())]

    def start(self, *words, **variables):
        shared = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.Popen(
            words,
            cwd=self.folder,
            env=os.environ | shared | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def finish(self, *processes):
        """Their output."""
        try:
            outputs = [process.communicate(timeout=300)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert not any(process.returncode for process in processes), "\n".join(outputs)
        return "".join(outputs)

    def logs(self, name):
        return runs.read_lines(self.folder / name / "metrics.jsonl")

    def assert_is_shared(self, name):
        found, expected = self.logs(name), self.logs("alone")
        traces.assert_same_logs(found, expected, unlike=("state_bytes",))
        assert found[-2]["state_bytes"] < 0.7 * expected[-2]["state_bytes"]
        assert (self.folder / name / "model.safetensors.index.json").is_file()


@pytest.fixture(scope="module")
def command(deep_folder, tmp_path_factory):
    command = Command(deep_folder("qwen2"), tmp_path_factory.mktemp("launchers"))
    assert main(command.words("alone", 1)) == 0
    return command


def needs(program, package):
    if shutil.which(program) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is missing: install {package}")


def test_torchrun_restarts_from_the_last_checkpoint(command, request):
    request.addfinalizer(lambda: (command.folder / "kill").unlink(missing_ok=True))
    (command.folder / "kill").touch()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    place = ["--master-addr=127.0.0.1", f"--master-port={launches.free_port()}"]
    output = command.finish(
        command.start(*torchrun, *place, "-m", "burnish", *command.words("torchrun", 2, fsdp=True))
    )
    assert not (command.folder / "kill").exists()
    assert output.count("checkpoint-2, after step 2") == output.count("Saved to") == 1
    command.assert_is_shared("torchrun")


def test_mpirun(command):
    needs("mpirun", "openmpi-bin")
    mpirun = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
        "-n",
        "2",
    ]
    words = command.words("mpirun", 1, pipeline_parallel_degree=2)
    command.finish(command.start(*mpirun, sys.executable, "-m", "burnish", *words))
    command.assert_is_shared("mpirun")


def test_accelerate_and_its_fsdp_options(command):
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2", "--use_fsdp"]
    place = ["--main_process_ip=127.0.0.1", f"--main_process_port={launches.free_port()}"]
    options = ["--fsdp_version=2", "--fsdp_reshard_after_forward=false", "script.py"]
    command.finish(command.start(*accelerate, *place, *options, *command.words("accelerate", 2)))
    command.assert_is_shared("accelerate")


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable and to nothing else."""
    needs("ip", "iproute2")
    names = [f"burnish-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    made = subprocess.run(["ip", "netns", "add", names[0]], capture_output=True, text=True)
    if made.returncode:
        pytest.skip(f"this user cannot make a network namespace: {made.stderr.strip()}")
    try:
        steps = [
            f"netns add {names[1]}",
            f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}",
        ]
        for index, name in enumerate(names, 1):
            steps += [f"-n {name} addr add 192.0.2.{index}/24 dev cable"]
            steps += [f"-n {name} link set {link} up" for link in ("lo", "cable")]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_two_hosts_with_sruns_variables(command, hosts):
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    slurm |= {"SLURM_LOCALID": "0", "MASTER_ADDR": "192.0.2.1", "GLOO_SOCKET_IFNAME": "cable"}
    program = [sys.executable, "-m", "burnish", *command.words("hosts", 2, fsdp="full_shard")]
    ranks = [
        command.start("ip", "netns", "exec", host, *program, SLURM_PROCID=str(rank), **slurm)
        for rank, host in enumerate(hosts)
    ]
    command.finish(*ranks)
    command.assert_is_shared("hosts")
