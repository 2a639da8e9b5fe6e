"""A reader for each trainer's log."""
