"""Qwen3.5's recurrent layers. transformers leaks state between packed rows, so it gets one row at a time."""

import json
import random

import peft
import pytest
import runs
import tiny
import torch
import traces
from test_families import NATIVE
from test_models import TOKENS, assert_same_logits, load
from tools.families import trial

from burnish import BurnishError

pytestmark = pytest.mark.every_device

HYBRID = "qwen3_5_text"


def random_tokens(draw, length):
    return [draw.randrange(3, tiny.VOCABULARY) for _ in range(length)]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_packed_rows_that_branch_across_chunks_get_their_own_gradients(seed, fused, tmp_path):
    draw = random.Random(seed)
    stem = random_tokens(draw, 63 + seed)
    branch = stem + random_tokens(draw, 70)
    rows = [[*branch, 5, 6], branch + random_tokens(draw, 130), [*stem, 7, 8], random_tokens(draw, 2 + seed)]
    layers = {
        "layer_types": [["linear_attention", "full_attention"], ["full_attention", "linear_attention"]][
            seed % 2
        ]
    }
    layers["rms_norm_eps"] = 1e-6
    module = tiny.model(HYBRID, **layers)
    trial.reference_loss(module, rows).backward()
    options = NATIVE | {"max_steps": 1, "use_fused_kernels": fused}
    dataset = [{"input_ids": row} for row in rows]
    found = traces.ours("SFT", tiny.model(HYBRID, **layers), tmp_path, options, train_dataset=dataset)
    expected = {name: parameter.grad for name, parameter in module.named_parameters()}
    traces.assert_same_tensors(found.gradients[0], expected, "gradient")


@pytest.mark.parametrize("live", [1, 3, 64])
def test_samples_of_prompts_that_start_alike_continue_their_own_states(live):
    """The first two prompts are shorter than the convolution, which must not read an earlier one's inputs."""
    module = tiny.model(HYBRID)
    prompts = [TOKENS[:70], TOKENS[:1], TOKENS[3:5], TOKENS[:30], TOKENS[:70], TOKENS[:40] + TOKENS[:9]]
    options = {"temperature": 0, "num_generations": 2, "max_completion_length": 9, "max_live_sequences": live}
    expected = [tiny.greedy(module, prompt, 9) for prompt in prompts for _ in range(2)]
    assert load(module).engine.generate(prompts, json.dumps(options)) == expected


@pytest.mark.parametrize(
    "values",
    [
        {"linear_conv_kernel_dim": 2, "linear_num_value_heads": 2, "attention_bias": True},
        {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 6},
        {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}},
    ],
    ids=str,
)
def test_other_config_values(values):
    assert_same_logits(load(tiny.model(HYBRID, **values)), tiny.model(HYBRID, **values))


@pytest.mark.parametrize(
    "values",
    [{"linear_key_head_dim": 256}, {"layer_types": ["linear_attention"] * 2}, {"hidden_act": "gelu_new"}],
    ids=str,
)
def test_what_is_not_built_is_refused_by_name(values):
    with pytest.raises(BurnishError, match=next(iter(values))):
        load(tiny.model(HYBRID, **values))


def test_the_default_adapter_reaches_the_recurrent_layers(model_folder, tmp_path):
    run = runs.trained("SFT", model_folder(HYBRID), tmp_path, NATIVE, peft_config=peft.LoraConfig())
    assert runs.weights(run)["model.layers.0.linear_attn.in_proj_qkv.lora_B.weight"].any()
    run.save_model()
    runs.assert_computes_as(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path), run)


@pytest.mark.parametrize("family", [HYBRID, "qwen3_5_moe_text"])
def test_bfloat16_is_close_to_float32(family, tmp_path):
    values = (
        {"num_experts": 3} if "moe" in family else {}
    )  # Rounding cannot change a pick of all the experts.
    found, expected = (
        traces.flat(
            traces.ours("SFT", tiny.model(family, **values), tmp_path, NATIVE | {"bf16": bf16}).gradients[0]
        )
        for bf16 in (True, False)
    )
    assert 0 < torch.dist(found, expected) < 0.1 * expected.norm()
