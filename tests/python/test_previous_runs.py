"""Nothing that was trained or stored is deleted: what would be replaced moves to previous-runs."""

import json
import random
import shutil
from pathlib import Path

import peft
import pytest
import runs
import tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish import BurnishError
from burnish.report.runs import Run
from burnish.runs import archive
from burnish.runs.folder import claim_output_dir

SAVING = {"max_steps": 4, "save_strategy": "steps", "save_steps": 1, "overwrite_output_dir": False}
BEST = {"eval_strategy": "steps", "load_best_model_at_end": True, "per_device_train_batch_size": 8}
OVERWRITE = {"overwrite_output_dir": True}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def sft(model_folder, out):
    def sft(options=None, model=None, folder=out, **arguments):
        arguments = {"eval_dataset": runs.TEXTS} | arguments
        return runs.trainer("SFT", model or model_folder(), folder, SAVING | (options or {}), **arguments)

    return sft


def finish(run, resume=None):
    run.train(resume)
    run.save_model()
    return run


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_each_train_call_in_a_loop_archives_the_one_before(sft, out):
    run, saved = sft({"max_steps": 2, "save_total_limit": 1}), []
    (out / "notes.txt").write_text("mine")
    for _ in range(11):
        finish(run).save_model()
        saved.append({name: content for name, content in files(out).items() if "previous-runs" not in name})
        assert saved[-1].pop("notes.txt") == b"mine"
    assert [files(out / f"previous-runs/run-{number}") for number in range(1, 11)] == saved[:10]
    assert len(list(out.glob("previous-runs/*"))) == 10
    assert (
        Run.read(out).curves["loss"].steps
        == Run.read(out / "previous-runs/run-3").curves["loss"].steps
        == [1, 2]
    )


def test_a_run_that_was_archived_resumes_with_its_own_best(sft, out):
    options = BEST | {"greater_is_better": True}
    first = finish(sft(options))
    first.save_state()
    finish(sft(options | OVERWRITE | {"learning_rate": 1e-3}))
    aside = out / "previous-runs/run-1"
    assert (
        json.loads((aside / "trainer_state.json").read_text())["best_model_checkpoint"]
        == f"{aside}/checkpoint-1"
    )
    there = finish(sft(options | {"max_steps": 5}, folder=aside), True)
    back = finish(sft(options | OVERWRITE), aside / "checkpoint-3")
    for run in (there, back):
        assert not runs.changed(runs.weights(first), runs.weights(run))
    assert runs.checkpoints(out / "previous-runs/run-2") == [1, 2, 3, 4]


def test_resuming_an_earlier_checkpoint_archives_the_later_ones_and_the_final_model(sft, out, caplog):
    options = BEST | {"greater_is_better": True, "max_steps": 5}
    finish(sft(options))
    before, aside = files(out), out / "previous-runs/run-1"
    sft(options | {"max_steps": 3, "learning_rate": 1e-3}).train(out / "checkpoint-2")
    assert (runs.checkpoints(out), runs.checkpoints(aside)) == ([1, 2, 3], [3, 4, 5])
    assert files(aside) == {
        name: content
        for name, content in before.items()
        if not name.startswith(("checkpoint-1", "checkpoint-2"))
    }
    sft(options).train(True)
    assert f"resuming from {out}/checkpoint-3" in caplog.text
    assert finish(sft(options, folder=aside), True).state.best_model_checkpoint == f"{out}/checkpoint-1"


def test_a_run_that_is_made_longer_keeps_its_earlier_final_model(sft, out):
    first = finish(sft({"max_steps": 1}))
    second = finish(sft(), True)
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(out / "previous-runs/run-1"), first)
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(out), second)
    assert runs.checkpoints(out) == [1, 2, 3, 4]


def test_a_kill_at_any_move_is_finished_by_the_next_run(sft, out, tmp_path, monkeypatch):
    finish(sft({"max_steps": 2}))
    before, move = files(out), shutil.move
    for count in range(len(list(out.iterdir()))):
        folder, allowed = shutil.copytree(out, tmp_path / str(count)), iter(range(count))
        with monkeypatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(shutil, "move", lambda *paths, left=allowed: (next(left), move(*paths)))
            archive.archive_run(folder)
        with claim_output_dir(folder, True, overwrite=False):
            assert files(folder) == {
                f"previous-runs/run-1/{name}": content for name, content in before.items()
            }


def test_a_refused_resume_moves_nothing(sft, out):
    finish(sft())
    before = files(out)
    with pytest.raises(BurnishError, match="other rows"):
        sft(OVERWRITE, train_dataset=runs.TEXTS[::-1]).train(out / "checkpoint-1")
    assert files(out) == before


