"""Generation without training, in the engine: prefill, then decoding to the full length."""

import json

from benchmarks import meters, models
from benchmarks.job import Job, Measurement
from benchmarks.texts import RowGenerator
from burnish.models import EngineModel, LoadOptions, ModelSource


def generate(job: Job) -> Measurement:
    size, on_cpu = job.size, job.device == "cpu"
    name, tokenizer = models.locate(job)
    generator = RowGenerator(tokenizer)
    prompts = [tokenizer.encode(generator.text(length), add_special_tokens=False) for length in size.lengths]
    start_bytes = meters.reset_peak(job.device)
    model = EngineModel(
        ModelSource.of(name), LoadOptions(use_cpu=on_cpu, bf16=not on_cpu, trainable=False)
    ).engine
    options = {
        "num_generations": size.samples,
        "max_completion_length": size.new_tokens,
        "stop_token_ids": [],
    }
    completions: list[list[int]] = []
    seconds = meters.time_steps(
        lambda: completions.extend(model.generate(prompts, json.dumps(options | job.options))), job
    )
    tokens = sum(map(len, completions)) // job.all_steps
    flops = models.needed_flops(job, passes=1)
    return Measurement(seconds, meters.peak_bytes(job.device), tokens, flops, tokens, start_bytes)
