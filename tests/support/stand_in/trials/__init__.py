"""Takes the built-in trainer's place on nodes that have this folder on PYTHONPATH."""
