"""Running launches on this machine or on a Ray cluster, and following them to their end."""
