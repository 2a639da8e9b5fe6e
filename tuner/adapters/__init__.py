"""The programs that train: how to start each, and how to read what it prints."""
