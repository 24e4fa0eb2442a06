"""float16, long sequences, and the memory that large models take on the stand-in CUDA runtime."""

import dataclasses
import json
import sys

import multi_rank
import pytest
import runs
import tiny
import torch
import traces
from test_check import assert_all_passed, run_checks_on_gpu
from test_cuda_memory import GIB, LARGE, gpu
from test_cuda_values import check, short_case, train_on_gpu
from test_families import NATIVE, assert_same_run
from tests.cuda_runtime import Gpu
from tests.cuda_runtime.server import Failed
from tests.cuda_runtime.shapes import SHAPES, write_model
from tests.cuda_runtime.workloads import SMALL_GPU_RUNS, run_on_small_gpu

from burnish.cli import main

T4 = Gpu(gib=15, capability=75)
FP16 = {"fp16": True, "bf16": None}
OFFLOADING = {"activation_offloading": True, "micro_batch_tokens": 16}


@pytest.mark.parametrize("name", SMALL_GPU_RUNS)
def test_a_large_model_fits_a_small_gpu(name, cuda, tmp_path):
    gib = SMALL_GPU_RUNS[name].gib
    report = cuda.run(run_on_small_gpu, tmp_path, name, gpu=gpu(gib))
    assert report.out_of_memory_retries == 0
    assert report.peak_bytes <= gib * GIB


@pytest.mark.every_device
@pytest.mark.parametrize(
    "kind, family, lora",
    [
        ("SFT", "gpt2", None),
        ("DPO", "olmo2", runs.LORA),
        ("GRPO", "gemma3_text", runs.LORA),
        ("GRPO", "qwen3_5_moe_text", None),
        ("PPO", "llama", None),
    ],
)
def test_slices_and_offloaded_inputs_change_nothing(kind, family, lora, tmp_path):
    long = [{key: " ".join([text] * 4) for key, text in row.items()} for row in runs.rows(kind)]

    def run(options):
        options = (
            NATIVE | options | {"router_aux_loss_coef": 0.0} | ({"max_steps": 1} if kind == "PPO" else {})
        )
        return traces.ours(
            kind, traces.policy(family), tmp_path, options, peft_config=lora, train_dataset=long
        )

    assert_same_run(run(OFFLOADING), run({}))


def test_slices_work_in_a_sharded_pipeline_that_delays_weight_gradients(launch, deep_folder, tmp_path):
    layout = OFFLOADING | {
        "pipeline_parallel_degree": 2,
        "pipeline_schedule": "zero_bubble",
        "fsdp": "full_shard",
    }
    multi_rank.check(
        launch(4), multi_rank.Case("SFT", deep_folder("qwen2"), accumulation=2), tmp_path, layout
    )


def test_offloaded_inputs_need_their_event_waits(cuda, deep_folder, tmp_path):
    case, options = short_case("SFT", deep_folder("qwen2")), {"activation_offloading": True}
    counts = check(cuda, case, tmp_path, options)
    assert counts.bytes_to_host > check(cuda, case, tmp_path).bytes_to_host
    for streams in ("default stream", "other streams"):
        with pytest.raises((AssertionError, Failed), match=r"logged|is off by|not finite"):
            check(cuda, case, tmp_path, options, gpu=Gpu(ignores_waits_of=streams))


def relative_error(found, expected):
    found, expected = traces.flat(found.changes), traces.flat(expected.changes)
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("family, device", [("mistral", T4), ("qwen3_moe", Gpu())], ids=["T4", "H100"])
def test_float16_is_near_float32(family, device, cuda, model_folder, tmp_path):
    case = short_case("SFT", model_folder(family), options=(("max_steps", 1), ("router_aux_loss_coef", 2.0)))
    found, counts = cuda.run(train_on_gpu, case, tmp_path, FP16, gpu=device)
    assert any("cuda::Half" in name for name in counts.kernels)
    assert any("flash" in name for name in counts.kernels) == (device is not T4)
    assert found.last("loss_scale") == 65536
    assert found.last("grad_norm") == pytest.approx(multi_rank.alone(case).last("grad_norm"), rel=0.01)
    assert 1e-5 < relative_error(found, multi_rank.alone(case)) < 0.03


def test_a_t4_generates_in_float16_and_in_float32(cuda, tmp_path):
    case = short_case("GRPO", tiny.save(traces.policy("mistral"), tmp_path / "model"), lora=True)
    check(cuda, case, tmp_path / "float32", gpu=T4)
    found, counts = cuda.run(train_on_gpu, case, tmp_path / "float16", FP16, gpu=T4)
    assert counts.graph_launches > 0
    first_step = [
        [each for each in run.completions if each[0] == 1] for run in (found, multi_rank.alone(case))
    ]
    assert (
        sum(ours == theirs for ours, theirs in zip(*first_step, strict=True)) >= 0.8 * len(first_step[0]) > 0
    )


