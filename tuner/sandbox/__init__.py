"""Where the user's code runs, so that it cannot change their files. See docs/sandbox.md.

This package is copied into containers, so it uses only the standard library of Python 3.9.
"""
