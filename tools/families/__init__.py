"""Trains a tiny random model of each of transformers' causal language models, and compares with transformers."""
