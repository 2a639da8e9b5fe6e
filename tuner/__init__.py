"""Finds the fastest way to train a large model on a given set of GPUs.

The public interface is the `tune` command, its JSON, and the spec and study formats.
`__version__` is the only public Python name; every module below this package is internal.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
