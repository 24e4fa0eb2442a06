"""Shares a batch's scoring among the ranks, and puts their results together."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from burnish.ranks import Launch


@dataclass
class Scored:
    """What the functions gave for some completions: rewards by the function's place, and what they logged."""

    count: int
    rewards: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def joined(cls, shares: Sequence[Self]) -> Self:
        """A metric becomes the mean of the shares', each weighted by its size."""
        whole = cls(sum(share.count for share in shares))
        for share in shares:
            for place, rewards in share.rewards.items():
                whole.rewards.setdefault(place, []).extend(rewards)
        for name in dict.fromkeys(name for share in shares for name in share.extras):
            whole.extras[name] = [value for share in shares for value in share.column(name)]
        for name in dict.fromkeys(name for share in shares for name in share.metrics):
            logging = [share for share in shares if name in share.metrics]
            means = [statistics.fmean(share.metrics[name]) for share in logging]
            whole.metrics[name] = [statistics.fmean(means, [share.count for share in logging])]
        return whole

    def column(self, name: str) -> list[Any]:
        return (self.extras.get(name, []) + [None] * self.count)[: self.count]


def own_share(rows: Sequence[int], launch: Launch) -> slice:
    """Of completions that come from these rows. A row's are never parted, since a function may rank them."""
    ends = [0, *itertools.accumulate(len(list(group)) for _, group in itertools.groupby(rows))]
    groups = len(ends) - 1
    return slice(*(ends[-(-groups * rank // launch.size)] for rank in (launch.rank, launch.rank + 1)))
