"""SFT on several ranks with FSDP2 or PyTorch's pipelining, in a plain loop over a transformers model."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks import meters, models
from benchmarks.job import Job, Measurement
from benchmarks.texts import RowGenerator


def fsdp2(job: Job) -> Measurement:
    model, tokens = _start(job)
    mesh = init_device_mesh("cpu", (job.ranks,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=job.options["reshard_after_forward"])
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    own = tokens.chunk(job.ranks)[dist.get_rank()]

    def step() -> None:
        for rows in own.split(job.size.micro_batch):
            (model(input_ids=rows, labels=rows, use_cache=False).loss * len(rows) / len(own)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return _measure(step, job, tokens)


class Stage(torch.nn.Module):
    """Some of a Llama's layers. The first stage also has its embedding, and the last its head."""

    def __init__(self, model: Any, layers: range, *, is_first: bool, is_last: bool) -> None:
        super().__init__()
        body = model.model
        self.embedding = body.embed_tokens if is_first else torch.nn.Identity()
        self.layers, self.rotary = body.layers[layers.start : layers.stop], body.rotary_emb
        self.head = torch.nn.Sequential(*([body.norm, model.lm_head] if is_last else []))

    def forward(self, given: torch.Tensor) -> Any:
        hidden = self.embedding(given)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles)
        return self.head(hidden)


class GlooStage(pipelining.PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """Skips NCCL's warm-up. In a V schedule it makes a rank send to itself, which Gloo cannot do."""
        return []


def pipeline(job: Job) -> Measurement:
    """The option `stages` lists the rank of each stage."""
    model, tokens = _start(job)
    rank, stage_ranks = dist.get_rank(), job.options["stages"]
    cuts, last = _partition_layers(model.config, stage_ranks), len(stage_ranks) - 1
    parts = {
        index: Stage(model, cuts[index], is_first=index == 0, is_last=index == last)
        for index, holder in enumerate(stage_ranks)
        if holder == rank
    }
    tied = model.lm_head.weight if stage_ranks[0] != stage_ranks[last] else None
    del model
    stages = [GlooStage(part, index, len(stage_ranks), torch.device("cpu")) for index, part in parts.items()]
    schedule = getattr(pipelining, f"Schedule{job.options['schedule']}")(
        stages if len(stages) > 1 else stages[0],
        len(tokens) // job.size.micro_batch,
        loss_fn=_next_token_loss,
    )
    parameters = list(torch.nn.ModuleList(parts.values()).parameters())
    optimizer = torch.optim.AdamW(parameters, lr=2e-5, fused=True)
    targets = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)

    def step() -> None:
        schedule.step(
            *([tokens] if 0 in parts else []), target=targets if last in parts else None, return_outputs=False
        )
        if tied is not None:
            dist.all_reduce(tied.grad)
        counted = [
            each.grad for each in parameters if each.grad is not None and (each is not tied or rank == 0)
        ]
        square = torch.nn.utils.get_total_norm(counted) ** 2
        dist.all_reduce(square)
        torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, square.sqrt())
        optimizer.step()
        optimizer.zero_grad()

    return _measure(step, job, tokens)


def _next_token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _partition_layers(config: Any, stage_ranks: list[int]) -> list[range]:
    """Assigns each layer to the least loaded stage of the least loaded rank, counting the head too."""
    layer = sum(rows * columns for rows, columns in models.layer_shapes(config))
    counts = [1] * (len(stage_ranks) - 1) + [0]
    extra = [0.0] * (len(stage_ranks) - 1) + [config.hidden_size * config.vocab_size / layer]

    def load(stage: int) -> tuple[float, float]:
        costs = [count + more for count, more in zip(counts, extra, strict=True)]
        return sum(
            cost for cost, rank in zip(costs, stage_ranks, strict=True) if rank == stage_ranks[stage]
        ), costs[stage]

    while sum(counts) < config.num_hidden_layers:
        counts[min(range(len(stage_ranks)), key=load)] += 1
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(len(stage_ranks))]


def _start(job: Job) -> tuple[Any, torch.Tensor]:
    dist.init_process_group("gloo")
    name, tokenizer = models.locate(job)
    chats = [row["messages"] for row in RowGenerator(tokenizer).chats(job.size)]
    tokens = tokenizer.apply_chat_template(chats, return_tensors="pt")["input_ids"]
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train(), tokens


def _measure(step: Callable[[], None], job: Job, tokens: torch.Tensor) -> Measurement:
    """The peak leaves out loading, when a rank has the whole model."""
    meters.reset_peak(job.device)
    seconds = meters.time_steps(step, job)
    measured = Measurement(
        seconds, meters.peak_bytes(job.device), tokens.numel(), models.needed_flops(job, 3)
    )
    dist.destroy_process_group()
    return measured
