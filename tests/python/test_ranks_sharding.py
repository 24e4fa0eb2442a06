"""Sharding changes a run only by rounding."""

import collections
import itertools
import json
import statistics
from pathlib import Path

import launches
import multi_rank
import pytest
import traces
from multi_rank import Case

pytestmark = pytest.mark.every_device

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
    cases, passed = share_of(enumerate(GRID), 3, first=size), []
    for index, (strategy, offload, no_sync, lora) in cases:
        with subtests.test(f"{strategy} {offload=} {no_sync=} {lora=}"):
            case = Case("SFT", deep_folder(("qwen2", "llama", "gpt2")[index // 3 % 3]), lora)
            options = layout(strategy, size, offload=offload, no_sync=no_sync) | {"tf32": index // 3 % 2 == 0}
            multi_rank.check(launch(size), case, tmp_path, options)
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
    multi_rank.check(launch(size), case, tmp_path, layout(strategy, size, offload=offload, no_sync=no_sync))


@pytest.mark.parametrize("kind, lora", [("SFT", False), ("GRPO", True), ("PPO", False)])
def test_offload_on_one_device(kind, lora, deep_folder, tmp_path):
    case = Case(kind, deep_folder("qwen2"), lora)
    found = multi_rank.train(case, tmp_path, {"fsdp": "offload", "no_sync": lora})
    multi_rank.assert_same(found, multi_rank.alone(case))


def test_a_ranks_state_falls_with_the_number_of_shards(launch, deep_folder, tmp_path):
    def share(size, options, lora=False):
        case = Case("SFT", deep_folder("qwen2"), lora)
        return multi_rank.check(launch(size), case, tmp_path, options).last("state_bytes") / whole

    whole = multi_rank.alone(Case("SFT", deep_folder("qwen2"))).last("state_bytes")
    assert share(2, {}) == 1
    assert share(2, {"fsdp": True}) < 0.53
    assert share(3, {"fsdp": "shard_grad_op"}) < 0.37
    assert share(4, {"fsdp": True}) < 0.28
    assert 0.49 < share(4, layout("hybrid_shard", 4)) < 0.53
    assert share(4, {"pipeline_parallel_degree": 2, "fsdp": True}) < 0.35
    # A frozen weight takes 4 bytes, and a trained one 16. The adapter is a fifth of this model.
    assert share(4, {"fsdp": True}, lora=True) < 0.14


def test_bfloat16_is_reduced_in_float32(launch, deep_folder, tmp_path):
    """With a row to each micro-batch, every pass has the same bits anywhere, and only the sums differ."""
    options = (("bf16", True), ("micro_batch_tokens", 1), ("max_steps", 1))
    multi_rank.check(launch(3), Case("SFT", deep_folder("llama"), options=options), tmp_path, {"fsdp": True})


def count_transfers(case, folder, options):
    multi_rank.train(case, folder, options | {"profile": True, "micro_batch_tokens": 20})
    events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"] if launches.rank() == 0 else []
    return collections.Counter(each["name"] for each in events if each["pid"] == 0 and each["ph"] == "b")


def test_each_option_saves_the_transfers_that_it_should(launch, deep_folder, tmp_path):
    case, blocks = Case("SFT", deep_folder("llama"), options=(("max_steps", 1),)), multi_rank.LAYERS + 2
    full, kept, unsynced = (
        launch(2).run(count_transfers, case, str(tmp_path), options)[0]
        for options in ({"fsdp": True}, {"fsdp": "shard_grad_op"}, {"fsdp": True, "no_sync": True})
    )
    assert kept["gather"] == unsynced["reduce"] == blocks
    assert full["reduce"] == kept["reduce"] >= 2 * blocks
    assert full["gather"] == unsynced["gather"] > full["reduce"]


def score_in_shares(case, folder):
    seen = []

    def reward(prompts, completion_ids, log_metric, log_extra, **_):
        seen.append(prompts)
        log_metric("mean_length", statistics.fmean(map(len, completion_ids)))
        log_extra("first", [ids[0] for ids in completion_ids])
        return traces.varied(completion_ids)

    run = multi_rank.trainer(case, folder, {}, reward_funcs=reward)
    run.train()
    return seen[0], run.state.log_history, run._rewards.scorer.last_batch["first"]


def test_each_rank_rewards_whole_groups_and_all_know_the_result(launch, deep_folder, tmp_path):
    case = Case("RLOO", deep_folder("qwen2"))
    prompts, logs, firsts = score_in_shares(case, str(tmp_path))
    found = launch(3).run(score_in_shares, case, str(tmp_path))
    assert [prompt for own, *_ in found for prompt in own] == prompts
    assert [len(own) for own, *_ in found] == [6, 3, 3]
    for _, own_logs, own_firsts in found:
        traces.assert_same_logs(own_logs, logs)
        assert own_firsts == firsts
