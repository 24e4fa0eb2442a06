"""Generates the engine's structs of options from the Python configs, where each option is declared once.

Run `make options` after adding or changing an option that the engine reads.
"""

import dataclasses
import json
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.configs import ctr, distillation, offline, online, training
from burnish.configs.declare import Declaration, Use, declarations

ENGINE = Path(__file__).parents[1] / "src/burnish"


@dataclasses.dataclass(frozen=True)
class Struct:
    """A C++ struct with the options of `config` that belong to `group`, or to no group."""

    name: str
    config: type
    group: str | None = None
    base: "Struct | None" = None
    # Members that no config declares, because the Python package computes them.
    computed: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    real: str = "double"


SCHEDULE = Struct("ScheduleOptions", training.TrainingConfig, "schedule")
OPTIMIZER = Struct("OptimizerOptions", training.TrainingConfig, "optimizer")
MEMORY = Struct("MemoryOptions", online.OnlineConfig, "memory")
GENERATION = Struct(
    "GenerationOptions",
    online.OnlineConfig,
    "generation",
    computed=("std::set<int32_t> stop_token_ids", "int64_t max_model_len = 0"),
)
REFERENCE = Struct("ReferenceOptions", offline.ReferenceSync, "reference")
TABLE = Struct(
    "TableOptions",
    ctr.TableConfig,
    "table",
    computed=("std::vector<int> widths", "bool first_order = false"),
    methods=("int64_t slots()", "OptimizerArgs optimizer_args()", "std::vector<Layout> layouts()"),
    real="float",
)
GROUPS = {struct.group: struct for struct in (SCHEDULE, OPTIMIZER, MEMORY, GENERATION, REFERENCE, TABLE)}

TRAINING = Struct(
    "TrainingOptions",
    training.TrainingConfig,
    computed=("int64_t reward_model_bytes = 0", "std::optional<std::string> profile_path"),
)
RL = Struct(
    "RlOptions", online.OnlineConfig, base=TRAINING, computed=("std::vector<std::string> reward_names",)
)
GROUP = Struct("GroupOptions", online.GroupConfig, base=RL)
PROXIMAL = Struct("ProximalOptions", online.ProximalConfig, base=RL)
TRAINERS = (
    Struct("SftOptions", offline.SFTConfig, base=TRAINING),
    Struct("RewardOptions", offline.RewardConfig, base=TRAINING),
    Struct("DpoOptions", offline.DPOConfig, base=TRAINING),
    Struct("KtoOptions", offline.KTOConfig, base=TRAINING),
    Struct("OrpoOptions", offline.ORPOConfig, base=TRAINING),
    Struct("CpoOptions", offline.CPOConfig, base=TRAINING),
    Struct("GrpoOptions", online.GRPOConfig, base=GROUP),
    Struct("RlooOptions", online.RLOOConfig, base=GROUP),
    Struct("PpoOptions", online.PPOConfig, base=PROXIMAL),
    Struct("PrimeOptions", online.PRIMEConfig, base=PROXIMAL),
    Struct(
        "DistillationOptions",
        distillation.DistillationConfig,
        base=RL,
        computed=("std::vector<std::string> teacher_names", "std::optional<double> loss_temperature"),
    ),
)
CLICKS = Struct(
    "ClickOptions",
    ctr.CTRConfig,
    computed=("int64_t numerics = 0",),
    methods=(
        "bool has_linear_part()",
        "bool has_pairs()",
        "bool has_network()",
        "TableOptions table_of_model()",
    ),
)

# For each header: the other headers that it includes, and its structs.
HEADERS = {
    "rollout/options.h": (["core/options.h"], [GENERATION]),
    "train/options.h": (["core/options.h"], [SCHEDULE, OPTIMIZER, MEMORY, TRAINING]),
    "algo/options.h": (["rollout/options.h", "train/options.h"], [REFERENCE, RL, GROUP, PROXIMAL, *TRAINERS]),
    "sparse/options.h": (["core/options.h", "sparse/optimizer.h"], [TABLE]),
    "sparse/clicks/options.h": (["sparse/options.h"], [CLICKS]),
}


