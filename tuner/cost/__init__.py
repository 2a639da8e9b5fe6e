"""Models of memory and step time. They work on many layouts at once, as arrays."""
