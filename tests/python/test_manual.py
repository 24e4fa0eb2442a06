"""Every code block in the manual is checked, and a block that no check knows is a failure.

Commands and programs run in a folder where the models and datasets that they name are tiny stand-ins, and
their promised files and output are checked. Commands that build or install are checked without running them.
"""

import ast
import contextlib
import csv
import io
import json
import math
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import clicks
import pyarrow.parquet
import pytest
import runs
import tiny
import tool_use
import torch
import transformers
from packaging.requirements import Requirement
from tools import speed_picture

import burnish
import burnish.evaluation
import burnish.quickstart
from burnish import GRPOConfig, GRPOTrainer, cli
from burnish.export.llama_cpp import CONDA_PACKAGE

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(sysconfig.get_path("scripts"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "lvwerra/gpt2-imdb", "HuggingFaceTB/SmolLM2-360M-Instruct")
QWEN = "Qwen/Qwen2.5-0.5B-Instruct"
PAIRS = "instruction-data-with-preference.json"

# Flags that are added to a command to make it short, and the same on every processor.
SMALL = "--max_steps 1 --overwrite_output_dir --bf16 false"
SHORT = f"{SMALL} --max_completion_length 3 --per_device_train_batch_size 40"
FLAGS = {
    **dict.fromkeys(("sft", "dpo", "reward"), SMALL),
    **dict.fromkeys(("grpo", "ppo", "distillation"), SHORT),
    "ctr": "--max_steps 20 --overwrite_output_dir",
    "eval": "--max_completion_length 3",
    "generate": "--max_new_tokens 8 --bf16 false",
}
# What a command that ends in `...` leaves out.
ELIDED = {
    "sft": f"--model_name_or_path {QWEN}",
    "grpo": f"--model_name_or_path {QWEN} --reward_funcs gsm8k_reward",
}


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)


BLOCKS = [
    pytest.param(
        language,
        block,
        id=f"{page.stem}-{number}",
        marks=[clicks.needs_disk] if re.search("host_memory|disk_path", block) else [],
    )
    for page in PAGES
    if page.stem != "tutorial"  # test_tutorial.py runs its blocks, which depend on each other.
    for number, (language, block) in enumerate(blocks(page), 1)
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
def stand_ins(tmp_path_factory, model_folder, deep_folder):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("manual")):
        write_data()
        for name in MODELS:
            shutil.copytree(model_folder(), name)
        shutil.copytree(deep_folder("qwen2"), QWEN)
        tool_use.save("ibm-granite/granite-4.0-350m")
        tiny.save(
            tiny.classifier(num_labels=2, id2label={0: "NEGATIVE", 1: "POSITIVE"}), "lvwerra/distilbert-imdb"
        )
        write(
            "my_rewards.py",
            next(text for _, text in blocks(ROOT / "docs/rewards.md") if "def correct" in text),
        )
        write("sft.yaml", f"model_name_or_path: {QWEN}\ndataset_name: chats.jsonl")
        write(
            "my_script.py",
            f"import burnish\nrows = [{{'text': 'The sky is blue.'}}] * 32\n"
            f"trainer = burnish.SFTTrainer({QWEN!r}, burnish.SFTConfig('runs/script'), train_dataset=rows)\n"
            "assert trainer.train().global_step == 3\ntrainer.save_model()",
        )
        args = GRPOConfig(output_dir="runs/math", max_steps=1, max_completion_length=3)
        trainer = GRPOTrainer(MODELS[0], "gsm8k_reward", args, [{"prompt": "Two", "answer": "#### 2"}])
        trainer.train()
        trainer.save_model()
        for name in ("earlier", "fast", "slow", "quickstart"):
            shutil.copytree("runs/math", f"runs/{name}")
    return folder


