"""Preset specs. Data only."""
