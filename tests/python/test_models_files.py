"""What a model's config, generation config and weights say is honoured or refused."""

import json
import re
from pathlib import Path

import pytest
import runs
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_models import assert_same_logits, edited_copy, load
from transformers import AutoModelForCausalLM, GenerationConfig

from burnish import BurnishError
from burnish.cli import main
from burnish.evaluation import evaluate
from burnish.models import ModelSource, load_classifier, support
from burnish.models.config import ARCHITECTURE_KEYS

AUTO_MAP = {"AutoModelForCausalLM": "modeling_mine.Mine"}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def with_tensors(folder, tmp_path, change):
    path = edited_copy(folder, tmp_path) / "model.safetensors"
    tensors = load_file(path) | change
    save_file({name: value for name, value in tensors.items() if value is not None}, path, {"format": "pt"})
    return str(path.parent)


def with_generation(folder, tmp_path, **values):
    path = edited_copy(folder, tmp_path) / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return str(path.parent)


def test_each_config_key_that_transformers_reads_has_been_considered():
    """A failure after an upgrade names a key to implement, refuse, or list here as harmless."""
    root = Path(transformers.__file__).parent
    names = [family.removesuffix("_text") for family in tiny.FAMILIES | tiny.VARIANTS]
    paths = [root / f"models/{name}/modeling_{name}.py" for name in names]
    paths += [root / name for name in ("masking_utils.py", "cache_utils.py", "modeling_rope_utils.py")]
    reading = r"(?<![\w`])(?:self\.)?config\.([a-z]\w+)\b(?!\()|attr\((?:self\.)?config, \"(\w+)\""
    # The classes of a vision tower read a config of their own.
    texts = [re.sub(r"(?ms)^class \w*Vision.*?(?=^class |^def )", "", path.read_text()) for path in paths]
    read = {a or b for text in texts for a, b in re.findall(reading, text)}
    harmless = {"num_labels", "classifier_dropout", "hidden_dropout", "json", "default_theta"}
    harmless |= {
        "layers_block_type",
        "mm_tokens_per_image",
        "vision_config",
    }  # An alias, and a vision model's.
    known = {*ARCHITECTURE_KEYS, *support.UNSUPPORTED_KEYS, *harmless, "attn_logit_softcapping"}
    assert len(read) > 30
    assert {key for key in read - known if not support._ACCEPTED_FIELDS.fullmatch(key)} == set()


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("phi3", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}),
        ("granitemoehybrid", {"num_local_experts": 2}),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}),
        ("olmo2", {"sliding_window": 4}),
        ("smollm3", {"use_sliding_window": False}),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"sliding_window": 4}),
        ("gpt2", {"sliding_window": 4}),
        ("llama", {"attention_chunk_size": 4}),
        ("llama", {"transformers_weights": "other.safetensors"}),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}),
        ("llama", {"is_causal": False}),
        ("llama", {"is_encoder_decoder": True}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}),
        ("qwen3", {"kv_sharing_modes": ["own", "reuse"]}),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 5.0}}}),
    ],
    ids=str,
)
def test_a_key_that_transformers_reads_and_we_lack_is_refused(family, values, model_folder, tmp_path):
    with pytest.raises(BurnishError, match=next(iter(values))):
        load(edited_copy(model_folder(family), tmp_path, **values))


@pytest.mark.parametrize(
    "values",
    [
        {"own_key": 1, "logits_scaling": 8.0, "loss_type": "ForMaskedLM", "rope_interleaved": True},
        {"auto_map": AUTO_MAP, "is_causal": True, "attention_chunk_size": None, "sliding_window": 512},
        {"layer_types": ["full_attention"] * 2},
        {"rope_parameters": LINEAR | {"rope_theta": 50.0, "own_key": 3}},
        {"original_max_position_embeddings": 16},
    ],
    ids=str,
)
def test_other_keys_give_what_transformers_gives(values, model_folder, tmp_path):
    folder = edited_copy(model_folder(), tmp_path, **values)
    assert_same_logits(load(folder), AutoModelForCausalLM.from_pretrained(folder))


def test_a_refused_key_can_be_cleared(model_folder, tmp_path):
    folder = edited_copy(model_folder(), tmp_path, sliding_window=4, attention_chunk_size=4)
    assert_same_logits(load(folder, {"sliding_window": None, "attention_chunk_size": None}), tiny.model())