@pytest.fixture
def workspace(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    yield
    sys.modules.pop("my_rewards", None)


def value_of(flag, words, default=None):
    return words[words.index(flag) + 1] if flag in words else default


def logged(folder, name):
    return [line[name] for line in runs.read_lines(Path(folder) / "metrics.jsonl") if name in line]


def load(folder, kind=transformers.AutoModelForCausalLM):
    model, problems = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(problems.values())
    return model


@contextlib.contextmanager
def new_runs():
    """Gives a list, and on exit fills it with the folders in which a run has logged."""

    def logs():
        return {(path, path.stat().st_mtime_ns) for path in Path().rglob("metrics.jsonl")}

    before, folders = logs(), []
    yield folders
    folders += sorted(path.parent for path, _ in logs() - before if "previous-runs" not in path.parts)


def run(words, folder="."):
    """Runs a `burnish` command or a script in this process, and returns what it printed."""
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        if words[0].endswith(".py"):
            runpy.run_path(words[0])
        else:
            assert cli.main(words) == 0
    return output.getvalue()


def shortened(words):
    if words[-1] == "...":
        words = [*words[:-1], *ELIDED[words[0]].split()]
    return [*words, *FLAGS.get(words[0], "").split()]


def assert_trained(folder, steps, kind=transformers.AutoModelForCausalLM):
    """The folder has the log of so many steps, a model card, and a model that transformers loads."""
    assert logged(folder, "step")[-1] == steps
    losses = logged(folder, "loss")
    assert losses and all(map(math.isfinite, losses))
    assert (folder / "README.md").exists()
    return load(folder, kind)


def check_training(words, run=run):
    """Returns the run's folder and its saved model."""
    if "--device_memory" in words:
        return check_plan(words)
    words, steps = shortened(words), 1
    if "--resume_from_checkpoint" in words:
        run([*words, "--save_strategy", "steps"])
        words, steps = [word for word in words if word != "--overwrite_output_dir"], 2
        words += ["--max_steps", "2"]
    with new_runs() as folders:
        run(words)
    (folder,) = folders
    assert folder == Path(value_of("--output_dir", words, folder))
    is_classifier = words[0] == "reward"
    kind = (
        transformers.AutoModelForSequenceClassification
        if is_classifier
        else transformers.AutoModelForCausalLM
    )
    model = assert_trained(folder, 3 if words[0].endswith(".py") else steps, kind)
    if steps == 2:
        assert runs.checkpoints(folder) == [1, 2]
        assert not (folder / "previous-runs").exists()
    if function := value_of("--reward_funcs", words):
        assert logged(folder, f"rewards/{function.rpartition('.')[2]}/mean")
    if rate := value_of("--learning_rate", words):
        assert logged(folder, "learning_rate") == [pytest.approx(float(rate))]
    return folder, model


def check_plan(words):
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit, match="0"):
        cli.main(words)
    assert "Memory on a GPU of 8 GiB" in output.getvalue()


def check_torchrun(words, launch):
    ranks, words = min(int(words[1]), 4), words[4:] if words[2] == "-m" else words[2:]

    def on_ranks(words):
        first, *others = launch(ranks).run(run, words, Path.cwd())
        assert not any(others)
        return first

    if words[0] == "ctr":
        return check_ctr(words, on_ranks)
    folder, model = check_training(words, on_ranks)
    # Float32 weights, gradients and two moments. Stages and reference models make a rank's part uneven.
    fraction = logged(folder, "state_bytes")[-1] / (16 * model.num_parameters())
    if "--pipeline_parallel_degree" in words:
        assert fraction < 2 / ranks
    else:
        assert fraction == pytest.approx(1 / ranks if "--fsdp" in words else 1, rel=0.15)


def check_ctr(words, run=run):
    output, folder = run(shortened(words)), Path(value_of("--output_dir", words))
    if name := value_of("--predict_dataset_name", words):
        _, *rows = csv.reader((folder / "predictions.csv").read_text().splitlines())
        assert [int(number) for number, _ in rows] == list(range(1, len(Path(name).read_text().splitlines())))
        expected = burnish.CTRTrainer(value_of("--model_name_or_path", words)).predict(name)
        assert [float(probability) for _, probability in rows] == pytest.approx(expected.tolist(), abs=1e-5)
    elif "--save_embeddings" in words:
        assert "item 7" in pyarrow.parquet.read_table(folder / "embeddings.parquet")["value"].to_pylist()
    else:
        (auc,) = logged(folder, "eval_auc")
        assert 0.5 < auc == pytest.approx(float(re.search(r"auc\W+(0\.\d+)", output)[1]), abs=1e-3)
        assert runs.checkpoints(folder) == [20]


