"""Which layout to try next."""
