"""Runs of several processes. `launch` only reads the environment; `joining` imports torch and connects."""

from burnish.ranks.launch import Launch, current_launch

__all__ = ["Launch", "current_launch"]
