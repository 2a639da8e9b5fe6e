"""The adapter of a command with placeholders."""
