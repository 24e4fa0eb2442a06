"""The general path: any transformers module as one block of the engine. See docs/models.md."""
