"""Imports all that a rank will, without touching a device, so that ranks can fork from here."""

import gc
import importlib
import os

# Beside a GPU torch 2.6 starts a pool of compilers as it loads, which a fork cannot use.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# These imports make very many lasting objects. Scanning them again and again takes a sixth of the
# start, and each later scan would stall a step.
gc.disable()
for _module in (
    "trials.arguments",
    "trials.rates",
    "trials.train",
    # Imported only in the middle of the first step.
    "torch._dynamo",
    "deepspeed.runtime.zero.muon.muon_optimizer",
):
    importlib.import_module(_module)
gc.freeze()
gc.enable()
