"""Episodes with tools and environments: what the engine's `Environment` is in Python."""

from burnish.agents.agent import Agent
from burnish.agents.prompts import AgentPrompts

__all__ = ["Agent", "AgentPrompts"]
