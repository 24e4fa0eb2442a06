"""The algorithms that TRL lacks, in plain PyTorch. A tensor is [episodes, tokens] or [episodes]."""

import tiny
import torch
import traces
from torch.nn.utils.rnn import pad_sequence

KL = {"k1": lambda d: d, "k2": lambda d: d * d / 2, "k3": lambda d: (-d).exp() + d - 1}


class Episodes:
    def __init__(self, prompts, completions):
        self.prompts, self.completions = prompts, completions
        contexts = tiny.tokenizer()(prompts)["input_ids"]
        self.tokens = pad_sequence(
            [torch.tensor(c + y) for c, y in zip(contexts, completions, strict=True)]
        ).T
        self.targets = pad_sequence([torch.tensor(ids) for ids in completions]).T
        self.lengths = torch.tensor([len(ids) for ids in completions])
        self.stopped = torch.tensor([ids[-1] in traces.STOPS for ids in completions])
        steps = torch.arange(self.targets.shape[1])
        self.mask = steps < self.lengths[:, None]
        self.is_last = steps == self.lengths[:, None] - 1
        self._places = (torch.tensor([len(ids) - 1 for ids in contexts])[:, None] + steps) * self.mask

    def subset(self, indices):
        return Episodes([self.prompts[i] for i in indices], [self.completions[i] for i in indices])

    def rewards(self, function):
        return torch.tensor(function(self.completions))

    def states(self, model):
        """[episodes, tokens, hidden]: that from which each token of a completion is chosen."""
        states = model.base_model(self.tokens).last_hidden_state
        return states.take_along_dim(self._places[..., None], dim=1)

    def distributions(self, model, temperature=1.0):
        return torch.distributions.Categorical(logits=model.lm_head(self.states(model)) / temperature)

    def log_probs(self, model, temperature=1.0):
        return self.distributions(model, temperature).log_prob(self.targets) * self.mask


class Learner:
    """AdamW over a model, with a trace of its updates."""

    def __init__(self, model, args, learning_rate=None, max_norm=None):
        self.weights, self.trace = dict(model.named_parameters()), traces.Trace()
        self._start, self._max_norm = traces.copied(self.weights), max_norm or torch.inf
        rate = learning_rate or args.learning_rate
        self._optimizer = torch.optim.AdamW(model.parameters(), rate, eps=args.adam_epsilon, weight_decay=0)

    def update(self, loss):
        """Gives the gradient's norm."""
        self._optimizer.zero_grad()
        loss.backward(retain_graph=True)
        self.trace.gradients.append({name: value.grad.clone() for name, value in self.weights.items()})
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), self._max_norm)
        self._optimizer.step()
        self.trace.changes = traces.moved(self._start, self.weights)
        return norm.item()


def whiten(values, mask):
    return (values - values[mask].mean()) / (values[mask].var() + 1e-8).sqrt() * mask


def suffix_sums(values, discount=1.0):
    gaps = torch.arange(values.shape[1])[:, None] - torch.arange(values.shape[1])
    return values @ (discount**gaps).tril()


def gae(rewards, values, gamma, lam):
    """Both are zero past the end of an episode."""
    advantages, advantage, next_value = torch.zeros_like(rewards), 0, 0
    for t in reversed(range(rewards.shape[1])):
        advantage = rewards[:, t] + gamma * next_value - values[:, t] + gamma * lam * advantage
        advantages[:, t], next_value = advantage, values[:, t]
    return advantages


def group_means(values, group):
    return values.view(-1, group).mean(1).repeat_interleave(group)


def group_advantages(rewards, group):
    return (rewards - group_means(rewards, group)) / (
        rewards.view(-1, group).std(1).repeat_interleave(group) + 1e-4
    )


def clipped_losses(ratios, advantages, low, high=None, dual=None):
    losses = torch.max(-advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + (high or low)))
    return losses if dual is None else torch.where(advantages < 0, losses.min(-dual * advantages), losses)


def proximal_losses(model, episodes, old_log_probs, advantages, args):
    distributions = episodes.distributions(model, args.temperature)
    ratios = (distributions.log_prob(episodes.targets) - old_log_probs).exp()
    losses = clipped_losses(ratios, advantages, args.cliprange, args.epsilon_high, args.clip_ratio_c)
    return losses - args.entropy_coef * distributions.entropy()


def mini_batches(episodes, args, shuffle):
    """The mask of the tokens in each update of a rollout."""
    for _ in range(args.num_ppo_epochs):
        for chosen in shuffle(len(episodes.lengths)).chunk(args.num_mini_batches):
            yield episodes.mask & torch.isin(torch.arange(len(episodes.lengths)), chosen)[:, None]


def mean_of_each(updates):
    return {name: sum(update[name] for update in updates) / len(updates) for name in updates[0]}


def assert_follows(found, learner):
    """The run's last log is its summary, which these loops do not make."""
    learner.trace.logs.append({})
    traces.assert_same(found, learner.trace)
