"""Runs its arguments through `run_held`. With none, it prints this machine's kind of sandbox."""

import sys

from tuner.sandbox.hold import best_kind, run_held

if sys.argv[1:]:
    run_held(*sys.argv[1:])
sys.stdout.write(f"sandbox: {best_kind()}\n")
