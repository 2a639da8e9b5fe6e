"""What to tune, and how it is read."""
