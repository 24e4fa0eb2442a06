"""A loss or an advantage function in Python equals the engine's own, and its mistakes are named."""

import multi_rank
import pytest
import runs
import torch
import traces
from examples import python_loss

import burnish
from burnish import BurnishError, policy_loss

TWICE = {"num_iterations": 2, "max_steps": 3, "learning_rate": 2e-3}
CLIPPING = {f"clip_ratio/{name}" for name in ("low_mean", "low_min", "high_mean", "high_max")}


@policy_loss(per_token=True, zero_without_advantage=True)
def clipped(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).exp()
    plain, limited = ratio * advantages, ratio.clamp(0.8, 1.2) * advantages
    return -torch.minimum(plain, limited), {"clip_ratio/region_mean": limited < plain}


@policy_loss(per_token=False, includes_kl=True)
def gspo_with_kl(log_probs, old_log_probs, ref_log_probs, advantages, mask, **_):
    ratio = (((log_probs - old_log_probs) * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)).exp()
    kl = (ref_log_probs - log_probs).expm1() + log_probs - ref_log_probs
    return 0.1 * kl - torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def train(kind, folder, options, **arguments):
    return traces.ours(kind, traces.policy(), folder, options, **arguments)


@pytest.mark.every_device
@traces.cases("split", whole={}, in_pieces={"micro_batch_tokens": 12})
@traces.cases(
    "kind, options",
    grpo=("GRPO", TWICE),
    with_kl_and_entropy=("GRPO", TWICE | {"beta": 0.1, "entropy_coef": 0.1, "loss_type": "grpo"}),
    with_masks=("GRPO", TWICE | {"top_entropy_quantile": 0.5, "off_policy_mask_threshold": 0.05}),
    ppo=("PPO", {"num_ppo_epochs": 2, "learning_rate": 2e-3}),
)
def test_the_clipped_loss_in_python_equals_the_engines(kind, options, split, tmp_path):
    found = train(kind, tmp_path / "python", options | split, policy_loss=clipped)
    traces.assert_same(found, train(kind, tmp_path / "engine", options), CLIPPING)
    assert max(found.logged("clip_ratio/region_mean")) > 0


@traces.cases("split", whole={}, in_pieces={"micro_batch_tokens": 12})
def test_a_loss_over_whole_sequences_equals_gspo(split, tmp_path):
    options = TWICE | {"beta": 0.1, "use_bias_correction_kl": False}
    expected = train("GRPO", tmp_path / "engine", options | {"importance_sampling_level": "sequence"})
    found = train("GRPO", tmp_path / "python", options | split | {"policy_loss": f"{__name__}.gspo_with_kl"})
    traces.assert_same(found, expected, {*CLIPPING, "clip_ratio/region_mean"})


def centred(rewards, num_generations):
    groups = rewards.view(-1, num_generations)
    return (groups - groups.mean(1, keepdim=True)).flatten()


def centred_for_each_token(rewards, num_generations, mask):
    return centred(rewards, num_generations)[:, None] / mask


@pytest.mark.parametrize("function", [centred, centred_for_each_token, f"{__name__}.centred"])
def test_an_advantage_function_equals_the_engines(function, tmp_path):
    expected = train("GRPO", tmp_path / "engine", TWICE | {"scale_rewards": "none"})
    traces.assert_same(train("GRPO", tmp_path / "python", TWICE | {"adv_estimator": function}), expected)


@traces.cases("layout", sharded={"fsdp": "full_shard"}, pipelined={"pipeline_parallel_degree": 2})
def test_on_two_ranks(layout, launch, deep_folder, tmp_path):
    options = (("policy_loss", f"{__name__}.gspo_with_kl"), ("adv_estimator", f"{__name__}.centred"))
    multi_rank.check(
        launch(2), multi_rank.Case("GRPO", deep_folder("llama"), options=options), tmp_path, layout
    )


def test_the_example_has_grpos_gradient_on_policy_and_another_off_it(tmp_path):
    options = TWICE | {"loss_type": "grpo", "max_steps": 2, "learning_rate": 1e-2}
    found = train("GRPO", tmp_path / "python", options, policy_loss=python_loss.gmpo).gradients
    expected = train("GRPO", tmp_path / "engine", options).gradients
    traces.assert_same_tensors(found[0], expected[0], "gradient")
    assert not torch.allclose(traces.flat(found[1]), traces.flat(expected[1]), atol=1e-3)


