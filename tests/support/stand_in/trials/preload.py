"""Nothing here is slow to import."""
