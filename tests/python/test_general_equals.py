"""The general path gives the results of the native path, of TRL, and of itself under any plan."""

import json
import shutil
from pathlib import Path

import peer
import peft
import pytest
import runs
import tiny
import torch
import traces
import transformers
from tools.families import trial

pytestmark = pytest.mark.every_device

GENERAL = {"model_impl": "transformers"}
OPTIONS = {
    "GRPO": {"num_iterations": 2, "beta": 0.1},
    "PPO": {"num_ppo_epochs": 2, "max_steps": 2, "learning_rate": 3e-3},
    "PRIME": {"oversample_factor": 1, "prm_learning_rate": 1e-2},
}
ACCUMULATED = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
LONG = [{"text": " ".join(tiny.SENTENCES[:count] * 2)} for count in (1, 8, 2, 6)]


def train(kind, family, folder, options, **arguments):
    model = (tiny.classifier if kind == "Reward" else traces.policy)(family)
    return traces.ours(
        kind, model, folder, OPTIONS.get(kind, {}) | {"weight_decay": 0.1} | options, **arguments
    )


def assert_same_run(found, expected):
    assert found.rollouts == expected.rollouts
    traces.assert_same(found, expected, unlike=["state_bytes"])


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
def test_each_native_family_equals_its_general_path(kind, family, tmp_path, caplog):
    assert_same_run(train(kind, family, tmp_path, GENERAL), train(kind, family, tmp_path, {}))
    assert "runs without" not in caplog.text


@pytest.mark.parametrize("kind", ["Reward", "DPO", "RLOO", "PPO", "PRIME"])
def test_each_trainer_equals_its_native_run(kind, tmp_path):
    assert_same_run(train(kind, "qwen3", tmp_path, GENERAL), train(kind, "qwen3", tmp_path, {}))


def test_a_separate_critic_and_reference_equal_native_ones(tmp_path):
    def run(options):
        others = {"value_model": tiny.classifier(seed=1), "ref_model": tiny.model(seed=2)}
        return train("PPO", "llama", tmp_path, options, **others)

    assert_same_run(run(GENERAL), run({}))


@pytest.mark.parametrize("adapter", ["new", "trained"])
@pytest.mark.parametrize("kind", ["SFT", "Reward", "DPO", "GRPO"])
def test_lora_equals_trl(kind, adapter, tmp_path):
    peer.compare(kind, tmp_path, {"beta": 0.1} if kind == "GRPO" else {}, adapter=adapter, ours=GENERAL)


@pytest.mark.parametrize("micro_batch_tokens", [20, 1000])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO", "RLOO"])
def test_the_balance_loss_is_pooled_as_in_trl(kind, micro_batch_tokens, tmp_path):
    ours = {"micro_batch_tokens": micro_batch_tokens}
    found = peer.compare(
        kind, tmp_path, ACCUMULATED, family="olmoe", ours=ours, unlike=["frac_reward_zero_std"]
    )
    assert min(found.logged("aux_loss")) > 1


def test_the_balance_loss_takes_the_given_coefficient(tmp_path):
    assert not peer.compare("SFT", tmp_path, {"router_aux_loss_coef": 0.0}, family="olmoe").logged("aux_loss")
    assert peer.compare("SFT", tmp_path, {"router_aux_loss_coef": 2.0}, family="olmoe").logged("aux_loss")


@pytest.mark.parametrize("family", ["gemma2", "granite", "phi"])
def test_the_fused_head_has_the_models_cap_scale_and_bias(family, tmp_path, caplog):
    peer.compare("SFT", tmp_path, {}, family=family, ours=GENERAL)
    assert "the fused head" not in caplog.text


@pytest.mark.parametrize("family", ["lfm2", "phi3"])
def test_rows_that_cannot_be_packed_get_their_own_gradients(family, tmp_path, caplog):
    """LongRoPE changes the frequencies of a whole call once any row in it passes 80 tokens."""
    model, rows = tiny.model(family), [tiny.tokenizer()(row["text"] + tiny.END).input_ids for row in LONG]
    assert min(map(len, rows)) < 64 < 80 < max(map(len, rows))
    trial.reference_loss(model, rows).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    found = train("SFT", family, tmp_path, GENERAL | {"max_steps": 1}, train_dataset=LONG)
    traces.assert_same_tensors(found.gradients[0], expected, "gradient")
    assert "runs without packing" in caplog.text


