"""The kernels that models of real shapes launch on the stand-in CUDA runtime, and their grids."""

import json

import pytest
from tests.cuda_runtime import Gpu, take_counts
from tests.cuda_runtime.counts import by_short_name
from tests.cuda_runtime.shapes import SHAPES, WORDS
from tests.cuda_runtime.workloads import make_trainer, measure, run_workload

GPU = Gpu(has_values=False)
H100_MULTIPROCESSORS = 132


@pytest.mark.parametrize(
    ("workload", "model", "most_kernels"),
    [("grpo", "Qwen2.5-0.5B", 253), ("grpo", "Qwen3-0.6B", 320), ("grpo-lora", "Qwen2.5-0.5B", 450)],
)
def test_the_calls_of_a_steady_step_with_a_full_batch(workload, model, most_kernels, cuda):
    first, step = cuda.run(run_workload, workload, model, gpu=GPU).steps
    assert (first.graph_captures, step.graph_captures, step.frees) == (1, 0, 0)
    assert SHAPES[model].num_hidden_layers < step.kernels_per_decode_step <= most_kernels
    assert "burnish MergeSplits" not in by_short_name(step.graph_kernels)


@pytest.mark.parametrize("workload", ["sft", "sft-lora"])
def test_training_passes_over_the_activations_twice(workload, cuda):
    options = {"max_steps": 1, "per_device_train_batch_size": 2}
    (step,) = cuda.run(run_workload, workload, "Qwen3-0.6B", options, gpu=GPU).steps
    kernels, layers = by_short_name(step.kernels), SHAPES["Qwen3-0.6B"].num_hidden_layers
    assert kernels["burnish Activate"] == 2 * layers
    assert kernels["burnish QkNormRope"] == kernels["burnish QkNormRopeBackward"] == layers


def attention_blocks(folder, model, context_tokens):
    """The blocks of decode attention, for one to four sequences."""
    engine, blocks = make_trainer(folder, "grpo-lora", model).engine_model, []
    for sequences in range(1, 5):
        take_counts()
        options = {"num_generations": sequences, "max_completion_length": 4}
        engine.generate([[5] * context_tokens], json.dumps(options))
        blocks.append(by_short_name(take_counts().most_blocks)["burnish PagedAttention"])
    return blocks


@pytest.mark.parametrize("model", ["Qwen2.5-0.5B", "Qwen3-0.6B", "Qwen2.5-7B"])
def test_decode_attention_fills_the_device_with_a_few_long_sequences(model, cuda, tmp_path):
    for blocks in cuda.run(attention_blocks, tmp_path, model, 4096, gpu=GPU):
        assert 0.95 * H100_MULTIPROCESSORS <= blocks <= H100_MULTIPROCESSORS


def captures_with_short_and_long_prompts(folder):
    options = {
        "max_steps": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 4,
        "shuffle_dataset": False,
    }
    trainer = make_trainer(folder, "grpo", "Qwen2.5-0.5B", options)
    trainer.train_dataset = [{"prompt": " " + " ".join(WORDS[:1] * length)} for length in (100, 3) * 2]
    return [step.graph_captures for step in measure(trainer).steps]


def test_each_width_of_page_table_is_captured_once(cuda, tmp_path):
    assert cuda.run(captures_with_short_and_long_prompts, tmp_path, gpu=GPU) == [1, 1, 0, 0]