@pytest.mark.parametrize(
    "stage, pattern", [("trainers", "SFT in float16|QLoRA|experts"), ("graphs", "float16")]
)
def test_the_check_takes_float16_on_a_t4(stage, pattern, cuda, tmp_path):
    results, _ = cuda.run(run_checks_on_gpu, stage, tmp_path, pattern, gpu=T4)
    assert len(results) == pattern.count("|") + 1
    assert_all_passed(results)


def overflowing(folder, output, resume=None):
    """With one target a step, the gradients overflow many times in a row before the scale is low enough."""
    options = FP16 | {
        "use_cpu": False,
        "max_steps": 14,
        "per_device_train_batch_size": 1,
        "learning_rate": 1e-4,
    }
    options |= {"save_strategy": "steps", "save_steps": 3}
    run = runs.trainer("SFT", folder, output, options, train_dataset=[{"input_ids": [5, 9]}] * 14)
    before = runs.weights(run)
    run.train(resume)
    return [line for line in run.state.log_history if "loss" in line], traces.moved(before, runs.weights(run))


def test_the_loss_scale_falls_until_steps_succeed_and_is_kept_in_checkpoints(cuda, tmp_path):
    module = tiny.model()
    module.lm_head.weight.data *= 300
    folder = tiny.save(module, tmp_path / "model")
    logs, changes = cuda.run(overflowing, folder, tmp_path / "first")
    skipped = [line["loss_scale"] for line in logs if "grad_norm" not in line]
    assert 5 < len(skipped) < 14
    assert skipped == [32768 / 2**index for index in range(len(skipped))]
    assert not any("skipped_steps" in line for line in logs)
    assert traces.flat(changes).any()
    _, resumed = cuda.run(overflowing, folder, tmp_path / "second", str(tmp_path / "first/checkpoint-3"))
    torch.testing.assert_close(resumed, changes, rtol=0, atol=0)


@pytest.mark.parametrize("family, options", [("gemma3_text", {}), ("llama", {"model_impl": "transformers"})])
def test_where_float16_is_not_used_a_notice_says_so(family, options, cuda, model_folder, tmp_path):
    case = short_case("SFT", model_folder(family), options=(("max_steps", 1),))
    if options:
        found = multi_rank.train(case, tmp_path, FP16 | options | {"bf16": False})
    else:
        found, _ = cuda.run(train_on_gpu, case, tmp_path, FP16, gpu=T4)
    assert any("computes in float32" in notice for notice in found.notices)
    multi_rank.assert_same(dataclasses.replace(found, notices=[]), multi_rank.alone(case))


def plan(folder, words, capsys):
    with pytest.raises(SystemExit) as end:
        sys.exit(main(f"{words} --model_name_or_path {folder} --output_dir {folder}/run --dry_run".split()))
    return end.value.code, " ".join("".join(capsys.readouterr()).split())


@pytest.fixture
def config_alone(tmp_path):
    folder = write_model(tmp_path / "model", SHAPES[LARGE])
    for path in (tmp_path / "model").glob("model*"):
        path.unlink()
    return folder


@pytest.mark.parametrize(
    "gib, least, flags",
    [
        (100, "8-bit Adam (optim=adamw_8bit)", "--optim adamw_8bit"),
        (80, "8-bit Adam with stochastic rounding", "--optim adamw_8bit --bf16_stochastic_round"),
        (24, "a LoRA adapter", "--use_peft --lora_target_modules all-linear"),
        (12, "QLoRA", "--use_peft --lora_target_modules all-linear --load_in_4bit --use_bnb_nested_quant"),
    ],
)
def test_the_least_change_that_a_refusal_names_does_fit(gib, least, flags, config_alone, capsys):
    status, text = plan(config_alone, f"sft --device_memory {gib}GiB", capsys)
    assert status == 2
    assert f"The least change that would fit is {least}" in text
    status, text = plan(config_alone, f"sft --device_memory {gib}GiB {flags}", capsys)
    assert status == 0
    assert f"Memory on a GPU of {gib} GiB" in text


def test_a_plan_needs_only_the_config_even_of_a_quantised_model(config_alone, tmp_path, capsys):
    path = tmp_path / "model/config.json"
    stored = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": stored}))
    status, text = plan(config_alone, "grpo --device_memory 8GiB --use_peft", capsys)
    assert status == 0
    assert "weights 5,4" in text
    assert "KV cache" in text
    status, text = plan(config_alone, "grpo --device_memory 4GiB --use_peft", capsys)
    assert status == 2
    assert "least change" not in text
    assert "(fsdp)" in text
