"""How a run reads in a log file, on a terminal and in a real notebook kernel."""

import contextlib
import io
import json
import random
import re
import subprocess
import sys
import threading

import clicks
import pytest
import runs
from jupyter_client import KernelManager

from burnish import CTRConfig, CTRTrainer, data
from burnish.logs import progress
from burnish.logs.display import Display
from burnish.logs.lines import Trend, log_lines

ROWS = [
    {"prompt": "Two\nlines", "completion": text, "mine": 0.5, "advantage": 0.25, "segments": []}
    for text in ("<b>one</b>\ntwo", "[red]\x1b[2J")
]
CELL = f"""
from burnish.logs.display import Display
display = Display(wants_bar=True)
with display.training():
    for step in range(1, 1001):
        display.step(step, 1000, {{"loss": 1 / step}})
        if step % 500 == 0:
            display.log({{"step": step, "loss": 1 / step}}, 1000)
    display.completions(1000, {ROWS!r})
"""


def test_a_log_file_gets_short_whole_lines(model_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    options = {"eval_strategy": "steps", "eval_steps": 2}
    run = runs.trained("GRPO", model_folder(), tmp_path, options, eval_dataset={"held": runs.PROMPTS})
    run.log({"mine": 2.0})
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("step")]
    names = [re.findall(r"  ([a-z_]+) ", line) for line in lines]
    assert [each[:2] for each in names] == [
        *[["reward", "length"]] * 2,
        ["eval_held_reward", "length"],
        ["train_loss", "took"],
        ["mine"],
    ]
    first, second = (entry["reward"] for entry in run.state.log_history[:2])
    assert lines[1].startswith(f"step 2/2  reward {second:.4g} ({second - first:+g})  0:00:00 left")


def test_a_step_line_fits_80_columns_and_leads_with_the_reward_or_loss():
    draw = random.Random(0)
    names = ["reward", "kl", "grad_norm", "learning_rate", "tokens_per_second", "completions/mean_length"]
    names += ["tools/turns", "mean_token_accuracy", "rewards/accuracies", "unknown"]
    odd = [0.0, float("nan"), float("inf"), 999.7, 1e300]
    for _ in range(500):
        entry = {
            name: draw.choice([*odd, *[draw.uniform(-1, 1) * 10 ** draw.randint(-9, 9)] * 9])
            for name in ["loss", *draw.sample(names, draw.randrange(len(names)))]
        }
        steps = 10 ** draw.randrange(7)
        [line] = log_lines(entry | {"step": steps}, steps, " (-1.2e-05)", "12 days, 3:04:05 left")
        lead = "reward" if "reward" in entry else "loss"
        assert line.startswith(f"step {steps}/{steps}  {lead} {entry[lead]:.4g} (-1.2e-05)  12 days")
        assert len(line) <= 80


def test_a_scripts_own_log_is_shown_whole():
    entry = {f"a_metric_of_mine_{number}": number for number in range(9)}
    lines = log_lines(entry | {"step": 3}, 4)
    assert max(map(len, lines)) <= 80
    assert "".join(lines).split("  ") == ["step 3/4", *(f"{name} {value}" for name, value in entry.items())]


def test_the_trend_compares_the_latest_steps_with_those_before():
    trend, shown = Trend(), []
    for value in [5.0, float("nan"), 4.0, *[3.0] * 10, *[3.25] * 10]:
        trend.add({"loss": value})
        shown.append(str(trend))
    assert shown[:3] + shown[-1:] == ["", "", " (-1)", " (+0.25)"]


def test_a_step_that_reuses_a_rollout_keeps_the_reward_and_its_trend(capsys):
    display = Display(wants_bar=False)
    display.begin(0)
    for step, reward in enumerate([{}, {"reward": 0.25}, {}, {"reward": 0.75}, {}], 1):
        display.step(step, 5, {"loss": 9.0} | reward)
    display.log({"step": 5, "loss": 9.0}, 5)
    assert "step 5/5  reward 0.75 (+0.5)" in capsys.readouterr().err


@pytest.fixture
def at_once(monkeypatch):
    """Every task is shown, as if it were slow."""
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    for name in ("QUIET_SECONDS", "_SUMMARY_SECONDS", "_FIRST_LINE_SECONDS", "_LINE_SECONDS"):
        monkeypatch.setattr(progress, name, 0.0)


def finished_tasks(capsys):
    """The last line of each task, without its time or the path of what it loaded."""
    shown = re.findall(r"^([A-Z].*)  took 0:\d\d:\d\d$", capsys.readouterr().err, re.MULTILINE)
    return [re.sub("Loading .*", "Loading", each) for each in shown]


def test_a_click_models_long_work_is_shown(at_once, tmp_path, capsys):
    args = CTRConfig(output_dir=str(tmp_path), use_cpu=True, per_device_train_batch_size=50, **clicks.COLUMNS)
    run = CTRTrainer(None, args, clicks.rows(100), clicks.rows(30))
    run.train()
    run.evaluate()
    CTRTrainer(tmp_path, CTRConfig(use_cpu=True)).predict(clicks.rows(7))
    assert finished_tasks(capsys) == [
        "Opening the data",
        "Reading the data  100 rows",
        "Saving checkpoint-2",
        "Evaluating  30 rows",
        "Opening the data",
        "Loading",
        "Predicting  7 rows",
    ]


