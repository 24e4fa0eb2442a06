"""Models of real shapes on the stand-in CUDA runtime, without values."""

import contextlib
import itertools

import pytest
import runs
import tiny
import torch
import transformers
from benchmarks import counts
from tests.cuda_runtime import Gpu, take_counts
from tests.cuda_runtime.counts import by_short_name
from tests.cuda_runtime.server import Failed
from tests.cuda_runtime.shapes import SHAPES, tokenizer, write_model
from tests.cuda_runtime.workloads import WORKLOADS, make_trainer, measure, random_reward

from burnish.errors import BurnishError

GIB = 2**30
SMALL, LARGE = "Qwen2.5-0.5B", "Llama-3.1-8B"
GRID = list(itertools.product(SHAPES, WORKLOADS, (16, 24, 40, 80)))
BARELY_FITTING = [("Llama-3.2-1B", "sft", 24), ("Qwen2.5-7B", "sft-lora", 20)]


def gpu(gib):
    return Gpu(gib, has_values=False)


def assert_within_plan(report):
    assert report.out_of_memory_retries == 0
    assert report.most_tensor_bytes <= report.plan["budget_bytes"]


def run_unless_refused(folder, workload, model):
    try:
        trainer = make_trainer(folder, workload, model)
    except BurnishError as error:
        return str(error)
    return measure(trainer)


def test_a_run_stays_within_its_plan_or_is_refused_at_the_start(cuda, share_of, subtests, tmp_path_factory):
    for model, workload, gib in [*share_of(GRID, 11), *BARELY_FITTING]:
        with subtests.test(f"{model} {workload} {gib} GiB"):
            report = cuda.run(
                run_unless_refused, tmp_path_factory.mktemp("run"), workload, model, gpu=gpu(gib)
            )
            if isinstance(report, str):
                assert "does not fit" in report
                assert "least change that would fit" in report or "fsdp" in report
                assert "use_peft" not in report or not workload.endswith("lora")
                bytes_per_parameter = 2 if workload.endswith("lora") else 20 if workload == "dpo" else 18
                assert SHAPES[model].parameters * bytes_per_parameter > 0.75 * gib * GIB
            else:
                assert_within_plan(report)


def test_a_large_mixture_of_experts_does_grpo_with_lora_on_one_gpu(cuda, tmp_path):
    report = cuda.run(run_unless_refused, tmp_path, "grpo-lora", "Qwen3-30B-A3B", gpu=gpu(80))
    assert_within_plan(report)
    assert report.steps[-1].graph_launches > 0


def count_a_few_calls():
    values = torch.empty(GIB, dtype=torch.uint8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values.neg_().neg_()
    torch.cuda.empty_cache()  # Some releases of torch leave a small block cached after a capture.
    take_counts()
    more = torch.empty(2 * GIB, dtype=torch.uint8, device="cuda")
    more[:100].copy_(torch.zeros(100, dtype=torch.uint8))
    for _ in range(3):
        graph.replay()
    del more
    torch.cuda.empty_cache()
    return take_counts()


def test_the_counts_of_a_few_known_calls(cuda):
    found = cuda.run(count_a_few_calls, gpu=gpu(16))
    assert (found.graph_launches, found.kernels_per_decode_step, found.graph_captures) == (3, 2, 0)
    assert (found.allocations, found.allocated_bytes, found.frees) == (1, 2 * GIB, 1)
    assert (found.bytes_to_device, found.bytes_to_host, found.host_syncs) == (100, 0, 2)
    assert found.peak_bytes == pytest.approx(3 * GIB + 600 * 2**20, abs=4 * 2**20)


def test_the_command_prints_a_workloads_counts(cuda, monkeypatch, capsys):
    monkeypatch.setattr(counts, "Server", lambda: contextlib.nullcontext(cuda))
    counts.main(["--workloads", "grpo", "--kernels", "20"])
    # One for each of the model's layers.
    assert "    24  burnish PagedAttention" in capsys.readouterr().out


def run_beside_a_reward_that_fills_the_cache(folder):
    def reward(completions, **_):
        """Leaves free memory in the cache, as a large reward model does, but for enough for small tensors."""
        torch.empty(max(torch.cuda.mem_get_info()[0] - 2**24, 0), dtype=torch.uint8, device="cuda")
        return random_reward(completions)

    class NewTemperature(transformers.TrainerCallback):
        """The graph holds the temperature, so the next step must capture another."""

        def on_step_end(self, args, *_, **__):
            args.temperature *= 0.9

    options = {"max_completion_length": 16}
    return measure(
        make_trainer(folder, "grpo", SMALL, options, reward_funcs=reward, callbacks=[NewTemperature()])
    )


def test_running_out_of_memory_in_graph_capture_lowers_no_limit(cuda, tmp_path):
    report = cuda.run(run_beside_a_reward_that_fills_the_cache, tmp_path, gpu=gpu(24))
    first, second = report.steps
    assert second.failed_allocations_in_capture > 0
    assert report.out_of_memory_retries == 0
    assert second.graph_launches == first.graph_launches > 0


def run_with_all_memory_in_one_cached_block(folder):
    """The optimizer's state will lie in that block, so none of it can be released for a graph."""
    trainer = make_trainer(folder, "grpo", SMALL, {"max_completion_length": 4})
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] - 2**24, dtype=torch.uint8, device="cuda")
    return measure(trainer)


