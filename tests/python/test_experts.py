"""Mixtures of experts on the native path. test_families.py has what they share with other families."""

import json

import multi_rank
import peer
import peft
import pytest
import runs
import tiny
import torch
import traces
from safetensors.torch import load_file
from test_families import NATIVE, assert_same_run
from test_general_equals import train
from test_models import TOKENS, assert_same_logits, load
from transformers import AutoModelForCausalLM

from burnish import BurnishError

pytestmark = pytest.mark.every_device

FAMILIES = ["qwen3_moe", "mixtral", "qwen3_5_moe_text"]
families = pytest.mark.parametrize("family", FAMILIES)
ACCUMULATED = {"gradient_accumulation_steps": 2}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
SAVING = {"save_strategy": "steps", "save_steps": 1}


@pytest.mark.parametrize(
    "kind, family, micro_batch_tokens",
    [
        ("SFT", "qwen3_moe", 20),
        ("SFT", "mixtral", 150),
        ("DPO", "qwen3_5_moe_text", 20),
        ("DPO", "qwen3_moe", 1000),
        ("GRPO", "qwen3_moe", 20),
        ("GRPO", "qwen3_5_moe_text", 1000),
        ("RLOO", "mixtral", 1000),
    ],
)
def test_the_balance_loss_is_pooled_as_in_trl(kind, family, micro_batch_tokens, tmp_path):
    ours = NATIVE | {"micro_batch_tokens": micro_batch_tokens}
    found = peer.compare(
        kind, tmp_path, ACCUMULATED, family=family, ours=ours, unlike=["frac_reward_zero_std"]
    )
    assert min(found.logged("aux_loss")) > 1


def test_the_balance_loss_alone_reaches_the_router(tmp_path):
    """With equal rewards there is no advantage, so the last layer's experts get no gradient."""
    found = traces.ours(
        "GRPO", traces.policy("qwen3_moe"), tmp_path, NATIVE, rewards=[lambda completion_ids: [1] * 8]
    )
    assert found.gradients[0]["model.layers.1.mlp.gate.weight"].any()
    assert not found.gradients[0]["model.layers.1.mlp.experts.down_proj"].any()


@pytest.mark.parametrize("coefficient", [0.0, 2.0])
def test_the_balance_loss_takes_the_given_coefficient(coefficient, tmp_path):
    found = peer.compare(
        "GRPO", tmp_path, {"router_aux_loss_coef": coefficient}, family="qwen3_moe", ours=NATIVE
    )
    assert bool(found.logged("aux_loss")) == bool(coefficient)


def test_an_expert_that_gets_no_token_gets_no_gradient(tmp_path):
    rows = [{"input_ids": TOKENS[:2]}] * 4
    found = peer.compare("SFT", tmp_path, {}, family="qwen3_moe", ours=NATIVE, train_dataset=rows)
    assert found.gradients[0]["model.layers.0.mlp.experts.gate_up_proj"].flatten(1).any(1).sum() <= 6


@pytest.mark.parametrize(
    "values",
    [
        {"norm_topk_prob": True, "attention_bias": True},
        {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 5},
        {"decoder_sparse_step": 2, "num_experts_per_tok": 1},
        {"num_experts": 3, "hidden_act": "gelu_pytorch_tanh"},
    ],
    ids=str,
)
def test_other_config_values(values, tmp_path):
    def run(options):
        return traces.ours("GRPO", traces.policy("qwen3_moe", **values), tmp_path, options)

    assert_same_run(run(NATIVE), run({"model_impl": "transformers"}))


def test_jitter_sends_mixtral_to_the_general_path():
    with pytest.raises(BurnishError, match="router_jitter_noise"):
        load(tiny.model("mixtral", router_jitter_noise=0.1))


@families
@pytest.mark.parametrize("by_expert", [True, False])
def test_both_layouts_load_and_frozen_weights_are_saved_exactly(family, by_expert, tmp_path):
    module = tiny.model(family)
    folder = tiny.save(module, tmp_path / "model", save_original_format=by_expert)
    assert_same_logits(load(folder), module)
    options = NATIVE | {"bf16": True, "learning_rate": 0.0, "save_merged_model": True}
    run = runs.trained(
        "SFT", folder, tmp_path / "run", options, peft_config=peft.LoraConfig(target_parameters=STACKS)
    )
    run.save_model()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(saved.state_dict(), module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_saved_model_has_the_names_of_the_published_ones(family, model_folder, tmp_path):
    runs.trained("SFT", model_folder(family), tmp_path, NATIVE).save_model()
    saved, original = (
        load_file(f"{folder}/model.safetensors") for folder in (tmp_path, model_folder(family))
    )
    assert saved.keys() == original.keys()
    assert any(".experts.3." in name for name in saved)


@pytest.mark.parametrize("adapter", ["new", "trained"])
@pytest.mark.parametrize(
    "kind, family", [("SFT", "mixtral"), ("GRPO", "qwen3_moe"), ("DPO", "qwen3_5_moe_text")]
)
def test_lora_on_all_linear_layers_equals_trl(kind, family, adapter, tmp_path):
    found = peer.compare(kind, tmp_path, {}, family=family, adapter=adapter, ours=NATIVE)
    assert ("model.layers.0.mlp.experts.base_layer.lora_B.weight" in found.start) == (
        family != "qwen3_5_moe_text"
    )


@pytest.mark.parametrize(
    "family, settings",
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("mixtral", {"target_parameters": STACKS[:1], "use_rslora": True}),
        ("qwen3_5_moe_text", {"target_parameters": ["1.mlp.experts.gate_up_proj", STACKS[1], "gate.weight"]}),
        (
            "llama",
            {"target_modules": "all-linear", "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        ),
    ],
    ids=str,
)
def test_an_adapter_loads_in_peft_and_in_burnish_and_merges(family, settings, model_folder, tmp_path):
    run = runs.trained(
        "SFT", model_folder(family), tmp_path / "run", NATIVE, peft_config=peft.LoraConfig(r=4, **settings)
    )
    run.save_model()
    assert not (tmp_path / "run/base_model").exists()
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")
    runs.assert_computes_as(loaded, run)
    runs.assert_computes_as(run.model, run)
    assert_same_logits(load(str(tmp_path / "run")), loaded)
    run.args.save_merged_model = True
    run.save_model(tmp_path / "merged")
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), run)


