"""An adapter is saved with, and loaded over, the base weights that it trained over."""

import json
import warnings

import peft
import pytest
import runs
import tiny
import torch
from transformers import AutoModelForCausalLM

from burnish import BurnishError
from burnish.models import adapter_base

SAVING = {"save_strategy": "steps", "save_steps": 2}


def base_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]


def assert_loads_as(folder, run):
    runs.assert_computes_as(peft.AutoPeftModelForCausalLM.from_pretrained(folder), run)
    runs.assert_computes_as(runs.trainer("SFT", folder, folder.parent / "unused").model, run)


@pytest.mark.parametrize("way", ["trained", "merged", "unnamed", "norm"])
def test_a_base_that_is_in_no_files_is_saved_too(way, model_folder, tokenizer, tmp_path, monkeypatch):
    model = tiny.model() if way == "unnamed" else AutoModelForCausalLM.from_pretrained(model_folder())
    if way == "trained":
        model = runs.trained("SFT", model, tmp_path / "first", {"learning_rate": 1e-6}).model
    elif way == "merged":
        model = runs.trained("SFT", model, tmp_path / "first", peft_config=runs.LORA).model.merge_and_unload()
        monkeypatch.setattr(adapter_base, "SHARD_BYTES", 50_000)
    elif way == "norm":
        model.model.norm.weight.data.mul_(2)
    out, final = tmp_path / "out", tmp_path / "final"
    run = runs.trained("DPO", model, out, SAVING, peft_config=runs.LORA, processing_class=tokenizer)
    run.save_model(final)
    run.save_model()
    run.model.save_pretrained(tmp_path / "by_peft")
    assert base_of(final) == str(final / "base_model")
    for folder in (out, out / "checkpoint-2", tmp_path / "by_peft"):
        assert base_of(folder) == str(out / "base_model")
    assert_loads_as(final, run)
    other = tiny.model()
    other.model.norm.weight.data.mul_(3)
    runs.trained("SFT", other, out, SAVING, peft_config=runs.LORA, processing_class=tokenizer)
    assert base_of(out / "checkpoint-2") == str(out / "base_model-2")
    assert_loads_as(out / "previous-runs/run-1/checkpoint-2", run)
    moved = final.rename(tmp_path / "moved")
    runs.assert_computes_as(runs.trainer("SFT", moved, tmp_path / "unused").model, run)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("dtype", "bf16"), [(torch.float32, True), (torch.float16, False)])
def test_a_base_that_is_unchanged_is_only_named(family, dtype, bf16, tmp_path):
    base = tiny.save(tiny.model(family), tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    runs.trainer("SFT", model, tmp_path / "out", {"bf16": bf16}, peft_config=runs.LORA).save_model()
    assert base_of(tmp_path / "out") == str(base)


def test_an_adapter_is_refused_once_its_base_is_saved_over(model_folder, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    first = runs.trained("SFT", model_folder(), base)
    first.save_model()
    run = runs.trained("SFT", base, out, SAVING, peft_config=runs.LORA)
    run.save_model()
    with warnings.catch_warnings(action="error"):
        peft.PeftConfig.from_pretrained(out)
    first.train()
    first.save_model()
    for folder in (out, out / "checkpoint-2"):
        with pytest.raises(BurnishError, match=r"trained on weights that differ.*base_model_name_or_path"):
            runs.trainer("SFT", folder, tmp_path / "unused")
    config = json.loads((out / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(base / "previous-runs/run-1")
    (out / "adapter_config.json").write_text(json.dumps(config))
    assert_loads_as(out, run)
    run.save_model(tmp_path / "again")
    assert_loads_as(tmp_path / "again", run)


def train_over_a_changed_base(folder, out, layout):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.weight.data.mul_(2)
    run = runs.trained("SFT", model, out, SAVING | layout, peft_config=runs.LORA)
    run.save_model(f"{out}/final")
    return tiny.logits(run.gather_model().eval(), runs.PROBE).tolist()


@pytest.mark.parametrize("layout", [{}, {"fsdp": True}])
def test_ranks_save_a_changed_base(layout, launch, model_folder, tmp_path):
    expected = launch(2).run(train_over_a_changed_base, model_folder(), str(tmp_path), layout)[0]
    for name in ("final", "checkpoint-2"):
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / name).eval()
        torch.testing.assert_close(tiny.logits(loaded, runs.PROBE), torch.tensor(expected))