@pytest.mark.parametrize("family", ["lfm2", "gemma2", "olmoe", "phi3"])
def test_greedy_decoding_equals_recomputation_past_a_rope_threshold(family, tmp_path):
    prompts = [list(range(5, 75)), [7, 8, 9], list(range(5, 75))]
    expected = [tiny.greedy(tiny.model(family), prompt, 20) for prompt in prompts]
    run = runs.trainer("GRPO", tiny.model(family), tmp_path, GENERAL, processing_class=tiny.tokenizer())
    options = '{"temperature": 0, "max_completion_length": 20, "num_generations": 1, "stop_token_ids": []}'
    assert run.engine_model.generate(prompts, options) == expected


@pytest.mark.parametrize("family", ["lfm2", "olmoe"])
@traces.cases(
    "kind, options",
    sft_with_neftune=("SFT", {"neftune_noise_alpha": 5.0}),
    grpo_with_dropout=("GRPO", {"disable_dropout": False}),
)
def test_another_plan_gives_the_same_run(kind, options, family, tmp_path):
    def run(plan):
        lora = peft.LoraConfig(
            r=4, lora_dropout=0.3, target_modules=["q_proj", "v_proj"], init_lora_weights=False
        )
        return train(kind, family, tmp_path, options | plan, peft_config=lora)

    plan = {"micro_batch_tokens": 20, "activation_checkpointing": True}
    assert_same_run(run(plan | ({"max_live_sequences": 3} if kind == "GRPO" else {})), run({}))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_bfloat16_is_close_to_float32(family, tmp_path):
    found, expected = (train("DPO", family, tmp_path, GENERAL | {"bf16": bf16}) for bf16 in (True, False))
    assert found.logged("rewards/margins")[0] == 0
    error = traces.flat(found.gradients[0]) - traces.flat(expected.gradients[0])
    assert 0 < error.norm() < 0.1 * traces.flat(expected.gradients[0]).norm()


@pytest.mark.parametrize(
    "family, adapter",
    [("lfm2", None), ("olmoe", peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]))],
)
def test_a_resumed_run_equals_an_unbroken_one(family, adapter, tmp_path):
    folder = tiny.save(traces.policy(family), tmp_path / "model")
    options = {
        "max_steps": 4,
        "num_iterations": 2,
        "beta": 0.1,
        "save_strategy": "steps",
        "save_steps": 1,
        "full_determinism": True,
    }

    def run(name, resume=None):
        trainer = runs.trainer(
            "GRPO", folder, tmp_path / name, options, peft_config=adapter, reward_funcs=traces.varied
        )
        trainer.train(resume)
        return trainer

    unbroken, resumed = run("first"), run("second", str(tmp_path / "first/checkpoint-1"))
    torch.testing.assert_close(runs.weights(resumed), runs.weights(unbroken), rtol=0, atol=0)
    loader = peft.AutoPeftModelForCausalLM if adapter else transformers.AutoModelForCausalLM
    saved = loader.from_pretrained(tmp_path / "first/checkpoint-4")
    torch.testing.assert_close(
        tiny.logits(saved, runs.PROBE), tiny.logits(unbroken.model.eval(), runs.PROBE), rtol=1e-4, atol=1e-4
    )
    assert not torch.allclose(
        tiny.logits(saved, runs.PROBE), tiny.logits(tiny.model(family), runs.PROBE), atol=1e-3
    )


def test_a_stored_checkpoint_resumes(tmp_path):
    """The fixture is step 1 of this run, on `tiny.model("granite")` with the sizes in its config."""
    checkpoint = shutil.copytree(
        Path(__file__).parent / "fixtures/general/checkpoint-1", tmp_path / "checkpoint-1"
    )
    run = runs.trainer("SFT", str(checkpoint), tmp_path / "run", {"max_steps": 3})
    run.train(str(checkpoint))
    expected = json.loads((Path(__file__).parent / "fixtures/general/losses.json").read_text())
    assert [entry["loss"] for entry in run.state.log_history[:3]] == pytest.approx(expected, rel=1e-5)