def test_lora_dropout_on_experts_is_refused(model_folder, tmp_path):
    lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)
    with pytest.raises(BurnishError, match="lora_dropout"):
        runs.trainer("SFT", model_folder("qwen3_moe"), tmp_path, peft_config=lora)


def reused(folder, options):
    """Each rollout serves three updates, between which the routers change much."""
    options = NATIVE | {"max_steps": 3, "num_iterations": 3, "learning_rate": 0.05, "beta": 0.1} | options
    return runs.trainer("GRPO", tiny.model("qwen3_moe"), folder, options, processing_class=tiny.tokenizer())


def test_router_replay_changes_only_later_updates_and_survives_a_checkpoint(tmp_path):
    replayed, free = reused(tmp_path / "a", SAVING), reused(tmp_path / "b", {"router_replay": False})
    replayed.train()
    free.train()
    norms = [[entry["grad_norm"] for entry in run.state.log_history[:3]] for run in (replayed, free)]
    assert norms[0][0] == pytest.approx(norms[1][0], rel=1e-4)
    assert norms[0][1] != pytest.approx(norms[1][1], rel=1e-2)
    resumed = reused(tmp_path / "c", SAVING)
    resumed.train(str(tmp_path / "a/checkpoint-1"))
    torch.testing.assert_close(runs.weights(resumed), runs.weights(replayed), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind, size, options",
    [
        ("GRPO", 2, {"pipeline_parallel_degree": 2}),
        ("GRPO", 2, {"fsdp": "full_shard"}),
        ("SFT", 2, {"pipeline_parallel_degree": 2}),
        ("SFT", 2, {"fsdp": "full_shard"}),
    ],
    ids=str,
)
def test_replay_and_the_balance_loss_do_not_depend_on_the_ranks(kind, size, options, launch, tmp_path):
    folder = tiny.save(traces.policy("qwen3_moe", num_hidden_layers=3), tmp_path / "model")
    iterations = (("num_iterations", 2),) if kind == "GRPO" else ()
    case = multi_rank.Case(kind, folder, accumulation=2, options=iterations)
    multi_rank.check(launch(size), case, tmp_path / "run", options)


@pytest.mark.parametrize("kind", ["PPO", "PRIME"])
def test_other_rl_trainers_equal_the_general_path(kind, tmp_path):
    found = train(kind, "qwen3_moe", tmp_path, NATIVE | {"router_replay": False})
    assert_same_run(found, train(kind, "qwen3_moe", tmp_path, {"model_impl": "transformers"}))


def test_greedy_decoding_with_an_adapter_equals_peft(model_folder):
    module = peft.get_peft_model(
        tiny.model("qwen3_moe"), peft.LoraConfig(target_parameters=STACKS, init_lora_weights=False)
    )
    expected = tiny.greedy(module, TOKENS[:9], 12)
    options = json.dumps({"temperature": 0, "num_generations": 2, "max_completion_length": 12})
    assert load(module).engine.generate([TOKENS[:9]], options) == [expected] * 2


@pytest.mark.parametrize("family, module", [("qwen3_moe", "mlp"), ("qwen3_5_text", "linear_attn")])
def test_an_adapter_that_saves_a_whole_mixer_or_feed_forward_loads_again(
    family, module, model_folder, tmp_path
):
    lora = {"target_modules": ["q_proj"], "modules_to_save": [module]}
    run = runs.trained("SFT", model_folder(family), tmp_path, NATIVE, peft_config=lora)
    run.save_model()
    assert load(str(tmp_path)).engine.logits(TOKENS).equal(run.engine_model.logits(TOKENS))


@pytest.mark.parametrize(
    "lora, message",
    [
        ({"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up"]}, "matches no parameter"),
        ({"target_modules": "all-linear", "lora_dropout": 0.05}, "include experts.*lora_dropout to 0"),
    ],
)
def test_a_mistake_in_an_adapter_for_experts_is_explained(lora, message, model_folder, tmp_path):
    with pytest.raises(BurnishError, match=message):
        runs.trainer("SFT", model_folder("qwen3_moe"), tmp_path, peft_config=lora)


def test_an_adapter_on_experts_is_refused_with_a_peft_that_has_another_layout(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(peft, "__version__", "0.18.0")
    lora = {"r": 2, "target_parameters": ["mlp.experts.down_proj"]}
    with pytest.raises(BurnishError, match=r"needs PEFT 0\.20 or later"):
        runs.trainer("SFT", model_folder("qwen3_moe"), tmp_path, peft_config=lora)
