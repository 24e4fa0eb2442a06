"""8-bit AdamW, Muon and stochastic rounding."""

import bitsandbytes
import multi_rank
import pytest
import runs
import tiny
import torch
import traces
from test_cuda_values import check, short_case

from burnish import BurnishError

pytestmark = pytest.mark.every_device

# The matrices have more than 4,096 elements, but for the keys' and values'.
SHAPE = {"hidden_size": 80, "intermediate_size": 112}
SAVING = {"save_strategy": "steps", "save_steps": 1}
LEAN = {"optim": "adamw_8bit", "bf16_stochastic_round": True, "bf16": True}
EACH = traces.cases("options", adamw_8bit={"optim": "adamw_8bit"}, muon={"optim": "muon"}, lean=LEAN)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(traces.policy("qwen2", **SHAPE), tmp_path_factory.mktemp("model"))


def replayed(trace, make_optimizers):
    """The changes that other optimizers make from the same gradients."""
    weights = {
        name: torch.nn.Parameter(value.clone())
        for name, value in trace.start.items()
        if name in trace.gradients[0]
    }
    optimizers = make_optimizers(weights)
    for gradients in trace.gradients:
        for name, weight in weights.items():
            weight.grad = gradients[name].contiguous()
        for optimizer in optimizers:
            optimizer.step()
    return traces.moved({name: trace.start[name] for name in weights}, weights)


def distance(found, expected):
    return float((traces.flat(found) - traces.flat(expected)).norm() / traces.flat(expected).norm())


def adam_groups(weights, names):
    return [{"params": [weights[name]], "weight_decay": 0.1 * (weights[name].dim() > 1)} for name in names]


@pytest.mark.parametrize("name", ["adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"])
def test_8bit_adam_follows_that_of_bitsandbytes(name, folder, tmp_path):
    options = {
        "optim": name,
        "max_steps": 8,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-8,
        "learning_rate": 1e-3,
    }
    trace = traces.ours("SFT", folder, tmp_path, options)

    def in_8_bits(weights):
        tables = [name for name in weights if "embed_tokens" in name]
        others = adam_groups(weights, weights.keys() - tables)
        return [
            bitsandbytes.optim.AdamW8bit(others, 1e-3),
            torch.optim.AdamW(adam_groups(weights, tables), 1e-3),
        ]

    theirs = replayed(trace, in_8_bits)
    exact = replayed(trace, lambda weights: [torch.optim.AdamW(adam_groups(weights, weights), 1e-3)])
    assert 1e-3 < distance(trace.changes, exact) <= distance(theirs, exact) * 1.05
    assert distance(trace.changes, theirs) < distance(theirs, exact)


@pytest.mark.parametrize("family, lora", [("llama", None), ("gpt2", None), ("qwen3", runs.LORA)])
@pytest.mark.parametrize("bf16", [False, True])
def test_muon_follows_that_of_torch(family, lora, bf16, tmp_path):
    options = {"optim": "muon", "weight_decay": 0.1, "bf16": bf16}
    trace = traces.ours("SFT", traces.policy(family), tmp_path, options, peft_config=lora)
    matrices = [
        name
        for name, value in trace.gradients[0].items()
        if value.dim() == 2 and ("layers." in name or ".h." in name)
    ]

    def optimizers(weights):
        muon = torch.optim.Muon(
            [weights[name] for name in matrices], 1e-2, 0.1, adjust_lr_fn="match_rms_adamw"
        )
        others = adam_groups(weights, weights.keys() - matrices)
        return [muon, *([torch.optim.AdamW(others, 1e-2, eps=1e-2)] if others else [])]

    expected = replayed(trace, optimizers)
    for name, change in expected.items():
        # torch iterates in bfloat16, whose rounding the iteration magnifies.
        assert (trace.changes[name] - change).norm() <= (0.1 if name in matrices else 1e-4) * change.norm(), (
            name
        )


def orthogonalized(matrix):
    """What five Newton-Schulz iterations do, by their effect on each singular value."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values.unsqueeze(-2) @ right).float()


@pytest.mark.parametrize("model_impl", ["burnish", "transformers"])
def test_muon_takes_each_projection_and_each_expert_by_itself(model_impl, tmp_path):
    options = {"optim": "muon", "max_steps": 1, "model_impl": model_impl}
    trace = traces.ours("SFT", traces.policy("qwen3_moe"), tmp_path, options)
    for part in ("self_attn.k_proj.weight", "mlp.experts.gate_up_proj", "mlp.gate.weight"):
        gradient = trace.gradients[0][f"model.layers.0.{part}"]
        expected = -1e-2 * 0.2 * max(gradient.shape[-2:]) ** 0.5 * orthogonalized(gradient)
        assert (trace.changes[f"model.layers.0.{part}"] - expected).norm() < 1e-3 * expected.norm()
    gradient = trace.gradients[0]["model.embed_tokens.weight"]
    expected = -1e-2 * gradient / (gradient.abs() + 1e-2)
    torch.testing.assert_close(trace.changes["model.embed_tokens.weight"], expected)


@pytest.mark.parametrize("model_impl", ["burnish", "transformers"])
def test_stochastic_rounding_keeps_updates_that_bfloat16_would_lose(model_impl, tmp_path):
    """Each update is about a hundredth of the gap between bfloat16's values."""

    def changes(options):
        options |= {"learning_rate": 1e-5, "adam_epsilon": 1e-8, "max_steps": 8, "model_impl": model_impl}
        trace = traces.ours("SFT", traces.policy(**SHAPE).bfloat16().float(), tmp_path, options)
        return traces.flat(trace.changes).float()

    found, exact = changes(LEAN.copy()), changes({"bf16": True})
    assert (found == 0).float().mean() > 0.7
    assert float(found @ exact / (exact @ exact)) == pytest.approx(1, abs=0.1)


