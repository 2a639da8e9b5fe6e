"""Runs from elsewhere: pasted tables, logs and other studies."""
