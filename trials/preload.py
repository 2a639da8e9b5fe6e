"""Imports all that a rank will, without touching a device, so that ranks can fork from here."""

import importlib
import os

# Beside a GPU torch 2.6 starts a pool of compilers as it loads, which a fork cannot use.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

for _module in (
    "trials.arguments",
    "trials.rates",
    "trials.train",
    # Imported only in the middle of the first step.
    "torch._dynamo",
    "deepspeed.runtime.zero.muon.muon_optimizer",
):
    importlib.import_module(_module)
