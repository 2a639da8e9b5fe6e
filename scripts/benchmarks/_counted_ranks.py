"""What a real Trainer's ranks fork from: its imports, and the hook's count of tensors."""

import importlib
import os

from tuner import hook
from tuner.hook import peaks

peaks.install("cpu")
hook.start({})
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # ranks outnumber cores
for name in (
    *("torch._dynamo", "deepspeed.runtime.zero.muon.muon_optimizer", "transformers.trainer"),
    *("transformers.models.llama.modeling_llama", "transformers.models.gpt2.modeling_gpt2"),
):
    importlib.import_module(name)
