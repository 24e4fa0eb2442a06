"""The stages that generate and train. Most compare a run on the device with the same run on the CPU."""

import os
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

from burnish import CTRConfig, CTRTrainer
from burnish.check.kernels import SPARSE_TOLERANCE, relative_error, train_table
from burnish.check.tiny import BATCH, FAMILIES, TRAINERS, WORDS, Run
from burnish.check.worker import Check, Job, Result

FLOAT32_TOLERANCE = 1e-3
BFLOAT16_TOLERANCE = 0.1
_OFFLOAD = {"fsdp": "full_shard offload"}
_HYBRID_WITH_EXPERTS = {
    "layer_types": ["linear_attention", "full_attention"],
    "rms_norm_eps": 0.001,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def _in_16_bits(job: Job) -> tuple[str, dict[str, Any]]:
    """The name and the options of the 16-bit dtype that the device computes in."""
    if job.device.startswith("cuda") and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "float16", {"fp16": True}
    return "bfloat16", {"bf16": True}


def decoding(job: Job) -> Iterator[Check]:
    """At each step, greedy decoding must choose a token whose logit is the largest in transformers."""

    def compare(family: str, name: str) -> Result:
        run = Run("GRPO", family)
        prompts = [row["prompt"] for row in run.rows()[:3]]
        texts = run.trainer(job, cuda_graphs=False).generate(prompts, temperature=0, max_new_tokens=18)
        module = transformers.AutoModelForCausalLM.from_pretrained(run.model_folder(job))
        gaps = []
        for prompt, text in zip(prompts, texts, strict=True):
            tokens = torch.tensor([WORDS.index(word) for word in f"{prompt} {text}".split()])
            logits = module(tokens[None]).logits[0, :-1].detach()
            gap = logits.amax(1) - logits.gather(1, tokens[1:, None])[:, 0]
            gaps.append(gap[len(prompt.split()) - 1 :])
        return Result.measured(name, float(torch.cat(gaps).max()), FLOAT32_TOLERANCE)

    for family in FAMILIES:
        yield Check(f"{family} = transformers", partial(compare, family))


def graphs(job: Job) -> Iterator[Check]:
    """The error is the share of completions that differ. Sequences end at different steps."""

    def compare(run: Run, name: str) -> Result:
        prompts = [row["prompt"] for row in run.rows()[:3]]
        sampling = {"num_generations": 3, "max_new_tokens": 20, "top_p": 0.9, "repetition_penalty": 1.1}
        replayed, eager = (
            run.trainer(job, cuda_graphs=uses_graphs).generate(prompts, **sampling)
            for uses_graphs in (True, False)
        )
        differing = sum(one != other for one, other in zip(replayed, eager, strict=True))
        return Result.measured(name, differing / len(eager), 0)

    yield Check("graph = eager, float32", partial(compare, Run("GRPO")))
    dtype, options = _in_16_bits(job)
    yield Check(f"graph = eager, {dtype}", partial(compare, Run("GRPO", "qwen3", options=options)))


def trainers(job: Job) -> Iterator[Check]:
    for index, kind in enumerate(TRAINERS):
        run = Run(kind, FAMILIES[index % len(FAMILIES)])
        yield Check(f"{kind}, {run.family}", partial(_compare_with_cpu, job, run, {}))
    for kind in ("SFT", "GRPO"):
        yield Check(f"{kind} with LoRA", partial(_compare_with_cpu, job, Run(kind, lora=True), {}))
    four_bits = {"model_init_kwargs": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}}
    others = {
        "GRPO with QLoRA": Run("GRPO", lora=True, options=four_bits),
        "SFT with Muon": Run("SFT", options={"optim": "muon"}),
        "GRPO, experts and linear attention": Run("GRPO", "qwen3_5_moe_text", shape=_HYBRID_WITH_EXPERTS),
    }
    for name, run in others.items():
        yield Check(name, partial(_compare_with_cpu, job, run, {}))
    dtype, options = _in_16_bits(job)
    # Rounding to 16 bits changes which tokens are sampled, so the `learning` stage covers RL.
    for kind in ("SFT", "DPO"):
        yield Check(f"{kind} in {dtype}", partial(_compare_with_cpu, job, Run(kind), options))
    yield Check("CTR", partial(_compare_click_models, job, False))
    yield Check("CTR with prefetching", partial(_compare_click_models, job, True))


def learning(job: Job) -> Iterator[Check]:
    """GRPO must close at least half of the gap between the first reward and the best one, which is 1."""

    def train(precision: dict[str, Any], name: str) -> Result:
        options = {"max_steps": 30, "per_device_train_batch_size": 32, "learning_rate": 3e-3, "beta": 0.0}
        trainer = Run("GRPO").trainer(job, adam_epsilon=1e-8, **options | precision)
        trainer.train()
        first, *_, last = (entry["reward"] for entry in trainer.state.log_history if "reward" in entry)
        return Result.measured(name, 1 - last, (1 - first) / 2, f"from {first:.2f} to {last:.2f}")

    yield Check("GRPO raises the reward, float32", partial(train, {}))
    dtype, precision = _in_16_bits(job)
    yield Check(f"GRPO raises the reward, {dtype}", partial(train, precision))


class _MemoryLimit(transformers.TrainerCallback):
    """After the first step, lets the allocator have only half of the working memory that the step used.

    A limit on this process leaves the GPU's other users alone, which filling the GPU would not.
    """

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 1:
            torch.cuda.empty_cache()
            held = torch.cuda.memory_reserved()
            working = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            torch.cuda.set_per_process_memory_fraction((held + working / 2) / torch.cuda.mem_get_info()[1])

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        torch.cuda.reset_peak_memory_stats()


