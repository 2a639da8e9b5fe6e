"""The search loop, wired for a job on a cluster or for a table."""
