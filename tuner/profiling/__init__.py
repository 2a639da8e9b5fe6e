"""A step's time by cause: the findings, and the fix for each."""
