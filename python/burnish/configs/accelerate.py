"""Translates Accelerate's launch files and environment variables into Burnish's options."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.configs.base import OptionsError, unknown_option
from burnish.configs.values import conform, is_true
from burnish.configs.yaml_file import read_options
from burnish.errors import BurnishError

PRECISIONS = ("no", "false", "bf16", "fp16")  # These differ from the trainer's own only in rounding.
_WHOLE, _KEEPS_WEIGHTS = "full_shard", "shard_grad_op"
# TRL's command accepts these names in place of a file. The multi-process ones ask for eight processes.
_NAMED: Mapping[str, Mapping[str, Any]] = {
    "single_gpu": {},
    "multi_gpu": {"num_processes": 8},
    **{name: {"num_processes": 8, "fsdp": _WHOLE} for name in ("fsdp1", "fsdp2", "zero3")},
    **{name: {"num_processes": 8, "fsdp": _KEEPS_WEIGHTS} for name in ("zero1", "zero2")},
}
_RENAMED = {
    "num_processes": "num_processes",
    "num_machines": "nnodes",
    "machine_rank": "node_rank",
    "main_process_ip": "master_addr",
    "main_process_port": "master_port",
}
_STAGES = {"0": "no_shard", "1": _KEEPS_WEIGHTS, "2": _KEEPS_WEIGHTS, "3": _WHOLE}

_FILE_KEYS = (
    *_RENAMED,
    *("distributed_type", "use_cpu", "gpu_ids", "mixed_precision"),
    *("fsdp_config", "deepspeed_config", "parallelism_config"),
    # These only affect how processes start or compile, or apply to a type or precision that is refused.
    *("compute_environment", "debug", "rdzv_backend", "same_network", "main_training_function"),
    *("enable_cpu_affinity", "mpirun_config", "command_file", "commands", "dynamo_config", "dynamo_backend"),
    *("ipex_config", "fp16", "fp8_config", "megatron_lm_config", "downcast_bf16"),
    *("tpu_name", "tpu_zone", "tpu_use_cluster", "tpu_use_sudo", "tpu_vm", "tpu_env"),
)
# This maps each key of deepspeed_config that is read to the variable that `accelerate launch` puts it in.
_DEEPSPEED_VARIABLES = {
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
}
_DEEPSPEED_KEYS = (
    *_DEEPSPEED_VARIABLES,
    *("zero3_init_flag", "zero3_save_16bit_model", "offload_optimizer_nvme_path", "offload_param_nvme_path"),
    *("deepspeed_multinode_launcher", "deepspeed_hostfile", "deepspeed_inclusion_filter"),
    *("deepspeed_exclusion_filter", "deepspeed_moe_layer_cls_names"),
)
_FSDP_KEYS = (
    *("sharding_strategy", "reshard_after_forward", "offload_params", "activation_checkpointing"),
    "ignored_modules",
)
# Any other ACCELERATE_USE_ switch is refused. Older releases set the last three on any machine.
_SWITCHES = ("CPU", "FSDP", "DEEPSPEED", "PARALLELISM_CONFIG", "IPEX", "XPU", "MPS_DEVICE")


def implied_options(name: str) -> dict[str, Any]:
    """Returns the options that a launch file sets. `name` is a file, or one of TRL's names for one."""
    if not Path(name).expanduser().is_file():
        if name not in _NAMED:
            raise BurnishError(
                f"accelerate_config is {name!r}: neither a file nor one of {', '.join(_NAMED)}."
            )
        return dict(_NAMED[name])
    file = read_options(Path(name).expanduser())
    try:
        options = _translate(file)
    except ValueError as error:
        raise BurnishError(f"In {name}, {str(error).removesuffix('.')}.") from error
    if (gpus := file.get("gpu_ids")) not in (None, "all"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, conform(gpus, list)))
    return options


