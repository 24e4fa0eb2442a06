"""The C++ engine. Options cross as JSON objects, keyed by the names that the configs use.

The engine reads the keys that it knows and keeps its default for one that is absent or null. Long calls
release the GIL, and call back on the calling thread. A callback's exception comes out of the call unchanged.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeAlias, overload

import torch

from burnish.data.storage import Example, TokenSequence
from burnish.errors import BurnishError

class Error(BurnishError):
    """An error that the user can fix."""

def best_device() -> str: ...
def check_options(trainer: str, options: str, replicas: int = 1) -> None:
    """Raises for a value, or a pair of values, that the trainer would refuse."""

def check_config(config: str) -> None:
    """Raises, naming it, for an architecture or a value in a `config.json` that the engine lacks."""

def best_fit_bins(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit-decreasing packing: the indices in each bin."""

def fused_path(device: str) -> str:
    """What runs there under `use_fused_kernels`, in words. It raises for a GPU that has no kernels."""

def operator_names() -> list[str]:
    """The operators that `check_operator` takes."""

def check_operator(name: str, device: str) -> list[tuple[str, float, float]]:
    """Compares its kernel with its plain definition. Returns a name, an error and a tolerance per dtype."""

def head_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    weight_gradient: torch.Tensor,
    chunk_tokens: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The fused head's mean loss and its gradient by `hidden`. Adds into the float32 `weight_gradient`."""

def matmul(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    """out = left @ right, by the engine's own product."""

def verify_checkpoint(folder: str) -> None:
    """Raises, saying what is wrong, unless each of a checkpoint's files is as it was written."""

def check_pipeline(config: str, options: str) -> None:
    """Raises for a mesh's options that do not go together, or ask for more stages than a model has layers."""

def describe_schedule(options: str) -> str:
    """Verifies and simulates a step. `options` has a mesh's, and the costs of `burnish schedule`."""

def choose_schedule(options: str, max_activations: float) -> str:
    """The fastest schedule within this activation memory, or else the one that needs least."""

class World:
    """The ranks of a launch, from the names of two process groups of them all; or this process alone."""

    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, group: str, control_group: str, ranks_on_machine: int, timeout: float) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def has_failed(self) -> bool: ...
    def run_synchronized(self, operation: str, work: Callable[[], None]) -> None:
        """Waits for the slowest rank while it is alive. If the work raises on any, this raises on all."""

    def report_failure(self, cause: str) -> bool:
        """Called after an exception. Returns whether all ranks have one. If not, it aborts the others."""

    def require_same(self, values: str) -> None:
        """Raises on every rank, naming a key, unless this JSON object is the same on all."""

    def gather(self, local: str, operation: str) -> list[str]: ...
    def broadcast(self, values: torch.Tensor, operation: str) -> None:
        """In place, from rank 0."""

class Mesh:
    """The process groups of a run, like PyTorch's `DeviceMesh`.

    `groups` names this rank's process groups, or "" for itself alone: shard, replicate, data_parallel,
    pipeline and embedding.
    `options` has reshard_after_forward, no_sync, offload, pipeline_parallel_degree, virtual_pp_degree,
    pipeline_schedule, micro_batches, and the words of pipeline_parallel_config that the engine reads.
    """

    def __init__(self, world: World, groups: dict[str, str], options: str) -> None: ...
    @property
    def replicas(self) -> int: ...
    @property
    def schedule(self) -> str: ...
    @property
    def min_micro_batches(self) -> int: ...
    @property
    def can_overlap(self) -> bool: ...
    def choose_schedule(self, config: str, options: str) -> str:
        """The fastest that fits, for a model's config, and its options with the memory plan's."""

class QuantizedWeight:
    @property
    def shape(self) -> list[int]: ...
    def decode(self) -> torch.Tensor: ...
    def stored(self) -> dict[str, torch.Tensor]:
        """Views of it, as a checkpoint would have them."""