def test_decoding_goes_on_without_a_graph_where_none_fits(cuda, tmp_path):
    report = cuda.run(run_with_all_memory_in_one_cached_block, tmp_path, gpu=gpu(24))
    step = report.steps[-1]
    assert (step.failed_allocations_in_capture > 0, step.graph_launches) == (True, 0)
    assert by_short_name(step.kernels)["burnish PagedAttention"] == 3 * SHAPES[SMALL].num_hidden_layers
    assert report.out_of_memory_retries == 0


def run_with_a_large_reward_model(folder, form):
    if form == "folder":
        reward = write_model(folder / "reward", SHAPES[LARGE], classifier=True)
        tokenizer().save_pretrained(reward)
    else:
        weights = torch.empty(SHAPES[LARGE].parameters, dtype=torch.bfloat16, device="cuda")

        def reward(completions, **_):
            return random_reward(completions) if weights.is_cuda else None

    return measure(
        make_trainer(folder, "grpo", SMALL, {"max_steps": 1}, reward_funcs=[reward, random_reward])
    )


@pytest.mark.parametrize("form", ["folder", "function"])
def test_the_plan_leaves_room_for_a_reward_model(form, cuda, tmp_path_factory):
    report = cuda.run(run_with_a_large_reward_model, tmp_path_factory.mktemp("run"), form, gpu=gpu(32))
    assert report.out_of_memory_retries == 0
    assert report.most_tensor_bytes <= 0.9 * 32 * GIB
    with pytest.raises(Failed, match=r"does not fit.*(reward models 13|other tensors 14)\.9"):
        cuda.run(
            run_with_a_large_reward_model,
            tmp_path_factory.mktemp("run"),
            form,
            gpu=gpu(23 if form == "folder" else 24),
        )


@pytest.mark.parametrize("runs_in", ["the engine", "transformers"])
def test_a_reward_model_takes_its_share_of_a_memory_budget(runs_in, model_folder, tmp_path):
    config = transformers.BertConfig(
        vocab_size=tiny.VOCABULARY, hidden_size=24, intermediate_size=8, num_hidden_layers=1, num_labels=1
    )
    module = (
        tiny.classifier() if runs_in == "the engine" else transformers.BertForSequenceClassification(config)
    )
    size = module.get_memory_footprint()
    trainer = runs.trainer("GRPO", model_folder(), tmp_path, {"memory_budget": GIB})
    before = trainer.engine.memory_plan()
    trainer.reward_funcs, trainer.reward_processing_classes = module, tiny.tokenizer()
    after = trainer.engine.memory_plan()
    assert after["reward_model_bytes"] == pytest.approx(size, rel=0.05)
    # The plan reserves a fifth of the free memory for fragmentation.
    assert before["most_cache_bytes"] - after["most_cache_bytes"] == pytest.approx(0.8 * size, rel=0.05)


def plans_before_and_after_training(folder):
    trainer = make_trainer(folder, "sft", "Qwen2.5-1.5B", {"max_steps": 1})
    before = measure(trainer).plan
    trainer.args.learning_rate /= 2
    trainer.train()
    trainer.engine_model.generate([[5, 6]], '{"max_completion_length": 2}')
    return before, trainer.engine.memory_plan()


def test_the_optimizers_state_is_counted_once_after_it_is_allocated(cuda, tmp_path):
    before, after = cuda.run(plans_before_and_after_training, tmp_path, gpu=gpu(40))
    assert after["budget_bytes"] == pytest.approx(before["budget_bytes"], rel=0.01)
