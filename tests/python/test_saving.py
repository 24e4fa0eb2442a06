"""What a trainer saves, transformers loads."""

import errno
import json
from unittest import mock

import pytest
import runs
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from burnish import BurnishError
from burnish.models import saving


def load_whole(folder, kind=AutoModelForCausalLM):
    module, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return module


def test_transformers_loads_the_trained_model(family, model_folder, tmp_path):
    run = runs.trained("SFT", model_folder(family), tmp_path)
    run.save_model()
    run.model.save_pretrained(tmp_path / "by-transformers")
    for folder in (tmp_path, tmp_path / "by-transformers"):
        module = load_whole(folder)
        assert module.config.architectures == [type(module).__name__]
        assert not runs.changed(runs.weights(run), module.state_dict())
        runs.assert_computes_as(module, run)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == tiny.CHAT_TEMPLATE


def test_a_reward_model_is_a_sequence_classifier_that_takes_padded_batches(family, tmp_path):
    base = tiny.save(tiny.model(family, pad_token_id=None), tmp_path / "base")
    run = runs.trained("Reward", base, tmp_path)
    run.save_model()
    module = load_whole(tmp_path, AutoModelForSequenceClassification)
    assert (module.config.architectures, module.config.num_labels) == ([type(module).__name__], 1)
    batch = AutoTokenizer.from_pretrained(tmp_path)(tiny.SENTENCES[:2], padding=True, return_tensors="pt")
    unpadded = run.processing_class(tiny.SENTENCES[:2])["input_ids"]
    torch.testing.assert_close(
        module(**batch).logits, run.engine_model.scores(unpadded), rtol=1e-4, atol=1e-4
    )


def test_sft_then_a_reward_model_then_ppo(model_folder, tmp_path):
    runs.trained("SFT", model_folder(), tmp_path / "sft").save_model()
    runs.trained("Reward", tmp_path / "sft", tmp_path / "judge").save_model()
    run = runs.trained("PPO", tmp_path / "sft", tmp_path / "ppo", reward_funcs=str(tmp_path / "judge"))
    run.save_model()
    assert "rewards/judge/mean" in run.state.log_history[0]
    runs.assert_computes_as(load_whole(tmp_path / "ppo"), run)


@pytest.mark.parametrize(
    ("kwargs", "dtype"),
    [
        (None, torch.float32),
        ({"dtype": "auto"}, torch.bfloat16),
        ({"torch_dtype": torch.float16}, torch.float16),
    ],
)
def test_the_saved_dtype_is_the_one_asked_for(kwargs, dtype, tmp_path):
    base = tiny.save(tiny.model().bfloat16(), tmp_path / "base")
    runs.trainer("SFT", base, tmp_path, {"model_init_kwargs": kwargs}).save_model()
    assert load_whole(tmp_path).dtype == dtype