class Model:
    """A decoder's weights on a device.

    `config` is a transformers config as JSON. `weights` is a list of safetensors files, or tensors by their
    transformers names, or None for random ones. `adapter` is likewise, by PEFT's names on disk. Options:

    - device, bf16, use_fused_kernels, seed
    - trainable: false for a model that only generates or scores
    - frozen: names of parameters that do not train
    - vocab_size: a larger size grows the embedding and head; new rows start at the mean of the old
    - head: "language", "scores" (a sequence classifier or critic, with `num_labels`), or "language_and_value"
    - lora: r, lora_alpha, lora_dropout, use_rslora, target_modules (a list of name endings), modules_to_save
      (likewise), ensure_weight_tying

    If the `mesh` shards or pipelines it, this rank holds only its part, and all ranks must make each call
    that computes or saves.
    """

    def __init__(
        self,
        config: str,
        options: str,
        weights: list[str] | dict[str, torch.Tensor] | None,
        adapter: list[str] | dict[str, torch.Tensor] | None = None,
        mesh: Mesh | None = None,
    ) -> None: ...
    @property
    def device(self) -> str: ...
    @property
    def bf16(self) -> bool: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def fp16(self) -> bool: ...
    @property
    def tied(self) -> bool: ...
    @property
    def device_bytes(self) -> int:
        """What this rank's weights and gradients take on the device."""

    @property
    def is_distributed(self) -> bool:
        """Whether it is sharded or pipelined. Then it has no `parameters` or `gradients`."""

    kept_weights: dict[str, torch.Tensor]
    def stored_layouts(self, name: str) -> list[list[str]]: ...
    def quantized_weights(self, gathers: bool = True) -> dict[str, QuantizedWeight]:
        """Without `gathers` they have only their shapes. `shapes` and `parameters` leave them out."""

    def shapes(self, only_trained: bool = False) -> dict[str, list[int]]: ...
    def gather(self, name: str) -> torch.Tensor:
        """A parameter: a copy on the host if the model is distributed, else a view."""

    def gather_exact(self, name: str) -> torch.Tensor:
        """Like `gather`, but a frozen weight is not rounded, and only the first rank gets a sharded one."""

    @staticmethod
    def of_module(
        runner: ModuleRunner,
        spec: str,
        options: str,
        weights: dict[str, torch.Tensor],
        mesh: Mesh | None = None,
    ) -> Model:
        """A model on the general path. `spec` is a `ModuleSpec` of model/module.h, as JSON."""

    def set_traits(self, traits: str) -> None:
        """Sets the `ModuleTraits` of a model on the general path, before it computes."""

    def sample(self, name: str, step: int) -> torch.Tensor:
        """Every `step`th element of a parameter, on the host in float32."""

    def parameters(self) -> dict[str, torch.Tensor]:
        """Live views, in transformers' names and shapes: float32 if trained, else in the compute dtype.

        An adapter's are `<module>.lora_A.weight` and `<module>.lora_B.weight`. A tied head is not listed.
        """

    def gradients(self) -> dict[str, torch.Tensor]:
        """Live views of the trained parameters' gradients, before clipping. An update zeroes them."""

    def assign(self, name: str, full: torch.Tensor) -> None:
        """Sets this rank's part of a parameter."""

    def refresh(self) -> None:
        """Brings the bfloat16 copies up to date with weights that were edited through their views."""

    def save(
        self,
        folder: str,
        dtype: Literal["float32", "bfloat16", "float16"],
        shard_bytes: int,
        merged: bool = True,
        weights: list[str] | dict[str, torch.Tensor] | None = None,
        adapter: list[str] | dict[str, torch.Tensor] | None = None,
    ) -> None:
        """Writes `model.safetensors`, or shards and their index, with any adapter merged in.

        A model on the `meta` device is given its `weights` and `adapter` again, and reads them one at a time.
        """

    def save_adapter(self, folder: str) -> None:
        """Writes PEFT's `adapter_model.safetensors`."""

    def logits(self, tokens: Sequence[int]) -> torch.Tensor:
        """[tokens, vocabulary]"""

    def log_probs(self, sequences: list[TokenSequence], options: str) -> torch.Tensor:
        """Those of the tokens that are trained on, in order. `options` are the memory plan's."""

    def smoke_test(self) -> None:
        """Runs a micro-batch and decode steps and reads no result, so it works on the `meta` device."""

    def scores(self, sequences: Sequence[Sequence[int]]) -> torch.Tensor:
        """A classifier's outputs at each sequence's last token: [sequences, labels]."""

    def generate_episodes(
        self,
        prompts: Sequence[Sequence[int]],
        options: str,
        on_token: Callable[[int, int], None] | None = None,
        images: Sequence[int] = (),
        environment: Environment | None = None,
        rows: Sequence[int] = (),
    ) -> list[Episode]:
        """Like `generate`. `on_token` gets an episode's index and its next token. The environment knows the
        prompts as `rows`."""

    def generate(
        self, prompts: Sequence[Sequence[int]], options: str, images: Sequence[int] = ()
    ) -> list[list[int]]:
        """`num_generations` completions a prompt, in order, each with its stop token if it reached one.

        `options` has num_generations, max_completion_length, temperature (0 is greedy), top_k, top_p, min_p,
        repetition_penalty, stop_token_ids, seed, cuda_graphs and the memory plan's options.
        """

