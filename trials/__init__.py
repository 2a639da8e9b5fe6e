"""The built-in trainer. Its interface is `python -m trials`; every module here is internal."""
