"""Prints the kind of sandbox that this machine allows."""

import sys

from tuner.sandbox.hold import best_kind

sys.stdout.write(f"sandbox: {best_kind()}\n")
