"""On text, the language model inside a vision-language model runs natively, and the rest is kept."""

import json

import multi_rank
import peft
import pytest
import runs
import tiny
import torch
import traces
import vision
from safetensors.torch import load_file, save_file
from test_families import NATIVE, assert_same_run
from transformers import AutoModelForImageTextToText

from burnish import BurnishError
from burnish.models.nested import is_kept

pytestmark = pytest.mark.every_device

families = pytest.mark.parametrize("family", vision.NESTED)
SAVING = {"save_strategy": "steps", "save_steps": 1}


def saved(family, folder):
    return tiny.save(vision.nested(family), folder / "model")


def vision_weights(module):
    return {name: value for name, value in module.state_dict().items() if is_kept(name)}


@families
def test_grpo_equals_the_general_path(family, tmp_path):
    def train(options):
        return traces.ours("GRPO", saved(family, tmp_path), tmp_path / "run", options | {"beta": 0.1})

    found, expected = train(NATIVE), train({"model_impl": "transformers"})
    expected.gradients = [{name: step[name] for name in found.start} for step in expected.gradients]
    assert not any(expected.changes.pop(name).any() for name in expected.start.keys() - found.start.keys())
    assert_same_run(found, expected)


@families
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_saved_model_keeps_its_names_and_its_vision_tower(family, is_loaded, tmp_path):
    folder = saved(family, tmp_path)
    model = AutoModelForImageTextToText.from_pretrained(folder) if is_loaded else folder
    run = runs.trained("SFT", model, tmp_path / "run", NATIVE | SAVING, processing_class=tiny.tokenizer())
    run.save_model()
    loaded, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values())
    runs.assert_computes_as(loaded, run)
    expected = vision_weights(vision.nested(family))
    for module in (loaded, run.model.cpu()):
        torch.testing.assert_close(vision_weights(module), expected, rtol=0, atol=0)
    prefix = "model.language_model." if family.startswith("qwen") else "language_model.model."
    assert f"{prefix}norm.weight" in load_file(tmp_path / "run/model.safetensors")

    resumed = runs.trainer("SFT", folder, tmp_path / "again", NATIVE | SAVING)
    resumed.train(str(tmp_path / "run/checkpoint-1"))
    torch.testing.assert_close(runs.weights(resumed), runs.weights(run), rtol=0, atol=0)


def test_multi_token_prediction_weights_and_edits_of_the_vision_tower_are_saved(tmp_path):
    folder = saved("qwen3_5", tmp_path)
    extra = {"mtp.fc.weight": torch.randn(3, 4)}
    save_file(
        load_file(f"{folder}/model.safetensors") | extra, f"{folder}/model.safetensors", {"format": "pt"}
    )
    run = runs.trained("SFT", folder, tmp_path / "run", NATIVE)
    run.model.model.visual.pos_embed.weight.data.fill_(2)
    run.save_model()
    tensors = load_file(tmp_path / "run/model.safetensors")
    assert tensors["mtp.fc.weight"].equal(extra["mtp.fc.weight"])
    assert tensors["model.visual.pos_embed.weight"].eq(2).all()

    merged = runs.trained("SFT", folder, tmp_path / "merged", peft_config=runs.LORA)
    merged.model = merged.model.merge_and_unload()
    loaded = AutoModelForImageTextToText.from_pretrained(folder)
    for other in (
        merged,
        runs.trained("SFT", loaded, tmp_path / "loaded"),
        runs.trained("SFT", folder, tmp_path / "general", {"model_impl": "transformers"}),
    ):
        other.save_model()
        assert load_file(f"{other.args.output_dir}/model.safetensors")["mtp.fc.weight"].equal(
            extra["mtp.fc.weight"]
        )


def test_a_reward_model_from_a_vision_checkpoint_scores_rollouts(tmp_path):
    folder = saved("gemma3", tmp_path)
    runs.trained("Reward", folder, tmp_path / "reward").save_model()
    run = runs.trained("GRPO", folder, tmp_path / "run", reward_funcs=str(tmp_path / "reward"))
    assert run.state.log_history[0]["reward_std"] > 0


@families
def test_an_adapter_has_the_nested_names(family, tmp_path):
    folder, lora = (
        saved(family, tmp_path),
        peft.LoraConfig(r=4, target_modules="all-linear", exclude_modules=["o_proj"]),
    )
    run = runs.trained("SFT", folder, tmp_path / "run", NATIVE, peft_config=lora)
    run.save_model()
    names = load_file(tmp_path / "run/adapter_model.safetensors")
    assert all(
        name.startswith("base_model.model.model.language_model.") and ".o_proj" not in name for name in names
    )
    assert json.loads((tmp_path / "run/adapter_config.json").read_text())["base_model_name_or_path"] == folder
    loaded = peft.PeftModel.from_pretrained(
        AutoModelForImageTextToText.from_pretrained(folder), tmp_path / "run"
    )
    assert peft.get_peft_model_state_dict(loaded).keys() == names.keys()
    runs.assert_computes_as(loaded, run)
    runs.assert_computes_as(run.model, run)


def test_an_adapter_on_the_vision_tower_is_kept_if_untrained_and_needs_the_general_path_if_trained(tmp_path):
    def adapted(**settings):
        return peft.get_peft_model(
            vision.nested("gemma3"), peft.LoraConfig(target_modules=["q_proj"], **settings)
        )

    module = adapted()
    runs.trained("SFT", module, tmp_path, NATIVE, processing_class=tiny.tokenizer()).save_model()
    assert (
        load_file(tmp_path / "adapter_model.safetensors").keys()
        == peft.get_peft_model_state_dict(module).keys()
    )
    with pytest.raises(BurnishError, match="outside the text model"):
        runs.trainer(
            "SFT", adapted(init_lora_weights=False), tmp_path, NATIVE, processing_class=tiny.tokenizer()
        )


def test_images_that_come_later_move_the_model_to_the_general_path(tmp_path):
    folder = vision.save("gemma3", tmp_path / "model")
    found, expected = (
        runs.trained("SFT", folder, tmp_path / name, {"model_impl": name})
        for name in ("auto", "transformers")
    )
    assert found.engine_model.kept_weights
    losses = [run.evaluate(vision.rows("SFT"))["eval_loss"] for run in (found, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    with pytest.raises(BurnishError, match="is given images"):
        runs.trainer("SFT", folder, tmp_path / "native", NATIVE, train_dataset=vision.rows("SFT"))


def test_a_nested_model_is_sharded_and_pipelined(launch, tmp_path):
    case = multi_rank.Case("SFT", saved("qwen3_5_moe", tmp_path), options=tuple(NATIVE.items()))
    multi_rank.check(launch(4), case, tmp_path / "run", {"pipeline_parallel_degree": 2, "fsdp": "full_shard"})
