"""What the runs of language models and of click models share. Nothing here imports transformers."""