@traces.cases(
    "function, per_token, message",
    averaged=(lambda log_probs: log_probs.mean(), True, r"shape \[\], but must return each token's loss"),
    detached=(lambda advantages: advantages, True, "no gradient"),
    over_the_batch=(lambda log_probs: log_probs / len(log_probs), True, "Set per_token=False"),
    over_sequences=(
        lambda log_probs, mask: log_probs / mask.sum(),
        False,
        "another micro-batch",
    ),
    padding=(lambda log_probs: log_probs.mean(1, keepdim=True), False, "Leave the padding out"),
    only_in_the_gradient=(
        lambda log_probs: (log_probs - log_probs.detach()) * len(log_probs),
        True,
        "another micro-batch",
    ),
    own_metric=(lambda log_probs: (log_probs, {"loss": 7}), True, "metric loss, which the trainer logs"),
    no_reference=(lambda ref_log_probs: 0, True, "`ref_log_probs`, which is given only if beta"),
    failing=(lambda log_probs: log_probs.nope, True, "policy_loss failed: AttributeError"),
)
def test_a_wrong_loss_is_refused_before_any_update(function, per_token, message, model_folder, tmp_path):
    run = runs.trainer(
        "GRPO", model_folder(), tmp_path, policy_loss=burnish.PolicyLoss(function, per_token=per_token)
    )
    before = runs.weights(run)
    with pytest.raises(BurnishError, match=message):
        run.train()
    assert not runs.changed(before, runs.weights(run))


@traces.cases(
    "options, arguments, message",
    undeclared=({}, {"policy_loss": clipped.function}, "must say whether it is a sum over tokens"),
    not_zero=(
        {},
        {
            "policy_loss": burnish.PolicyLoss(
                lambda entropy: entropy, per_token=True, zero_without_advantage=True
            )
        },
        "has a gradient where the advantage is 0",
    ),
    unused_surrogate=({"loss_type": "cispo"}, {"policy_loss": clipped}, "policy_loss replaces the term"),
    unused_scale=({"adv_estimator": centred, "scale_rewards": "batch"}, {}, "replaces scale_rewards"),
    wrong_shape=({"adv_estimator": lambda rewards: rewards[:1]}, {}, r"must return a tensor of shape \[4\]"),
    not_finite=({"adv_estimator": lambda rewards: rewards / 0}, {}, "not finite"),
)
def test_other_mistakes(options, arguments, message, model_folder, tmp_path):
    with pytest.raises(BurnishError, match=message):
        runs.trained("GRPO", model_folder(), tmp_path, options, **arguments)


def test_the_advantage_function_can_be_replaced(model_folder, tmp_path):
    run = runs.trainer("GRPO", model_folder(), tmp_path, {"adv_estimator": lambda rewards: rewards + 1})
    run.add_callback(
        runs.at("step_end", 1, lambda: setattr(run.args, "adv_estimator", lambda rewards: rewards * 0))
    )
    run.train()
    assert [entry["grad_norm"] > 0 for entry in run.state.log_history[:2]] == [True, False]


def test_adaptive_entropy_resumes(model_folder, tmp_path):
    options = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1, "max_steps": 3}
    options |= {"save_strategy": "steps", "save_steps": 1}
    whole = runs.trained("GRPO", model_folder(), tmp_path / "whole", options)
    resumed = runs.trainer("GRPO", model_folder(), tmp_path / "resumed", options)
    resumed.train(tmp_path / "whole/checkpoint-1")
    assert not runs.changed(runs.weights(whole), runs.weights(resumed))


def test_a_loss_may_be_a_module_and_divide_by_the_lengths(model_folder, tmp_path):
    class ByLengths(torch.nn.Module):
        def forward(self, log_probs, advantages, lengths, mask):
            return -(log_probs / lengths * mask).sum(1, keepdim=True) * advantages[:, :1]

    def by_mask(log_probs, advantages, mask):
        return -(log_probs * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True) * advantages[:, :1]

    found, expected = (
        runs.weights(
            runs.trained(
                "GRPO",
                model_folder(),
                tmp_path,
                {"optim": "sgd"},
                policy_loss=burnish.policy_loss(per_token=False)(each),
            )
        )
        for each in (ByLengths(), by_mask)
    )
    torch.testing.assert_close(found, expected)
