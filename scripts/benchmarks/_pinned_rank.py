"""The built-in trainer, on one core of its own."""

import os
import runpy

cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, {cores[int(os.environ["LOCAL_RANK"])]})
runpy.run_module("trials", run_name="__main__")
