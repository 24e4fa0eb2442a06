"""The device kit's runner, and the test suites' device options."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.cuda_runtime import take_counts
from tools.device_kit import run as kit

ROOT = Path(__file__).parents[2]


def run_stage(folder, seconds, **programs):
    stage = kit.Stage("stage", seconds, lambda _: {name: ["-c", text] for name, text in programs.items()})
    has_passed = kit.run_stage(stage, folder, dict(os.environ, PYTHONUNBUFFERED="1"))
    results = json.loads((folder / "summary.json").read_text())["stage"]
    return has_passed, {name: result["status"] for name, result in results.items()}


def test_each_stage_ends_within_10_minutes_and_all_within_25():
    limits = [stage.seconds + kit.GRACE_SECONDS for stage in kit.STAGES]
    assert max(limits) + kit.PROBE_SECONDS < 10 * 60
    assert sum(limits) + kit.PROBE_SECONDS < 25 * 60


def test_a_crash_does_not_stop_a_stage_and_results_are_written_as_it_goes(tmp_path):
    reads_results = f"print(open({str(tmp_path / 'summary.json')!r}).read().count('failed'), end='')"
    found = run_stage(tmp_path, 120, first="import os; print('before'); os.abort()", second=reads_results)
    assert found == (False, {"first": "failed", "second": "passed"})
    assert (tmp_path / "stage.log").read_text() == "[first] before\n[second] 1\n"


def test_a_stage_is_stopped_at_its_limit_with_the_processes_that_it_started(tmp_path, monkeypatch):
    monkeypatch.setattr(kit, "GRACE_SECONDS", 0.5)
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    hangs = "import os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
    hangs += f"pipe = open({str(tmp_path / 'pipe')!r}, 'w'); os.fork(); time.sleep(600)"
    assert run_stage(tmp_path, 2, hangs=hangs, later="") == (
        False,
        {"hangs": "timed out", "later": "not run"},
    )
    # The pipe ends only once both processes have.
    os.set_blocking(reader, True)
    assert os.read(reader, 1) == b""


def test_pytest_runs_marked_tests_on_the_device_and_counts_the_others(cuda, tmp_path):
    (tmp_path / "test_lacking.py").write_text("import no_such_package\n")
    (tmp_path / "test_some.py").write_text(
        "import devices, pytest\n"
        "@pytest.mark.every_device\n"
        "def test_marked(): assert devices.current() == 'cuda'\n"
        "def test_unmarked(): assert False\n"
    )
    command = [sys.executable, "-m", "tests.cuda_runtime", "--no-values", sys.executable, "-m", "pytest"]
    command += ["-p", "conftest", "-rs", "--device=cuda", "--skip-missing-packages", str(tmp_path)]
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment["PYTHONPATH"] = str(Path(__file__).parent)
    printed = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True).stdout
    assert "1 passed, 2 skipped" in printed
    assert "it needs the package no_such_package" in printed and "not marked every_device" in printed


def run_googletest(*flags):
    library = ctypes.CDLL(str(ROOT / "build/tests/cpp/device/libburnish_device_tests.so"))
    words = [word.encode() for word in ("device_tests", *flags)]
    return library.main(len(words), (ctypes.c_char_p * (len(words) + 1))(*words)), take_counts()


def test_googletest_runs_its_tests_on_the_device(cuda, tmp_path):
    chosen = ["*Tokenwise*fused", "CudaGraphs.*", "*PaddlesAdagrad*", "*EndsAtTheFirstStopToken*/qwen2"]
    report = tmp_path / "report.json"
    flags = ["--device=cuda", f"--gtest_filter={':'.join(chosen)}", f"--gtest_output=json:{report}"]
    status, counts = cuda.run(run_googletest, *flags)
    results = [
        test["result"]
        for suite in json.loads(report.read_text())["testsuites"]
        for test in suite["testsuite"]
    ]
    assert (status, results.count("SKIPPED")) == (0, 1)
    assert len(results) >= 10 and counts.graph_launches > 0
