"""Plain models, with no parallelism in them."""
