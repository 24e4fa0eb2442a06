"""Distributed runs. `launch` only reads the environment, and `collectives` imports torch and connects."""

from burnish.ranks.launch import Launch, current_launch

__all__ = ["Launch", "current_launch"]