def engine_options(config: type) -> dict[str, Declaration]:
    return {name: option for name, option in declarations(config).items() if option.help.use is Use.ENGINE}


def cpp_type(hint: Any, real: str) -> str:
    """Of several types, the first is the one that the config sends to the engine."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return cpp_type(
            next(each for each in arguments if typing.get_origin(each) is not typing.Literal), real
        )
    if origin is list:
        return f"std::vector<{cpp_type(arguments[0], real)}>"
    if origin is tuple:
        return f"std::array<{cpp_type(arguments[0], real)}, {len(arguments)}>"
    return {bool: "bool", int: "int64_t", float: real, str: "std::string", dict: "Json"}[origin or hint]


def cpp_value(value: Any) -> str:
    return "{" + ", ".join(map(cpp_value, value)) + "}" if isinstance(value, list) else json.dumps(value)


def member(option: Declaration, real: str) -> str:
    kind = option.help.cpp_type or cpp_type(option.type, real)
    if option.default is not None:
        return f"{kind} {option.name} = {cpp_value(option.default)}"
    return f"{kind} {option.name}" if kind == "Json" else f"std::optional<{kind}> {option.name}"


def changed_defaults(struct: Struct, inherited: dict[str, Declaration]) -> Iterator[str]:
    for name, option in engine_options(struct.config).items():
        group = option.help.group
        earlier = inherited.get(name) or (engine_options(GROUPS[group].config)[name] if group else option)
        if option.default != earlier.default:
            yield f"{f'{group}.' if group else ''}{name} = {cpp_value(option.default)};"


def struct_lines(struct: Struct) -> Iterator[str]:
    inherited = engine_options(struct.base.config) if struct.base else {}
    options = [option for name, option in engine_options(struct.config).items() if name not in inherited]
    nested = dict.fromkeys(option.help.group for option in options if option.help.group != struct.group)
    has_group = {option.help.group for option in inherited.values()}
    members = [
        *(f"{GROUPS[group].name} {group}" for group in nested if not struct.group and group not in has_group),
        *(member(option, struct.real) for option in options if option.help.group == struct.group),
        *struct.computed,
    ]
    yield f"struct {struct.name}{f' : {struct.base.name}' if struct.base else ''} {{"
    if struct.base and (defaults := list(changed_defaults(struct, inherited))):
        yield from (f"  {struct.name}() {{", *(f"    {line}" for line in defaults), "  }")
    yield from (f"  {line};" for line in members)
    names = ", ".join(line.partition(" = ")[0].rpartition(" ")[2] for line in members)
    visits_base = f"{struct.base.name}::visit(visit); " if struct.base else ""
    yield f"  void visit(OptionVisitor& visit) {{ {visits_base}BURNISH_VISIT(visit, {names}); }}"
    yield from (f"  {method} const;" for method in ("void check()", *struct.methods))
    yield from ("};", "")


def header(path: str) -> str:
    includes, structs = HEADERS[path]
    namespace = "burnish::sparse" if path.startswith("sparse") else "burnish"
    lines = [
        "// Generated from python/burnish/configs by `make options`. Do not edit.",
        "// docs/options.md describes each option.",
        "// clang-format off",
        "#pragma once",
        "",
        *(f'#include "burnish/{include}"' for include in includes),
        "",
        f"namespace {namespace} {{",
        "",
        *(line for struct in structs for line in struct_lines(struct)),
        f"}}  // namespace {namespace}",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    for name in HEADERS:
        # An unchanged header keeps its time, so that nothing is rebuilt.
        if not (ENGINE / name).exists() or (ENGINE / name).read_text() != header(name):
            (ENGINE / name).write_text(header(name))
