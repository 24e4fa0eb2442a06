"""Runs on the stand-in CUDA runtime, with values, against the same runs on the CPU."""

import dataclasses

import clicks
import multi_rank
import pytest
import runs
import tiny
import tool_use
import torch
import traces
from tests.cuda_runtime import Gpu, take_counts
from tests.cuda_runtime.server import Failed

from burnish import CTRConfig, CTRTrainer

SHORT = (("max_steps", 2), ("max_completion_length", 4))
OFFLOAD = {"fsdp": "full_shard offload"}
PIPELINE = {"pipeline_parallel_degree": 2}


def train_on_gpu(case, folder, layout, resume=None):
    outcome = multi_rank.train(case, folder, layout | {"use_cpu": False}, resume)
    changes = {name: change.cpu() for name, change in outcome.changes.items()}
    return dataclasses.replace(outcome, changes=changes), take_counts()


def short_case(kind, model, **fields):
    options = SHORT if runs.rows(kind) is runs.PROMPTS else SHORT[:1]
    return multi_rank.Case(kind, model, **fields | {"options": options + fields.get("options", ())})


def check(cuda, case, folder, layout=None, ranks=1, gpu=None):
    """Asserts that each rank's run equals the CPU run, and returns the first rank's counts."""
    results = cuda.run_on_ranks(ranks, train_on_gpu, case, str(folder), layout or {}, gpu=gpu)
    for outcome, counts in results:
        assert counts.kernels
        outcome = dataclasses.replace(outcome, completions=results[0][0].completions)
        multi_rank.assert_same(outcome, multi_rank.alone(case))
    return results[0][1]


@pytest.fixture(scope="module")
def policy_folder(tmp_path_factory):
    """Folders of models whose completions end at different lengths."""

    def folder(family, **shape):
        return tiny.save(traces.policy(family, **shape), tmp_path_factory.mktemp(family))

    return folder


def test_every_trainer_equals_its_cpu_run(cuda, policy_folder, share_of, subtests, tmp_path):
    for index, kind in enumerate(runs.KINDS):
        variants = [(family, lora) for lora in (False, True) for family in tiny.FAMILIES]
        for family, lora in share_of(variants, len(variants), 3 * index):
            with subtests.test(f"{kind} {family} {lora=}"):
                counts = check(cuda, short_case(kind, policy_folder(family), lora=lora), tmp_path)
                assert (counts.graph_launches > 0) == (runs.rows(kind) is runs.PROMPTS)


@pytest.mark.parametrize(
    "family", ["gemma3_text", "phi3", "granitemoehybrid", "olmo3", "ministral3", "qwen3_5_moe_text"]
)
def test_each_kind_of_layer_equals_its_cpu_run(family, cuda, policy_folder, tmp_path):
    assert check(cuda, short_case("GRPO", policy_folder(family)), tmp_path).graph_launches > 0


@pytest.mark.parametrize("estimator", ["grpo", "remax"])
def test_later_rollouts_replay_the_first_ones_graphs(estimator, cuda, policy_folder, tmp_path):
    """ReMax also decodes greedily in each step, which must not use the graphs that sample."""
    options = (("max_steps", 3), ("adv_estimator", estimator))
    assert (
        check(cuda, short_case("GRPO", policy_folder("qwen3"), options=options), tmp_path).graph_launches > 0
    )


def click_losses(folder, options):
    options = clicks.COLUMNS | {"hidden_sizes": [8], "embedding_dim": 4, "logging_steps": 1} | options
    config = CTRConfig(output_dir=str(folder), max_steps=3, per_device_train_batch_size=32, **options)
    CTRTrainer(None, config, clicks.rows()).train()
    return [line["loss"] for line in runs.read_lines(folder / "metrics.jsonl") if "loss" in line]


def test_the_click_trainer_equals_its_cpu_run(cuda, tmp_path):
    expected = click_losses(tmp_path / "cpu", {"use_cpu": True})
    assert len(expected) == 3
    assert cuda.run(click_losses, tmp_path / "gpu", {"prefetch": False}) == pytest.approx(
        expected, rel=traces.TOLERANCE
    )


def test_the_plain_operators_equal_the_cpu_run(cuda, policy_folder, tmp_path):
    counts = check(cuda, short_case("GRPO", policy_folder("qwen3")), tmp_path, {"use_fused_kernels": False})
    assert not any("burnish" in name for name in counts.kernels)


def test_an_offloaded_run_equals_the_cpu_run(cuda, policy_folder, tmp_path):
    check(cuda, short_case("GRPO", policy_folder("qwen2")), tmp_path, OFFLOAD)


def test_a_resumed_run_equals_the_cpu_run(cuda, model_folder, tmp_path):
    case, saving = short_case("DPO", model_folder(), lora=True), {"save_strategy": "steps", "save_steps": 1}
    check(cuda, case, tmp_path / "first", saving)
    resumed, _ = cuda.run(train_on_gpu, case, tmp_path / "second", {}, tmp_path / "first/checkpoint-1")
    traces.assert_same_tensors(resumed.changes, multi_rank.alone(case).changes, "change")


