"""Sparse tables, and the click models that train on them. `table` needs nothing but torch."""