def memory_recovery(job: Job) -> Iterator[Check]:
    """A step that runs out of memory must be retried in smaller parts, and give the same update."""

    def compare(run: Run, name: str) -> Result:
        trainer = run.trainer(job)
        trainer.add_callback(_MemoryLimit())
        found = run.update(job, trainer)
        torch.cuda.set_per_process_memory_fraction(1.0)
        retries = sum(entry.get("out_of_memory_retries", 0) for entry in trainer.state.log_history)
        if not retries:
            return Result(name, "failed", note="the step did not run out of memory, so nothing was checked")
        error = relative_error(found, run.reference_update(job))
        return Result.measured(name, error, FLOAT32_TOLERANCE, f"{retries:g} retries")

    # The logits take over 100 MiB, which is far more than the allocator's largest shared segment.
    shape = {"vocab_size": 2**15, "hidden_size": 16, "tie_word_embeddings": True}
    yield Check("SFT runs out of memory", partial(compare, Run("SFT", shape=shape, most_words=300)))
    options = {"per_device_train_batch_size": 256, "num_generations": 16, "max_completion_length": 4}
    yield Check("GRPO runs out of memory", partial(compare, Run("GRPO", shape=shape, options=options)))


def offload(job: Job) -> Iterator[Check]:
    for kind in ("SFT", "GRPO"):
        yield Check(f"{kind} with offload", partial(_compare_with_cpu, job, Run(kind), _OFFLOAD))
    yield Check(
        "SFT with offloaded activations",
        partial(_compare_with_cpu, job, Run("SFT"), {"activation_offloading": True}),
    )


def distributed(job: Job) -> Iterator[Check]:
    """Two ranks must give the update of one process. They use NCCL on CUDA, and Gloo on the CPU elsewhere."""
    on_cuda, half = job.device.startswith("cuda"), {"per_device_train_batch_size": BATCH // 2}
    pipeline = {"pipeline_parallel_degree": 2}
    layouts: dict[str, tuple[str, dict[str, Any]]] = {
        "data parallel": ("SFT", half),
        "full_shard": ("GRPO", half | {"fsdp": "full_shard"}),
        "full_shard with offload": ("SFT", half | _OFFLOAD),
        "1f1b pipeline": ("GRPO", pipeline | {"pipeline_schedule": "1f1b"}),
        "zbv pipeline": ("SFT", pipeline | {"pipeline_schedule": "zbv"}),
    }
    runs = {kind: Run(kind, shape={"num_hidden_layers": 4}) for kind in ("SFT", "GRPO")}
    # These come first, because every later trainer in this process is one of two ranks.
    expected = {kind: run.reference_update(job) for kind, run in runs.items()}
    expected_vectors = train_table("cpu", use_fused_kernels=False, sparse_optimizer="sgd")
    _become_rank(job, shares_gpu=on_cuda and torch.cuda.device_count() == 1)

    def compare(kind: str, layout: dict[str, Any], name: str) -> Result:
        trainer = runs[kind].trainer(job, use_cpu=not on_cuda, **layout)
        error = relative_error(runs[kind].update(job, trainer), expected[kind])
        return Result.measured(name, error, FLOAT32_TOLERANCE)

    def compare_tables(name: str) -> Result:
        """Both ranks have the same batch, so the mean of their gradients is that of one."""
        device = "cuda" if on_cuda else "cpu"
        found = train_table(device, use_fused_kernels=job.has_kernels, sparse_optimizer="sgd")
        return Result.measured(name, relative_error(found, expected_vectors), SPARSE_TOLERANCE)

    backend = "NCCL" if on_cuda else "Gloo"
    for name, (kind, layout) in layouts.items():
        yield Check(f"{backend}, {kind}, {name}", partial(compare, kind, layout))
    yield Check(f"{backend}, a sharded sparse table", compare_tables)


def _become_rank(job: Job, *, shares_gpu: bool) -> None:
    variables = {"RANK": job.rank, "LOCAL_RANK": job.rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(job.port), GLOO_SOCKET_IFNAME="lo")
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    if shares_gpu:
        # NCCL refuses two ranks on one GPU of one host, so each rank claims to be on a host of its own.
        os.environ.update(NCCL_HOSTID=f"burnish-check-{job.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")


def _compare_with_cpu(job: Job, run: Run, options: dict[str, Any], name: str) -> Result:
    error = relative_error(run.update(job, run.trainer(job, **options)), run.reference_update(job))
    return Result.measured(
        name, error, BFLOAT16_TOLERANCE if options.keys() & {"bf16", "fp16"} else FLOAT32_TOLERANCE
    )


def _compare_click_models(job: Job, prefetch: bool, name: str) -> Result:
    draws = random.Random(0)
    users = [draws.randrange(20) for _ in range(128)]
    rows = {
        "label": [user % 2 for user in users],
        "user": users,
        "item": [draws.randrange(50) for _ in users],
    }

    def predicted_logits(**options: Any) -> list[torch.Tensor]:
        options |= {"hidden_sizes": [8], "embedding_dim": 4, "per_device_train_batch_size": 32}
        trainer = CTRTrainer(None, CTRConfig(output_dir=tempfile.mkdtemp(dir=job.folder), **options), rows)
        trainer.train()
        return [trainer.predict(rows).logit()]

    found = predicted_logits(
        use_cpu=job.device == "cpu", use_fused_kernels=job.has_kernels, prefetch=prefetch
    )
    expected = predicted_logits(use_cpu=True, use_fused_kernels=False)
    return Result.measured(name, relative_error(found, expected), FLOAT32_TOLERANCE)
