"""PPO gives the gradients, weights and logs of its formulas."""

import formulas
import pytest
import tiny
import torch
import traces

pytestmark = pytest.mark.every_device


class Ppo:
    def __init__(self, found, critic):
        self.args, self.policy, self.reference = found.run.args, traces.policy(), traces.policy(seed=1)
        self.critic, self.kl_coef, self.shuffle = critic, self.args.kl_coef, traces.shuffles()
        if critic is None:
            self.policy.value_head = torch.nn.Linear(self.policy.config.hidden_size, 1)
            self.policy.load_state_dict(found.start)
        else:
            self.critic_learner = formulas.Learner(critic, self.args, self.args.critic_learning_rate)
        self.learner = formulas.Learner(self.policy, self.args)
        for rollout in found.rollouts:
            self.learner.trace.logs.append(self.step(formulas.Episodes(*rollout)))

    def values(self, episodes):
        model, head = (
            (self.critic, self.critic.score) if self.critic else (self.policy, self.policy.value_head)
        )
        return head(episodes.states(model)).squeeze(2) * episodes.mask

    def rewards(self, episodes, log_probs):
        args = self.args
        scores = episodes.rewards(traces.varied) - (args.missing_eos_penalty or 0) * ~episodes.stopped
        kl = formulas.KL[args.kl_estimator](log_probs - episodes.log_probs(self.reference, args.temperature))
        rewards = scores[:, None] * episodes.is_last - self.kl_coef * kl
        log = {
            "objective/scores": scores.mean().item(),
            "objective/rlhf_reward": rewards.sum(1).mean().item(),
        }
        if self.kl_coef:
            log |= {"objective/kl": kl.sum(1).mean().item(), "objective/kl_coef": self.kl_coef}
        if args.adap_kl_ctrl:
            error = min(max(log["objective/kl"] / args.kl_target - 1, -0.2), 0.2)
            self.kl_coef *= 1 + error * len(scores) / args.kl_horizon
        if args.whiten_rewards:
            rewards = formulas.whiten(rewards, episodes.mask) + rewards[episodes.mask].mean() * episodes.mask
        return rewards, log

    def step(self, episodes):
        args, updates = self.args, []
        with torch.no_grad():
            old_log_probs, old_values = (
                episodes.log_probs(self.policy, args.temperature),
                self.values(episodes),
            )
            rewards, log = self.rewards(episodes, old_log_probs)
        advantages = formulas.gae(rewards, old_values, args.gamma, args.lam)
        returns, advantages = advantages + old_values, formulas.whiten(advantages, episodes.mask)
        for mask in formulas.mini_batches(episodes, args, self.shuffle):
            values = self.values(episodes)
            clipped = values.clamp(old_values - args.cliprange_value, old_values + args.cliprange_value)
            value_loss = torch.max((values - returns) ** 2, (clipped - returns) ** 2)[mask].mean() / 2
            loss = formulas.proximal_losses(self.policy, episodes, old_log_probs, advantages, args)[
                mask
            ].mean()
            total = loss + args.vf_coef * value_loss
            if self.critic:
                self.critic_learner.update(args.vf_coef * value_loss)
            log["grad_norm"] = self.learner.update(loss if self.critic else total)
            updates.append({"loss": total.item(), "loss/value_avg": value_loss.item()})
        return log | formulas.mean_of_each(updates)


@pytest.mark.parametrize("separate", [False, True], ids=["value head", "critic"])
@traces.cases(
    "options",
    defaults={},
    no_reference={"kl_coef": 0.0, "num_ppo_epochs": 1, "gamma": 0.9, "lam": 0.7},
    k2={"kl_estimator": "k2", "whiten_rewards": True, "missing_eos_penalty": 0.8},
    k3={"kl_estimator": "k3", "kl_coef": 0.01, "num_mini_batches": 2, "entropy_coef": 0.1},
    adaptive={"adap_kl_ctrl": True, "kl_horizon": 10, "kl_target": 14.0, "num_ppo_epochs": 1, "max_steps": 4},
    clips={
        "clip_ratio_c": 1.05,
        "cliprange": 0.1,
        "epsilon_high": 0.3,
        "cliprange_value": 0.02,
        "vf_coef": 1,
    },
)
def test_ppo(options, separate, tmp_path):
    options = {"max_steps": 2, "num_generations": 1, "num_ppo_epochs": 2, "learning_rate": 3e-3} | options
    options |= {"critic_learning_rate": 5e-3} if separate else {}
    critics = [tiny.classifier(seed=2) if separate else None for _ in range(2)]
    found = traces.ours(
        "PPO", traces.policy(), tmp_path, options, ref_model=traces.policy(seed=1), value_model=critics[0]
    )
    expected = Ppo(found, critics[1])
    formulas.assert_follows(found, expected.learner)
    if separate:
        changes = traces.moved(tiny.classifier(seed=2).state_dict(), critics[0].state_dict())
        traces.assert_same_tensors(changes, expected.critic_learner.trace.changes, "the critic's change")
