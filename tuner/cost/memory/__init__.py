"""The memory model: a rank's state, its activations and its peak."""