class Episode:
    completion: list[int]
    is_sampled: list[bool]
    log_probs: list[float]
    stopped: bool

class Environment(Protocol):
    """As in rollout/environment.h. A trainer takes it from its reward functions' `environment`, if any.

    If it `is_multi_turn`, it also has `step(episode, tokens, stopped, room, reply)`, which another thread
    calls, and `serve()`, which has the main thread until that other calls `stop_serving()`.
    """

    is_multi_turn: bool

    def reset(self, rows: list[int], first: int, end: int) -> list[list[int]]: ...
    def stop_candidates(self) -> list[int]: ...
    def ends_turn(self, tokens: list[int]) -> bool: ...
    def rollouts(self, rows: list[int]) -> list[tuple[list[int], list[int], list[bool], bool]]: ...

class PolicyLoss(Protocol):
    per_token: bool
    zero_without_advantage: bool
    includes_kl: bool

    def terms(self, tensors: dict[str, torch.Tensor]) -> torch.Tensor: ...
    def metrics(self, tensors: dict[str, torch.Tensor]) -> dict[str, float]: ...

class AdvantageFunction(Protocol):
    def advantages(self, tensors: dict[str, torch.Tensor], num_generations: int) -> torch.Tensor: ...

class HostSequence:
    tokens: list[int]
    outputs: list[int]
    rows: list[int]
    images: int
    def __len__(self) -> int: ...

