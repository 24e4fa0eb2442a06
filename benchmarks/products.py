"""The forward GEMMs of every layer of a model, on a CPU. As in a real step, no weight is in the cache."""

from collections.abc import Callable

import torch

from benchmarks import meters, models
from benchmarks.job import Job, Measurement

# Takes an input [rows, in], a weight [out, in] and a tensor for the result [rows, out].
Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]


def own(job: Job) -> Measurement:
    from burnish import _engine  # A peer's process does not load the engine.

    return _measure(job, lambda rows, weight, out: _engine.matmul(rows, weight.T, out))


def mkl(job: Job) -> Measurement:
    return _measure(job, lambda rows, weight, out: torch.mm(rows, weight.T, out=out))


def onednn(job: Job) -> Measurement:
    return _measure(
        job, lambda rows, weight, _: torch.nn.functional.linear(rows, weight), torch.Tensor.to_mkldnn
    )


def _measure(
    job: Job, product: Product, convert: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.contiguous
) -> Measurement:
    config, (rows,) = models.read_config(job), job.size.lengths
    shapes = models.layer_shapes(config)
    inputs_and_outputs = {
        shape: (convert(torch.randn(rows, shape[1])), torch.empty(rows, shape[0])) for shape in shapes
    }
    weights = [(shape, convert(torch.randn(shape))) for shape in shapes * config.num_hidden_layers]

    def step() -> None:
        for shape, weight in weights:
            inputs, out = inputs_and_outputs[shape]
            product(inputs, weight, out)

    flops = 2.0 * rows * sum(weight.numel() for _, weight in weights)
    return Measurement(meters.time_steps(step, job), meters.peak_bytes(job.device), rows, flops)
