"""Files of settings that are past a limit, or that point where they may not, are refused at once."""

import json
import shutil

import pytest
import runs
import tiny
import torch

from burnish import BurnishError, SFTConfig, TrlParser


def doubling(line):
    return "a0: &a0 {x: 1}\n" + "".join(line.format(level, f"*a{level - 1}") for level in range(1, 40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (doubling("a{0}: &a{0} [{1}, {1}]\n"), "more than 1,000,000 values"),
        (doubling("a{0}: &a{0} {{<<: [{1}, {1}]}}\n"), "more than 1,000,000 values"),
        ("run_name: &self [*self]", "more than 100 levels"),
        ("run_name: " + "[" * 101 + "]" * 101, "more than 100 levels"),
        ("run_name: " + "[" * 1000 + "]" * 1000, "more than 100 levels"),
    ],
    ids=["aliases", "merges", "a cycle", "deep", "very deep"],
)
def test_yaml_past_a_limit(text, message, tmp_path):
    (tmp_path / "options.yaml").write_text(text)
    with pytest.raises(BurnishError, match=f"options.yaml.*{message}"):
        TrlParser(SFTConfig).parse_yaml_file(tmp_path / "options.yaml")


def test_an_ordinary_alias_is_read(tmp_path):
    (tmp_path / "options.yaml").write_text("save_steps: &often 7\neval_steps: *often")
    assert TrlParser(SFTConfig).parse_yaml_file(tmp_path / "options.yaml")[0].eval_steps == 7


@pytest.fixture
def model(model_folder, tmp_path):
    return shutil.copytree(model_folder(), tmp_path / "model")


@pytest.mark.parametrize("depth", [101, 100_000])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "adapter_config.json"])
def test_a_models_json_nested_too_deep(name, depth, model, tmp_path):
    (model / name).write_text('{"a": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(BurnishError, match=f"{name}.*more than 100 levels"):
        runs.trainer("SFT", model, tmp_path)


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{}/outside.safetensors", "pytorch_model.bin"])
def test_a_shard_is_a_safetensors_file_in_the_models_folder(shard, model, tmp_path):
    (model / "model.safetensors").rename(tmp_path / "outside.safetensors")
    index = {"weight_map": {"lm_head.weight": shard.format(tmp_path)}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(BurnishError, match="not a safetensors file in the model's folder"):
        runs.trainer("SFT", model, tmp_path)


def test_pickled_weights_are_not_loaded(model, tmp_path):
    (model / "model.safetensors").unlink()
    torch.save(tiny.model().state_dict(), model / "pytorch_model.bin")
    with pytest.raises(BurnishError, match="only safetensors are read"):
        runs.trainer("SFT", model, tmp_path)


def test_a_models_own_code_is_not_run_unasked(model, tmp_path):
    (model / "own.py").write_text("raise SystemExit('it ran')")
    maps = {
        "config.json": {"AutoConfig": "own.Own"},
        "tokenizer_config.json": {"AutoTokenizer": [None, "own.Own"]},
    }
    for name, classes in maps.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | {"auto_map": classes}))
    assert runs.trained("SFT", model, tmp_path).state.global_step == 2
