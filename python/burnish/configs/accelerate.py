"""Reads one of Accelerate's launch files as the options that say the same."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.configs.parser import read_options
from burnish.configs.values import conform
from burnish.errors import BurnishError

_WHOLE, _KEEPS_WEIGHTS = "full_shard", "shard_grad_op"
# The names that TRL's command takes in place of a file. Those for several processes ask for eight.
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


def implied_options(name: str) -> dict[str, Any]:
    """`name` is a file, or one of TRL's names for one."""
    if not Path(name).expanduser().is_file():
        if name not in _NAMED:
            raise BurnishError(
                f"accelerate_config is {name!r}: neither a file nor one of {', '.join(_NAMED)}."
            )
        return dict(_NAMED[name])
    file = read_options(Path(name).expanduser())
    try:
        return _translate(file)
    except ValueError as error:
        raise BurnishError(f"In {name}, {error}.") from error


def _translate(file: Mapping[str, Any]) -> dict[str, Any]:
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


def _section(file: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    try:
        return dict(conform(file.get(name) or {}, dict))
    except ValueError as error:
        raise ValueError(f"{name} {error}") from error


def _from_deepspeed(section: Mapping[str, Any]) -> dict[str, Any]:
    if path := section.get("deepspeed_config_file"):
        return {"deepspeed": path}
    stage = str(section.get("zero_stage", 2))
    if stage not in _STAGES:
        raise ValueError(f"zero_stage must be 0, 1, 2 or 3, but is {stage}")
    places = (section.get(f"offload_{part}_device") for part in ("optimizer", "param"))
    offloads = any(place not in (None, "none") for place in places)
    return {"fsdp": _STAGES[stage] + (" offload" if offloads else "")}
