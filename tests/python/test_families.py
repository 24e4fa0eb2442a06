"""The native families that vary Llama's layers equal transformers, and themselves under any plan."""

import json
import random

import peer
import peft
import pytest
import runs
import tiny
import torch
import traces
from test_models import TOKENS, assert_same_logits, edited_copy, load
from tools.families import trial
from transformers import AutoModelForCausalLM

from burnish import BurnishError
from burnish.models import ModelSource, is_supported

pytestmark = pytest.mark.every_device

NATIVE = {"model_impl": "burnish"}
variants = pytest.mark.parametrize("variant", tiny.VARIANTS)
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "original_max_position_embeddings": 64, "factor": 8.0}


def assert_same_run(found, expected):
    assert found.rollouts == expected.rollouts
    traces.assert_same(found, expected, unlike=["state_bytes"])


@variants
def test_logits_and_cached_decoding_equal_transformers(variant, model_folder):
    module = tiny.model(variant)
    prompts = [TOKENS[:9], TOKENS[:70], TOKENS[:70] + TOKENS[:15]]
    expected = [tiny.greedy(module, prompt, 14) for prompt in prompts]
    options = json.dumps({"temperature": 0, "num_generations": 1, "max_completion_length": 14})
    for fused in (True, False):
        live = load(model_folder(variant), fused=fused)
        assert_same_logits(live, module)
        assert_same_logits(live, module, TOKENS + TOKENS[:1])
        assert live.engine.generate(prompts, options) == expected
    assert is_supported(module)


@variants
def test_sft_equals_trl(variant, tmp_path):
    """TRL logs a balance loss of 0 for a Granite 4 that has no experts."""
    peer.compare("SFT", tmp_path, {"weight_decay": 0.1}, family=variant, ours=NATIVE, unlike=["aux_loss"])


@variants
def test_grpo_equals_the_general_path(variant, tmp_path):
    """The native run shares prompts and reuses generation's activations. The second one recomputes them."""

    def train(options):
        model = traces.policy(variant, num_hidden_layers=4, **tiny.layer_lists(variant, 4))
        return traces.ours("GRPO", model, tmp_path, {"beta": 0.1, "max_completion_length": 12} | options)

    expected = train({"model_impl": "transformers"})
    assert_same_run(train(NATIVE), expected)
    assert_same_run(train(NATIVE | {"activation_checkpointing": True, "micro_batch_tokens": 20}), expected)


@variants
def test_what_is_saved_loads_in_transformers_and_resumes_exactly(variant, model_folder, tmp_path):
    options = NATIVE | {"save_strategy": "steps", "save_steps": 1, "full_determinism": True}
    unbroken = runs.trained("SFT", model_folder(variant), tmp_path / "first", options)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "first/checkpoint-2")
    assert saved.config.rope_parameters.items() >= tiny.config(variant).rope_parameters.items()
    runs.assert_computes_as(saved, unbroken)
    resumed = runs.trainer("SFT", model_folder(variant), tmp_path / "second", options)
    resumed.train(str(tmp_path / "first/checkpoint-1"))
    torch.testing.assert_close(runs.weights(resumed), runs.weights(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize("variant", ["gemma3_text", "phi3", "granitemoehybrid", "olmo2"])
def test_an_adapter_loads_in_peft(variant, model_folder, tmp_path):
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    run = runs.trained("SFT", model_folder(variant), tmp_path, NATIVE, peft_config=lora)
    run.save_model()
    runs.assert_computes_as(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path), run)


@pytest.mark.parametrize("variant", ["gemma3_text", "granite", "olmo3"])
def test_bfloat16_is_as_close_to_float32_as_transformers(variant, model_folder):
    exact = tiny.logits(tiny.model(variant), TOKENS)
    theirs = tiny.logits(
        AutoModelForCausalLM.from_pretrained(model_folder(variant), dtype="bfloat16"), TOKENS
    )
    ours = load(model_folder(variant), bf16=True).engine.logits(TOKENS).cpu()
    assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm()


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("qwen3", {"rope_parameters": YARN}),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}}),
        ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("mistral", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("gemma3_text", {"attention_bias": True, "num_key_value_heads": 1, "hidden_activation": "silu"}),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2, "tie_word_embeddings": False}),
        ("phi3", {"sliding_window": 5, "rope_parameters": {"partial_rotary_factor": 0.25}}),
        ("granite", {"attention_bias": True, "mlp_bias": True}),
        ("granitemoehybrid", {"position_embedding_type": "nope", "attention_bias": True}),
        ("olmo2", {"attention_bias": True, "num_key_value_heads": 1}),
        ("smollm3", {"use_sliding_window": False, "mlp_bias": True}),
    ],
    ids=str,
)
def test_other_config_values(family, values):
    assert_same_logits(load(tiny.model(family, **values)), tiny.model(family, **values))


def test_a_mistral_config_with_layer_types_is_ministral(model_folder, tmp_path):
    folder = edited_copy(model_folder("ministral"), tmp_path, model_type="mistral")
    assert_same_logits(load(folder), tiny.model("ministral"))


def test_yarn_extends_the_context(model_folder):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert ModelSource.of(model_folder("qwen2"), {"rope_scaling": scaling}).context_length == 2048


