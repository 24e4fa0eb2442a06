"""Runs each block of the tutorial, with llama.cpp and Ollama where they are installed.

Its model is a tiny stand-in with the real one's tokenizer, because llama.cpp's converter knows only those.
"""

import contextlib
import csv
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import pytest
import runs
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish import BurnishError
from burnish.cli import main
from burnish.evaluation import Evaluation
from burnish.export import ExportConfig, export
from burnish.export.llama_cpp import CONDA_PACKAGE, LlamaCpp
from burnish.export.modelfile import modelfile
from burnish.generation import stream_reply
from burnish.models import ModelSource

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = (ROOT / "docs/tutorial.md").read_text()
DATA, OPTIONS, SFT, REWARD, GRPO, INSTALL, EXPORT, SERVE = re.findall(
    r"^```\w*\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE
)
PROMPT = "Write the order in this message: {message}"
# These flags make a command short, and the same on every processor.
FLAGS = {"sft": "--no_bf16", "grpo": "--no_bf16 --max_steps 2", "eval": "--no_bf16", "export": "--no_bf16"}


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH: .ci/run installs it from conda-forge")


def commands(block):
    return [shlex.split(line) for line in block.replace("\\\n", "").splitlines()]


def run(block, *flags):
    for name, *words in commands(block):
        assert name == "burnish" and main([*words, *FLAGS.get(words[0], "").split(), *flags]) == 0


def read_rows(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def save_stand_in():
    """It is trained until its answers are clear, so that rounding decides none, but on another format."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
    except OSError:
        pytest.skip(f"the tokenizer of {MODEL} cannot be downloaded")
    torch.manual_seed(0)
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "tie_word_embeddings": True,
    }
    model = AutoModelForCausalLM.from_config(tiny.config(**shape, rope_parameters=None))
    rows = [
        {
            "prompt": [{"role": "user", "content": PROMPT.format(**row)}],
            "completion": [{"role": "assistant", "content": row["order"] + "." * (at % 2)}],
        }
        for at, row in enumerate(read_rows("orders.csv"))
    ]
    options = {"max_steps": 120, "per_device_train_batch_size": 8, "logging_steps": 1000}
    runs.trained("SFT", model, "pretraining", options, train_dataset=rows, processing_class=tokenizer)
    model.bfloat16().save_pretrained(MODEL)
    tokenizer.save_pretrained(MODEL)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The tutorial's folder after its training, which is the current one during these tests."""
    with contextlib.chdir(tmp_path_factory.mktemp("tutorial")):
        exec(DATA, {})
        Path("orders.yaml").write_text(OPTIONS)
        Path("order_rewards.py").write_text(REWARD)
        save_stand_in()
        run(SFT, "--use_cpu")
        run(GRPO)
        yield
    sys.modules.pop("order_rewards", None)


@pytest.fixture(scope="module")
def exported(trained):
    run(EXPORT, "--llama_cpp_dir", str(Path(program("convert_hf_to_gguf.py")).parent))
    return Path("orders-model")


def our_answer(prompt):
    pieces = []
    stream_reply("runs/orders-grpo", prompt, bf16=False, write=pieces.append, temperature=0, max_new_tokens=8)
    return "".join(pieces)


def test_each_stage_trains_and_is_evaluated(trained):
    scores = Evaluation.read("scores.json")
    assert len(scores.answers) == len(scores.baseline_answers) == 60
    assert scores.scores["rewards/right_fields/mean"].model.mean > 0.3
    before, after = (
        Path(f"runs/orders-{kind}/adapter_model.safetensors").read_bytes() for kind in ("sft", "grpo")
    )
    assert before != after and Path("runs/orders-grpo/report.html").exists()


def test_everything_installs_the_same_llama_cpp():
    for text in (INSTALL, (ROOT / "docs/export.md").read_text(), (ROOT / ".ci/run").read_text()):
        assert CONDA_PACKAGE in text


def test_llama_cpps_greedy_answers_from_the_unquantised_file_equal_ours(exported):
    card = (exported / "README.md").read_text()
    assert "tokens for 2 of 2 prompts, and its greedy answer for 2." in card
    assert re.search(r"on orders\.csv by supervised fine-tuning, then on orders\.csv by .*GRPO", card)
    tokenizer, llama_cpp, answers = (
        AutoTokenizer.from_pretrained(exported),
        LlamaCpp("f16", None, checks=True),
        set(),
    )
    for row in read_rows("new_orders.csv")[:5]:
        prompt = PROMPT.format(**row)
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
        )
        answers.add(ours := our_answer(prompt))
        assert llama_cpp.answer(exported / "model-F16.gguf", text, 8) == ours
    assert len(answers) > 1


def test_another_type_goes_through_the_quantiser(exported):
    from gguf import GGUFReader

    with pytest.raises(BurnishError, match=r"must be one of: .*q4_k_m"):
        export(exported, "small", ExportConfig(gguf="q4"))
    result = export(exported, "small", ExportConfig(gguf="q4_0", check=False))
    assert list(Path("small").glob("*.gguf")) == [result.gguf]
    assert "Q4_0" in {tensor.tensor_type.name for tensor in GGUFReader(result.gguf).tensors}


@pytest.fixture(scope="module")
def ollama(exported):
    """The environment of a client of a server of our own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": os.getcwd(),
        "OLLAMA_HOST": host,
        "OLLAMA_NO_CLOUD": "1",
    }
    with subprocess.Popen(
        [program("ollama"), "serve"], env=environment, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert any("Listening on" in line for line in server.stderr)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield environment
        finally:
            server.terminate()


def chat(ollama, model, messages, **fields):
    body = json.dumps({"model": model, "messages": messages, "stream": False} | fields).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{ollama['OLLAMA_HOST']}/api/chat", body, timeout=120) as response:
        return json.load(response)


def test_ollama_answers_as_we_do(ollama):
    create, (*_, name, prompt) = commands(SERVE)
    subprocess.run(create, env=ollama, check=True, capture_output=True)
    reply = chat(
        ollama, name, [{"role": "user", "content": prompt}], options={"temperature": 0, "num_predict": 8}
    )
    assert reply["message"]["content"] == our_answer(prompt)


@pytest.mark.parametrize("family", ["smollm", "gemma", "llama3_1", "qwen3", "phi3"])
def test_ollama_renders_chats_as_the_chat_template_does(family, ollama, exported):
    import trl

    tokenizer = AutoTokenizer.from_pretrained(exported)
    if family != "smollm":
        name = {"gemma": "gemma3"}.get(family, family)
        tokenizer.chat_template = (
            '{{ \'""" {{ {\' }}' + (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
        )
    (file := exported / f"Modelfile-{family}").write_text(
        modelfile("model-F16.gguf", ModelSource.of(exported), tokenizer, {})
    )
    subprocess.run(["ollama", "create", family, "--file", file], env=ollama, check=True, capture_output=True)
    turns = [
        {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(tiny.SENTENCES[:5])
    ]
    for messages in (turns[:1], turns, [{"role": "system", "content": "Be brief."}, *turns[:3]]):
        rendered = chat(ollama, family, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert rendered == tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