def test_each_kind_of_long_work_is_shown(at_once, model_folder, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, runs.PAIRS)))
    rows = data.load_dataset(str(tmp_path / "rows.jsonl"))
    options = {"precompute_ref_log_probs": True, "eval_strategy": "epoch", "save_strategy": "epoch"}
    run = runs.trained(
        "DPO", model_folder(), tmp_path / "run", options, train_dataset=rows, eval_dataset=runs.PAIRS[:3]
    )
    run.save_model()
    assert finished_tasks(capsys) == [
        "Reading rows.jsonl  8 rows",
        "Tokenising  8 rows",
        "Tokenising  3 rows",
        "Loading",
        "Reference log-probabilities  3 rows",
        "Reference log-probabilities  8 rows",
        "Evaluating  3 rows",
        "Saving checkpoint-2",
        "Saving the model",
    ]


@pytest.mark.parametrize("terminal", [False, True])
def test_a_task_is_shown_while_its_work_blocks(terminal, at_once, monkeypatch):
    class Screen(io.StringIO):
        def write(self, text):
            if re.search(r"Working \\x1b  250/1,000 rows  0:\d\d:\d\d left", text):
                seen.set()
            return super().write(text)

    for name, value in {"TTY_COMPATIBLE": str(int(terminal)), "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    seen, screen = threading.Event(), Screen()
    with contextlib.redirect_stderr(screen):
        with progress.task("Working \x1b", 1000) as task:
            task.done = 250
            assert seen.wait(60)
        assert sys.stderr is screen
    assert ("\x1b[" in screen.getvalue()) == terminal


def test_quick_work_prints_nothing(capsys):
    with progress.task("Working", 10):
        pass
    assert capsys.readouterr() == ("", "")


def test_a_download_counts_megabytes(at_once, capsys):
    with progress.downloading("model.safetensors") as bar_class, bar_class(total=9e6, name="any") as bar:
        bar.update(9e6)
    assert "Downloading model.safetensors  9 MB  took" in capsys.readouterr().err


def test_a_log_file_gets_a_line_when_logs_are_far_apart(model_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr("burnish.logs.display._SILENT_SECONDS", -1.0)
    runs.trained("SFT", model_folder(), tmp_path, {"max_steps": 3, "logging_steps": 2})
    assert re.findall(r"step (\d)/3  loss", capsys.readouterr().err) == ["1", "2", "3"]
    assert [entry["step"] for entry in runs.read_lines(tmp_path / "metrics.jsonl")] == [2, 3, 3]


def test_a_command_speaks_before_it_imports_torch():
    code = "import sys; from burnish.cli import main; "
    code += "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'torch' and sys.exit(7)); "
    code += "main(['sft', '--model_name_or_path', 'mine', '--dataset_name', 'https://me:secret@host/rows'])"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (7, "Starting sft with mine on https://<hidden>@host/rows\n")


def test_a_log_file_gets_a_line_for_each_completion(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    Display(wants_bar=True).completions(7, ROWS)
    assert capsys.readouterr().err.splitlines() == [
        r"step 7  prompt 'Two\nlines'",
        r"  mine 0.5  advantage 0.25  completion '<b>one</b>\ntwo'",
        r"  mine 0.5  advantage 0.25  completion '[red]\x1b[2J'",
    ]


def test_a_terminal_gets_a_table_that_fits_it(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    Display(wants_bar=True).completions(7, [row | {f"reward_{n}": 1.0 for n in range(9)} for row in ROWS])
    shown = re.sub(r"\x1b\[\d+m", "", capsys.readouterr().err)
    assert all(part in shown for part in ("<b>one</b>", r"[red]\x1b[2J", "reward_8 1"))
    assert "\x1b" not in shown and max(map(len, shown.splitlines())) <= 80


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "k.json"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_notebook_gets_one_bar_that_is_redrawn(kernel):
    messages = []
    assert (
        kernel.execute_interactive(CELL, output_hook=messages.append, timeout=60)["content"]["status"] == "ok"
    )
    streams, outputs, updates = (
        [each["content"] for each in messages if each["msg_type"] == kind]
        for kind in ("stream", "display_data", "update_display_data")
    )
    assert {each["name"] for each in streams} == {"stdout"}
    lines = "".join(each["text"] for each in streams).splitlines()
    assert [line.partition(" (")[0] for line in lines] == [
        "step 500/1000  loss 0.002",
        "step 1000/1000  loss 0.001",
    ]
    bar, table = outputs
    assert {each["transient"]["display_id"] for each in updates} == {bar["transient"]["display_id"]}
    assert '<progress value="1000" max="1000">' in updates[-1]["data"]["text/html"]
    assert "&lt;b&gt;one&lt;/b&gt;" in table["data"]["text/html"]