@pytest.mark.parametrize(
    "options", [{"trust_remote_code": True}, {"model_init_kwargs": {"trust_remote_code": True}}]
)
def test_a_models_own_code_is_refused_when_it_is_trusted(options, model_folder, tmp_path):
    with pytest.raises(BurnishError, match="auto_map"):
        runs.trainer(
            "SFT",
            edited_copy(model_folder(), tmp_path, auto_map=AUTO_MAP),
            tmp_path / "run",
            options | {"model_impl": "burnish"},
        )
    assert runs.trained("SFT", model_folder(), tmp_path / "run", options).state.global_step == 2


@pytest.mark.parametrize(
    ("kwargs", "rope"),
    [
        ({"rope_scaling": LINEAR}, LINEAR | {"rope_theta": 1000.0}),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, LINEAR | {"rope_theta": 1000.0}),
        ({"rope_parameters": LINEAR}, LINEAR | {"rope_theta": 1000.0}),
        ({"rope_scaling": LINEAR, "rope_theta": 50.0}, LINEAR | {"rope_theta": 50.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 1000.0}),
        ({"rope_theta": 50.0}, tiny._LLAMA3_ROPE | {"rope_theta": 50.0}),
        ({"rope_parameters": {"factor": 2.0}}, tiny._LLAMA3_ROPE | {"factor": 2.0}),
    ],
    ids=str,
)
def test_a_change_of_rope_keeps_what_it_does_not_name(kwargs, rope, model_folder, tmp_path):
    expected = tiny.model(rope_parameters=rope)
    run = runs.trainer("SFT", model_folder(), tmp_path, {"model_init_kwargs": kwargs})
    runs.assert_computes_as(expected, run)
    run.save_model()
    assert_same_logits(load(tmp_path), expected)


def test_none_in_model_init_kwargs_is_a_value(model_folder):
    live = load(model_folder("mistral"), {"sliding_window": None, "use_cache": None, "variant": None})
    assert_same_logits(live, tiny.model("mistral", sliding_window=None))


@pytest.mark.parametrize(
    "kwargs",
    [
        {"variant": "ema"},
        {"key_mapping": {"a": "b"}},
        {"attn_implementation": "mine"},
        {"model_type": "mistral"},
        {"rope_scaling": {"factor": 2.0}},
        {"rope_scaling": "linear"},
    ],
    ids=str,
)
def test_model_init_kwargs_that_we_cannot_follow_are_refused(kwargs, model_folder):
    with pytest.raises(BurnishError, match=next(iter(kwargs))):
        load(model_folder("qwen2"), kwargs)


def test_model_init_kwargs_next_to_a_loaded_model():
    harmless = {"attn_implementation": "sdpa", "use_cache": False, "rms_norm_eps": 1e-6, "dtype": "bfloat16"}
    assert ModelSource.of(tiny.model(), harmless).dtype == "bfloat16"
    for kwargs in ({"rms_norm_eps": 0.1}, {"quantization_config": {"load_in_4bit": True}}):
        with pytest.raises(BurnishError, match=next(iter(kwargs))):
            ModelSource.of(tiny.model(), kwargs)


@pytest.mark.parametrize(
    "values",
    [
        *({"suppress_tokens": [5]}, {"begin_suppress_tokens": [5]}, {"bad_words_ids": [[5]]}),
        *({"min_new_tokens": 3}, {"no_repeat_ngram_size": 2}, {"forced_eos_token_id": 0}),
        *({"sequence_bias": [[[5], 2.0]]}, {"typical_p": 0.5}, {"stop_strings": ["."]}, {"num_beams": 2}),
        *({"top_h": 0.4}, {"eta_cutoff": 0.1}, {"guidance_scale": 2.0}, {"token_healing": True}),
    ],
    ids=str,
)
def test_a_field_that_changes_sampling_is_refused_until_it_is_cleared(values, model_folder, tmp_path):
    folder, (name,) = with_generation(model_folder(), tmp_path, **values), values
    with pytest.raises(BurnishError, match=f"sets {name}.*model_init_kwargs '{{\"{name}\": null}}'"):
        ModelSource.of(folder).sampling({})
    assert ModelSource.of(folder, {name: None}).sampling({"top_k": 3}) == {"top_k": 3}


def test_fields_that_our_options_replace_or_that_do_nothing_are_accepted(model_folder, tmp_path):
    values = GenerationConfig._get_default_generation_params() | {"suppress_tokens": [], "own_key": 1}
    values |= {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1, "min_p": 0.2}
    source = ModelSource.of(with_generation(model_folder(), tmp_path, **values))
    assert source.sampling({"min_p": 0.0}) == {"min_p": 0.0}
    assert source.sampling({"min_p": None}) == {"min_p": 0.2}


