"""What a Trainer script needs in order to run FSDP or DeepSpeed on CPU ranks."""

import os
import sys

from accelerate import state


def _allow_fsdp_on_cpu() -> None:
    """accelerate offers FSDP only on accelerators, and runs DDP elsewhere without a word."""
    original = state.AcceleratorState.__init__

    def init(self, *arguments, fsdp_plugin=None, **named):
        original(self, *arguments, fsdp_plugin=fsdp_plugin, **named)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = state.DistributedType.FSDP, fsdp_plugin

    state.AcceleratorState.__init__ = init


def allow_engines_on_cpu() -> None:
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        _allow_fsdp_on_cpu()
    if "--deepspeed" in sys.argv:
        import deepspeed

        deepspeed.ops.__compatible_ops__ = {}  # on CPU it would compile for half a minute
