"""Rehearsals: one process as one rank of a large job, with collectives that send nothing."""