@pytest.mark.parametrize("lora", [None, runs.LORA], ids=["whole", "lora"])
def test_the_model_may_be_a_checkpoint_of_the_run_that_is_archived(lora, sft, out):
    finish(sft())
    run = finish(sft(OVERWRITE, model=out / "checkpoint-2", peft_config=lora))
    assert runs.checkpoints(out / "previous-runs/run-1") == [1, 2, 3, 4]
    loader = peft.AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    for folder in (out, out / "checkpoint-4"):
        runs.assert_computes_as(loader.from_pretrained(folder), run)


@pytest.mark.parametrize("trains", [False, True])
def test_an_untrained_model_never_replaces_a_trained_one(trains, sft, out):
    finish(sft())
    before, run = files(out), sft()
    runs.as_if_by_another_process(out)
    if trains:
        with pytest.raises(BurnishError, match="holds another run"):
            run.train()
    for save in [run.save_model, *([run.save_state, run.create_model_card] if trains else [])]:
        with pytest.raises(BurnishError, match="save in another folder"):
            save()
    assert files(out) == before


def test_a_save_into_another_runs_folder_archives_that_run(sft, out, tmp_path):
    finish(sft())
    before, run = files(out), finish(sft({"max_steps": 1}, folder=tmp_path / "other"))
    with claim_output_dir(out, None, overwrite=True), pytest.raises(BurnishError, match="still training"):
        run.save_model(out)
    with pytest.raises(BurnishError, match="is a checkpoint"):
        run.save_model(out / "checkpoint-1")
    run.save_model(out)
    assert files(out / "previous-runs/run-1") == before
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(out), run)


def test_a_callback_may_save_the_model_again_and_again(sft, out):
    run = sft()
    for step in (1, 2):
        run.add_callback(runs.at("step_end", step, run.save_model))
    finish(run)
    assert not (out / "previous-runs").exists()


@pytest.mark.parametrize("role", ["name", "link", "loaded", "ref_model", "value_model", "reward_funcs"])
def test_output_dir_may_not_be_the_folder_of_a_model_that_the_run_reads(role, model_folder, out, tmp_path):
    tiny.save(tiny.classifier() if role == "reward_funcs" else tiny.model(), out)
    (tmp_path / "link").symlink_to(out)
    given = {
        "name": out,
        "link": tmp_path / "link",
        "loaded": role == "loaded" and AutoModelForCausalLM.from_pretrained(out),
    }
    arguments, before = {} if role in given else {role: str(out)}, files(out)
    run = runs.trainer("PPO", given.get(role, model_folder()), out, SAVING | {"max_steps": 1}, **arguments)
    with pytest.raises(BurnishError, match="a model that this run starts from"):
        run.train()
    with pytest.raises(BurnishError, match="holds another model"):
        run.save_model()
    assert files(out) == before
    run.args.overwrite_output_dir = True
    finish(run)
    assert files(out / "previous-runs/run-1") == before


def test_a_run_that_the_next_starts_from_ends_up_in_one_folder(sft, out):
    finish(sft())
    before, run = files(out), sft(OVERWRITE, model=out)
    run.train()
    assert (out / "model.safetensors").read_bytes() == before["model.safetensors"]
    run.save_model()
    assert files(out / "previous-runs/run-1") == before


def test_a_model_made_of_relative_links_still_loads(sft, out, model_folder, tmp_path):
    shutil.copytree(model_folder(), tmp_path / "blobs")
    run = sft()
    for path in (tmp_path / "blobs").iterdir():
        (out / path.name).symlink_to(Path("../blobs", path.name))
    finish(run)
    assert files(out / "previous-runs/run-1") == files(tmp_path / "blobs") == files(model_folder())


def test_no_file_of_an_earlier_model_stays_next_to_a_new_one(sft, out, tokenizer):
    tokenizer.chat_template = None
    run = sft(processing_class=tokenizer)
    stale = ["chat_template.jinja", "special_tokens_map.json", "adapter_config.json"]
    stale += ["additional_chat_templates/tool_use.jinja"]
    for name in stale:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("{}")
    finish(run)
    assert set(files(out / "previous-runs/run-1")) == set(stale)
    assert AutoTokenizer.from_pretrained(out).chat_template is None


def test_any_order_of_runs_and_saves_loses_no_weights(sft, out):
    def stored():
        return {path.read_bytes() for path in out.rglob("*.safetensors")}

    draw, seen = random.Random(0), set()
    finish(sft({"max_steps": 2}))
    for index in range(12):
        seen |= stored()
        resume = draw.choice([None, True, *sorted(out.glob("checkpoint-*"))])
        state = out / "run.json"
        is_adapter = json.loads(state.read_text())["lora"] if resume else draw.random() < 0.5
        options = OVERWRITE | {"max_steps": draw.randint(1, 4), "learning_rate": 1e-3 * (index + 1)}
        run = sft(options, peft_config=runs.LORA if is_adapter else None)
        for action in [
            lambda run=run, resume=resume: run.train(resume),
            *draw.sample([run.train, run.save_model], 1),
        ]:
            action()
            assert seen <= stored()
            seen |= stored()
        assert not ((out / "config.json").exists() and (out / "adapter_config.json").exists())
