"""What a real Trainer's ranks fork from: its imports, and the probe's count of tensors."""

import importlib
import os

from tuner import probe
from tuner.probe import peaks

peaks.install("cpu")
probe.start({})
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # ranks outnumber cores
for name in (
    *("torch._dynamo", "deepspeed.runtime.zero.muon.muon_optimizer", "transformers.trainer"),
    *("transformers.models.llama.modeling_llama", "transformers.models.gpt2.modeling_gpt2"),
):
    importlib.import_module(name)
