"""Compares the general path with transformers, on every family that transformers has."""
