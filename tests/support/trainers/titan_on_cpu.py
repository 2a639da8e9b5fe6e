"""torchtitan 0.2's own entry point, with what it needs in order to run without a GPU."""

import os
import runpy
import sys
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch._dynamo
import torch._utils
from torch.distributed.fsdp import _fully_shard

os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # ranks outnumber cores
torch._utils._get_available_device_type = lambda: "cpu"
torch._utils._get_device_module = lambda kind: torch.cpu
torch.cpu.get_device_name = lambda *_: "cpu"
torch.cpu.get_device_properties = lambda *_: SimpleNamespace(total_memory=2**34)
torch.cpu.current_device = lambda: 0
torch.cpu.memory_stats = lambda *_: defaultdict(int)
torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda *_: None
sys.modules["torchtitan.models.moe.kernels"] = MagicMock()  # they are written in triton

# gloo has only plain sums.
_set_factor = _fully_shard.FSDPModule.set_gradient_divide_factor


def _with_plain_sums(module, factor):
    module.set_force_sum_reduction_for_comms(True)
    _set_factor(module, factor)


_fully_shard.FSDPModule.set_gradient_divide_factor = _with_plain_sums
runpy.run_module("torchtitan.train", run_name="__main__")
