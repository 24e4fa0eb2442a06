"""PRIME gives the gradients, weights and logs of its formulas."""

import formulas
import pytest
import torch
import traces

pytestmark = pytest.mark.every_device

OPTIONS = {"max_steps": 3, "prm_learning_rate": 1e-2, "prm_beta": 0.2, "reward_gt_coef": 2.0}


def right(completion_ids, **_):
    return [float(sum(ids) % 3 == 0) for ids in completion_ids]


def preferred(sampled, args):
    group = args.num_generations
    accuracy = sampled.rewards(right).view(-1, group).mean(1)
    fails = torch.zeros(len(accuracy), dtype=torch.bool)
    if args.filter_accuracy:
        fails |= (accuracy < args.accuracy_lower_bound) | (accuracy > args.accuracy_upper_bound)
    if args.filter_truncate:
        fails |= ~sampled.stopped.view(-1, group).all(1)
    kept = sorted(range(len(fails)), key=fails.tolist().__getitem__)[
        : args.per_device_train_batch_size // group
    ]
    return sampled.subset([index * group + sample for index in kept for sample in range(group)])


def advantages_of(episodes, implicit, args):
    group, outcomes = args.num_generations, episodes.rewards(right)
    process = args.prm_beta * implicit * ~episodes.is_last
    process = process / (formulas.suffix_sums(process).abs().max() + 1e-6)
    baselines = formulas.group_means(process.sum(1) / episodes.lengths, group)[:, None]
    outcomes = (outcomes - formulas.group_means(outcomes, group))[:, None] * episodes.is_last
    rewards = args.reward_dpo_coef * (process - baselines) * episodes.mask + args.reward_gt_coef * outcomes
    return formulas.whiten(formulas.suffix_sums(rewards * group / (group - 1)), episodes.mask)


def assert_is_prime(found, prm_seed=0):
    args, shuffle = found.run.args, traces.shuffles()
    policy, prm, reference = traces.policy(), traces.policy(seed=prm_seed), traces.policy(seed=prm_seed)
    learner = formulas.Learner(policy, args)
    prm_learner = formulas.Learner(prm, args, args.prm_learning_rate, args.prm_max_grad_norm)
    for rollout in found.rollouts:
        episodes = preferred(formulas.Episodes(*rollout), args)
        log, scored = {"prm/loss": 0}, []
        for rows in torch.arange(len(episodes.lengths)).chunk(args.num_mini_batches):
            scored.append((episodes.log_probs(prm) - episodes.log_probs(reference))[rows])
            chances = (args.prm_beta * scored[-1].sum(1)).sigmoid()
            prm_loss = torch.nn.functional.binary_cross_entropy(chances, episodes.rewards(right)[rows])
            log["prm/loss"] += prm_loss.item() / args.num_mini_batches
            log["prm/grad_norm"] = prm_learner.update(prm_loss)
        implicit = torch.cat(scored)
        with torch.no_grad():
            if args.prm_update == "before":
                implicit = episodes.log_probs(prm) - episodes.log_probs(reference)
            advantages = advantages_of(episodes, implicit, args)
            old_log_probs = episodes.log_probs(policy, args.temperature)
        updates = []
        for mask in formulas.mini_batches(episodes, args, shuffle):
            loss = formulas.proximal_losses(policy, episodes, old_log_probs, advantages, args)[mask].mean()
            log["grad_norm"] = learner.update(loss)
            updates.append({"loss": loss.item()})
        learner.trace.logs.append(log | formulas.mean_of_each(updates))
    formulas.assert_follows(found, learner)


@pytest.mark.parametrize("prm_update", ["before", "after"])
@pytest.mark.parametrize("policy_fused", [True, False], ids=["fused policy", "plain policy"])
@pytest.mark.parametrize("prm_fused", [True, False], ids=["fused prm", "plain prm"])
def test_prime(prm_update, policy_fused, prm_fused, tmp_path):
    options = {
        "prm_update": prm_update,
        "use_fused_kernels": policy_fused,
        "prm_use_fused_kernels": prm_fused,
    }
    assert_is_prime(traces.ours("PRIME", traces.policy(), tmp_path, OPTIONS | options, [right]))


@traces.cases(
    "options",
    unfiltered={"filter_accuracy": False, "filter_truncate": False, "temperature": 0.7},
    by_accuracy={"filter_truncate": False, "accuracy_lower_bound": 0.5, "accuracy_upper_bound": 0.5},
    by_length={"filter_accuracy": False, "oversample_factor": 2},
    several_updates={"num_ppo_epochs": 2, "num_mini_batches": 2, "prm_max_grad_norm": 0.1, "max_steps": 2},
    scored_as_it_learns={"num_mini_batches": 4, "prm_update": "after"},
)
def test_prime_with_a_given_reward_model(options, tmp_path):
    prm = traces.policy(seed=1)
    found = traces.ours("PRIME", traces.policy(), tmp_path, OPTIONS | options, [right], prm_model=prm)
    assert_is_prime(found, prm_seed=1)


def test_the_reward_models_learning_rate_ignores_the_policys_schedule(tmp_path):
    """The policy's rate is 0, so both runs sample alike."""

    def losses(schedule):
        options = OPTIONS | {"learning_rate": 0.0} | schedule
        return traces.ours("PRIME", traces.policy(), tmp_path, options, [right]).logged("prm/loss")

    assert losses({"lr_scheduler_type": "linear", "warmup_steps": 2}) == losses({})


@pytest.mark.parametrize("prm_learning_rate", [1e-6, 1e-4])
def test_the_gradient_in_bfloat16_is_within_a_twentieth_of_float32s(prm_learning_rate, tmp_path):
    def run(bf16):
        model = traces.policy()
        for parameter in model.parameters():  # The size of a real model's weights, as it is published.
            parameter.data = (parameter.data * (0.25 if parameter.dim() == 2 else 1)).bfloat16().float()
        options = {"max_steps": 1, "bf16": bf16, "prm_learning_rate": prm_learning_rate, "adam_epsilon": 1e-8}
        return traces.ours("PRIME", model, tmp_path, options | {"oversample_factor": 1}, [right])

    narrow, wide = run(True), run(False)
    assert narrow.rollouts == wide.rollouts
    found, expected = traces.flat(narrow.gradients[0]), traces.flat(wide.gradients[0])
    assert (found - expected).norm() < 0.05 * expected.norm()