class ModuleCall:
    """A `Batch` of model/batch.h, with the operators that a module may call for it."""

    tokens: torch.Tensor
    positions: torch.Tensor
    output_rows: torch.Tensor | None
    dropout_keys: torch.Tensor | None
    sequences: list[HostSequence]
    is_generating: bool
    is_decoding: bool
    is_training: bool
    has_backward: bool
    recomputed_layers: int
    needs_router_logits: bool
    needs_own_loss: bool
    def attend(
        self, index: int, qkv: torch.Tensor, shape: tuple[int, int, int], window: int
    ) -> tuple[torch.Tensor, torch.Tensor]: ...
    def attend_backward(
        self,
        gradient: torch.Tensor,
        qkv: torch.Tensor,
        output: torch.Tensor,
        log_sum_exp: torch.Tensor,
        shape: tuple[int, int, int],
        window: int,
    ) -> torch.Tensor: ...
    def linear(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor: ...
    def matmul(self, left: torch.Tensor, right: torch.Tensor, out: torch.Tensor, adds: bool) -> None: ...
    def dropout(self, rows: torch.Tensor, keys: torch.Tensor, site: int, rate: float) -> torch.Tensor: ...

# The state, any router logits, any own loss and the backward pass: see `ModuleOutput` in model/module.h.
ModuleOutput: TypeAlias = tuple[
    torch.Tensor,
    torch.Tensor | None,
    torch.Tensor | None,
    Callable[[torch.Tensor, torch.Tensor | None, list[torch.Tensor | None]], None],
]

class ModuleRunner(Protocol):
    def forward(self, call: ModuleCall, weights: list[torch.Tensor]) -> ModuleOutput: ...
    def clear_cache(self) -> None: ...

def probe_call(device: str, use_fused_kernels: bool, sequences: Sequence[Sequence[int]]) -> ModuleCall:
    """A packed batch with an output at every token."""

def probe_decoding(
    device: str,
    use_fused_kernels: bool,
    sequences: Sequence[Sequence[int]],
    attention: Sequence[tuple[int, int, int]],
) -> tuple[ModuleCall, ModuleCall]:
    """A prefill of all but each sequence's last token, and a decode step for those."""

def keyed_uniform(keys: torch.Tensor, count: int) -> torch.Tensor:
    """[keys, count] random numbers between 0 and 1, which depend only on their key and column."""

def computes_in_bfloat16(options: str) -> bool:
    """Whether a `Model` with these options would."""

def require_fits(frozen: int, trained: int, quantizable: int, options: str, mesh: Mesh | None = None) -> None:
    """Raises if a `Model` with these numbers of parameters could not be loaded."""

class Dataset(Protocol):
    def size(self) -> int | None:
        """None for a stream."""

    def fetch(self, rows: list[int]) -> Sequence[Example]:
        """A stream is asked for consecutive rows, from 0 again each epoch, and gives fewer at its end."""

    def set_epoch(self, epoch: int) -> None:
        """Tells a stream which epoch the next fetches belong to."""

class RewardFunctions(Protocol):
    def rewards(self, rows: list[int], completions: list[list[int]]) -> list[list[float]]:
        """Each completion's reward from each function, NaN for None. `rows` come from the latest `fetch`."""

    def log_advantages(self, advantages: list[float]) -> None:
        """Receives the advantages of the completions last given to `rewards`, for `log_completions`."""

class Progress:
    """Where the loop stands, and what it does next. An observer may change the flags."""

    step: int
    max_steps: int
    epoch: float
    epochs: int
    tokens: int
    logging_steps: int
    eval_steps: int
    save_steps: int
    learning_rate: float
    should_log: bool
    should_evaluate: bool
    should_save: bool
    should_epoch_stop: bool
    should_training_stop: bool

# "log" carries the means since the last one, and "step_end" that step's own metrics. On "evaluate" and "save"
# the observer does that work: it may call `Trainer.evaluate`. After "evaluate" it returns the metric that a
# `reduce_lr_on_plateau` schedule watches. "fault" comes before an exception ends the run, if the run could
# roll back to a complete step after the first. The observer may save that step.
Event: TypeAlias = Literal[
    "train_begin",
    "epoch_begin",
    "step_begin",
    "pre_optimizer_step",
    "optimizer_step",
    "step_end",
    "log",
    "evaluate",
    "save",
    "epoch_end",
    "fault",
    "train_end",
]

class TrainingState:
    """The optimizers' state and the reference, which outlive a `Trainer` whose options or policy change."""

    @property
    def has_trained(self) -> bool: ...
    @property
    def has_reference(self) -> bool:
        """Whether it holds the policy as it was before training."""

    def set_reference(self, start: Model, policy: Model) -> None:
        """`start` has the weights that the policy had before training."""

    def reference(self) -> Model:
        """The policy as it was before training, with the same tensors. It must not be distributed."""

    def set_custom_update(self, update: Callable[[], None] | None) -> None:
        """Replaces the policy's update. `update` reads the clipped gradients and changes the weights."""

    def set_frozen(self, role: str, names: set[str]) -> None:
        """Names the parameters of the policy, critic or reward_model that updates skip from now on."""

    def transfer_optimizer(self, earlier: Model, policy: Model) -> None:
        """For a policy that was loaded again: each parameter that trains in both keeps its moments."""

class Trainer:
    """`kind` is sft, reward, dpo, kto, orpo, cpo, grpo, rloo, ppo or prime.

    Beside a config's own options, RL trainers read `stop_token_ids`, `reward_names` and `reward_model_bytes`.
    A `reference` that is needed and not given is the untrained model. `critic` is PPO's, and
    `reward_model` is PRIME's.
    """

    def __init__(
        self,
        kind: str,
        options: str,
        model: Model,
        reference: Model | None = None,
        critic: Model | None = None,
        reward_model: Model | None = None,
        state: TrainingState | None = None,
        teachers: Sequence[Model] = (),
        policy_loss: PolicyLoss | None = None,
        advantages: AdvantageFunction | None = None,
    ) -> None: ...
    def set_options(self, options: str) -> None:
        """During training: evaluations use them at once, and steps from the next "step_begin" to return."""

    def memory_plan(self) -> dict[str, int]:
        """Limits, and bytes by purpose."""

    def prepare(self, dataset: Dataset) -> None:
        """Called before training, for example to precompute reference log-probabilities for a dataset."""

    def train(
        self,
        dataset: Dataset,
        rewards: RewardFunctions | None,
        observer: Callable[[Event, Progress, dict[str, float]], float | None],
        checkpoint: str | None = None,
    ) -> dict[str, float]:
        """Returns transformers' summary: `train_loss`, `train_runtime`, two rates and `total_flos`."""

    def save_checkpoint(
        self, staging: str, folder: str, obsolete: list[str], only_model: bool, wait: bool
    ) -> None:
        """On "save" or "fault": adds the weights and state to `staging`, and renames it to `folder`.

        Then it removes the `obsolete` folders. Without `wait`, it does all that in the background.
        """

    def set_custom_loss(self, loss: Callable[[list[int], bool, float], dict[str, float]] | None) -> None:
        """`loss(rows, is_training, loss_scale)` adds this rank's gradients, and returns the metrics."""

    def batch_loss(self, batch: Dataset, gradient_scale: float | None, dropout_key: int) -> dict[str, float]:
        """The trainer's own loss on one batch. With a scale, it adds that multiple of the gradients."""

    def finish_saving(self) -> None:
        """Waits for the checkpoint that is being written, and raises if it failed. `train` ends with this."""

    def load_weights(self, checkpoint: str) -> None:
        """Gives the policy, and any critic or reward model, a checkpoint's trained weights."""

    def evaluate(self, dataset: Dataset, rewards: RewardFunctions | None = None) -> dict[str, float]:
        """`loss` and the trainer's other metrics, with no prefix."""
