"""How a run reads in a log file, on a terminal and in a real notebook kernel."""

import re
import sys

import pytest
import runs
from jupyter_client import KernelManager

from burnish.logs.display import Display

ROWS = [
    {"prompt": "Two\nlines", "completion": text, "mine": 0.5, "advantage": 0.25}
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
    assert names == [
        *[["loss", "reward", "grad_norm", "learning_rate"]] * 2,
        ["eval_held_loss", "eval_held_reward", "eval_held_runtime"],
        ["train_loss", "train_runtime"],
        ["mine"],
    ]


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
    assert (
        "".join(each["text"] for each in streams) == "step 500/1000  loss 0.002\nstep 1000/1000  loss 0.001\n"
    )
    bar, table = outputs
    assert {each["transient"]["display_id"] for each in updates} == {bar["transient"]["display_id"]}
    assert '<progress value="1000" max="1000">' in updates[-1]["data"]["text/html"]
    assert "&lt;b&gt;one&lt;/b&gt;" in table["data"]["text/html"]
