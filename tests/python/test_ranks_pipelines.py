"""A pipeline changes a run only by rounding, and each flag of pipeline_parallel_config does what it says."""

import itertools
import json
import random

import multi_rank
import pytest
import tiny
from multi_rank import Case

from burnish.configs.pipelining import ENGINE_WORDS, INERT_WORDS, SCHEDULES

pytestmark = pytest.mark.every_device

OVERLAP = "forward_backward_overlap_scheduler"
# Options, and the micro-batches of a step on `ranks` ranks: their number decides Paddle's choice.
WORDED = {
    "use_dualpipev": ({}, lambda ranks: 2 * ranks),
    f"use_dualpipev {OVERLAP}": ({}, lambda ranks: 2 * ranks + 1),
    f"{OVERLAP} enable_timer": ({}, lambda ranks: ranks + 1),
    OVERLAP: ({"virtual_pp_degree": 2}, lambda ranks: 2 * ranks),
    "": ({"virtual_pp_degree": 2}, lambda ranks: ranks + 1),
    "best_unbalanced_scheduler": ({"virtual_pp_degree": 2}, lambda ranks: 2 * ranks + 1),
    "best_unbalanced_scheduler enable_offload_queue": ({"virtual_pp_degree": 2}, lambda ranks: ranks + 1),
    " ".join(INERT_WORDS): ({}, lambda ranks: 1),
}
# Ranks, and the pipeline's among them.
MESHES = {"2": (2, 2), "3": (3, 3), "4": (4, 4), "2x2": (4, 2)}
FAMILIES = ("qwen2", "llama", "gpt2", "qwen3")  # all but llama have tied weights


def layout(mesh, **options):
    size, degree = MESHES[mesh]
    return {"pipeline_parallel_degree": degree, "fsdp": size > degree} | options


@pytest.mark.parametrize("mesh", MESHES)
def test_every_schedule(mesh, launch, deep_folder, tmp_path, subtests):
    passed, shift = set(), list(MESHES).index(mesh)
    for index, schedule in enumerate((*SCHEDULES, "auto"), shift):
        with subtests.test(schedule):
            case = Case("SFT", deep_folder(FAMILIES[index % 2]), lora=index % 3 == 0, accumulation=3)
            options = layout(mesh, pipeline_schedule=schedule, activation_checkpointing=index % 4 == 0)
            multi_rank.check(launch(MESHES[mesh][0]), case, tmp_path, options)
            passed.add(schedule)
    assert len(passed) == 7


@pytest.mark.parametrize("family", tiny.VARIANTS)
def test_each_family_is_sharded_and_pipelined(family, launch, deep_folder, tmp_path):
    multi_rank.check(launch(4), Case("GRPO", deep_folder(family)), tmp_path, layout("2x2"))


@pytest.mark.parametrize("mesh", MESHES)
def test_every_pipeline_parallel_config_flag(mesh, launch, deep_folder, share_of, tmp_path, subtests):
    assert {*" ".join(WORDED).split()} == {"use_dualpipev", *ENGINE_WORDS, *INERT_WORDS}
    size, degree = MESHES[mesh]
    for words, (options, count) in share_of(WORDED.items(), 2, first=list(MESHES).index(mesh)):
        with subtests.test(words):
            case = Case("SFT", deep_folder("qwen2"), accumulation=count(degree))
            multi_rank.check(
                launch(size), case, tmp_path, layout(mesh, pipeline_parallel_config=words, **options)
            )


@pytest.mark.parametrize(
    "kind, mesh, schedule, lora",
    [
        ("Reward", "3", "zbv", False),
        ("DPO", "2x2", "zero_bubble", False),
        ("DPO", "4", "interleaved", True),
        ("GRPO", "2", "dualpipev", False),
        ("GRPO", "3", "1f1b", True),
        ("GRPO", "4", "interleaved", False),
        ("GRPO", "2x2", "zbv", False),
        ("RLOO", "2", "gpipe", False),
        ("PPO", "3", "zero_bubble", False),
        ("PPO", "2x2", "interleaved", True),
        ("PRIME", "2", "zbv", False),
    ],
)
def test_each_trainer(kind, mesh, schedule, lora, launch, deep_folder, tmp_path):
    case = Case(kind, deep_folder("qwen2", scores=kind == "Reward"), lora)
    multi_rank.check(launch(MESHES[mesh][0]), case, tmp_path, layout(mesh, pipeline_schedule=schedule))


@pytest.mark.parametrize("options", [{"pipeline_parallel_degree": 2, "fsdp": "offload"}, {"fsdp": "offload"}])
def test_a_reference_a_critic_and_a_reward_model_are_pipelined_too(options, launch, deep_folder, tmp_path):
    scores = deep_folder("llama", scores=True)
    others = {"ref_model": deep_folder("qwen3"), "value_model": scores, "reward_model": scores}
    case = Case("PPO", deep_folder("qwen2"), others=tuple(others.items()))
    found = multi_rank.check(launch(4), case, tmp_path, options)
    assert found.last("state_bytes") < 0.4 * multi_rank.alone(case).last("state_bytes")


