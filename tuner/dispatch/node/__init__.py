"""The processes on one node, from the keeper down to the ranks."""
