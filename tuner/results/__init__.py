"""Ranking trials and presenting them as data."""
