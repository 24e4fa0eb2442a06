"""Burnish post-trains language models behind TRL's interface."""
