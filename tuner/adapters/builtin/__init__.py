"""The adapter of the built-in trainer, `trials`."""
