"""A Trainer script on samples of one length. It knows nothing of tune."""

import os
import sys
from dataclasses import dataclass

import torch
import transformers
from accelerate import state


@dataclass
class Data:
    config_name: str
    block_size: int


def allow_fsdp_on_cpu() -> None:
    """accelerate offers FSDP only on accelerators, and runs DDP elsewhere without a word."""
    original = state.AcceleratorState.__init__

    def init(self, *arguments, fsdp_plugin=None, **named):
        original(self, *arguments, fsdp_plugin=fsdp_plugin, **named)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = state.DistributedType.FSDP, fsdp_plugin

    state.AcceleratorState.__init__ = init


if os.environ.get("ACCELERATE_USE_FSDP") == "true":
    allow_fsdp_on_cpu()
if "--deepspeed" in sys.argv:
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # on CPU it would compile for half a minute
parser = transformers.HfArgumentParser((Data, transformers.TrainingArguments))
data, arguments = parser.parse_args_into_dataclasses()
config = transformers.AutoConfig.from_pretrained(data.config_name)
tokens = torch.randint(config.vocab_size, (512, data.block_size), generator=torch.manual_seed(0))
transformers.Trainer(
    transformers.AutoModelForCausalLM.from_config(config),
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in tokens.tolist()],
).train()
