"""What the ranks of the same-job benchmark fork from."""

import importlib
import os

os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
for name in (
    *("torch._dynamo", "deepspeed.runtime.zero.muon.muon_optimizer", "transformers.trainer"),
    *("transformers.models.llama.modeling_llama", "transformers.models.gpt2.modeling_gpt2"),
    *("transformers.models.resnet.modeling_resnet", "trl.trainer.sft_trainer"),
):
    importlib.import_module(name)