def test_generation_fields_in_an_old_config_count(model_folder, tmp_path):
    folder = edited_copy(model_folder(), tmp_path, no_repeat_ngram_size=2)
    assert ModelSource.of(folder).sampling({}) == {}
    (folder / "generation_config.json").unlink()
    with pytest.raises(BurnishError, match="no_repeat_ngram_size"):
        ModelSource.of(folder).sampling({})


def test_a_generate_method_of_ones_own_is_refused():
    model = tiny.model()
    model.generate = lambda *_, **__: None
    with pytest.raises(BurnishError, match="its own generate"):
        ModelSource.of(model).sampling({})


def test_the_generation_config_matters_only_where_we_generate(model_folder, tmp_path, capsys):
    folder = with_generation(model_folder(), tmp_path, suppress_tokens=[5])
    run = runs.trained("SFT", folder, tmp_path / "sft")
    run.save_model()
    assert GenerationConfig.from_pretrained(tmp_path / "sft").suppress_tokens == [5]
    later = runs.trainer("GRPO", model_folder(), tmp_path / "later")
    later.model.generation_config = GenerationConfig(suppress_tokens=[5])
    for attempt in (
        lambda: run.generate(["The sky"]),
        lambda: runs.trainer("GRPO", folder, tmp_path / "grpo"),
        lambda: evaluate(folder, runs.PROMPTS, runs.even),
        later.train,
    ):
        with pytest.raises(BurnishError, match="suppress_tokens"):
            attempt()
    run.model.generation_config.suppress_tokens = None
    assert len(run.generate(["The sky"], max_new_tokens=2)) == 1
    command = ["generate", "--model", folder, "--prompt", "Hi", "--max_new_tokens", "2"]
    assert main(command) == 2
    assert "suppress_tokens" in capsys.readouterr().err
    assert main([*command, "--model_init_kwargs", '{"suppress_tokens": null}']) == 0


def test_a_classifier_without_its_head_is_refused(classifier_folder, model_folder, tmp_path):
    folder = with_tensors(classifier_folder(), tmp_path, {"score.weight": None})
    for attempt in (
        lambda: runs.trainer("GRPO", model_folder(), tmp_path / "run", reward_funcs=folder),
        lambda: runs.trainer("PPO", model_folder(), tmp_path / "run", value_model=folder),
        lambda: runs.trainer("Reward", folder, tmp_path / "run"),
    ):
        with pytest.raises(BurnishError, match=r"no score\.weight"):
            attempt()


def test_a_reward_adapter_without_its_head_is_refused(classifier_folder, tmp_path):
    runs.trainer("Reward", classifier_folder(), tmp_path, peft_config=runs.LORA).save_model()
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    del tensors["base_model.model.score.weight"]
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(BurnishError, match=r"no score\.weight"):
        load_classifier(str(tmp_path), use_cpu=True, bf16=False)


@pytest.mark.parametrize(
    "name",
    [
        "score.bias",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.2.mlp.up_proj.weight",
        "gate.weight",
    ],
)
def test_a_tensor_that_the_config_has_no_place_for_is_refused(name, classifier_folder, tmp_path):
    folder = with_tensors(classifier_folder(), tmp_path, {name: torch.ones(1)})
    with pytest.raises(BurnishError, match=name):
        load_classifier(folder, use_cpu=True, bf16=False)


def test_old_buffers_are_harmless_and_other_heads_are_named(model_folder, tmp_path, caplog):
    names = ("model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight")
    folder = with_tensors(model_folder(), tmp_path, {name: torch.ones(1) for name in names})
    assert_same_logits(load(folder), tiny.model())
    assert "v_head.summary.weight" in caplog.text and "inv_freq" not in caplog.text
    load(folder, head="scores", labels=1)
    assert "lm_head.weight" in caplog.text


def test_layers_are_left_out_only_on_purpose(model_folder, tmp_path):
    expected = AutoModelForCausalLM.from_pretrained(model_folder(), num_hidden_layers=1)
    assert_same_logits(load(model_folder(), {"num_hidden_layers": 1}), expected)
    with pytest.raises(BurnishError, match=r"model\.layers\.1\."):
        load(edited_copy(model_folder(), tmp_path, num_hidden_layers=1))
