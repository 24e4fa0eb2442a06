"""The manual's commands and examples run, in a folder where the names that they use are tiny stand-ins."""

import contextlib
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import clicks
import pytest
import tiny
from tools import speed_picture

from burnish import GRPOConfig, GRPOTrainer
from burnish.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "lvwerra/gpt2-imdb")
QWEN = "Qwen/Qwen2.5-0.5B-Instruct"
PAIRS = "instruction-data-with-preference.json"
# These build or install, which is how the tests came to run. test_install.py uses the CMake package.
SETTING_UP = ("make", "pip", ".venv/bin/cmake")

SMALL = "--max_steps 1 --overwrite_output_dir"
SHORT = f"{SMALL} --max_completion_length 3 --per_device_train_batch_size 40"
FLAGS = {"sft": SMALL, "ctr": SMALL, "grpo": SHORT, "ppo": SHORT, "eval": "--max_completion_length 3"}
# What a command that ends in `...` leaves out.
ELIDED = {
    "sft": f"--model_name_or_path {QWEN}",
    "grpo": f"--model_name_or_path {QWEN} --reward_funcs gsm8k_reward",
}


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [
        pytest.param(
            block,
            id=f"{page.stem}-{number}",
            marks=[clicks.needs_disk] if re.search("host_memory|disk_path", block) else [],
        )
        for page in PAGES
        for number, block in enumerate(pattern.findall(page.read_text()), 1)
    ]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def write_rows(name, row_of):
    write(name, "".join(json.dumps(row_of(sentence)) + "\n" for sentence in tiny.SENTENCES * 8))


def said(text, role="user"):
    return [{"role": role, "content": text}]


def write_data():
    for name in ("train.jsonl", "test.jsonl"):
        write_rows(name, lambda text: {"prompt": said(text), "answer": "4"})
    for name in ("gsm8k.jsonl", "openai/gsm8k/train.jsonl", "openai/gsm8k/test.jsonl"):
        write_rows(name, lambda text: {"question": text, "answer": "#### 4"})
    for name in ("chats.jsonl", "trl-lib/Capybara/train.jsonl"):
        write_rows(name, lambda text: {"messages": said("Well?") + said(text, "assistant")})
    write_rows("stanfordnlp/imdb/train.jsonl", lambda text: {"text": text})
    write_rows("dolly.jsonl", lambda text: {"instruction": "Say", "context": "it", "response": text})
    pair = {"instruction": "Say", "input": "it", "rejected": "no"}
    write(PAIRS, json.dumps([pair | {"chosen": text} for text in tiny.SENTENCES * 4]))
    for seed, name in enumerate(("train", "test", "new")):
        write(f"{name}.csv", clicks.as_csv(clicks.rows(seed=seed)))


@pytest.fixture(scope="module")
def placeholder_tensors(tmp_path_factory, model_folder, deep_folder):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("manual")):
        write_data()
        for name in MODELS:
            shutil.copytree(model_folder(), name)
        shutil.copytree(deep_folder("qwen2"), QWEN)
        tiny.save(
            tiny.classifier(num_labels=2, id2label={0: "NEGATIVE", 1: "POSITIVE"}), "lvwerra/distilbert-imdb"
        )
        write(
            "my_rewards.py",
            next(each.values[0] for each in blocks("python") if "def correct" in each.values[0]),
        )
        write("sft.yaml", f"model_name_or_path: {QWEN}\ndataset_name: chats.jsonl")
        write(
            "my_script.py",
            f"import burnish\nrows = [{{'text': 'The sky is blue.'}}] * 32\n"
            f"trainer = burnish.SFTTrainer({QWEN!r}, burnish.SFTConfig('runs/script'), train_dataset=rows)\n"
            "assert trainer.train().global_step == 3",
        )
        args = GRPOConfig(output_dir="runs/math", max_steps=1, max_completion_length=3)
        trainer = GRPOTrainer(MODELS[0], "gsm8k_reward", args, [{"prompt": "Two", "answer": "#### 2"}])
        trainer.train()
        trainer.save_model()
        for name in ("earlier", "fast", "slow", "quickstart"):
            shutil.copytree("runs/math", f"runs/{name}")
    return folder


