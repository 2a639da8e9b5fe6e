"""The processes on one node: a keeper that cleans up, a rank server below it, and its ranks."""