def test_a_lean_run_takes_8_bytes_a_parameter(tmp_path):
    module = tiny.model(hidden_size=256, intermediate_size=512)
    plan = runs.trainer("SFT", module, tmp_path, LEAN, processing_class=tiny.tokenizer()).engine.memory_plan()
    total = plan["weight_bytes"] + plan["gradient_bytes"] + plan["optimizer_bytes"]
    assert 8 < total / module.num_parameters() < 8.1


def test_a_row_that_gets_no_more_gradient_takes_no_larger_steps_than_adam_can(tmp_path):
    """Its second moment shares a block with far larger ones, and must not be rounded to zero."""
    rare = [{"input_ids": [5] * 60 + [6, 7]}] * 4
    rows = rare + [{"input_ids": [5] * 30}] * 12
    options = LEAN | {"max_steps": 4, "adam_epsilon": 1e-12, "train_sampling_strategy": "sequential"}
    trace = traces.ours("SFT", traces.policy(**SHAPE), tmp_path, options, train_dataset=rows)
    assert traces.flat(trace.changes).abs().max() < 4 * 3 * 1e-2


@EACH
def test_a_resumed_run_has_the_same_bits(options, folder, tmp_path):
    options = options | SAVING | {"max_steps": 3}
    first = runs.trained("SFT", folder, tmp_path / "first", options)
    second = runs.trainer("SFT", folder, tmp_path / "second", options)
    second.train(str(tmp_path / "first/checkpoint-2"))
    assert not runs.changed(runs.weights(first), runs.weights(second))
    with pytest.raises(BurnishError, match=f"state of optim={options['optim']}"):
        runs.trainer("SFT", folder, tmp_path / "third").train(str(tmp_path / "first/checkpoint-2"))


def train_on_given_gradients(folder, output, options, resume=None):
    """Every layout gets the same gradients to the bit, since it has one row and no clipping."""
    rows = [{"input_ids": list(range(3, 40))}] * 12
    options = {
        "max_steps": 3,
        "max_grad_norm": 0,
        "per_device_train_batch_size": 1,
        "weight_decay": 0.1,
    } | options
    options["per_device_train_batch_size"] = 1 if "full_shard" in options.get("fsdp", "") else 2
    options |= {"micro_batch_tokens": 37}
    run = runs.trainer("SFT", folder, output, options, train_dataset=rows)
    start = multi_rank.weights(run)
    run.train(resume)
    return traces.moved(start, multi_rank.weights(run))


@EACH
def test_sharding_and_offload_change_nothing_and_a_checkpoint_resumes_without_them(
    options, launch, folder, tmp_path
):
    expected = train_on_given_gradients(folder, tmp_path / "alone", options)
    layout = options | SAVING | {"fsdp": "full_shard offload"}
    found, _ = launch(2).run(train_on_given_gradients, folder, str(tmp_path / "ranks"), layout)
    resumed = train_on_given_gradients(
        folder, tmp_path / "resumed", options, str(tmp_path / "ranks/checkpoint-2")
    )
    # A sum's order can flip a code or a rounding, where a misplaced block or key would change them all.
    assert max(distance(found, expected), distance(resumed, expected)) < 0.01


@pytest.mark.parametrize("optim", ["adamw_8bit", "muon"])
def test_a_pipeline_changes_nothing(optim, launch, folder, tmp_path):
    expected = train_on_given_gradients(folder, tmp_path / "alone", {"optim": optim})
    layout = SAVING | {"optim": optim, "pipeline_parallel_degree": 2}
    found, _ = launch(2).run(train_on_given_gradients, folder, str(tmp_path / "ranks"), layout)
    assert distance(found, expected) < 0.01


def test_muon_on_the_stand_in_equals_its_cpu_run(cuda, model_folder, tmp_path):
    check(
        cuda, short_case("SFT", model_folder(), options=(("optim", "muon"),)), tmp_path, {"fsdp": "offload"}
    )


@pytest.mark.parametrize("optim", ["adamw_8bit", "muon"])
def test_the_state_survives_freezing_a_parameter_between_runs(optim, folder, tmp_path):
    def change_in_second_run(freezes):
        run = runs.trained("SFT", folder, tmp_path, {"optim": optim, "max_grad_norm": 0, "max_steps": 1})
        run.model.model.norm.weight.requires_grad_(not freezes)
        run.train()
        return runs.weights(run)["model.layers.0.mlp.up_proj.weight"]

    torch.testing.assert_close(change_in_second_run(True), change_in_second_run(False))


def test_the_optimizer_cannot_change_after_a_step(folder, tmp_path):
    run = runs.trained("SFT", folder, tmp_path)
    run.args.optim = "muon"
    with pytest.raises(BurnishError, match="optim cannot change"):
        run.train()


@pytest.mark.parametrize("other", [{"bf16": False}, {"optim": "muon"}, {"bf16": None, "fp16": True}])
def test_stochastic_rounding_needs_bf16_and_adamw(other, folder, tmp_path):
    with pytest.raises(BurnishError, match="bf16_stochastic_round needs"):
        runs.trainer("SFT", folder, tmp_path, LEAN | other)
