"""DoRA and LoRA's Gaussian initialisation, on the native path."""

import multi_rank
import peft
import pytest
import runs
import tiny
import torch
import traces
from test_cuda_values import check, short_case
from test_families import NATIVE, assert_same_run
from test_quantization import decoded_model, dense_folder, four_bits
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.every_device

DORA = {"r": 4, "lora_alpha": 6, "use_dora": True, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def adapted(family, **settings):
    module = peft.get_peft_model(traces.policy(family), peft.LoraConfig(**DORA | settings))
    with torch.no_grad():
        for value in (value for value in module.parameters() if value.requires_grad):
            value += torch.randn(value.shape, generator=torch.Generator().manual_seed(len(value))) * 0.1
    return module


@pytest.mark.parametrize(
    "kind, family, settings",
    [
        ("SFT", "qwen2", {}),
        ("GRPO", "llama", {"target_modules": ["k_proj", "up_proj"]}),
        ("GRPO", "qwen2", {"lora_dropout": 0.3, "target_modules": ["v_proj", "down_proj"]}),
        ("DPO", "gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_it_equals_pefts_layers(kind, family, settings, tmp_path):
    def run(options):
        torch.manual_seed(0)
        options = options | {"weight_decay": 0.1} | ({"beta": 0.1} if kind == "GRPO" else {})
        return traces.ours(kind, adapted(family, **settings), tmp_path, options)

    found = run(NATIVE)
    assert any(value.any() for name, value in found.gradients[0].items() if "magnitude" in name)
    if not settings.get("lora_dropout"):
        assert_same_run(found, run({"model_impl": "transformers"}))
    runs.assert_computes_as(found.run.model, found.run)


def test_with_dropout_the_gradient_is_that_of_the_loss(tmp_path):
    """A step's masks are fixed, so a finite difference applies. Scaling m leaves the norm as it is."""

    def step(name=None, factor=1.0):
        torch.manual_seed(0)
        module = adapted("qwen2", lora_dropout=0.4)
        if name:
            module.get_parameter(f"base_model.model.{name}.default.weight").data *= factor
        return traces.ours("SFT", module, tmp_path, NATIVE | {"max_steps": 1})

    trace = step()
    for name in (
        f"model.layers.0.{part}.lora_magnitude_vector" for part in ("self_attn.v_proj", "mlp.down_proj")
    ):
        above, below = (step(name, factor).logged("loss")[0] for factor in (1.01, 0.99))
        assert (above - below) / 0.02 == pytest.approx(
            float(trace.gradients[0][name] @ trace.start[name]), abs=3e-4
        )


@pytest.mark.parametrize("family, quantization", [("qwen2", None), ("gpt2", None), ("llama", four_bits())])
def test_it_starts_as_its_base_and_is_saved_for_peft(family, quantization, tmp_path):
    folder = dense_folder(tmp_path, family)
    run = runs.trainer(
        "SFT", folder, tmp_path / "run", NATIVE, peft_config=DORA, quantization_config=quantization
    )
    base = decoded_model(folder, run.engine_model)
    runs.assert_computes_as(base, run)
    run.train()
    run.save_model()
    runs.assert_computes_as(peft.PeftModel.from_pretrained(base, tmp_path / "run"), run)
    again = runs.trainer("SFT", tmp_path / "run", tmp_path / "again", NATIVE | {"save_merged_model": True})
    again.save_model()
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(tmp_path / "again"), run)


@pytest.mark.parametrize("layout", [{"fsdp": "full_shard"}, {"pipeline_parallel_degree": 2}], ids=str)
def test_it_is_sharded_and_pipelined(layout, launch, deep_folder, tmp_path):
    multi_rank.check(launch(2), multi_rank.Case("GRPO", deep_folder("qwen2"), lora="dora"), tmp_path, layout)


def test_training_follows_generation_in_inference_mode(model_folder, tmp_path):
    run = runs.trainer("GRPO", model_folder(), tmp_path, peft_config=DORA)
    with torch.inference_mode():
        run.generate(["The sky"], max_new_tokens=3)
    assert run.train().global_step == 2


def test_a_captured_decode_step_sees_the_updated_norms(cuda, tmp_path):
    case = short_case(
        "GRPO", tiny.save(traces.policy(), tmp_path / "model"), lora="dora", options=(("max_steps", 3),)
    )
    assert check(cuda, case, tmp_path / "run").graph_launches > 0


def test_gaussian_initialisation_has_pefts_deviation(tmp_path):
    lora = {"r": 8, "init_lora_weights": "gaussian", "target_modules": "all-linear"}
    for family in ("llama", "qwen3_moe"):
        run = runs.trainer(
            "SFT",
            tiny.save(tiny.model(family), tmp_path / family),
            tmp_path / "run",
            NATIVE,
            peft_config=lora,
        )
        module = peft.get_peft_model(tiny.model(family), peft.LoraConfig(**lora))
        for name, value in runs.weights(run).items():
            if ".lora_" in name:
                theirs = module.get_parameter(
                    f"base_model.model.{name}".replace(".weight", ".default.weight")
                )
                assert float(value.std()) == pytest.approx(float(theirs.detach().std()), rel=0.25), name