def check_generate(words):
    folder = value_of("--model_name_or_path", words)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # The tiny model has so many stop tokens that its reply would be empty.
    transformers.GenerationConfig(eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    chat = said(value_of("--prompt", words))
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(tiny.greedy(load(folder), prompt, 8), skip_special_tokens=True)
    # The command escapes the control characters and broken UTF-8 that a random model also writes.
    pieces = re.findall("[A-Za-z]+", expected)
    assert pieces and re.search(".*".join(pieces), run(shortened(words)), re.DOTALL)


def table_shape(table):
    """An evaluation's table with its numbers masked, which leaves its headings, rows and columns."""
    return [re.sub(r"(?<![@\d])[<+-]?\d+(\.\d+)?", "N", line).split() for line in table.splitlines()]


def check_eval(words):
    if not Path(model := value_of("--model", words)).exists():
        shutil.copytree("runs/math", model)
    output = run(shortened(words))
    headings, *rows = table_shape(output.partition("\n\n")[2])
    if value_of("--dataset_name", words) == "chats.jsonl":
        assert [row[0] for row in rows] == ["loss", "perplexity"] and "difference" in headings
        return
    samples = int(value_of("--num_generations", words))
    assert f"{len(tiny.SENTENCES) * 8} prompts, {samples} completion" in output
    assert ("baseline" in headings) == ("--baseline" in words)
    titles = [row[0] for row in rows]
    assert value_of("--reward_funcs", words, "strict").rpartition(".")[2] in " ".join(titles).lower()
    assert (f"pass@{samples}" in titles) == (samples > 1)


def check_export(words):
    assert "KL divergence" in run(words)
    torch.testing.assert_close(
        load(value_of("--output_dir", words)).state_dict(), load(words[1]).state_dict()
    )


def check_micromamba(words):
    assert words[0] == "create" and words[-1] == CONDA_PACKAGE


def check_report(words):
    run(words)
    page = Path(words[1], "report.html").read_text()
    assert "Plotly" in page and all(Path(folder).name in page for folder in words[1:])


def check_schedule(words):
    output, step = run(words), json.loads(run([*words, "--json"]))
    assert value_of("--pipeline_schedule", words) in (step["schedule"], "auto")
    assert len(step["actions"]) == int(value_of("--pipeline_parallel_degree", words, 4))
    times = {
        line.split()[0]: float(line.split()[3])
        for line in output.splitlines()
        if re.match(r"\w+( +[\d.]+){3} +[\d.]+%", line)
    }
    assert len(times) >= 5
    assert times[step["schedule"]] == pytest.approx(step["step_time"], rel=1e-5) == min(times.values())
    if picture := value_of("--svg", words):
        shapes = ElementTree.parse(picture).findall(".//{*}rect")
        assert len(shapes) > sum(map(len, step["actions"]))


def check_quickstart(words):
    shutil.rmtree("runs/quickstart")
    output = run(words)
    assert len(re.findall(r"Accuracy (before|after) training: \d+% of 96 unseen prompts", output)) == 2
    assert_trained(Path("runs/quickstart"), burnish.quickstart.STEPS)


def check_env(words):
    output = run(words)
    assert burnish.__version__ in output and torch.__version__ in output


def check_flags_only(words):
    """Parses the flags of a command that takes minutes and has its own tests, without running it."""
    parsed, command = [], cli.COMMANDS[words[0]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(cli.COMMANDS, words[0], command._replace(run=lambda *options: parsed.append(options)))
        run(words)
    assert len(parsed) == 1


SUBCOMMANDS = {
    **dict.fromkeys(("sft", "dpo", "reward", "grpo", "ppo", "distillation"), check_training),
    "ctr": check_ctr,
    "generate": check_generate,
    "eval": check_eval,
    "export": check_export,
    "report": check_report,
    "schedule": check_schedule,
    "quickstart": check_quickstart,
    "env": check_env,
    "check": check_flags_only,
}


def output_of(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def check_sft_reward_ppo(words):
    path = os.pathsep.join([str(SCRIPTS), os.environ["PATH"]])
    script = ROOT / "examples/sft_reward_ppo.sh"
    output_of(script, *words, MODELS[0], "runs/polite", "1", env=os.environ | {"PATH": path})
    assert_trained(Path("runs/polite/sft"), 1)
    assert_trained(Path("runs/polite/reward"), 1, transformers.AutoModelForSequenceClassification)
    assert_trained(Path("runs/polite/ppo"), 1)
    assert logged("runs/polite/ppo", "rewards/reward/mean")


def check_make(words):
    """A dry run in a checkout that has nothing built must have commands for the target."""
    if not (checkout := Path("checkout")).exists():
        checkout.mkdir()
        for path in ROOT.iterdir():
            if path.name not in (".venv", "build", "dist"):
                (checkout / path.name).symlink_to(path)
    assert output_of("make", "--dry-run", "--silent", *words, cwd=checkout, env={"PATH": os.environ["PATH"]})
    for variable in (word.partition("=")[0] for word in words if "=" in word):
        assert f"$({variable})" in (ROOT / "Makefile").read_text()


def build_files():
    return "".join(
        path.read_text()
        for glob in ("CMakeLists.txt", "cmake/*", "src/**/CMakeLists.txt")
        for path in ROOT.glob(glob)
    )


def check_pip(words):
    """pip must know each option, and pyproject.toml or the CMake files each extra, package and setting."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    declared = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    declared += [
        each for group in (*extras.values(), *project["dependency-groups"].values()) for each in group
    ]
    names = {Requirement(each).name for each in declared if isinstance(each, str)}
    command, *words = words
    usage = output_of(sys.executable, "-m", "pip", command, "--help")
    assert words
    while words:
        word = words.pop(0)
        if word.startswith("-"):
            option = re.search(rf"^  (?:-\w, )?{word}(?:, \S+)?( <)?(?![\w-]*-)", usage, re.MULTILINE)
            assert option, word
            if option[1] and (setting := re.match(r"cmake\.define\.(\w+)=", words.pop(0))):
                assert setting[1] in build_files()
        elif source := re.fullmatch(r"(?:\.|git\+\S+?|\S*burnish-\S+\.whl)(?:\[(.*)\])?", word):
            assert set(re.findall(r"[\w-]+", source[1] or "")) <= set(extras)
        else:
            assert Requirement(word).name in names


def check_cmake(words):
    """Installs and configures in the current folder. test_install.py compiles and runs the example."""
    if not (ROOT / "build/cmake_install.cmake").exists():
        pytest.skip("there is no build folder to install from: run `make build`")
    words = [
        ROOT / word if word in ("build", "examples/cpp") else word.replace("$PWD", os.getcwd())
        for word in words
    ]
    if words[0] != "--build":
        output_of(SCRIPTS / "cmake", *words)
        return
    _, folder, _, program = words
    assert Path(program).parent == Path(folder)
    assert Path(program).name in output_of(SCRIPTS / "cmake", "--build", folder, "--target", "help").split()


def check_module(words, request):
    """Runs the kernel counts for one workload. For any other module, its help must list each flag."""
    assert words[0] == "-m"
    if words[1] != "benchmarks.counts":
        usage = output_of(sys.executable, *words[:2], "--help", cwd=ROOT).split()
        assert {word for word in words[2:] if word.startswith("--")} <= {each.strip("[],") for each in usage}
        return
    request.getfixturevalue("cuda")  # This skips the test if the stand-in runtime is not built.
    output = output_of(sys.executable, *words, "--workloads", "sft-lora", cwd=ROOT)
    rows = re.findall(r"^\| sft-lora \| (\S+) \| [1-9][\d,]* \|", output, re.MULTILINE)
    assert rows == [word for word in words if word.startswith("Qwen")]
    kernels = re.findall(r"^ *[\d,]+ +\d+  \S", output, re.MULTILINE)
    assert len(rows) <= len(kernels) <= len(rows) * int(value_of("--kernels", words))


def check_shell(block, request):
    programs = {
        "burnish": lambda words: SUBCOMMANDS[words[0]](words),
        "torchrun": lambda words: check_torchrun(words, request.getfixturevalue("launch")),
        "examples/sft_reward_ppo.sh": check_sft_reward_ppo,
        "python": lambda words: check_module(words, request),
        "make": check_make,
        "pip": check_pip,
        "micromamba": check_micromamba,
        "cmake": check_cmake,
    }
    for line in block.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        programs[program.removeprefix(".venv/bin/")](words)


def check_grpo_script(names):
    model = assert_trained(Path("runs/brief"), 5)
    # The script leaves the precision to the processor, so the weights are compared and not the logits.
    torch.testing.assert_close(model.state_dict(), names["trainer"].model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(model.lm_head.weight, load(MODELS[0]).lm_head.weight)
    assert logged("runs/brief", "rewards/brevity/mean")


def check_reward_function(names):
    assert names["correct"]([said(" 4\n", "assistant"), said("5", "assistant")], answer=["4", "4"]) == [1, 0]


def check_verl_function(names):
    args = GRPOConfig(output_dir="runs/verl", max_steps=1, max_completion_length=3)
    GRPOTrainer(MODELS[0], names["compute_score"], args, [{"prompt": "Two", "answer": ""}]).train()
    # Every completion contains "". The run's summary repeats the last step's metrics.
    assert logged("runs/verl", "rewards/compute_score/mean") == [1, 1]
    assert logged("runs/verl", "rewards/compute_score/length")[0] > 0


def check_evaluation_script(names):
    # The two models are copies, so no prompt can differ.
    assert names["result"].scores["pass@4"].difference.p_value == 1
    assert "pass@8" in names["output"] and "baseline" in names["output"]


def check_export_script(names):
    assert names["result"].dtype == "bfloat16" and "Saved to math-model" in names["output"]


def check_generating_script(names):
    trainer = names["trainer"]
    expected = tiny.greedy(trainer.model, trainer.tokenizer.encode("The sky is"), 1)
    assert trainer.generate(["The sky is"], max_new_tokens=1, temperature=0, stop_token_ids=[]) == [
        trainer.tokenizer.decode(expected, skip_special_tokens=True)
    ]
    assert len(ast.literal_eval(names["output"].splitlines()[-1])) == 2


def check_ctr_script(names):
    assert float(names["output"].split()[0]) == logged("runs/fm", "eval_auc")[-1] > 0.5
    assert len(names["trainer"].predict("new.csv")) == len(clicks.rows()["label"])


def check_table_script(names):
    loaded = burnish.SparseTable([16, 16, 4])
    loaded.load("runs/table")
    clicks.assert_same(clicks.contents(loaded), clicks.contents(names["table"]))
    assert loaded.statistics()["table_rows"] == 100 * 256 * 3


def check_tools_script(_):
    assert min(logged("runs/tools", "tools/call_frequency")) > 0


def check_policy_loss(names):
    def gradient_norms(**given):
        run = runs.trained("GRPO", MODELS[0], "runs/loss", {"num_iterations": 2}, **given)
        return [entry["grad_norm"] for entry in run.state.log_history[:2]]

    assert gradient_norms(policy_loss=names["clipped"]) == pytest.approx(gradient_norms(), rel=1e-4)


def check_optimizer_script(names):
    assert any("momentum_buffer" in state for state in names["trainer"].optimizer.state.values())


def check_loss_script(names):
    assert logged("runs/z", "z_loss")[0] > 0


# A Python block has the check of the first phrase that it contains.
SCRIPT_CHECKS = {
    "tools=[multiply]": check_tools_script,
    "def clipped(": check_policy_loss,
    "optimizer_cls_and_kwargs=": check_optimizer_script,
    "def compute_loss(": check_loss_script,
    "GRPOTrainer(": check_grpo_script,
    "def correct(": check_reward_function,
    "def compute_score(": check_verl_function,
    "= evaluate(": check_evaluation_script,
    "= export(": check_export_script,
    "trainer.generate(": check_generating_script,
    "CTRTrainer(": check_ctr_script,
    "SparseTable(": check_table_script,
}


def check_python(block):
    check = next((check for phrase, check in SCRIPT_CHECKS.items() if phrase in block), None)
    assert check, "Add a check of this block's results to SCRIPT_CHECKS."
    rows = [{"prompt": said(text), "answer": "4"} for text in tiny.SENTENCES[:2]]
    names = {"rows": rows, "correct": runpy.run_path("my_rewards.py")["correct"]}
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(block, names)
    check(names | {"output": output.getvalue()})


def check_mixture(block):
    write("page.yaml", block)
    folder, _ = check_training(
        ["sft", "--config", "page.yaml", "--eval_strategy", "steps", "--eval_steps", "1", "..."]
    )
    assert logged(folder, "eval_loss")
    (config,) = burnish.TrlParser(burnish.DatasetMixtureConfig).parse_args_and_config(
        ["--config", "page.yaml"]
    )
    splits = burnish.get_dataset(config)
    rows = len(tiny.SENTENCES) * 8 / max(dataset.fraction for dataset in config.datasets)
    assert len(splits["train"]) + len(splits["test"]) == pytest.approx(rows, abs=1)
    assert len(splits["test"]) == pytest.approx(rows * config.test_split_size, abs=1)


def check_text(block):
    """A text block is a list of flags, an evaluation's output, or a quotation."""
    if block.startswith("--"):
        for command in ("dpo", "reward"):
            words = [command, *shlex.split(block), "--eval_steps", "1", "--output_dir", f"runs/{command}"]
            folder, _ = check_training(words)
            assert logged(folder, "eval_loss")
    elif "pass@1" in block:

        def json_reward(completions, **_):
            """Partial credit, because pass@1 has no row where it equals the mean reward."""
            return [0.5] * len(completions)

        rows = burnish.quickstart.make_rows(4, "test")
        args = burnish.evaluation.EvalConfig(num_generations=4, max_completion_length=3)
        result = burnish.evaluation.evaluate("runs/math", rows, json_reward, args, baseline=QWEN)
        assert table_shape(block) == table_shape(str(result).partition("\n\n")[2])
    else:
        check_quotation(block)


def check_quotation(block):
    """The block occurs in the source, apart from its white space."""
    files = [path for folder in ("src", "python", "examples") for path in (ROOT / folder).rglob("*")]
    sources = (path.read_text() for path in files if path.suffix in (".h", ".cpp", ".py"))
    assert any("".join(block.split()) in "".join(source.split()) for source in sources)


@pytest.mark.parametrize("language, block", BLOCKS)
def test_a_block_does_what_its_page_says(language, block, workspace, request, monkeypatch):
    monkeypatch.setattr("burnish.quickstart.STEPS", 2)
    checks = {
        "sh": lambda block: check_shell(block, request),
        "python": check_python,
        "yaml": check_mixture,
        "text": check_text,
        "cpp": check_quotation,
    }
    checks[language](block)


def test_every_make_target_in_the_text_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = {words for page in PAGES for words in re.findall(r"`make ([^`]+)`", page.read_text())}
    assert len(commands) > 5
    for words in commands:
        check_make(words.removesuffix("...").split())


@pytest.mark.parametrize(
    "check, words",
    [
        (check_make, "tests-quick"),
        (check_make, "docs"),
        (check_make, "build PYTHN=python3"),
        (check_pip, "install .[tset]"),
        (check_pip, "install --no-build ."),
        (check_pip, "install . -C cmake.define.BURNISH_GPU=OFF"),
        (check_pip, "install tensorflow"),
    ],
)
def test_a_wrong_build_command_fails_its_check(check, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((AssertionError, subprocess.CalledProcessError)):
        check(words.split())


@pytest.mark.parametrize("trainer", ["ppo", "prime", "rloo"])
def test_the_json_example_runs(trainer, workspace, monkeypatch, capsys):
    monkeypatch.setattr("burnish.quickstart.STEPS", 1)
    monkeypatch.setattr(sys, "argv", ["json_answers.py", trainer])
    runpy.run_path(ROOT / "examples/json_answers.py", run_name="__main__")
    assert re.search(r"Accuracy on 96 unseen prompts: \d+% before, \d+% after", capsys.readouterr().out)
    assert len(logged(f"runs/json_{trainer}", "rewards/json_reward/mean")) == 1


def test_the_two_tools_example_runs(workspace, monkeypatch, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[0])
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tiny.model(vocab_size=len(tokenizer)).save_pretrained(MODELS[0])
    tokenizer.save_pretrained(MODELS[0])
    monkeypatch.setattr(sys, "argv", ["two_tools.py", "--max_steps", "1"])
    runpy.run_path(ROOT / "examples/two_tools.py", run_name="__main__")
    assert re.search(r"unseen items: \d+% before, \d+% after", capsys.readouterr().out)
    assert logged("runs/two_tools/grpo", "tools/turns")


def test_the_sentiment_example_runs(workspace, monkeypatch, capsys):
    shutil.copytree(MODELS[0], "distilbert/distilgpt2")
    shutil.copytree("lvwerra/distilbert-imdb", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    write("reviews.txt", "".join(f"Film {number} is long\n" for number in range(320)))
    monkeypatch.setattr(sys, "argv", ["sentiment.py", "reviews.txt", "--max_steps", "1"])
    runpy.run_path(ROOT / "examples/sentiment.py", run_name="__main__")
    (kl,) = logged("runs/sentiment", "eval_objective/kl")
    assert re.search(
        rf"Positive on 256 unseen prompts: \d+% before, \d+% after, at KL {kl:.1f}", capsys.readouterr().out
    )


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
