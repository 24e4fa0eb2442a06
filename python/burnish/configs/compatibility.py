"""The options of TRL and transformers that Burnish recognises, but either ignores or refuses."""

# ruff: noqa: RUF009 - the calls in defaults make dataclass fields.

from dataclasses import dataclass
from typing import Any

from burnish.configs.base import Options
from burnish.configs.declare import inert, inert_if, option, refused
from burnish.ranks import current_launch

_OTHER_PARALLELISM = "run DeepSpeed, or tensor or context parallelism: use fsdp or pipeline_parallel_degree"
# These KV caches of transformers hold the keys and values exactly.
_EXACT_CACHES = (
    *("dynamic", "dynamic_full", "static", "paged", "sliding_window", "hybrid", "hybrid_chunked"),
    *("offloaded", "offloaded_static", "offloaded_hybrid", "offloaded_hybrid_chunked"),
)


def _vllm_length() -> int | None:
    return inert_if(
        None,
        "if it is at least max_prompt_length + max_completion_length, or without use_vllm",
        lambda length, config: (
            not config.use_vllm
            or length >= (config.max_prompt_length or 1) + (config.max_completion_length or 1)
        ),
        "cut completions at vLLM's length limit",
    )


@dataclass(kw_only=True)
class TrainerCompatibility(Options):
    optim_args: str | None = refused(None, "take further arguments for its optimizers")
    optim_target_modules: list[str] | str | None = refused(None, "have GaLore or APOLLO")
    label_smoothing_factor: float = refused(0.0, "smooth the labels of any loss but SFT's")
    ignore_data_skip: bool = refused(False, "go back to the first row when it resumes")
    save_safetensors: bool = refused(True, "save weights in a format other than safetensors")
    deepspeed: dict[str, Any] | str | None = refused(None, _OTHER_PARALLELISM)
    parallelism_config: Any = refused(None, _OTHER_PARALLELISM)

    # These control how transformers computes. The engine has its own kernels and memory plan.
    fp16_full_eval: bool = inert(False)
    bf16_full_eval: bool = inert(False)
    torch_compile: bool = inert(False)
    torch_compile_backend: str | None = inert(None)
    torch_compile_mode: str | None = inert(None)
    use_liger_kernel: bool = inert(False)
    liger_kernel_config: dict[str, Any] | str | None = inert(None)
    activation_checkpointing_kwargs: dict[str, Any] | str | None = inert(None)
    gradient_checkpointing_kwargs: dict[str, Any] | str | None = inert(None)
    use_cache: bool = inert(False)
    auto_find_batch_size: bool = inert(False)
    torch_empty_cache_steps: int | None = inert(None)
    pad_to_multiple_of: int | str | None = inert("auto")

    # These control how transformers loads rows.
    dataloader_num_workers: int = inert(0)
    dataloader_pin_memory: bool = inert(True)
    dataloader_in_order: bool = inert(True)
    dataloader_persistent_workers: bool = inert(False)
    dataloader_prefetch_factor: int | None = inert(None)
    dataset_num_proc: int | None = inert(None)
    dataloader_multiprocessing_context: str | None = inert(None)
    label_names: list[str] | None = inert(None)

    # These control how transformers logs and gathers predictions.
    log_level: str = inert("passive")
    log_level_replica: str = inert("warning")
    logging_nan_inf_filter: bool = inert(True)
    skip_memory_metrics: bool = inert(True)
    include_num_input_tokens_seen: str = inert("no")
    debug: str = inert("")
    eval_use_gather_object: bool = inert(False)
    do_train: bool = inert(False)
    do_predict: bool = inert(False)
    eval_accumulation_steps: int | None = inert(None)

    # Burnish always does these.
    enable_jit_checkpoint: bool = inert(False)
    restore_callback_states_from_checkpoint: bool = inert(False)

    # These control distributed runs. Here rank 0 saves and logs, and every mean is over all ranks.
    save_on_each_node: bool = inert_if(
        False,
        "on one machine",
        lambda *_: current_launch().local_size == current_launch().size,
        "save a copy on each machine: put output_dir on a shared disk",
    )
    log_on_each_node: bool = inert(True)
    average_tokens_across_devices: bool = inert_if(
        True,
        "with one data-parallel replica, or in a trainer other than SFT",
        lambda _, config: config.kind != "sft" or config._replicas <= 1,
        "divide SFT's loss by each device's own count of tokens",
    )
    ddp_find_unused_parameters: bool | None = inert(None)
    ddp_broadcast_buffers: bool | None = inert(None)
    ddp_static_graph: bool | None = inert(None)
    ddp_bucket_cap_mb: int | None = inert(None)
    ddp_backend: str | None = inert(None)
    local_rank: int = inert(-1)

    # TRL and transformers have removed these, but scripts still use them.
    include_tokens_per_second: bool = inert(False)
    use_liger: bool = inert(False)
    use_liger_loss: bool = inert(False)
    logging_dir: str | None = inert(None)
    dataset_batch_size: int | None = inert(None)
    dispatch_batches: bool | None = inert(None)
    half_precision_backend: str = inert("auto")
    include_inputs_for_metrics: bool = inert(False)
    jit_mode_eval: bool = inert(False)
    use_mps_device: bool = inert(False)


@dataclass(kw_only=True)
class GenerationCompatibility(Options):
    """Options for other generation back ends. The engine generates with the training weights instead."""

    vllm_structured_outputs_regex: str | None = refused(None, "constrain generation")
    vllm_guided_decoding_regex: str | None = refused(None, "constrain generation")

    use_vllm: bool = inert(False)
    vllm_enable_sleep_mode: bool = inert(False)
    vllm_mode: str = inert("colocate")
    vllm_model_impl: str = inert("vllm")
    vllm_server_base_url: str | None = inert(None)
    vllm_server_host: str = inert("0.0.0.0")
    vllm_server_port: int = inert(8000)
    vllm_server_timeout: float = inert(240.0)
    vllm_group_port: int = inert(51216)
    vllm_gpu_memory_utilization: float = inert(0.3)
    vllm_max_model_length: int | None = _vllm_length()
    vllm_tensor_parallel_size: int = inert(1)
    use_transformers_continuous_batching: bool = inert(False)
    use_transformers_paged: bool = inert(False)
    transformers_continuous_batching_config: dict[str, Any] | str | None = inert(None)
    cache_implementation: str | None = inert_if(
        None,
        "for a cache that is exact, such as dynamic, static or offloaded",
        lambda cache, _: cache in _EXACT_CACHES,
        "quantize or shorten the key-value cache",
    )
    ds3_gather_for_generation: bool = inert(True)
    log_multimodal: bool = inert(True)
    log_unique_prompts: bool = inert(False)

    # TRL has removed these, but scripts still use them.
    vllm_device: str | None = inert(None)
    vllm_dtype: str | None = inert(None)
    vllm_max_model_len: int | None = _vllm_length()
    vllm_enable_prefix_caching: bool | None = inert(None)
    wandb_log_unique_prompts: bool = inert(False)


@dataclass(kw_only=True)
class LabelSmoothing(Options):
    """For the trainers that honour an option which `TrainerCompatibility` refuses."""

    label_smoothing_factor: float = option(
        0.0, "The share of each label that is spread over the vocabulary. It runs as a custom loss."
    )
