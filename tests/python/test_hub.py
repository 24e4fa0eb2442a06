"""Model cards, and `push_to_hub` through the hub's real client to a stand-in server."""

import json
import random
import re
import threading
import time
from pathlib import Path
from unittest import mock

import huggingface_hub
import peft
import pytest
import runs
import tiny
import torch
from hub import TOKEN, Hub
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM

from burnish import BurnishError
from burnish.cli import main
from burnish.models import ModelSource

PUSHING = {"push_to_hub": True, "hub_token": TOKEN, "hub_model_id": "team/tuned"}
SAVING = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        downloads = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_that_may_not_write")
        yield server
        server.open.set()
        server.shutdown()


def test_a_command_uploads_a_model_that_loads_and_none_of_its_data(hub, model_folder, tmp_path):
    (tmp_path / "private.jsonl").write_text("".join(json.dumps(row) + "\n" for row in runs.PROMPTS))
    words = ["grpo", "--model_name_or_path", model_folder(), "--dataset_name", tmp_path / "private.jsonl"]
    words += [
        "--reward_funcs",
        "runs.even",
        "--max_steps",
        1,
        "--max_completion_length",
        3,
        "--log_completions",
    ]
    words += ["--output_dir", tmp_path / "brief", "--push_to_hub", "--hub_token", TOKEN, "--hub_private_repo"]
    assert main(list(map(str, words))) == 0
    assert hub.private == {"owner/brief": True}
    fetched = hub.download("owner/brief", tmp_path / "fetched")
    assert (fetched / "model.safetensors").read_bytes() == (tmp_path / "brief/model.safetensors").read_bytes()
    AutoModelForCausalLM.from_pretrained(fetched)
    assert "on private.jsonl by group relative" in (fetched / "README.md").read_text()
    for secret in (TOKEN, str(tmp_path), model_folder(), tiny.SENTENCES[0]):
        assert not [path for path in fetched.iterdir() if secret.encode() in path.read_bytes()]


def test_a_script_pushes_an_adapter_to_a_branch(hub, model_folder, tmp_path):
    run = runs.trained("DPO", model_folder(), tmp_path / "polite", peft_config=runs.LORA)
    assert run.hub_model_id is None
    upload = run.push_to_hub("Be polite", False, TOKEN, "v2", dataset_name="team/pairs", tags="manners")
    assert upload.result().commit_message == "Be polite"
    assert (run.hub_model_id, hub.branches["owner/polite", "main"]) == ("owner/polite", {})
    fetched = hub.download("owner/polite", tmp_path / "fetched", "v2")
    runs.assert_computes_as(peft.PeftModel.from_pretrained(tiny.model(), fetched), run)
    data = ModelCard.load(fetched / "README.md").data
    assert (data.library_name, data.datasets, data.tags[-2:]) == ("peft", ["team/pairs"], ["dpo", "manners"])


@pytest.mark.parametrize(
    ("strategy", "commits", "folders"),
    [
        ("end", 0, set()),
        ("every_save", 3, set()),
        ("checkpoint", 6, {"last-checkpoint"}),
        ("all_checkpoints", 6, {"checkpoint-1", "checkpoint-2", "checkpoint-3"}),
    ],
)
def test_each_strategy_uploads_its_part_of_a_checkpoint(
    strategy, commits, folders, hub, model_folder, tmp_path
):
    # The run has removed its first checkpoints by the time that the hub takes anything.
    hub.open.clear()
    options = PUSHING | SAVING | {"hub_strategy": strategy, "hub_always_push": True}
    run = runs.trained(
        "SFT", model_folder(), tmp_path / "run", options, callbacks=[runs.at("save", 3, hub.open.set)]
    )
    files = hub.branches["team/tuned", "main"]
    assert (len(hub.messages), {name.partition("/")[0] for name in files if "/" in name}) == (
        commits,
        folders,
    )
    assert not list((tmp_path / "run").glob(".*"))
    fetched = hub.download("team/tuned", tmp_path / "fetched")
    if commits:
        runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(fetched), run)
        assert not list(fetched.glob("state-*"))
    if folders:
        resumed = runs.trainer("SFT", model_folder(), tmp_path / "resumed", SAVING)
        resumed.train(fetched / min(folders))
        assert not runs.changed(runs.weights(run), runs.weights(resumed))


def test_a_slow_upload_skips_checkpoints_but_never_the_last(hub, model_folder, tmp_path):
    hub.open.clear()
    runs.trained(
        "SFT", model_folder(), tmp_path, PUSHING | SAVING, callbacks=[runs.at("save", 3, hub.open.set)]
    )
    assert hub.messages == ["Train to step 1", "Train to step 3"]


def test_shards_replace_the_single_file_on_the_hub(hub, model_folder, tmp_path, monkeypatch):
    run = runs.trainer("SFT", model_folder(), tmp_path, PUSHING)
    run.save_model()
    files = hub.branches["team/tuned", "main"]
    files["notes.txt"] = b"The owner's."
    monkeypatch.setattr("burnish.models.saving.SHARD_BYTES", 50_000)
    run.save_model()
    assert {"model.safetensors.index.json", "notes.txt"} <= files.keys() and "model.safetensors" not in files


