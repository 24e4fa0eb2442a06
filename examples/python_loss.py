"""Trains the quickstart's task with GMPO (arXiv 2507.20673), a loss that is written here."""

import torch
from torch import Tensor

import burnish
from burnish import quickstart


@burnish.policy_loss(per_token=False, zero_without_advantage=True)
def gmpo(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    """A completion's ratio is the geometric mean of its tokens' clipped ratios."""
    sign = advantages.sign()
    log_ratios = sign * torch.clamp(sign * (log_probs - old_log_probs), max=0.4)
    ratio = (log_ratios.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)).exp()
    return -ratio * advantages


if __name__ == "__main__":
    args = burnish.GRPOConfig("runs/gmpo", max_steps=20, learning_rate=3e-5, loss_type="grpo")
    args.per_device_train_batch_size, args.num_iterations, args.logging_steps = 32, 2, 2
    args.max_completion_length = quickstart.MAX_COMPLETION_LENGTH
    rows = quickstart.make_rows(256)
    burnish.GRPOTrainer(quickstart.MODEL, quickstart.json_reward, args, rows, policy_loss=gmpo).train()
