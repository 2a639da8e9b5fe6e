"""The root cause of a failure, from a log's error messages."""
