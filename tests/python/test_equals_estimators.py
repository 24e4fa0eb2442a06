"""GRPO's further advantages, its filter and its length penalty give the gradients of their formulas."""

import formulas
import pytest
import tiny
import traces

pytestmark = pytest.mark.every_device

GROUP = traces.ROLLOUT["num_generations"]


def rarely(completion_ids, **_):
    return [float(sum(ids) % 7 == 0) for ids in completion_ids]


def assert_learns_from(found, lessons):
    """`lessons` gives episodes with their advantages, for a step each."""
    policy = traces.policy()
    learner = formulas.Learner(policy, found.run.args)
    for episodes, advantages in lessons:
        log_probs = episodes.log_probs(policy)
        losses = formulas.clipped_losses((log_probs - log_probs.detach()).exp(), advantages, 0.2)
        loss = losses[episodes.mask].mean()
        learner.trace.logs.append({"loss": loss.item(), "grad_norm": learner.update(loss)})
    formulas.assert_follows(found, learner)


def episodes_of(found):
    return [formulas.Episodes(*rollout) for rollout in found.rollouts]


@pytest.mark.parametrize("gamma", [1.0, 0.8])
def test_reinforce_plus_plus(gamma, tmp_path):
    def advantages(episodes):
        returns = formulas.suffix_sums(episodes.rewards(traces.varied)[:, None] * episodes.is_last, gamma)
        return formulas.whiten(returns, episodes.mask)

    options = {"adv_estimator": "reinforce_plus_plus", "gamma": gamma, "num_generations": 1}
    found = traces.ours("GRPO", traces.policy(), tmp_path, options)
    assert_learns_from(found, [(episodes, advantages(episodes)) for episodes in episodes_of(found)])


def test_reinforce_plus_plus_with_a_baseline(tmp_path):
    def advantages(episodes):
        rewards = episodes.rewards(traces.varied)
        centred = rewards - formulas.group_means(rewards, GROUP)
        return formulas.whiten(centred[:, None] * episodes.mask, episodes.mask)

    found = traces.ours("GRPO", traces.policy(), tmp_path, {"adv_estimator": "reinforce_plus_plus_baseline"})
    assert_learns_from(found, [(episodes, advantages(episodes)) for episodes in episodes_of(found)])


def test_remax(tokenizer, tmp_path):
    found = traces.ours("GRPO", traces.policy(), tmp_path, {"adv_estimator": "remax"})
    rollouts, lessons = episodes_of(found), []
    for greedy, sampled in zip(rollouts[::2], rollouts[1::2], strict=True):
        assert greedy.prompts == sampled.prompts[::GROUP]
        baselines = greedy.rewards(traces.varied).repeat_interleave(GROUP)
        lessons.append((sampled, (sampled.rewards(traces.varied) - baselines)[:, None]))
    assert_learns_from(found, lessons)
    for prompt, completion in zip(*found.rollouts[0], strict=True):
        assert completion == tiny.greedy(traces.policy(), tokenizer.encode(prompt), len(completion))


def test_the_overlong_penalty(tmp_path):
    def advantages(episodes):
        penalties = (-0.5 * (episodes.lengths - (8 - 3)) / 3).clamp(max=0)
        return formulas.group_advantages(episodes.rewards(traces.varied) + penalties, GROUP)[:, None]

    options = {"max_completion_length": 8, "overlong_buffer_len": 3, "overlong_penalty_factor": 0.5}
    found = traces.ours("GRPO", traces.policy(), tmp_path, options)
    assert_learns_from(found, [(episodes, advantages(episodes)) for episodes in episodes_of(found)])


@pytest.mark.parametrize("most_rounds", [2, 20])
def test_filter_groups(most_rounds, tmp_path):
    options = {"filter_groups": True, "max_num_gen_batches": most_rounds, "max_steps": 4}
    found = traces.ours("GRPO", traces.policy(), tmp_path, options, [rarely])
    rollouts, lessons = iter(found.rollouts), []
    for rounds in found.logged("num_gen_batches"):
        kept = []
        for _ in range(int(rounds)):
            assert len(kept) < 2
            pairs = list(zip(*next(rollouts), strict=True))
            groups = [pairs[:GROUP], pairs[GROUP:]]
            kept += [group for group in groups if len(set(rarely(ids for _, ids in group))) > 1]
        assert len(kept) >= 2 or rounds == most_rounds
        kept += [group for group in groups if group not in kept]
        episodes = formulas.Episodes(*map(list, zip(*kept[0], *kept[1], strict=True)))
        lessons.append((episodes, formulas.group_advantages(episodes.rewards(rarely), GROUP)[:, None]))
    assert len(found.rollouts) > len(lessons)
    assert_learns_from(found, lessons)
