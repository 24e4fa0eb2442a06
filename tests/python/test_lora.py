"""Adapters train here, load in PEFT, and come from PEFT."""

import json
import math
import sys

import peft
import pytest
import runs
import tiny
import torch
from transformers import AutoModelForCausalLM

from burnish import BurnishError

pytestmark = [pytest.mark.every_device, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
LORA = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def peft_model(folder, **settings):
    """A PEFT model whose adapter changes its output."""
    torch.manual_seed(1)
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(folder), peft.LoraConfig(**LORA | settings)
    )
    for parameter in filter(lambda value: value.requires_grad, model.parameters()):
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", runs.KINDS)
def test_the_base_never_changes_by_a_bit(kind, bf16, model_folder, tmp_path):
    options = {"bf16": bf16, "weight_decay": 0.1}
    run = runs.trainer(kind, model_folder(), tmp_path, options, peft_config=peft.LoraConfig(**LORA))
    before = runs.weights(run)
    run.train()
    changed = runs.changed(before, runs.weights(run))
    base = {name for name in before if name.startswith(("model.", "lm_head.")) and ".lora_" not in name}
    assert changed >= {name for name in before if ".lora_" in name}
    assert not changed & base
    assert not base & run.engine_model.gradients().keys()
    assert {before[name].dtype for name in base} == {torch.bfloat16 if bf16 else torch.float32}
    assert tiny.logits(run.model, runs.PROBE).isfinite().all()


def test_our_adapter_loads_in_peft(family, model_folder, tmp_path):
    run = runs.trained("SFT", model_folder(family), tmp_path, peft_config=peft.LoraConfig(**LORA))
    run.save_model()
    run.model.save_pretrained(tmp_path / "by-peft")
    assert not (tmp_path / "model.safetensors").exists()
    for folder in (tmp_path, tmp_path / "by-peft"):
        runs.assert_computes_as(peft.AutoPeftModelForCausalLM.from_pretrained(folder), run)


