"""Sharding changes a run only by rounding."""

import itertools

import pytest
import spread
from spread import Case

STRATEGIES = {
    "plain": {},
    "no_shard": {"fsdp": "no_shard"},
    "full_shard": {"fsdp": "full_shard"},
    "shard_grad_op": {"fsdp": "shard_grad_op"},
    "hybrid_shard": {"fsdp": "hybrid_shard"},
}
SWITCH = (False, True)
GRID = list(itertools.product(list(STRATEGIES)[1:], SWITCH, SWITCH, SWITCH))


def layout(strategy, size, *, offload=False, no_sync=False):
    options = STRATEGIES[strategy] | {"no_sync": no_sync, "micro_batch_tokens": 40}
    if offload:
        options["fsdp"] += " offload"
    if strategy == "hybrid_shard":
        options["fsdp_config"] = {"fsdp_size": 2 if size % 2 == 0 else 3}
    return options


@pytest.mark.parametrize("size", [2, 3, 4])
def test_sft_over_the_grid(size, launch, deep_folder, share_of, tmp_path, subtests):
    """The three sizes' shares make up the whole grid between them."""
    cases, passed = share_of(GRID, 3, first=size), []
    for index, (strategy, offload, no_sync, lora) in enumerate(cases):
        with subtests.test(f"{strategy} {offload=} {no_sync=} {lora=}"):
            case = Case("SFT", deep_folder(("qwen2", "llama", "gpt2")[index % 3]), lora)
            options = layout(strategy, size, offload=offload, no_sync=no_sync) | {"tf32": index % 2 == 0}
            spread.check(launch(size), case, tmp_path, options)
            passed.append((strategy, offload, no_sync))
    assert len(GRID) == 32
    assert len(passed) == len(cases) >= 10
    assert sum(offload and no_sync for _, offload, no_sync in passed) >= 2


@pytest.mark.parametrize(
    "kind, size, strategy, offload, no_sync, lora",
    [
        ("SFT", 3, "plain", False, False, False),
        ("Reward", 2, "plain", False, False, True),
        ("Reward", 3, "full_shard", True, True, False),
        ("DPO", 4, "hybrid_shard", False, False, False),
        ("DPO", 3, "full_shard", True, False, True),
        ("GRPO", 2, "plain", False, False, False),
        ("GRPO", 3, "full_shard", False, False, False),
        ("GRPO", 4, "hybrid_shard", True, True, True),
        ("RLOO", 2, "shard_grad_op", False, True, False),
        ("PPO", 3, "full_shard", True, False, False),
        ("PPO", 2, "plain", False, False, True),
        ("PRIME", 2, "full_shard", False, False, False),
        ("PRIME", 4, "shard_grad_op", True, False, True),
    ],
)
def test_each_trainer(kind, size, strategy, offload, no_sync, lora, launch, deep_folder, tmp_path):
    case = Case(kind, deep_folder("qwen2", scores=kind == "Reward"), lora)
    spread.check(launch(size), case, tmp_path, layout(strategy, size, offload=offload, no_sync=no_sync))