@pytest.mark.parametrize("streams", ["default stream", "other streams"])
def test_an_offloaded_run_is_wrong_without_its_event_waits(streams, cuda, model_folder, tmp_path):
    """The default stream waits for weights to arrive, and the copy stream for gradients to be computed."""
    case = short_case("SFT", model_folder())
    check(cuda, case, tmp_path, OFFLOAD)
    with pytest.raises((AssertionError, Failed), match=r"logged|is off by|not finite"):
        check(cuda, case, tmp_path, OFFLOAD, gpu=Gpu(ignores_waits_of=streams))


def read_what_another_stream_writes(waits):
    values, other = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(other):
        values += 1
    if waits:
        torch.cuda.current_stream().wait_stream(other)
    return values.item()


def test_a_stream_runs_only_as_far_as_something_waits_for_it(cuda):
    assert [cuda.run(read_what_another_stream_writes, waits) for waits in (True, False)] == [1, 0]


def test_two_nccl_ranks_equal_one_cpu(cuda, policy_folder, share_of, subtests, tmp_path):
    layouts = [
        ("SFT", {"fsdp": "full_shard offload", "save_strategy": "steps", "save_steps": 1}),
        ("DPO", PIPELINE | {"pipeline_schedule": "zbv"}),
        ("GRPO", {"fsdp": "full_shard"}),
        ("PPO", {"fsdp": "shard_grad_op"}),
        ("SFT", PIPELINE | {"pipeline_schedule": "dualpipev"}),
        ("Reward", {}),
        ("GRPO", PIPELINE | {"pipeline_schedule": "1f1b"}),
        ("SFT", PIPELINE | {"pipeline_schedule": "1f1b", "pipeline_parallel_config": "enable_offload_queue"}),
    ]
    model = policy_folder("qwen2", num_hidden_layers=4)
    for kind, layout in share_of(layouts, 2, cost=lambda pair: runs.rows(pair[0]) is runs.PROMPTS):
        with subtests.test(f"{kind} {layout}"):
            case = short_case(
                kind, model, accumulation=2 if layout.get("pipeline_schedule") == "dualpipev" else 1
            )
            assert check(cuda, case, tmp_path, layout, ranks=2).kernels["NCCL"] > 0


def test_two_ranks_are_wrong_without_their_waits_for_nccl(cuda, model_folder, tmp_path):
    with pytest.raises((AssertionError, Failed), match=r"logged|is off by|not finite"):
        check(
            cuda,
            short_case("SFT", model_folder()),
            tmp_path,
            ranks=2,
            gpu=Gpu(ignores_waits_of="default stream"),
        )


def losses(kind, model, folder, options, lora=None):
    run = runs.trained(kind, model, folder, options, peft_config=lora)
    return [entry[name] for entry in run.state.log_history[:2] for name in ("loss", "grad_norm")]


@pytest.mark.parametrize("kind, lora", [("Reward", None), ("PPO", None), ("SFT", runs.LORA | {"r": 1})])
def test_a_product_with_one_row_reaches_cublas_with_valid_strides(kind, lora, cuda, model_folder, tmp_path):
    arguments = kind, model_folder("gpt2"), tmp_path
    options = {"adam_epsilon": 1e-2} | ({"max_completion_length": 2} if kind == "PPO" else {})
    found = cuda.run(losses, *arguments, options | {"use_cpu": False}, lora)
    assert found == pytest.approx(losses(*arguments, options, lora), rel=traces.TOLERANCE, abs=1e-5)


def test_bfloat16_with_flash_attention_follows_the_cpu(cuda, model_folder, tmp_path):
    """bfloat16 has 8 significant bits, so this allows a few units in the last place."""
    arguments, options = ("DPO", model_folder("qwen2"), tmp_path), {"bf16": True, "learning_rate": 1e-5}
    found = cuda.run(losses, *arguments, options | {"use_cpu": False})
    assert found == pytest.approx(losses(*arguments, options), rel=2**-5)


def episodes_on_gpu(folder):
    options = {
        "use_cpu": False,
        "max_steps": 2,
        "max_completion_length": 40,
        "per_device_train_batch_size": 4,
    }
    trace = tool_use.train("GRPO", folder, options)
    return traces.Trace(trace.gradients, logs=trace.logs, changes=trace.changes), take_counts()


def test_episodes_with_tools_equal_their_cpu_run(cuda, tmp_path):
    found, counts = cuda.run(episodes_on_gpu, tmp_path / "gpu")
    expected = tool_use.train(
        "GRPO", tmp_path / "cpu", {"max_completion_length": 40, "per_device_train_batch_size": 4}
    )
    traces.assert_same(found, expected)
    assert counts.graph_launches > 0 and max(expected.logged("tools/turns")) > 1