@pytest.mark.parametrize(
    ("change", "layer_type"),
    [
        ({"rope_theta": 7.0}, "full_attention"),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 7.0}}}, "sliding_attention"),
    ],
)
def test_model_init_kwargs_change_one_layer_types_rope(change, layer_type, model_folder):
    ropes = tiny.config("gemma3_text").rope_parameters
    ropes[layer_type]["rope_theta"] = 7.0
    expected = tiny.model("gemma3_text", rope_parameters=ropes)
    assert_same_logits(load(model_folder("gemma3_text"), change), expected)


@pytest.mark.parametrize("buffer", ["embed_tokens.embed_scale", "rotary_emb.sliding_attention_inv_freq"])
def test_an_edited_buffer_is_not_ignored(buffer):
    module = tiny.model("gemma3_text")
    module.model.get_buffer(buffer).mul_(2)
    with pytest.raises(BurnishError, match=buffer.rpartition(".")[2]):
        load(module)


@pytest.mark.parametrize("seed", range(6))
def test_decoding_equals_recomputation_while_windowed_layers_reuse_their_pages(seed):
    draw = random.Random(seed)
    types = draw.choices(["sliding_attention", "full_attention"], [3, 1], k=draw.randint(1, 5))
    shape = {"num_hidden_layers": len(types), "layer_types": types}
    module = tiny.model("ministral", sliding_window=[2, 16, 17, 18, 33, 40][seed], **shape)
    prompts = [TOKENS[: draw.randint(1, 80)] for _ in range(3)]
    options = json.dumps({"temperature": 0, "num_generations": 1, "max_completion_length": 100})
    for prompt, completion in zip(prompts, load(module).engine.generate(prompts, options), strict=True):
        assert tiny.logits(module, prompt + completion)[len(prompt) - 1 : -1].argmax(1).tolist() == completion


@pytest.mark.parametrize("variant", ["gemma3_text", "smollm3", "granitemoehybrid"])
def test_a_model_with_fewer_layers_trains_and_saves(variant, model_folder, tmp_path):
    options = NATIVE | {"model_init_kwargs": {"num_hidden_layers": 1}}
    run = runs.trained("SFT", model_folder(variant), tmp_path, options)
    run.save_model()
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(tmp_path), run)


@pytest.mark.parametrize(
    ("variant", "change", "message"),
    [
        ("phi3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "the config is invalid"),
        ("olmo3", {"num_hidden_layers": 3}, "the config is invalid"),
        ("smollm3", {"no_rope_layer_interval": 2}, "give no_rope_layers"),
    ],
)
def test_a_change_that_could_not_be_saved_or_has_no_effect_is_refused(variant, change, message, model_folder):
    with pytest.raises(BurnishError, match=message):
        ModelSource.of(model_folder(variant), change)


def test_granite_cannot_be_a_reward_model(model_folder, tmp_path):
    with pytest.raises(BurnishError, match="no sequence classifier for granite"):
        runs.trainer("Reward", model_folder("granite"), tmp_path)


def long_rope(threshold):
    rope = tiny.VARIANTS["phi3"]["rope_parameters"] | {"original_max_position_embeddings": threshold}
    return {"original_max_position_embeddings": threshold, "rope_parameters": rope}


@pytest.mark.parametrize("seed", range(6))
def test_decoding_equals_recomputation_wherever_longrope_switches(seed):
    draw = random.Random(seed)
    threshold, new_tokens = draw.randint(17, 40), draw.randint(2, 33)
    module = tiny.model("phi3", **long_rope(threshold))
    lengths = [threshold + 1, threshold, threshold - 1, max(threshold + 1 - new_tokens, 1), 16]
    prompts = [TOKENS[:length] for length in lengths]
    expected = [tiny.greedy(module, prompt, new_tokens) for prompt in prompts]
    options = json.dumps({"temperature": 0, "num_generations": 1, "max_completion_length": new_tokens})
    engine = load(module).engine
    assert engine.generate(prompts, options) == expected
    assert engine.generate(prompts[-1:], options) == expected[-1:]


def test_sequences_on_both_sides_of_longropes_threshold_get_their_own_gradients(tmp_path):
    prompt = " ".join(tiny.SENTENCES[:4])
    threshold = len(tiny.tokenizer()(prompt).input_ids) + 3

    def train(options):
        model = traces.policy("phi3", **long_rope(threshold))
        options |= {"max_completion_length": 8}
        return traces.ours("GRPO", model, tmp_path, options, train_dataset=[{"prompt": prompt}] * 4)

    found = train(dict(NATIVE))
    lengths = {len(completion) for _, completions in found.rollouts for completion in completions}
    assert min(lengths) <= 3 < max(lengths)
    assert_same_run(found, train({"model_impl": "transformers"}))


@pytest.mark.parametrize("model_impl", ["burnish", "transformers"])
def test_rows_of_similar_length_around_longropes_threshold_get_their_own_gradients(model_impl, tmp_path):
    rows = [TOKENS[:length] for length in (60, 64, 65, 68)]
    module = tiny.model("phi3", **long_rope(64))
    trial.reference_loss(module, rows).backward()
    options, dataset = {"model_impl": model_impl, "max_steps": 1}, [{"input_ids": row} for row in rows]
    found = traces.ours("SFT", tiny.model("phi3", **long_rope(64)), tmp_path, options, train_dataset=dataset)
    expected = {name: parameter.grad for name, parameter in module.named_parameters()}
    traces.assert_same_tensors(found.gradients[0], expected, "gradient")
