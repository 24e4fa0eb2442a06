"""How the work is split, and which operators do it, changes a run only by rounding."""

import functools

import devices
import formulas
import peft
import pytest
import tiny
import torch
import traces

pytestmark = pytest.mark.every_device

LAYERS = 4
PLANS = {
    "small micro-batches": {"micro_batch_tokens": 20},
    "few live sequences": {"max_live_sequences": 3},
    "recomputed": {"activation_checkpointing": True},
    "no tape": {"reuse_rollout_activations": False},
    "plain operators": {"use_fused_kernels": False},
}
OPTIONS = {
    "GRPO": {"num_iterations": 2, "beta": 0.1},
    "PPO": {"num_ppo_epochs": 2, "max_steps": 2, "learning_rate": 3e-3},
    "PRIME": {"oversample_factor": 1, "prm_learning_rate": 1e-2},
}
variants = traces.cases(
    "kind, dropout",
    **{kind: (kind, None) for kind in ("SFT", "Reward", "GRPO", "PPO", "PRIME")},
    **{f"{kind} with LoRA dropout": (kind, 0.3) for kind in ("DPO", "GRPO")},
    **{"GRPO with LoRA": ("GRPO", 0.0)},
)


def train(folder, kind, dropout, plan):
    model = (tiny.classifier if kind == "Reward" else traces.policy)("qwen3", num_hidden_layers=LAYERS)
    options, lora = OPTIONS.get(kind, {}) | plan, None
    if dropout is not None:
        lora = peft.LoraConfig(r=4, lora_dropout=dropout, target_modules="all-linear")
        options |= {"disable_dropout": False}
    return traces.ours(kind, model, folder, options, peft_config=lora)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return functools.cache(lambda kind, dropout: train(tmp_path_factory.mktemp("usual"), kind, dropout, {}))


def assert_same_run(found, expected):
    assert found.rollouts == expected.rollouts
    traces.assert_same(found, expected)


@devices.cpu_only("attention's backward pass on a GPU repeats its bits only with full_determinism")
@variants
def test_the_same_plan_gives_the_same_bits(kind, dropout, usual, tmp_path):
    found, expected = train(tmp_path, kind, dropout, {}), usual(kind, dropout)
    assert found.rollouts == expected.rollouts
    torch.testing.assert_close(found.gradients, expected.gradients, rtol=0, atol=0)
    torch.testing.assert_close(found.changes, expected.changes, rtol=0, atol=0)


@variants
def test_another_plan_gives_the_same_run(kind, dropout, usual, tmp_path, subtests):
    expected = usual(kind, dropout)
    for name, plan in PLANS.items():
        if plan.keys() <= expected.run.args.to_dict().keys():
            with subtests.test(name):
                assert_same_run(train(tmp_path, kind, dropout, plan), expected)


def test_dropout_changes_the_loss(usual):
    with_it, without = (traces.flat(usual("GRPO", dropout).gradients[0]) for dropout in (0.3, 0.0))
    assert (with_it - without).norm() > 0.1 * without.norm()


def test_the_gradient_under_dropout_is_the_slope_of_the_loss(tmp_path):
    def step_from(shift):
        lora = peft.LoraConfig(r=4, lora_dropout=0.3, target_modules="all-linear")
        model = tiny.randomise(peft.get_peft_model(tiny.model(), lora))
        for name, value in model.named_parameters():
            value.data += shift.get(name.removeprefix("base_model.model.").replace(".default", ""), 0)
        return traces.ours("SFT", model, tmp_path, {"max_steps": 1})

    gradients = step_from({}).gradients[0]
    for half in ("lora_A", "lora_B"):
        part = {name: value for name, value in gradients.items() if half in name}
        norm = traces.flat(part).norm().item()
        ahead, behind = (
            step_from({name: distance * value / norm for name, value in part.items()}).logged("loss")[0]
            for distance in (1e-3, -1e-3)
        )
        assert (ahead - behind) / 2e-3 == pytest.approx(norm, rel=1e-3)


@devices.cpu_only("its budgets are smaller than a GPU's allocator takes")
@traces.cases("kind, dropout", grpo=("GRPO", None), lora=("GRPO", 0.0), ppo=("PPO", None))
def test_a_tight_budget_gives_the_same_run(kind, dropout, usual, tmp_path):
    """In turn some layers are recomputed, none are, some are on the tape, and all that can be are."""
    expected = usual(kind, dropout)
    plan = expected.run.engine.memory_plan()
    state = plan["weight_bytes"] + plan["gradient_bytes"] + plan["optimizer_bytes"]
    work = []
    for spare in [300_000, 900_000, 1_300_000, 6_000_000]:
        found = train(tmp_path, kind, dropout, {"memory_budget": state + spare, "micro_batch_tokens": 32})
        assert_same_run(found, expected)
        work += found.logged("total_flos")
    assert work == sorted(set(work), reverse=True)


def test_bfloat16_is_as_near_to_float32_as_autocast(family, tmp_path):
    def start():
        # Autocast leaves norms and embeddings in float32, so the weights must be ones that bfloat16 holds.
        model = traces.policy(family)
        model.load_state_dict({name: value.bfloat16() for name, value in model.state_dict().items()})
        return model

    options = {"bf16": True, "max_steps": 1, "per_device_train_batch_size": 16}
    found = traces.ours("GRPO", start(), tmp_path, options)
    episodes = formulas.Episodes(*found.rollouts[0])
    advantages = formulas.group_advantages(episodes.rewards(traces.varied), 4)[:, None]

    def gradient(autocast):
        model = start()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = -(advantages * episodes.log_probs(model))[episodes.mask].mean()
        loss.backward()
        return traces.flat({name: value.grad for name, value in model.named_parameters()})

    exact = gradient(autocast=False)
    error, their_error = (traces.flat(found.gradients[0]) - exact).norm(), (gradient(True) - exact).norm()
    assert their_error / 10 < error < 1.5 * their_error