@pytest.mark.parametrize("loaded", [False, True])
def test_pefts_adapter_loads_here_and_keeps_training(family, loaded, model_folder, tmp_path):
    theirs = peft_model(model_folder(family), use_rslora=True)
    theirs.save_pretrained(tmp_path / "adapter")
    model = peft_model(model_folder(family), use_rslora=True) if loaded else tmp_path / "adapter"
    run = runs.trainer("DPO", model, tmp_path)
    runs.assert_computes_as(theirs, run)
    run.train()
    # The reference is the model with the adapter that it came with.
    assert run.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert not torch.allclose(tiny.logits(run.model, runs.PROBE), tiny.logits(theirs, runs.PROBE), atol=1e-2)
    runs.assert_computes_as(model if loaded else run.model, run)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": None}),
        ("gpt2", {"target_modules": None}),
        ("gpt2", {"target_modules": ["attn.c_proj", "c_fc"], "modules_to_save": ["ln_f", "wpe"]}),
        ("llama", {"target_modules": r".*\.1\..*(k|down)_proj"}),
        ("llama", {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 0}),
        ("llama", {"exclude_modules": ["o_proj"], "modules_to_save": ["norm", "up_proj"]}),
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("qwen2", {"modules_to_save": ["lm_head"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"]}),
        ("qwen2", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
    ids=str,
)
def test_the_modules_chosen_are_those_that_peft_chooses(family, settings, model_folder, tmp_path):
    folder = model_folder(family)
    theirs = peft_model(folder, **settings)
    run = runs.trained("SFT", folder, tmp_path, peft_config=peft.LoraConfig(**LORA | settings))
    gradients = run.engine_model.gradients().values()
    assert sum(gradient.numel() for gradient in gradients) == theirs.get_nb_trainable_parameters()[0]
    run.save_model()
    runs.assert_computes_as(run.model, run)
    runs.assert_computes_as(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path), run)
    with run.model.disable_adapter():
        torch.testing.assert_close(
            tiny.logits(run.model, runs.PROBE), tiny.logits(tiny.model(family), runs.PROBE)
        )
    runs.assert_computes_as(theirs, runs.trainer("SFT", peft_model(folder, **settings), tmp_path / "theirs"))


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_every_way_to_merge_gives_the_adapted_model(family, settings, model_folder, tmp_path):
    options = {"save_merged_model": True}
    run = runs.trained("SFT", model_folder(family), tmp_path, options, peft_config=LORA | settings)
    expected = run.engine_model.logits(runs.PROBE).cpu()
    run.save_model(tmp_path / "option")
    run.model.merge_and_unload().save_pretrained(tmp_path / "peft")
    run.save_model(tmp_path / "afterwards")
    for name in ("option", "peft", "afterwards"):
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        torch.testing.assert_close(tiny.logits(merged, runs.PROBE), expected, rtol=1e-4, atol=1e-4)


def test_a_loaded_model_is_wrapped_in_place(tokenizer, tmp_path):
    module = tiny.model()
    run = runs.trained(
        "SFT", module, tmp_path, peft_config=peft.LoraConfig(**LORA), processing_class=tokenizer
    )
    assert run.model.get_base_model() is module
    runs.assert_computes_as(module, run)


def test_a_reward_models_adapter_carries_its_head(model_folder, tmp_path):
    run = runs.trained("Reward", model_folder(), tmp_path, peft_config=peft.LoraConfig(**LORA))
    run.save_model()
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    runs.assert_computes_as(theirs, run)
    runs.assert_computes_as(run.model, run)
    runs.assert_computes_as(theirs, runs.trainer("Reward", tmp_path, tmp_path / "again"))


def test_added_tokens_train_and_travel_with_the_adapter(family, model_folder, tokenizer, tmp_path):
    tokenizer.add_tokens(["<|new|>"])
    rows = [{"text": "The <|new|> sky"}] * 4
    arguments = {"peft_config": LORA, "processing_class": tokenizer, "train_dataset": rows}
    run = runs.trained("SFT", model_folder(family), tmp_path, **arguments)
    run.save_model()
    table = run.model.get_input_embeddings().weight.cpu()
    assert not torch.allclose(table[-1], tiny.model(family).get_input_embeddings().weight.mean(0), atol=1e-3)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    runs.assert_computes_as(theirs, run)
    runs.assert_computes_as(theirs, runs.trainer("SFT", tmp_path, tmp_path / "again"))


@pytest.mark.parametrize("disabled", [False, True])
def test_dropout_changes_training_unless_disabled(disabled, model_folder, tmp_path):
    def weights(dropout):
        options, lora = {"disable_dropout": disabled}, LORA | {"lora_dropout": dropout}
        return runs.weights(runs.trained("Reward", model_folder(), tmp_path, options, peft_config=lora))

    assert bool(runs.changed(weights(0.0), weights(0.5))) != disabled


def test_peft_is_needed_only_for_its_own_objects(model_folder, tmp_path, monkeypatch):
    from transformers import TrainerCallback

    monkeypatch.setitem(sys.modules, "peft", None)
    runs.trained("SFT", model_folder(), tmp_path, peft_config=LORA, callbacks=[TrainerCallback]).save_model()
    run = runs.trained("SFT", tmp_path, tmp_path / "again")
    with pytest.raises(BurnishError, match="pip install peft"):
        _ = run.model


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(lora_bias=True, bias="all"), "bias='all', lora_bias=True"),
        (peft.LoraConfig(init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]), "embed_tokens.*modules_to_save"),
        (peft.LoraConfig(target_modules=["query"]), "query.*q_proj"),
        (peft.LoraConfig(target_modules="(q_proj"), "regular expression"),
        (peft.IA3Config(), "IA3"),
        ("lora", "LoraConfig"),
    ],
)
def test_settings_that_the_native_path_lacks_are_refused_by_name(config, message, model_folder, tmp_path):
    with pytest.raises(BurnishError, match=message):
        runs.trainer("SFT", model_folder(), tmp_path, {"model_impl": "burnish"}, peft_config=config)


@pytest.mark.parametrize("base", [{"hidden_size": 16}, {"num_hidden_layers": 3}, {"family": "gpt2"}], ids=str)
def test_an_adapter_for_another_base(base, model_folder, tmp_path):
    peft_model(model_folder()).save_pretrained(tmp_path / "adapter")
    config = tmp_path / "adapter" / "adapter_config.json"
    other = {"base_model_name_or_path": tiny.save(tiny.model(**base), tmp_path / "base")}
    config.write_text(json.dumps(json.loads(config.read_text()) | other | {"target_modules": "all-linear"}))
    with pytest.raises(ValueError, match="another base model"):
        runs.trainer("SFT", config.parent, tmp_path)


def test_peft_models_that_cannot_train_as_they_are(model_folder, tmp_path):
    model = peft_model(model_folder())
    with pytest.raises(BurnishError, match="is_trainable=True"):
        runs.trained("SFT", model.requires_grad_(False), tmp_path)
    model.merge_adapter()
    with pytest.raises(BurnishError, match="unmerge_adapter"):
        runs.trainer("SFT", model, tmp_path)


def test_an_adapter_never_replaces_its_base_or_mixes_with_an_earlier_model(tmp_path):
    base = tiny.save(tiny.model(), tmp_path / "base")
    with pytest.raises(BurnishError, match="base model"):
        runs.trainer("SFT", base, base, peft_config=LORA)
    for arguments in ({}, {"peft_config": LORA}, {}):
        run = runs.trained("SFT", base, tmp_path / "run", **arguments)
        run.save_model()
        runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(tmp_path / "run"), run)
