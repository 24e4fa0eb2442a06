"""Each workload's size on each machine, and the sides that run it. Burnish's side comes first."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.job import GIB, Job, Size
from benchmarks.peers import KEEP_FREED_MEMORY
from benchmarks.sparse_workloads import ctr_jobs, table_jobs, tier_jobs
from benchmarks.texts import QUESTIONS

LORA_RANK = 16
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN = "qwen2.5-0.5b"
FAMILIES = {"gemma": "gemma3-270m", "experts": "qwen3-moe-240m", "hybrid": "qwen3.5-100m"}


@dataclass(frozen=True)
class Scale:
    """The sizes for one kind of machine."""

    grpo: Size
    natural: Size
    agent: Size
    distillation: Size
    sft: Size
    dpo: Size
    head: Size
    generate: Size
    long: Size  # at its longest
    ranks: Size
    memory_budget: int
    head_chunk_tokens: int  # what the memory plan chooses when memory is plentiful
    larger_model: str | None = None
    larger_lora_model: str | None = None
    has_other_families: bool = True


CPU = Scale(
    grpo=Size(SMOL, (100,) * 4, samples=8, new_tokens=64, micro_batch=4),
    natural=Size(
        SMOL, (100,) * 4, samples=8, new_tokens=256, micro_batch=4, stops_early=True, questions=QUESTIONS
    ),
    agent=Size(
        SMOL,
        (100,) * 4,
        samples=8,
        new_tokens=16,
        micro_batch=2,
        turns=(2, 6),
        inserted_tokens=48,
        tool_seconds=(0.1, 2),
    ),
    distillation=Size(
        SMOL, (100,) * 8, new_tokens=256, micro_batch=2, teacher="HuggingFaceTB/SmolLM2-360M-Instruct"
    ),
    sft=Size(SMOL, (240, 64, 460, 124, 640, 90, 332, 172), max_length=512),
    dpo=Size(SMOL, (128,) * 4, samples=2, new_tokens=64),
    head=Size(SMOL, (2048,)),
    # llama.cpp's benchmark can share one prompt among all sequences or none, so both sides get one.
    generate=Size(SMOL, (100,), samples=32, new_tokens=64),
    long=Size("small", (32,), samples=2, new_tokens=8192),
    ranks=Size(SMOL, (256,) * 8, max_length=256),
    memory_budget=4 * GIB,
    head_chunk_tokens=512,
)
GPU = Scale(
    grpo=Size(QWEN, (128,) * 16, samples=8, new_tokens=256, micro_batch=32),
    natural=Size(
        QWEN, (128,) * 16, samples=8, new_tokens=4096, micro_batch=4, stops_early=True, median_new_tokens=500
    ),
    agent=Size(
        QWEN,
        (128,) * 16,
        samples=8,
        new_tokens=128,
        micro_batch=4,
        turns=(2, 6),
        inserted_tokens=512,
        tool_seconds=(0.1, 2),
    ),
    distillation=Size(QWEN, (128,) * 64, new_tokens=256, micro_batch=32, teacher="qwen2.5-1.5b"),
    sft=Size(QWEN, (1024,) * 16, max_length=1024, micro_batch=16),
    dpo=Size(QWEN, (512,) * 32, samples=2, new_tokens=256, micro_batch=8),
    head=Size(QWEN, (16384,)),
    generate=Size(QWEN, (128,), samples=32, new_tokens=256),
    long=CPU.long,
    ranks=CPU.ranks,
    memory_budget=12 * GIB,
    head_chunk_tokens=1536,
    larger_model="qwen2.5-1.5b",
    larger_lora_model="qwen2.5-7b",
)
TOY = Scale(
    grpo=Size("toy", (16, 16), samples=4, new_tokens=6, micro_batch=4),
    natural=Size(
        "toy", (16, 16), samples=4, new_tokens=24, micro_batch=4, stops_early=True, median_new_tokens=6
    ),
    agent=Size("toy", (16, 16), samples=2, new_tokens=3, micro_batch=4, turns=(2, 3), inserted_tokens=24),
    distillation=Size("toy", (16, 16), new_tokens=6, micro_batch=2, teacher="toy"),
    sft=Size("toy", (20, 48, 27, 16), max_length=32),
    dpo=Size("toy", (12, 12), samples=2, new_tokens=6),
    head=Size("toy", (96,)),
    generate=Size("toy", (8,), samples=4, new_tokens=6),
    long=Size("toy", (16,), samples=2, new_tokens=32),
    ranks=Size("small", (16,) * 8, max_length=16),
    memory_budget=GIB // 8,
    head_chunk_tokens=40,
    has_other_families=False,
)


def peer(side: str, runner: str, size: Size, *needs: str, **options: Any) -> Job:
    return Job(side, runner, size, options, needs=needs, is_peer=True)


def on_general_path(job: Job) -> Job:
    return replace(job, side="Burnish, general path", options={"model_impl": "transformers"})


def grpo_sides(size: Size, on_gpu: bool) -> list[Job]:
    run = "training.grpo"
    jobs = [Job("Burnish", run, size), peer("TRL", run, size, "trl")]
    if on_gpu:
        jobs.append(
            peer("TRL, continuous batching", run, size, "trl", use_transformers_continuous_batching=True)
        )
        jobs.append(peer("TRL, vLLM", run, size, "trl", "vllm", use_vllm=True, vllm_mode="colocate"))
    return jobs


def grpo(scale: Scale, on_gpu: bool) -> list[Job]:
    ours, *peers = grpo_sides(scale.grpo, on_gpu)
    word, budget = ("small", scale.memory_budget) if on_gpu else ("large", 2 * scale.memory_budget)
    return [
        ours,
        replace(ours, side=f"Burnish, {word} memory_budget", options={"memory_budget": budget}),
        replace(ours, side="Burnish, loss in Python", runner="training.grpo_with_python_loss"),
        on_general_path(ours),
        *peers,
    ]


def agent(scale: Scale, on_gpu: bool) -> list[Job]:
    ours = Job("Burnish", "agent.agent", scale.agent)
    simple = replace(ours, side="Burnish, prefilling each turn", options={"keep_episode_cache": False})
    return [ours, simple, peer("TRL", "agent.agent", scale.agent, "trl")]


def more_turns(scale: Scale, on_gpu: bool) -> list[Job]:
    one_group = replace(scale.agent, lengths=scale.agent.lengths[:1], samples=4, tool_seconds=(0, 0))
    return [
        Job(
            f"{turns} turns",
            "agent.agent",
            replace(one_group, turns=(turns, turns)),
            steps=1,
            warm_up_steps=0,
        )
        for turns in ((2, 4) if scale is TOY else (4, 40))
    ]


def distillation(scale: Scale, on_gpu: bool) -> list[Job]:
    run = "training.distillation"
    return [Job("Burnish", run, scale.distillation), peer("TRL", run, scale.distillation, "trl")]


def with_lora(size: Size, model: str | None) -> Size:
    micro_batch = size.micro_batch if model is None else size.micro_batch // 4
    return replace(size, lora_rank=LORA_RANK, model=model or size.model, micro_batch=micro_batch)


def grpo_lora(scale: Scale, on_gpu: bool, model: str | None = None) -> list[Job]:
    return grpo_sides(with_lora(scale.grpo, model), on_gpu)


def sft_lora(scale: Scale, on_gpu: bool, model: str | None = None) -> list[Job]:
    jobs = sft(replace(scale, sft=with_lora(scale.sft, model)), on_gpu)
    return [job for job in jobs if job.runner == "training.sft"]


def in_4_bits(workload: Callable[[Scale, bool], list[Job]], scale: Scale, on_gpu: bool) -> list[Job]:
    return [
        replace(job, size=replace(job.size, is_4bit=True), needs=job.needs + ("bitsandbytes",) * job.is_peer)
        for job in workload(scale, on_gpu)
        if not job.options.get("model_impl")
    ]


def larger_lora(workload: Callable[[Scale, bool, str], list[Job]], scale: Scale, on_gpu: bool) -> list[Job]:
    return workload(scale, on_gpu, scale.larger_lora_model) if scale.larger_lora_model else []


def sft(scale: Scale, on_gpu: bool) -> list[Job]:
    run, size = "training.sft", scale.sft
    ours = Job("Burnish", run, size)
    jobs = [ours, on_general_path(ours), peer("TRL", run, size, "trl")]
    if on_gpu:
        jobs.append(peer("TRL, compiled", run, size, "trl", torch_compile=True))
        jobs.append(peer("eager transformers", "training.plain_sft", size))
    return jobs


def larger_sft(scale: Scale, on_gpu: bool) -> list[Job]:
    if scale.larger_model is None:
        return []
    size = replace(scale.sft, model=scale.larger_model, micro_batch=scale.sft.micro_batch // 2)
    return sft(replace(scale, sft=size), on_gpu)


def grpo_of(model: str, scale: Scale, on_gpu: bool) -> list[Job]:
    return grpo_sides(replace(scale.grpo, model=model), on_gpu) if scale.has_other_families else []


def sft_of(model: str, scale: Scale, on_gpu: bool) -> list[Job]:
    jobs = (
        sft(replace(scale, sft=replace(scale.sft, model=model)), on_gpu) if scale.has_other_families else []
    )
    return [job for job in jobs if "model_impl" not in job.options]


def dpo(scale: Scale, on_gpu: bool) -> list[Job]:
    return [Job("Burnish", "training.dpo", scale.dpo), peer("TRL", "training.dpo", scale.dpo, "trl")]


def head(scale: Scale, on_gpu: bool) -> list[Job]:
    return [
        Job(
            "Burnish", "head.fused", scale.head, {"chunk_tokens": scale.head_chunk_tokens}, KEEP_FREED_MEMORY
        ),
        peer("eager PyTorch", "head.eager", scale.head),
        peer("torch.compile", "head.compiled", scale.head),
    ]


def generate(scale: Scale, on_gpu: bool) -> list[Job]:
    ours = Job("Burnish", "generation.generate", scale.generate)
    llama = peer("llama.cpp", "llama_cpp.generate", scale.generate, "gguf", "llama-batched-bench")
    return [ours] if on_gpu else [ours, llama]


def products(rows: int, scale: Scale, on_gpu: bool) -> list[Job]:
    size = Size(scale.head.model, (rows,))
    peers = [peer("MKL", "products.mkl", size), peer("oneDNN", "products.onednn", size)]
    return [] if on_gpu else [replace(job, steps=9) for job in [Job("Burnish", "products.own", size), *peers]]


def more_prompts(scale: Scale, on_gpu: bool) -> list[Job]:
    sizes = [replace(scale.grpo, lengths=scale.grpo.lengths * times) for times in (1, 10)]
    budget = {"memory_budget": scale.memory_budget}
    return [
        Job(f"{len(size.lengths)} prompts", "training.grpo", size, budget, steps=1, warm_up_steps=0)
        for size in sizes
    ]


def longer_completions(scale: Scale, on_gpu: bool) -> list[Job]:
    sizes = [replace(scale.long, new_tokens=scale.long.new_tokens // part) for part in (4, 2, 1)]
    return [
        Job(f"{size.new_tokens:,} tokens", "training.grpo", size, steps=1, warm_up_steps=0) for size in sizes
    ]


def on_ranks(side: str, size: Size, ranks: int, **options: Any) -> Job:
    return Job(f"Burnish, {side}", "training.sft", size, options, ranks=ranks)


def sharded(scale: Scale, on_gpu: bool) -> list[Job]:
    size = scale.ranks

    def ours(side: str, ranks: int, fsdp: str | None) -> Job:
        return on_ranks(side, size, ranks, fsdp=fsdp, per_device_train_batch_size=len(size.lengths) // ranks)

    def fsdp2(side: str, reshards: bool) -> Job:
        one_micro_batch = replace(size, micro_batch=len(size.lengths) // 2)
        return replace(peer(side, "ranks.fsdp2", one_micro_batch, reshard_after_forward=reshards), ranks=2)

    jobs = [ours(name, 2, name) for name in ("full_shard", "shard_grad_op", "no_shard")]
    jobs += [ours("one rank", 1, None), replace(ours("four ranks", 4, "full_shard"), steps=1)]
    return [] if on_gpu else [*jobs, fsdp2("FSDP2", True), fsdp2("FSDP2, no resharding", False)]


def pipelined(scale: Scale, on_gpu: bool) -> list[Job]:
    size = scale.ranks
    options: dict[str, Any] = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": len(size.lengths),
    }
    options |= {"pipeline_parallel_degree": 2, "pipeline_parallel_config": "enable_timer"}
    schedules = ("zbv", "dualpipev", "zero_bubble", "interleaved", "1f1b", "gpipe")
    jobs = [on_ranks(name, size, 2, pipeline_schedule=name, **options) for name in schedules]
    theirs = {"1F1B": [0, 1], "Interleaved1F1B": [0, 1, 0, 1], "InterleavedZeroBubble": [0, 1, 0, 1]}
    theirs |= {"ZBVZeroBubble": [0, 1, 1, 0], "DualPipeV": [0, 1, 1, 0]}
    peers = [
        peer(f"PyTorch, {name}", "ranks.pipeline", size, schedule=name, stages=theirs[name])
        for name in theirs
    ]
    return [] if on_gpu else [*jobs, on_ranks("one rank", size, 1), *(replace(job, ranks=2) for job in peers)]


WORKLOADS: dict[str, Callable[[Scale, bool], list[Job]]] = {
    "grpo": grpo,
    "grpo-lora": grpo_lora,
    "grpo-lora-7b": partial(larger_lora, grpo_lora),
    "grpo-natural": lambda scale, on_gpu: grpo_sides(scale.natural, on_gpu),
    "grpo-qlora": partial(in_4_bits, grpo_lora),
    **{f"grpo-{name}": partial(grpo_of, model) for name, model in FAMILIES.items()},
    "agent": agent,
    "agent-turns": more_turns,
    "distillation": distillation,
    "sft": sft,
    **{f"sft-{name}": partial(sft_of, model) for name, model in FAMILIES.items()},
    "sft-lora": sft_lora,
    "sft-lora-7b": partial(larger_lora, sft_lora),
    "sft-qlora": partial(in_4_bits, sft_lora),
    "sft-1.5b": larger_sft,
    "dpo": dpo,
    "head": head,
    "generate": generate,
    "ranks": sharded,
    "pipeline": pipelined,
    "products-32": partial(products, 32),
    "products-1024": partial(products, 1024),
    "scale": more_prompts,
    "long": longer_completions,
    "sparse": lambda scale, on_gpu: table_jobs(scale is TOY, on_gpu),
    "sparse-tiers": lambda scale, _: tier_jobs(scale is TOY),
    "ctr": lambda scale, on_gpu: ctr_jobs(scale is TOY, on_gpu),
}