@pytest.fixture(autouse=True)
def workspace(placeholder_tensors, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(placeholder_tensors, tmp_path / "work"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    yield
    sys.modules.pop("my_rewards", None)


def run(words, folder):
    with contextlib.chdir(folder):
        if words[0].endswith(".py"):
            return runpy.run_path(words[0]) and 0
        if "--resume_from_checkpoint" in words:
            assert main([*words[:3], *SHORT.split(), "--save_strategy", "steps", "--save_steps", "1"]) == 0
            return main([*words, *SHORT.replace(SMALL, "--max_steps 2").split()])
        if words[0] == "quickstart":
            shutil.rmtree("runs/quickstart")
        if "runs/gsm8k_grpo" in words:
            shutil.copytree("runs/math", "runs/gsm8k_grpo")
        if words[-1] == "...":
            words = [*words[:-1], *ELIDED[words[0]].split()]
        return main([*words, *FLAGS.get(words[0], "").split()])


@pytest.mark.parametrize("block", blocks("sh"))
def test_a_pages_commands_run(block, launch):
    for line in block.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "burnish":
            assert run(words, Path.cwd()) == 0, line
        elif program == "torchrun":
            ranks, words = min(int(words[1]), 4), words[4:] if words[2] == "-m" else words[2:]
            assert launch(ranks).run(run, words, Path.cwd()) == [0] * ranks, line
        elif program.startswith("examples/"):
            path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
            words = [ROOT / program, *words, MODELS[0], "runs/polite", "1"]
            subprocess.run(words, check=True, env=os.environ | {"PATH": path})
        else:
            assert program in SETTING_UP


@pytest.mark.parametrize("block", blocks("python"))
def test_a_pages_python_runs(block):
    rows = [{"prompt": said(text), "answer": "4"} for text in tiny.SENTENCES[:2]]
    names = {"rows": rows, "correct": runpy.run_path("my_rewards.py")["correct"]}
    exec(block, names)
    if block.startswith("def compute_score"):
        assert names["compute_score"]("sums", "It is 4.", "4")["score"] == 1


@pytest.mark.parametrize("block", blocks("yaml"))
def test_a_pages_yaml_runs(block):
    write("page.yaml", block)
    assert run(["sft", "--config", "page.yaml", "..."], Path.cwd()) == 0


@pytest.mark.parametrize("trainer", ["ppo", "prime", "rloo"])
def test_the_json_example_runs(trainer, monkeypatch, capsys):
    monkeypatch.setattr("burnish.quickstart.STEPS", 1)
    monkeypatch.setattr(sys, "argv", ["json_answers.py", trainer])
    runpy.run_path(ROOT / "examples/json_answers.py", run_name="__main__")
    assert "Accuracy on 96 unseen prompts" in capsys.readouterr().out


def test_the_sentiment_example_runs(monkeypatch, capsys):
    shutil.copytree(MODELS[0], "distilbert/distilgpt2")
    shutil.copytree("lvwerra/distilbert-imdb", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    write("reviews.txt", "".join(f"Film {number} is long\n" for number in range(320)))
    monkeypatch.setattr(sys, "argv", ["sentiment.py", "reviews.txt", "--max_steps", "1"])
    runpy.run_path(ROOT / "examples/sentiment.py", run_name="__main__")
    assert "Positive on 256 unseen prompts" in capsys.readouterr().out


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)(.*?)\)", page.read_text())
    ]
    assert len(links) > 20
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)


def test_the_picture_shows_the_current_figures():
    assert (ROOT / "docs/speed.svg").read_text() == speed_picture.picture() + "\n"
