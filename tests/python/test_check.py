"""`burnish check`: its processes and report, and its stages on the CPU and on the stand-in CUDA runtime."""

import json
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from tests.cuda_runtime import Gpu, take_counts
from tests.cuda_runtime.counts import by_short_name
from tests.cuda_runtime.server import Failed

from burnish.check import runner
from burnish.check.runner import Stage
from burnish.check.worker import Job, Result
from burnish.cli import main

ROOT = Path(__file__).parents[2]
STAGES = {stage.name: stage for stage in (runner.ENVIRONMENT, *runner.STAGES)}


@pytest.fixture
def run_faulty(monkeypatch, tmp_path):
    """Runs a function of faulty_stage.py as a stage, and returns the exit status and the report's text."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    monkeypatch.setattr(runner, "ENVIRONMENT", Stage("environment", "faulty_stage:environment"))

    def run(function, ranks=1, timeout=120):
        stages, path = [Stage("faulty", f"faulty_stage:{function}", ranks)], tmp_path / "report.json"
        return runner.run_check(stages, path, use_cpu=True, timeout=timeout), path.read_text()

    return run


def rows_of(text):
    return {row["name"]: row for row in json.loads(text)["results"] if row["stage"] == "faulty"}


def test_no_failure_hides_a_later_check_or_leaks_a_secret(run_faulty, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(runner, "_OUTPUT_CHARACTERS", 10**6)
    status, text = run_faulty("checks")
    rows = rows_of(text)
    assert status == 1
    assert [row["status"] for row in rows.values()] == ["failed"] * 4 + ["passed"]
    assert capsys.readouterr().out.count("FAILED") == 4
    assert rows["not a number"]["error"] == "nan"
    assert rows["raises"]["note"] == "RuntimeError: an illegal memory access"
    assert "Segmentation fault" in rows["crashes"]["note"]
    assert "faulty_stage.py" in rows["crashes"]["output"]
    assert "proxy.invalid" in text and "hunter2" not in text
    assert "'FILE': '~/file'" in text


def test_a_check_that_hangs_is_stopped_with_its_stack(run_faulty):
    rows = rows_of(run_faulty("hanging_checks", timeout=4)[1])
    assert rows["hangs"]["note"] == "it did not finish in 4 seconds"
    assert "faulty_stage.py" in rows["hangs"]["output"]
    assert rows["passes"]["status"] == "passed"


def test_a_rank_that_dies_ends_the_other(run_faulty):
    rows = rows_of(run_faulty("checks_on_two_ranks", ranks=2)[1])
    assert rows["rank 1 dies"]["note"] == "the process of rank 1 ended with: exit status 3"
    assert rows["passes"]["status"] == "passed"


def test_a_stage_that_cannot_start_fails_once(run_faulty):
    status, text = run_faulty("absent")
    assert (status, list(rows_of(text))) == (1, ["start"])


def test_the_command_checks_a_cpu_and_skips_what_needs_cuda(tmp_path, capsys):
    path = tmp_path / "report.json"
    assert main(["check", "--stages", "graphs", "distributed", "--output_file", str(path)]) == 0
    assert "Checking cpu, with the CPU kernels." in capsys.readouterr().out
    report = json.loads(path.read_text())
    assert (report["format_version"], report["finished"], report["skipped"]) == (1, True, 1)
    assert report["environment"]["torch"].startswith(torch.__version__)
    assert [row["status"] for row in report["results"] if row["name"].startswith("Gloo")] == ["passed"] * 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stages", "kernel"], "no stage 'kernel'. Choose from: kernels,"),
        (["--output_file", "OTHER"], "it exists, and is not a check's report"),
        (["--timeout", "0"], "timeout must be positive"),
        (["--output_file", "absent/report.json"], "absent/report.json cannot be written"),
    ],
)
def test_a_bad_option_is_named(flags, message, tmp_path, capsys):
    (other := tmp_path / "rows.json").write_text("[]")
    assert main(["check", *(flag.replace("OTHER", str(other)) for flag in flags)]) == 2
    assert message in capsys.readouterr().err


def run_checks(stage, folder, device, pattern=""):
    """Runs, in this process, the stage's checks whose names match."""
    results = []
    for check in pkgutil.resolve_name(STAGES[stage].function)(Job("", str(folder), device=device)):
        if re.search(pattern, check.name):
            found = check.run(check.name)
            results += [found] if isinstance(found, Result) else found
    return results


def run_checks_on_gpu(stage, folder, pattern=""):
    return run_checks(stage, folder, "cuda:0", pattern), take_counts()


def assert_all_passed(results):
    assert results
    assert [result for result in results if result.status != "passed"] == []


@pytest.mark.parametrize("stage", ["sparse", "decoding", "trainers", "learning"])
def test_a_stage_passes_on_the_cpu(stage, tmp_path):
    assert_all_passed(run_checks(stage, tmp_path, "cpu"))


def test_the_check_says_which_path_a_gpu_takes(cuda, tmp_path):
    (result,), _ = cuda.run(run_checks_on_gpu, "environment", tmp_path, "kernels")
    assert result.facts == {"path": "the CUDA kernels"}
    with pytest.raises(Failed, match="no CUDA kernels for this GPU"):
        cuda.run(run_checks_on_gpu, "environment", tmp_path, "kernels", gpu=Gpu(capability=70))


def kernel_names(folder):
    """The alternatives of the variant `Kernel`, each of which is one kernel's arguments."""
    text = (ROOT / "src/burnish" / folder / "cuda/kernels.h").read_text()
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"using Kernels?\w* =[^;]*;", text))))
    return (listed & set(re.findall(r"^struct (\w+)", text, re.MULTILINE))) - {"Bfloat16", "Half"}


def test_the_check_launches_every_kernel(cuda, tmp_path):
    _, dense = cuda.run(run_checks_on_gpu, "kernels", tmp_path, gpu=Gpu(has_values=False))
    results, sparse = cuda.run(run_checks_on_gpu, "sparse", tmp_path, "^sgd")
    assert_all_passed(results)
    # Only a sharded table launches Update, and the `distributed` stage has one.
    expected = kernel_names("ops") | (kernel_names("sparse") - {"Update"})
    launched = by_short_name(dense.kernels + sparse.kernels)
    assert {name.removeprefix("burnish ") for name in launched if name.startswith("burnish ")} == expected


@pytest.mark.parametrize(("stage", "pattern"), [("graphs", "float32"), ("memory", "SFT"), ("offload", "SFT")])
def test_a_stage_that_needs_cuda_passes_on_the_stand_in(stage, pattern, cuda, tmp_path):
    results, counts = cuda.run(run_checks_on_gpu, stage, tmp_path, pattern)
    assert_all_passed(results)
    assert (counts.graph_launches > 0) == (stage == "graphs")


def test_the_offload_stage_finds_a_missing_wait(cuda, tmp_path):
    gpu = Gpu(ignores_waits_of="other streams")
    (result,), _ = cuda.run(run_checks_on_gpu, "offload", tmp_path, "SFT with offload$", gpu=gpu)
    assert result.status == "failed"
