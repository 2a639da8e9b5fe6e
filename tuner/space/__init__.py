"""Layouts, the rules that make one valid, and their enumeration."""
