"""The language-model head alone: mean cross-entropy, and its gradients for the input and the weight."""

from collections.abc import Callable, Sequence

import torch

from benchmarks import meters, models
from benchmarks.job import Job, Measurement

# A step returns the gradients that it allocated.
Step = Callable[[], Sequence[torch.Tensor]]


def cross_entropy(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets)


def make_inputs(job: Job) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """hidden [tokens, width], weight [vocabulary, width] and targets [tokens]."""
    config, (tokens,), dtype = models.read_config(job), job.size.lengths, models.compute_dtype(job)
    torch.manual_seed(0)
    with torch.device(job.device):
        hidden = torch.randn(tokens, config.hidden_size, dtype=dtype)
        weight = torch.randn(config.vocab_size, config.hidden_size, dtype=dtype).mul_(0.02)
        return hidden, weight, torch.randint(config.vocab_size, (tokens,))


def fused(job: Job) -> Measurement:
    from burnish import _engine  # A peer's process does not load the engine.

    hidden, weight, targets = make_inputs(job)
    gradient = torch.empty_like(weight, dtype=torch.float32)
    chunk_tokens = job.options["chunk_tokens"]
    return _measure(
        lambda: _engine.head_cross_entropy(hidden, weight, targets, gradient.zero_(), chunk_tokens)[1:], job
    )


def eager(job: Job, loss: Callable[..., torch.Tensor] = cross_entropy) -> Measurement:
    hidden, weight, targets = make_inputs(job)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    return _measure(lambda: torch.autograd.grad(loss(*leaves, targets), leaves), job)


def compiled(job: Job) -> Measurement:
    return eager(job, torch.compile(cross_entropy))


def _measure(step: Step, job: Job) -> Measurement:
    seconds = meters.time_steps(step, job)
    # Memory is measured in an extra step, so that it leaves out the compiler's own.
    held = meters.reset_peak(job.device)
    gradients = step()
    above = meters.peak_bytes(job.device) - held - sum(gradient.nbytes for gradient in gradients)
    config, (tokens,) = models.read_config(job), job.size.lengths
    flops = 6.0 * tokens * config.hidden_size * config.vocab_size
    return Measurement(seconds, max(above, 0), tokens, flops, note="memory is above inputs and gradients")
