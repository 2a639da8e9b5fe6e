"""torchtitan: 0.2, which reads a TOML file, and later ones, whose configs are Python functions."""
