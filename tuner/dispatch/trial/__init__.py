"""One trial: its launch, its timing and its outcome."""
