"""Checks that an RL trainer's batch options divide into groups, and names the nearest values that do."""

import math
from collections.abc import Mapping
from typing import Any

from burnish.errors import BurnishError


def check_rollout_size(options: Mapping[str, Any], replicas: int) -> None:
    """Takes `engine_options`. The engine refuses the same mistakes, but knows only the global batch size."""
    group, batch = options.get("num_generations") or 0, options["per_device_train_batch_size"]
    steps_name = (
        "steps_per_generation" if options.get("steps_per_generation") else "gradient_accumulation_steps"
    )
    steps, given = options[steps_name], options.get("generation_batch_size")
    if min(group, batch, steps, 1 if given is None else given) < 1:
        return
    devices = f" on each of {replicas} devices" if replicas > 1 else ""
    completions = given or batch * replicas * steps
    if given and given % (unit := math.lcm(batch * replicas, group)):
        raise BurnishError(
            f"generation_batch_size, {given}, must be a multiple of per_device_train_batch_size, "
            f"{batch}{devices}, and of num_generations, {group}. Set it to {_nearest_multiples(given, unit)}."
        )
    if completions % group:
        mends = {
            "per_device_train_batch_size": _nearest_multiples(
                batch, group // math.gcd(group, replicas * steps)
            ),
            steps_name: _nearest_multiples(steps, group // math.gcd(group, replicas * batch)),
            "num_generations": _nearest_divisors(group, completions, least=2),
        }
        raise BurnishError(
            f"A rollout has {completions} completions (per_device_train_batch_size {batch}{devices}, times "
            f"{steps_name} {steps}), which must be a multiple of num_generations, {group}. Set "
            f"{'; or '.join(f'{name} to {values}' for name, values in mends.items() if values)}."
        )
    if (parts := options.get("num_mini_batches") or 0) > 0 and completions % parts:
        raise BurnishError(
            f"A rollout has {completions} completions, which must be a multiple of num_mini_batches, "
            f"{parts}. Set it to {_nearest_divisors(parts, completions, least=1)}."
        )


def _nearest_multiples(value: int, unit: int) -> str:
    below = value // unit * unit
    return " or ".join(str(each) for each in (below, below + unit) if each)


def _nearest_divisors(value: int, total: int, *, least: int) -> str:
    divisors = [each for each in range(least, total + 1) if total % each == 0]
    below, above = [each for each in divisors if each < value], [each for each in divisors if each > value]
    return " or ".join(map(str, below[-1:] + above[:1]))