def random_layout(seed, deep_folder):
    draw = random.Random(seed)
    size, degree = draw.choice([(2, 2), (3, 3), (4, 4), (4, 2), (4, 2)])
    schedule = draw.choice(SCHEDULES)
    options = {
        "pipeline_parallel_degree": degree,
        "pipeline_schedule": schedule,
        "virtual_pp_degree": draw.randint(1, 9 // degree)
        if schedule in ("interleaved", "zero_bubble")
        else 1,
        "pipeline_parallel_config": draw.sample(ENGINE_WORDS, draw.randint(0, 3)),
        "fsdp": draw.choice([None, "full_shard", "shard_grad_op", "full_shard offload", "no_shard offload"]),
        "no_sync": draw.random() < 0.5,
        "activation_checkpointing": draw.choice([None, True]),
        "micro_batch_tokens": draw.choice([None, 30]),
    }
    kind = draw.choice(["SFT", "DPO", "GRPO"])
    case = Case(kind, deep_folder(draw.choice(FAMILIES)), draw.random() < 0.3, draw.randint(1, 3))
    return size, case, options


def test_random_layouts(launch, deep_folder, share_of, tmp_path, subtests):
    def cost(layout):
        size, case, _ = layout
        return case.kind == "GRPO", size * case.accumulation

    layouts = [random_layout(seed, deep_folder) for seed in range(60)]
    for size, case, options in share_of(layouts, 12, cost=cost):
        with subtests.test(f"{size} ranks: {case} {options}"):
            multi_rank.check(launch(size), case, tmp_path, options)


class Trace:
    """One step of a real run, as its ranks recorded it."""

    def __init__(self, launch, model, folder, micro_batches, **options):
        case = Case("SFT", model, accumulation=micro_batches, options=(("max_steps", 1),))
        options |= {"pipeline_parallel_degree": launch.size, "profile": True}
        self.outcome = launch.run(multi_rank.train, case, str(folder), options)[0]
        self.events = json.loads((folder / "trace.json").read_text())["traceEvents"]

    def order(self, rank, *names):
        """(name, micro-batch, block) of a rank's compute, as it began."""
        own = [
            each
            for each in self.events
            if each["pid"] == rank and each["ph"] == "X" and each["name"] in names
        ]
        own.sort(key=lambda each: each["ts"])
        return [(each["name"], each["args"]["micro_batch"], each["args"]["block"]) for each in own]

    def turns(self, rank):
        """How often the rank went from a forward to a backward, or back."""
        names = [name for name, *_ in self.order(rank, "forward", "input_gradient")]
        return sum(one != other for one, other in itertools.pairwise(names))

    def transfers(self, rank, name):
        """(micro-batch, start, end)"""
        own = [each for each in self.events if each["pid"] == rank and each["name"] == name]
        return [
            (one["args"].get("micro_batch"), one["ts"], other["ts"])
            for one, other in zip(own[::2], own[1::2], strict=True)
        ]

    def computes_during(self, rank, start, end):
        """The micro-batches."""
        own = (each for each in self.events if each["pid"] == rank and each["ph"] == "X")
        inside = (each for each in own if start <= each["ts"] and each["ts"] + each["dur"] <= end)
        return {each["args"]["micro_batch"] for each in inside if "micro_batch" in each.get("args", ())}


@pytest.fixture
def trace(launch, deep_folder, tmp_path):
    return lambda micro_batches, **options: Trace(
        launch(2), deep_folder("qwen2"), tmp_path, micro_batches, **options
    )


@pytest.mark.parametrize(
    "schedule, is_split", [("1f1b", False), ("zero_bubble", True), ("zbv", True), ("dualpipev", True)]
)
def test_a_split_backward_defers_weight_gradients(schedule, is_split, trace):
    order = trace(4, pipeline_schedule=schedule).order(1, "input_gradient", "weight_gradient")
    waits = [
        order.index(("weight_gradient", *rest)) - at
        for at, (name, *rest) in enumerate(order)
        if name == "input_gradient"
    ]
    assert (max(waits) > 4) if is_split else (set(waits) == {1})


def test_use_dualpipev_puts_both_ends_on_the_first_rank(trace):
    blocks = {block for *_, block in trace(4, pipeline_parallel_config="use_dualpipev").order(0, "forward")}
    assert {0, multi_rank.LAYERS + 1} <= blocks


def test_the_overlap_scheduler_pairs_block_by_block_and_transfers_run_under_compute(trace):
    plain, paired = (trace(4, virtual_pp_degree=2, pipeline_parallel_config=words) for words in ("", OVERLAP))
    assert paired.turns(0) > 1.5 * plain.turns(0)
    for name in ("receive", "send"):
        assert any(paired.computes_during(0, *span) - {own} for own, *span in paired.transfers(0, name))


def test_best_unbalanced_scheduler_in_both_its_meanings(trace):
    def pair(micro_batches):
        words = ("enable_timer", "enable_timer best_unbalanced_scheduler")
        return [trace(micro_batches, virtual_pp_degree=2, pipeline_parallel_config=each) for each in words]

    assert [each.outcome.last("pipeline/peak_activations") for each in pair(3)] == [3, 2.5]
    plain, reordered = (each.order(1, "input_gradient") for each in pair(5))
    assert plain != reordered
    assert sorted(plain) == sorted(reordered)


def test_the_offload_queue_moves_waiting_activations_to_the_host(trace):
    words = ("best_unbalanced_scheduler", "best_unbalanced_scheduler enable_offload_queue")
    plain, parked = (trace(3, virtual_pp_degree=2, pipeline_parallel_config=each) for each in words)
    assert parked.transfers(0, "offload")
    assert not plain.transfers(0, "offload")


def test_no_pipeline_flag_is_silently_ignored(trace):
    words = [*INERT_WORDS, OVERLAP, "best_unbalanced_scheduler"]
    said = " ".join(trace(1, pipeline_schedule="zbv", pipeline_parallel_config=words).outcome.notices)
    assert [word for word in words if word not in said] == []


def test_too_few_micro_batches_are_padded_with_a_notice(trace):
    found = trace(1, pipeline_parallel_config="use_dualpipev enable_timer").outcome
    assert found.last("pipeline/micro_batches") == 4
    assert any("dualpipev needs 4 micro-batches" in notice for notice in found.notices)
