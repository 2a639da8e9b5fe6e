"""A model's shape: its blocks, its family, and how a config is read."""
