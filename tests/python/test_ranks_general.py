"""On the general path too, replicas and sharding change a run only by rounding."""

import multi_rank
import pytest
import runs
import tiny
import torch
import traces
import transformers
from multi_rank import Case

from burnish import BurnishError

pytestmark = pytest.mark.every_device

GENERAL = (("model_impl", "transformers"),)


@pytest.mark.parametrize(
    "kind, family, size, fsdp, lora",
    [
        ("SFT", "olmoe", 3, None, False),
        ("DPO", "olmoe", 2, "full_shard", False),
        ("GRPO", "llama", 3, "full_shard offload", True),
        ("GRPO", "gemma2", 2, "shard_grad_op", False),
        ("PPO", "llama", 2, "full_shard", False),
    ],
)
def test_many_ranks_equal_one(kind, family, size, fsdp, lora, launch, tmp_path):
    case = Case(
        kind, tiny.save(traces.policy(family, num_hidden_layers=3), tmp_path / "model"), lora, options=GENERAL
    )
    outcome = multi_rank.check(launch(size), case, tmp_path / "run", {"fsdp": fsdp, "micro_batch_tokens": 40})
    share = outcome.last("state_bytes") / multi_rank.alone(case).last("state_bytes")
    assert share == pytest.approx(1 / size if fsdp else 1, rel=0.05)


def train_and_save(case, folder, resume):
    run = multi_rank.trainer(case, folder, {"fsdp": "full_shard", "save_strategy": "steps", "save_steps": 1})
    run.train(resume)
    run.save_model()
    return tiny.logits(run.gather_model().eval(), runs.PROBE)


@pytest.mark.parametrize("lora", [False, True])
def test_a_sharded_run_saves_and_resumes(lora, launch, deep_folder, tmp_path):
    case = Case("SFT", deep_folder("phi"), lora, options=(("full_determinism", True),))
    unbroken, _ = launch(2).run(train_and_save, case, str(tmp_path / "first"), None)
    resumed, _ = launch(2).run(
        train_and_save, case, str(tmp_path / "second"), str(tmp_path / "first/checkpoint-1")
    )
    assert torch.equal(resumed, unbroken)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second")
    torch.testing.assert_close(tiny.logits(saved, runs.PROBE), unbroken, rtol=1e-4, atol=1e-4)


def refusal(case, folder):
    with pytest.raises(BurnishError) as raised:
        multi_rank.trainer(case, folder, {"pipeline_parallel_degree": 2})
    return str(raised.value)


def test_a_pipeline_is_refused_with_the_reason(launch, deep_folder, tmp_path):
    message, _ = launch(2).run(refusal, Case("SFT", deep_folder("phi")), str(tmp_path))
    assert "A pipeline needs the native path" in message
    assert "phi" in message
