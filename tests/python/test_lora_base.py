"""An adapter learns the tokens that its base lacks, and finds the same base again."""

import json
from pathlib import Path
from unittest import mock

import huggingface_hub
import peft
import pytest
import runs
import tiny
import torch
from huggingface_hub import errors as hub
from transformers import AutoModelForCausalLM

from burnish import BurnishError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
LORA = {"r": 4, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}
NEW, ROWS = tiny.VOCABULARY, tiny.VOCABULARY + 16
TEXTS = [{"text": "The <|new|> sky"}] * 4


@pytest.fixture(scope="module", params=["qwen2", "llama"])
def base(request, tmp_path_factory):
    """A tied and an untied model whose embeddings have spare rows."""
    return tiny.save(tiny.model(request.param, vocab_size=ROWS), tmp_path_factory.mktemp("spare"))


def loaded(base, rows=None):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def trains_embedding(run):
    return "model.embed_tokens.weight" in run.engine_model.shapes(only_trained=True)


@pytest.mark.parametrize("way", ["name", "loaded", "shrunk", "grown", "wrapped", "adapter", "template"])
def test_added_tokens_train_and_travel_with_the_adapter(way, base, tokenizer, tmp_path):
    rows = {"shrunk": NEW + 1, "grown": ROWS + 8}.get(way)
    model, lora, options = loaded(base, rows) if way in ("loaded", "shrunk", "grown") else base, LORA, {}
    if way == "wrapped":
        model, lora = peft.get_peft_model(loaded(base), peft.LoraConfig(**LORA)), None
    if way == "adapter":
        runs.trained("SFT", base, tmp_path / "first", peft_config=LORA).save_model()
        model, lora = tmp_path / "first", None
    tokenizer.add_tokens(["<|new|>"])
    if way == "template":
        tokenizer.save_pretrained(tmp_path / "donor")
        tokenizer, options = None, {"chat_template_path": str(tmp_path / "donor")}
    out = tmp_path / "run"
    run = runs.trainer(
        "SFT", model, out, options, peft_config=lora, processing_class=tokenizer, train_dataset=TEXTS
    )
    tables = (run.model.get_input_embeddings(), run.model.get_output_embeddings())
    before = [table.weight[NEW].clone() for table in tables]
    run.train()
    assert all(
        (table.weight[NEW] - row).abs().max() > 1e-3 for table, row in zip(tables, before, strict=True)
    )
    run.save_model()
    run.model.save_pretrained(tmp_path / "by-peft")
    runs.assert_computes_as(run.model, run)
    for folder in (out, tmp_path / "by-peft"):
        theirs = peft.PeftModel.from_pretrained(loaded(base, rows), folder)
        runs.assert_computes_as(theirs, run)
    runs.assert_computes_as(theirs, runs.trainer("SFT", out, tmp_path / "again"))


@pytest.mark.parametrize("way", ["name", "loaded", "shrunk", "pad token", "no tokenizer"])
def test_the_embedding_stays_frozen_without_new_tokens(way, base, tokenizer, tmp_path):
    model = {"loaded": loaded(base), "shrunk": loaded(base, NEW)}.get(way, base)
    if way == "pad token":
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    if way == "no tokenizer":
        loaded(base).save_pretrained(model := tmp_path / "bare")
    assert not trains_embedding(
        runs.trainer("SFT", model, tmp_path, peft_config=LORA, processing_class=tokenizer)
    )


def test_a_run_with_added_tokens_resumes(base, tokenizer, tmp_path):
    tokenizer.add_tokens(["<|new|>"])
    options = {"save_strategy": "steps", "save_steps": 1}
    arguments = {"peft_config": LORA, "processing_class": tokenizer, "train_dataset": TEXTS}
    whole = runs.trained("SFT", base, tmp_path / "whole", options, **arguments)
    resumed = runs.trainer("SFT", base, tmp_path / "resumed", options, **arguments)
    resumed.train(str(tmp_path / "whole/checkpoint-1"))
    assert trains_embedding(resumed) and not runs.changed(runs.weights(whole), runs.weights(resumed))


def test_a_base_in_a_subfolder_is_found_again(tmp_path):
    root = tiny.save(tiny.model(seed=1), tmp_path / "repository")
    tiny.save(tiny.model(seed=2), tmp_path / "repository/inner")
    options = {"model_init_kwargs": {"subfolder": "inner"}}
    run = runs.trained("SFT", root, tmp_path / "run", options, peft_config=LORA)
    run.save_model()
    run.model.save_pretrained(tmp_path / "by-peft")
    for folder in (tmp_path / "run", tmp_path / "by-peft"):
        runs.assert_computes_as(peft.AutoPeftModelForCausalLM.from_pretrained(folder), run)
    runs.assert_computes_as(run.model, runs.trainer("SFT", tmp_path / "run", tmp_path / "again"))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_hub_base_keeps_its_revision_and_subfolder(
    is_loaded, model_folder, tokenizer, tmp_path, monkeypatch
):
    def download(repository, filename, revision=None, subfolder=None, **_):
        path = Path(model_folder(seed=0 if (revision, subfolder) == ("v2", "inner") else 1), filename)
        if not path.exists():
            raise hub.RemoteEntryNotFoundError("", response=mock.MagicMock())
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    model = tiny.model(name_or_path="some/model") if is_loaded else "some/model"
    options = {"model_init_kwargs": {"revision": "v2", "subfolder": "inner"}}
    run = runs.trained(
        "SFT", model, tmp_path / "first", options, peft_config=LORA, processing_class=tokenizer
    )
    run.save_model()
    runs.trainer("SFT", tmp_path / "first", tmp_path / "second").save_model()
    runs.assert_computes_as(run.model, runs.trainer("SFT", tmp_path / "second", tmp_path / "third"))
    theirs = peft.PeftModel.from_pretrained(tiny.model(), tmp_path / "second")
    assert theirs.peft_config["default"].revision == "v2"
    runs.assert_computes_as(theirs, run)


def test_changes_to_the_bases_config_are_remembered(model_folder, tmp_path):
    options = {"model_init_kwargs": {"rope_theta": 20.0, "sliding_window": None}}
    run = runs.trained("SFT", model_folder("mistral"), tmp_path, options, peft_config=LORA)
    run.save_model()
    again = runs.trainer("SFT", tmp_path, tmp_path / "again")
    torch.testing.assert_close(again.engine_model.logits(runs.PROBE), run.engine_model.logits(runs.PROBE))
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_init_kwargs": {"cache_dir": "x"}}))
    with pytest.raises(BurnishError, match="base_model_init_kwargs"):
        runs.trainer("SFT", tmp_path, tmp_path / "again")


def test_a_version_1_run_whose_added_token_never_trained_resumes_and_learns_it(tokenizer, tmp_path):
    base = tiny.save(tiny.model("qwen2", vocab_size=ROWS), tmp_path / "base")
    tokenizer.add_tokens(["<|new|>"])
    rows = [row | {"chosen": " <|new|>"} for row in runs.PAIRS]
    given = {"processing_class": tokenizer, "train_dataset": rows, "peft_config": {"r": 2}}
    run = runs.trainer("DPO", base, tmp_path / "run", {"max_steps": 3}, **given)
    before = runs.weights(run)["model.embed_tokens.weight"]
    run.train(Path(__file__).parent / "fixtures/version-1-spare-rows/checkpoint-1")
    # The second step's loss in the release's own unbroken run.
    assert run.state.log_history[1]["loss"] == pytest.approx(0.6487714648246765, rel=1e-5)
    assert not torch.equal(runs.weights(run)["model.embed_tokens.weight"][NEW], before[NEW])