def environment_options(environment: Mapping[str, str]) -> dict[str, Any]:
    """Returns the options that `accelerate launch` asked for, or raises if one is not supported."""
    switches = [
        name.removeprefix("ACCELERATE_USE_")
        for name in environment
        if name.startswith("ACCELERATE_USE_") and is_true(environment[name])
    ]
    lacking = [f"ACCELERATE_USE_{switch}" for switch in switches if switch not in _SWITCHES]
    if environment.get("ACCELERATE_MIXED_PRECISION", "no").lower() not in ("", *PRECISIONS):
        lacking.append("ACCELERATE_MIXED_PRECISION")
    if "PARALLELISM_CONFIG" in switches:
        sizes = (f"PARALLELISM_CONFIG_{kind}_SIZE" for kind in ("TP", "CP", "SP"))
        lacking += [name for name in sizes if environment.get(name, "1") != "1"]
    options: dict[str, Any] = {"use_cpu": True} if "CPU" in switches else {}
    if "FSDP" in switches:
        config = {
            key: environment[name] for key in _FSDP_KEYS if (name := f"FSDP_{key.upper()}") in environment
        }
        options |= {"fsdp": True, "fsdp_config": config}
    if "DEEPSPEED" in switches:
        section = {
            key: environment[name] for key, name in _DEEPSPEED_VARIABLES.items() if name in environment
        }
        try:
            options |= _from_deepspeed(section)
        except ValueError as error:
            raise OptionsError(f"ACCELERATE_USE_DEEPSPEED is set, and its {error}.") from error
        lacking += [_DEEPSPEED_VARIABLES["deepspeed_config_file"]] * ("deepspeed" in options)
    if lacking:
        raise OptionsError(
            *(
                f"The variable {name} is {environment[name]!r}, which Burnish does not support. "
                "Unset it, or take its setting out of `accelerate launch`."
                for name in lacking
            )
        )
    return options


def _translate(file: Mapping[str, Any]) -> dict[str, Any]:
    _require_known(file, _FILE_KEYS, "an Accelerate launch file")
    if (precision := str(file.get("mixed_precision") or "no").lower()) not in PRECISIONS:
        raise ValueError(f"mixed_precision is {precision}, not no, bf16 or fp16")
    kind = str(file.get("distributed_type") or "NO").upper()
    options = {"use_cpu": True} if file.get("use_cpu") or kind == "MULTI_CPU" else {}
    if kind == "NO":
        return options
    if file.get("parallelism_config"):
        raise ValueError("parallelism_config is set, but Burnish does not split layers or sequences")
    if kind not in ("MULTI_GPU", "MULTI_CPU", "FSDP", "DEEPSPEED"):
        raise ValueError(f"distributed_type is {kind}, not NO, MULTI_GPU, MULTI_CPU, FSDP or DEEPSPEED")
    processes = {ours: file[its] for its, ours in _RENAMED.items() if file.get(its) is not None}
    if kind == "FSDP":
        return options | processes | {"fsdp": _WHOLE, "fsdp_config": _section(file, "fsdp_config")}
    if kind == "DEEPSPEED":
        return options | processes | _from_deepspeed(_section(file, "deepspeed_config"))
    return options | processes


def _require_known(keys: Iterable[str], known: Sequence[str], where: str) -> None:
    if unknown := [unknown_option(str(key), known, where) for key in keys if key not in known]:
        raise ValueError(" ".join(unknown))


def _section(file: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    try:
        return dict(conform(file.get(name) or {}, dict))
    except ValueError as error:
        raise ValueError(f"{name} {error}") from error


def _from_deepspeed(section: Mapping[str, Any]) -> dict[str, Any]:
    _require_known(section, _DEEPSPEED_KEYS, "deepspeed_config")
    section = {key: value for key, value in section.items() if value not in (None, "", "none", "auto")}
    if path := section.get("deepspeed_config_file"):
        return {"deepspeed": path}
    stage = str(section.get("zero_stage", 2))
    if stage not in _STAGES:
        raise ValueError(f"zero_stage must be 0, 1, 2 or 3, but is {stage}")
    offloads = "offload_optimizer_device" in section or "offload_param_device" in section
    options: dict[str, Any] = {"fsdp": _STAGES[stage] + (" offload" if offloads else "")}
    # `accelerate config` defaults to 1 for both, as the trainer does, so that value overrides nothing.
    for key, option, hint in (
        ("gradient_accumulation_steps", "gradient_accumulation_steps", int),
        ("gradient_clipping", "max_grad_norm", float),
    ):
        try:
            if (value := conform(section.get(key, 1), hint)) != 1:
                options[option] = value
        except ValueError as error:
            raise ValueError(f"{key} {error}") from error
    return options