@pytest.mark.parametrize("loaded", [False, True])
def test_a_cloned_chat_template_brings_its_tokens(family, loaded, model_folder, tmp_path):
    donor = tiny.tokenizer()
    donor.add_special_tokens({"eos_token": "<|done|>"})
    donor.chat_template = tiny.CHAT_TEMPLATE.replace(tiny.END, "<|done|>")
    donor.save_pretrained(tmp_path / "donor")
    model = load_whole(model_folder(family)) if loaded else model_folder(family)
    run = runs.trained("SFT", model, tmp_path, {"chat_template_path": str(tmp_path / "donor")})
    run.save_model()
    module, tokenizer = load_whole(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (donor.chat_template, "<|done|>")
    assert module.config.vocab_size == len(tokenizer) == tiny.VOCABULARY + 1
    assert module.generation_config.eos_token_id == [tiny.VOCABULARY, 2]
    runs.assert_computes_as(module, run)
    runs.assert_computes_as(run.model, run)


def test_a_template_file_an_end_token_and_the_generation_config_are_saved(model_folder, tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{{ messages[0].content }}")
    options = {"chat_template_path": str(template), "eos_token": tiny.START}
    run = runs.trainer("SFT", model_folder(), tmp_path, options)
    run.model.generation_config.update(do_sample=True, temperature=0.3)
    run.save_model()
    generation, tokenizer = load_whole(tmp_path).generation_config, AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (template.read_text(), tiny.START)
    assert (generation.eos_token_id, generation.temperature) == ([1, 2], 0.3)


def test_shards_replace_the_single_file_that_the_model_came_from(tmp_path, monkeypatch):
    run = runs.trained("SFT", tiny.save(tiny.model(), tmp_path), tmp_path)
    monkeypatch.setattr(saving, "SHARD_BYTES", 30_000)
    run.save_model()
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    runs.assert_computes_as(load_whole(tmp_path), run)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_transformers_4_finds_the_keys_that_it_reads(family, tmp_path):
    base = tiny.model(family, **({"rope_theta": 5e5} if family == "qwen2" else {}))
    run = runs.trained("SFT", tiny.save(base, tmp_path / "base"), tmp_path, {"save_strategy": "steps"})
    run.save_model()
    scaling = dict(base.config.rope_parameters)
    theta = scaling.pop("rope_theta")
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        config = json.loads((folder / "config.json").read_text())
        assert (config["rope_theta"], config["rope_scaling"]) == (
            theta,
            scaling if family == "llama" else None,
        )
        assert load_whole(folder).config.rope_parameters == base.config.rope_parameters
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        assert settings["tokenizer_class"] in ("PreTrainedTokenizerFast", "Qwen2Tokenizer")
        assert "extra_special_tokens" not in settings and settings["additional_special_tokens"] == [
            tiny.START
        ]
        assert tiny.START in AutoTokenizer.from_pretrained(folder).all_special_tokens


@pytest.mark.parametrize("lora", [None, runs.LORA], ids=["whole", "lora"])
def test_a_later_ppo_run_continues_from_the_value_head(lora, model_folder, tmp_path):
    run = runs.trained("PPO", model_folder(), tmp_path, peft_config=lora)
    run.save_model()
    assert runs.weights(run)["value_head.weight"].any() and len(list(tmp_path.glob("*.safetensors"))) == 1
    assert not runs.changed(
        runs.weights(run), runs.weights(runs.trainer("PPO", tmp_path, tmp_path / "later"))
    )


@pytest.mark.parametrize(
    ("kind", "name", "lora"),
    [("PPO", "value_model", None), ("PRIME", "prm_model", None), ("PRIME", "prm_model", runs.LORA)],
)
def test_a_later_run_continues_from_the_critic_or_reward_model(kind, name, lora, model_folder, tmp_path):
    def its_weights(run):
        return {
            name: view.clone()
            for name, view in (run._models.critic or run._models.reward_model).engine.parameters().items()
        }

    options = {"value_model_path": model_folder("qwen2")} if kind == "PPO" else {"prm_learning_rate": 1e-2}
    run = runs.trainer(kind, model_folder(), tmp_path, options, peft_config=lora)
    start = its_weights(run)
    run.train()
    run.save_model()
    later = runs.trainer(kind, tmp_path, tmp_path / "later", {f"{name}_path": str(tmp_path / name)})
    assert runs.changed(start, its_weights(run)) and not runs.changed(its_weights(run), its_weights(later))
    runs.trained("SFT", model_folder(), tmp_path).save_model()
    assert not (tmp_path / name).exists() and (tmp_path / "previous-runs/run-1" / name).is_dir()


def test_a_save_that_fails_leaves_the_earlier_model(model_folder, tmp_path, monkeypatch):
    run = runs.trainer("SFT", model_folder(), tmp_path)
    run.save_model()
    run.train()
    files = sorted(tmp_path.iterdir())
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    monkeypatch.setattr(run.processing_class, "save_pretrained", full)
    with pytest.raises(BurnishError, match="No space left"):
        run.save_model()
    assert sorted(tmp_path.iterdir()) == files
    assert not runs.changed(tiny.model().state_dict(), load_whole(tmp_path).state_dict())