def test_an_upload_has_one_model_and_no_earlier_run(hub, model_folder, tmp_path):
    def upload(kind, tokenizer=None, **arguments):
        runs.trained(
            kind, model_folder(), tmp_path, PUSHING, processing_class=tokenizer, **arguments
        ).save_model()
        return set(hub.branches["team/tuned", "main"])

    adapter = {
        "adapter_config.json",
        "adapter_model.safetensors",
        "generation_config.json",
        "chat_template.jinja",
    }
    full = {"config.json", "generation_config.json", "model.safetensors"}
    always = {"README.md", "metrics.jsonl", "tokenizer.json", "tokenizer_config.json"}
    plain = tiny.tokenizer()
    plain.chat_template = None
    assert upload("PPO", peft_config=runs.LORA) == always | adapter | {"value_model/value_head.safetensors"}
    assert upload("SFT", plain) == always | full
    assert upload("SFT", peft_config=runs.LORA) == always | adapter


def test_an_adapter_leaves_its_base_in_their_repository(hub, tokenizer, tmp_path):
    hub.branches["team/tuned", "main"] = {"config.json": b"{}", "model.safetensors": b"base"}
    module = tiny.model()
    module.config.name_or_path = "team/tuned"
    runs.trained(
        "SFT", module, tmp_path, PUSHING, processing_class=tokenizer, peft_config=runs.LORA
    ).save_model()
    assert {"model.safetensors", "adapter_model.safetensors"} <= hub.branches["team/tuned", "main"].keys()


@pytest.fixture
def fetch(hub, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock(wraps=time, sleep=lambda _: None))
    hub.branches["team/base", "main"] = {
        path.name: path.read_bytes() for path in Path(model_folder()).iterdir()
    }
    return lambda **options: ModelSource.of("team/base", {"cache_dir": str(tmp_path)} | options).weights()


@pytest.mark.parametrize(
    ("status", "file"),
    [
        (503, "adapter_config.json"),
        (429, "config.json"),
        (500, "generation_config.json"),
        (502, "model.safetensors"),
    ],
)
def test_an_outage_is_not_a_missing_model_or_file(status, file, hub, fetch):
    hub.outage[file] = status
    for options in ({}, {"force_download": True}):
        with pytest.raises(BurnishError, match=f"HTTP {status}.*try again later"):
            fetch(**options)


def test_a_mirrors_plain_404_is_a_missing_file(hub, fetch):
    hub.outage["adapter_config.json"] = 404
    assert Path(fetch()[0]).name == "model.safetensors"


def test_a_cached_model_loads_during_an_outage(hub, fetch):
    weights = fetch()
    hub.outage = dict.fromkeys([*hub.branches["team/base", "main"], "adapter_config.json"], 503)
    assert fetch() == weights


def test_a_failed_upload_loses_no_training(hub, model_folder, tmp_path, caplog):
    hub.is_full = True
    run = runs.trained("SFT", model_folder(), tmp_path, PUSHING | SAVING)
    assert "checkpoint-3 is not on the hub" in caplog.text
    with pytest.raises(BurnishError, match=r"local copy is intact.*storage limit"):
        run.save_model()
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(tmp_path), run)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"hub_token": None}, "hf auth login"), ({"hub_model_id": "a b"}, "'a b' cannot be created")],
)
def test_what_the_hub_refuses_is_found_before_training(options, message, model_folder, tmp_path):
    with pytest.raises(BurnishError, match=message):
        runs.trainer("SFT", model_folder(), tmp_path, PUSHING | options)


def test_a_dry_run_makes_no_repository(hub, model_folder, tmp_path):
    runs.trainer("SFT", model_folder(), tmp_path, PUSHING | {"dry_run": True})
    assert not hub.branches


@pytest.mark.parametrize(("kind", "task"), [("SFT", "text-generation"), ("Reward", "text-classification")])
def test_a_saved_model_has_a_card_whose_example_runs(kind, task, tokenizer, tmp_path, monkeypatch, capsys):
    module = tiny.classifier() if kind == "Reward" else tiny.model()
    module.config.name_or_path = "team/base"
    run = runs.trained(kind, module, tmp_path, {"weight_decay": 0.25}, processing_class=tokenizer)
    run.create_model_card(model_name="Tuned", dataset_name=["team/rows", "rows.csv"])
    run.save_model(tmp_path / "final")
    card = ModelCard.load(tmp_path / "final/README.md")
    assert (card.data.base_model, card.data.datasets, card.data.pipeline_tag) == (
        "team/base",
        ["team/rows"],
        task,
    )
    loss = run.state.log_history[1]["loss"]
    assert all(part in card.text for part in ("# Tuned", "| weight_decay | 0.25 |", f"| loss | {loss:.6g} |"))
    monkeypatch.chdir(tmp_path / "final")
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {})
    assert ("'score'" if kind == "Reward" else "'generated_text'") in capsys.readouterr().out


def test_a_name_stays_text_in_a_card(model_folder, tmp_path):
    run, draw = runs.trainer("SFT", model_folder(), tmp_path), random.Random(0)
    pieces = [*"\\`*_[]()<>|&#~!:-'\" a1é", "<b>", "&lt;", "\n---\n", "](x)", "__"]
    for _ in range(60):
        name = "".join(draw.choices(pieces, k=8))
        run.create_model_card(model_name=name, tags=[name])
        card = ModelCard.load(tmp_path / "README.md")
        assert (card.data.model_name, card.data.tags[-1]) == (name, name)
        title = next(
            each for each in MarkdownIt("gfm-like", {"linkify": False}).parse(card.text) if each.children
        )
        assert [(each.type, each.content) for each in title.children] == [("text", " ".join(name.split()))]


def test_a_readme_that_someone_wrote_is_kept(model_folder, tmp_path, caplog):
    (tmp_path / "README.md").write_bytes(mine := "Mine, café.".encode("cp1252"))
    runs.trainer("SFT", model_folder(), tmp_path).save_model()
    assert (tmp_path / "README.md").read_bytes() == mine
    assert "left unchanged" in caplog.text
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight, tiny.model().lm_head.weight
    )
