"""`burnish report`: what it reads of a run, and the page as headless Chromium shows it."""

import json
import random
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import runs
from playwright.sync_api import sync_playwright

from burnish.cli import main
from burnish.report import completions, write_report
from burnish.report.completions import EvenSample, read_sample
from burnish.report.runs import Run

HOSTILE = [
    "</script><script>window.broken = true</script>",
    '<img src=x onerror="window.broken = true"><!--<script>',
    "{{ 7 * 7 }} ${window.broken = true} &lt; \\u003c",
    "  spaces\tand\r\nlines\u2028\x00\x1b[2J \u202eright to left 你好 🙂",
    "",
]
HEADLINES = ["reward", "loss", "kl", "entropy", "completions/mean_length", "grad_norm"]


def length(completion_ids, **_):
    return [None if ids[0] % 5 == 0 else sum(ids) / 1000 for ids in completion_ids]


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    """The folders of two GRPO runs of three steps, each of two groups."""
    root = tmp_path_factory.mktemp("runs")
    options = {"max_steps": 3, "per_device_train_batch_size": 8, "beta": 0.1, "log_completions": True}
    options |= {"reward_weights": [2, -1], "eval_strategy": "steps", "eval_steps": 2}
    arguments = {"reward_funcs": [runs.even, length], "eval_dataset": runs.PROMPTS[:2]}
    for name, rate in {"fast": 1e-2, "slow": 1e-4}.items():
        runs.trained("GRPO", model_folder(), root / name, options | {"learning_rate": rate}, **arguments)
    return root / "fast", root / "slow"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if program is None:
        pytest.skip("needs Chromium: apt-get install chromium-headless-shell")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some runs, alone in a folder. It must ask for nothing else, and raise no error."""
    page, faults, requests = browser.new_page(offline=True), [], set()
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: requests.add(request.url))
    path = tmp_path / "alone" / "report.html"

    def show(*folders):
        page.goto(write_report(folders, path).as_uri())
        return page

    yield show
    page.close()
    assert (faults, requests) == ([], {path.as_uri()})


def write_run(folder, metrics, logged=(), options=None):
    folder.mkdir(parents=True)
    for name, rows in {"metrics.jsonl": metrics, "completions.jsonl": logged}.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    if options is not None:
        (folder / "run.json").write_text(json.dumps({"trainer": "grpo", "options": options}))
    return folder


def charts(page, section):
    """The traces of each chart, as Plotly holds them."""
    return page.locator(f"{section} .plot").evaluate_all("plots => plots.map(plot => plot.data)")


def unfold(page, title):
    page.get_by_text(title).click()
    page.locator("details", has_text=title).locator(".main-svg").first.wait_for()


def rows_of(page, table):
    return page.locator(f"{table} tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )


def texts(where, selector):
    # As JSON, which carries any character whole.
    return json.loads(
        where.locator(selector).evaluate_all("all => JSON.stringify(all.map(e => e.textContent))")
    )


def steps_of(folder):
    return [entry for entry in runs.read_lines(folder / "metrics.jsonl") if "loss" in entry]


def test_runs_are_overlaid_with_the_options_that_differ(show, trained):
    page = show(*trained)
    for metric, traces in zip(HEADLINES, charts(page, "#leading") + charts(page, "#headlines"), strict=True):
        lines = {trace["name"]: trace for trace in traces}
        for folder in trained:
            assert lines[folder.name]["x"] == [1, 2, 3]
            assert lines[folder.name]["y"] == pytest.approx([each[metric] for each in steps_of(folder)], 1e-5)
    assert {trace["name"]: trace["x"] for trace in charts(page, "#leading")[0]}["slow, evaluation"] == [
        2,
        3,
    ]
    assert page.locator("#leading path.js-line").count() == 4
    assert rows_of(page, "#options > .table") == [
        ["Option", "fast", "slow"],
        ["learning_rate", "0.01", "0.0001"],
    ]
    assert [" 3 steps · finished in" in facts for facts in texts(page, ".run .note")] == [True, True]

    page.get_by_text("Every other metric").click()
    page.locator("#others figcaption", has_text="rewards/length/mean").wait_for()
    page.locator("#smoothing").fill("0.5")
    first, second, _ = (each["reward"] for each in steps_of(trained[0]))
    assert charts(page, "#leading")[0][1]["y"][1] == pytest.approx((first / 2 + second) / 1.5, 1e-5)


@pytest.mark.parametrize("width", [360, 1400])
def test_results_come_first_and_nothing_is_wider_than_the_screen(width, show, trained):
    page = show(*trained)
    page.set_viewport_size({"width": width, "height": 800})
    page.reload()
    order = ("runs", "training", "evaluation", "completions", "curves", "options", "internals")
    tops = [page.locator(f"#{name}").bounding_box()["y"] for name in order]
    assert tops == sorted(tops) and page.locator("#leading").bounding_box()["y"] < 400
    assert page.locator("details[open]").count() == 0
    for title in ("Every other metric", "Time and memory"):
        unfold(page, title)
    page.get_by_text("Every option").click()
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_evaluations_give_their_first_best_and_last_for_any_trainer(show, tmp_path):
    metrics = [{"step": 1, "loss": 4, "rewards/chosen": 1}]
    for step, loss in enumerate([3, None, 1, 2]):
        metrics += [{"step": step, "eval_a_b_loss": loss, "eval_a_b_accuracy": loss, "eval_a_b_runtime": 1}]
    page = show(write_run(tmp_path / "run", metrics))
    assert rows_of(page, "#evaluation")[1:] == [
        ["Loss on a_b", "3 step\xa00", "1 step\xa02", "2 step\xa03"],
        ["Accuracy on a_b", "3 step\xa00", "3 step\xa00", "2 step\xa03"],
    ]
    assert [trace["name"] for trace in charts(page, "#leading")[0]] == ["run", "run, evaluation on a_b"]


def test_a_click_model_leads_with_its_loss_and_auc(show, tmp_path):
    metrics = [{"step": 1, "loss": 0.7, "table_rows": 9}, {"step": 1, "eval_auc": 0.75, "eval_logloss": 0.5}]
    folder = write_run(tmp_path / "run", metrics)
    shutil.copytree(Path(__file__).parent / "fixtures/ctr-2/checkpoint-2", folder / "checkpoint-2")
    page = show(folder)
    assert texts(page, "#leading figcaption") == ["Loss", "AUC"]
    assert [row[0] for row in rows_of(page, "#evaluation")[1:]] == ["AUC", "Log loss"]
    assert texts(page, ".run .note")[0].startswith("ctr · ") and not page.locator("#completions").is_visible()


def test_an_episode_is_whole_and_its_inserted_text_is_marked(show, tmp_path, trained):
    parts = [("add(1, 2)", True), (HOSTILE[1], False), ("It is 3.", True), ("", False)]
    segments = [{"text": text, "sampled": sampled} for text, sampled in parts]
    logged = [
        {"step": 1, "prompt": "1 + 2", "completion": "Plain.", "segments": each}
        for each in (segments, None, [7])
    ]
    page = show(write_run(tmp_path / "run", [{"step": 1, "reward": 1, "tools/turns": 2}], logged))
    early = page.locator(".pane").first
    assert texts(early, ".words") == ["".join(text for text, _ in parts), "Plain.", "Plain."]
    assert texts(early, ".inserted") == [HOSTILE[1]] and "segments" not in early.inner_text()
    assert page.locator("#legend").is_visible() and "Turns per episode" in page.inner_text("#headlines")
    page.locator("#search").fill("onerror")
    assert len(texts(early, ".words")) == 1
    assert not show(trained[0]).locator("#legend").is_visible()


def test_a_steps_phases_add_up_to_its_time(show, trained):
    page = show(trained[0])
    assert not charts(page, "#costs")
    unfold(page, "Time and memory")
    time, memory, plan = charts(page, "#costs")
    steps = steps_of(trained[0])
    assert [sum(each) for each in zip(*(trace["y"] for trace in time), strict=True)] == pytest.approx(
        [each["step_time"] for each in steps], 1e-4
    )
    held = {trace["name"]: trace["y"] for trace in memory}
    assert held["generate"] == pytest.approx([each["memory/generate"] for each in steps], 1e-5)
    planned = dict(zip(plan[0]["y"], plan[0]["x"], strict=True))
    assert planned["optimizer"] == 2 * planned["gradients"] > 0


def test_completions_are_browsed_by_step_group_and_reward(show, trained):
    def logged(step, folder=trained[0]):
        rows = runs.read_lines(folder / "completions.jsonl")
        return [row for row in rows if (row["step"], row["split"]) == (step, "train")]

    def completions_of(rows):
        return [row["completion"] for row in rows]

    def reward(row):
        return 2 * row["even"] - (row["length"] or 0)

    page = show(*trained)
    early, late = page.locator(".pane").all()
    assert (texts(early, ".words"), texts(late, ".words")) == (
        completions_of(logged(1)),
        completions_of(logged(3)),
    )
    assert f"mean reward is {steps_of(trained[0])[0]['reward']:.4g}." in early.text_content()

    late.locator("[name=run]").select_option("slow")
    late.locator("[name=step]").select_option("2")
    late.locator("[name=group]").select_option("2")
    group = logged(2, trained[1])[4:]
    assert (texts(late, ".prompt"), texts(late, ".words")) == ([group[0]["prompt"]], completions_of(group))

    page.locator("#order").select_option("highest reward first")
    assert texts(late, ".words") == completions_of(sorted(group, key=reward, reverse=True))
    page.locator("#lowest").fill("0")
    kept = [row for row in logged(1) if reward(row) >= 0]
    assert 0 < len(kept) < 8 and sorted(texts(early, ".words")) == sorted(completions_of(kept))
    page.locator("#search").fill("no such words")
    assert not texts(early, ".words") and "0 of 8 completions" in early.text_content()


def test_whatever_a_run_holds_is_shown_as_text(show, tmp_path):
    tag, lone_surrogate = HOSTILE[1], "\ud83d"
    metrics = [{"step": 1, "reward": 1, "step_time": 2, f"time/{tag}": 1, tag: 1, "__proto__": 1}]
    written = [*HOSTILE, lone_surrogate]
    logged = [{"step": 1, "prompt": HOSTILE[0], "completion": text, tag: [float("nan")]} for text in written]
    folders = [write_run(tmp_path / f"{tag}{at}", metrics, logged, {tag: f"{tag}{at}"}) for at in range(2)]
    page = show(*folders)
    page.get_by_text("Every other metric").click()
    page.locator("#others figcaption", has_text="onerror").wait_for()
    assert texts(page, ".words") == written * 2
    assert texts(page, ".prompt") == [HOSTILE[0]] * 2
    assert rows_of(page, "#options > .table")[1] == [tag, f"{tag}0", f"{tag}1"]
    unfold(page, "Time and memory")
    assert f"{tag} 50%" in texts(page, ".legendtext")
    assert page.evaluate("[window.broken, document.images.length]") == [None, 0]


def test_a_run_is_reported_while_it_trains(show, model_folder, tmp_path):
    def look():
        # The run may be half way through a line.
        copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
        with (copy / "metrics.jsonl").open("a") as file:
            file.write('{"step": 3, "loss": 0.')
        page = show(copy)
        seen.extend([*texts(page, ".run .note"), charts(page, "#leading")[0][0]["x"]])
        seen.append(page.locator("#completions").is_visible())

    seen = []
    runs.trained(
        "SFT", model_folder(), tmp_path / "run", {"max_steps": 4}, callbacks=[runs.at("step_begin", 2, look)]
    )
    assert seen == [f"sft · {model_folder()} · 2 steps · not finished", [1, 2], False]


def test_runs_with_little_to_show_say_so(show, tmp_path):
    page = show(write_run(tmp_path / "begun", []))
    assert all(words in page.inner_text("body") for words in ("No step has been logged", "has no record"))
    metrics = [{"step": step, "reward": None if step == 2 else 1, "step_time": 1} for step in range(1, 400)]
    page = show(write_run(tmp_path / "a/run", metrics), write_run(tmp_path / "b/run", []))
    assert texts(page, ".run h3") == ["a/run", "b/run"]
    assert charts(page, "#leading")[0][0]["y"][:3] == [1, None, 1]
    assert "Set log_completions" in page.inner_text("#completions")


def test_the_command_writes_into_the_first_folder(trained, capsys):
    assert main(["report", *map(str, trained)]) == 0
    assert capsys.readouterr().out == f"Wrote {trained[0] / 'report.html'}\n"
    assert [(folder / "report.html").exists() for folder in trained] == [True, False]


def test_a_checkpoint_gives_the_options_of_a_run_with_no_record(model_folder, tmp_path):
    runs.trained("SFT", model_folder(), tmp_path, {"save_strategy": "steps"}, peft_config=runs.LORA)
    recorded = Run.read(tmp_path).options
    (tmp_path / "run.json").unlink()
    assert Run.read(tmp_path).options == recorded
    assert (recorded["lora_r"], recorded["learning_rate"]) == (4, 1e-2)


def test_files_that_an_editor_saved_read_the_same(trained, tmp_path):
    for name in ("metrics.jsonl", "completions.jsonl", "run.json"):
        text = (trained[0] / name).read_text()
        (tmp_path / name).write_text(text.replace("\n", "\n\n"), encoding="utf-8-sig", newline="\r\n")
    run = Run.read(trained[0])
    assert (Run.read(tmp_path), read_sample(tmp_path, run)) == (run, read_sample(trained[0], run))


def test_a_large_log_is_sampled_in_whole_groups_and_the_page_says_so(show, tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "MAX_CHARACTERS", 500)
    logged = [
        {"step": step, "prompt": "same", "completion": "x" * 100} for step in range(1, 201) for _ in range(6)
    ]
    page = show(write_run(tmp_path / "run", [], logged, {"num_generations": 2}))
    late = page.locator(".pane").last
    assert late.locator("[name=step]").input_value() == "200"
    assert (late.locator(".group").count(), late.locator(".words").count()) == (2, 4)
    assert "2 of this step's 3 groups. The page holds 51 of the 200 logged steps." in late.text_content()


def test_even_sampling_keeps_both_ends_and_even_steps_within_its_limit():
    draw = random.Random(0)
    for _ in range(300):
        most, count = draw.randrange(3, 40), draw.randrange(1, 500)
        spaced = EvenSample(most)
        for item in range(count):
            spaced.add(item)
        kept = spaced.items()
        assert (kept[0], kept[-1]) == (0, count - 1)
        assert min(count, most // 2) <= len(set(kept)) == len(kept) <= most
        assert len({later - earlier for earlier, later in pairwise(kept[:-1])}) <= 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: RUN"),
        (["absent"], "There is no folder absent"),
        (["."], "such as damaged"),
        (["good", "table"], "table/metrics.jsonl has no line that is a JSON object"),
        (["damaged"], "damaged/run.json is not a run's record"),
        (["good", "--output_file", "good/metrics.jsonl"], "it exists, and is not a report"),
        (["good", "--output_file", "table"], "table cannot be written (it is a folder)"),
        (["good", "--output_file", "good/metrics.jsonl/page.html"], "page.html cannot be written"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "good", [{"step": 1, "loss": 1.0}])
    (write_run(tmp_path / "table", []) / "metrics.jsonl").write_text("step,loss\n1,0.5\n")
    (write_run(tmp_path / "damaged", []) / "run.json").write_text("[1")
    assert main(["report", *words]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.html"))
