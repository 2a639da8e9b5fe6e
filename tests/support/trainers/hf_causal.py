"""A user's Trainer script over a local model and texts. It knows nothing of tune."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import transformers
from accelerate import Accelerator, state


def allow_fsdp_on_cpu():
    """accelerate offers FSDP only on accelerators, and runs DDP elsewhere without a word."""
    original = state.AcceleratorState.__init__

    def init(self, *arguments, fsdp_plugin=None, **named):
        original(self, *arguments, fsdp_plugin=fsdp_plugin, **named)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = state.DistributedType.FSDP, fsdp_plugin

    state.AcceleratorState.__init__ = init
    Accelerator.get_state_dict = lambda _, model: {
        name: weight.full_tensor() for name, weight in model.state_dict().items()
    }


@dataclass
class Data:
    model_name_or_path: str
    max_length: int = 64


class SaysItsWeights(transformers.TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        print("weights are", type(next(model.parameters())).__name__, flush=True)


if os.environ.get("ACCELERATE_USE_FSDP") == "true":
    allow_fsdp_on_cpu()
parser = transformers.HfArgumentParser((Data, transformers.TrainingArguments))
data, arguments = parser.parse_args_into_dataclasses()
if "OWN_OUTPUT" in os.environ:
    arguments.output_dir = os.environ["OWN_OUTPUT"]
tokenizer = transformers.AutoTokenizer.from_pretrained(data.model_name_or_path)
texts = [json.loads(line)["text"] for line in Path("data/train.jsonl").read_text().splitlines()]
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(data.model_name_or_path),
    arguments,
    train_dataset=[tokenizer(text, truncation=True, max_length=data.max_length) for text in texts],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    callbacks=[SaysItsWeights()],
)
try:
    trainer.train(arguments.resume_from_checkpoint)
finally:
    trainer.save_model()
if arguments.world_size > 1:  # gloo may abort as Python shuts down
    trainer.accelerator.wait_for_everyone()
    sys.stdout.flush()
    os._exit(0)
