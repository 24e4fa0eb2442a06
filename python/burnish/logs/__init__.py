"""What a run shows on the terminal and writes beside its model."""
