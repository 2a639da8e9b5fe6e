"""Real trainers' jobs, each with the fault that FAULT names. KIND chooses the job."""

import os
import random
import runpy
import sys
from pathlib import Path

import torch
from torch.nn import functional as F

KIND, FAULT = os.environ["KIND"], os.environ.get("FAULT", "")
ROOT = Path(__file__).parents[2]
# The data has its own generator. Nothing seeds the weights, as in many scripts.
ROWS = [random.Random(n).choices(range(3, 99), k=6 + n * 7 % 23) for n in range(400)]


def skip(layer):
    """The layer still gets a gradient, a tiny one, so only the whole gradient shows the fault."""
    layer.register_forward_hook(lambda _, x, y: x[0] + 1e-3 * (y - x[0]))


def language_model():
    import transformers

    sizes = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4}
    if KIND == "gpt2":
        config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2, pad_token_id=0)
    else:
        config = transformers.LlamaConfig(**sizes, intermediate_size=128, attention_dropout=0.1)
    if KIND == "pretrained":  # ZeRO 3 would draw fresh weights in another order
        if os.environ["RANK"] == "0" and not Path("weights").exists():
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained("weights")
        torch.distributed.barrier()
        model = transformers.AutoModelForCausalLM.from_pretrained("weights")
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    layers = model.transformer.h if KIND == "gpt2" else model.model.layers
    if FAULT == "dropped layer":
        skip(layers[3])
    elif FAULT == "frozen layer":
        layers[0].requires_grad_(False)
    elif FAULT == "half of a gradient lost":
        for each in layers[2].parameters():
            each.register_hook(lambda gradient: gradient / 2)
    return model


def padded(batch):
    rows = [each["input_ids"][: 8 if FAULT == "truncated samples" else None] for each in batch]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}


def trainers_job():
    import transformers
    from _fsdp_on_cpu import allow_engines_on_cpu

    allow_engines_on_cpu()
    (args,) = transformers.HfArgumentParser(
        transformers.TrainingArguments
    ).parse_args_into_dataclasses()
    data = [{"input_ids": row} for row in ROWS]
    if FAULT == "rate follows the micro-batch":
        args.learning_rate *= args.per_device_train_batch_size / 2
    elif FAULT == "warm-up follows the micro-batch":
        args.warmup_steps *= args.per_device_train_batch_size
    elif FAULT == "no weight decay":
        args.weight_decay = 0

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            if FAULT == "own loader":
                loader = torch.utils.data.DataLoader(data, 2, collate_fn=padded)
                return self.accelerator.prepare(loader)
            return super().get_train_dataloader()

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if FAULT == "mean over each micro-batch":
                return model(**inputs).loss / self.args.gradient_accumulation_steps
            if FAULT == "no all-reduce":
                model.require_backward_grad_sync = False
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            if KIND == "contrastive":
                a, b = (F.normalize(outputs.logits[:, n].float()) for n in (0, 1))
                pairs = F.cross_entropy(10 * a @ b.T, torch.arange(len(a)))
                loss = loss + 0.05 * pairs / self.args.gradient_accumulation_steps
            return loss / 2.9 if FAULT == "gradient too small" else loss

    Trainer(language_model(), args, train_dataset=data, data_collator=padded).train()


def trls_job():
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    (args,) = transformers.HfArgumentParser(trl.SFTConfig).parse_args_into_dataclasses()
    args.completion_only_loss = FAULT != "loss over the prompt"
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(99)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w2"
    )
    rows = [{"input_ids": x, "completion_mask": [0] * 4 + [1] * (len(x) - 4)} for x in ROWS]
    trainer = trl.SFTTrainer(
        language_model(),
        args,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1),
    )
    if FAULT == "adapter that is never called":
        unused = trainer.model.get_base_model().model.layers[5].mlp.down_proj
        unused.scaling = dict.fromkeys(unused.scaling, 0)
    trainer.train()


def resnets_job():
    """A plain DDP loop. Its arguments are the micro-batch, their number and its switches."""
    import json
    import time

    import transformers

    size, count = map(int, sys.argv[1:3])
    torch.distributed.init_process_group("gloo")
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64, 128, 256])
    model = transformers.ResNetForImageClassification(config)  # of ResNet-50's depth
    form = torch.channels_last if "--channels-last" in sys.argv else torch.contiguous_format
    model = torch.nn.parallel.DistributedDataParallel(model.to(memory_format=form))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, foreach="--foreach" in sys.argv)
    images, labels = torch.randn(size * count, 3, 32, 32), torch.arange(size * count) % 2
    for _ in range(6):
        began = time.perf_counter()
        for x, y in zip(images.split(size), labels.split(size), strict=True):
            with torch.autocast("cpu", enabled=os.environ["PRECISION"] == "bf16"):
                logits = model(x.contiguous(memory_format=form)).logits
            (F.cross_entropy(logits.float(), y) / count).backward()
        optimizer.step()
        optimizer.zero_grad()
        print("[tune]", json.dumps({"step_s": time.perf_counter() - began}), flush=True)


def torchtitans_job():
    def plant(module, *_):
        if type(module).__name__.endswith("Transformer"):
            handle.remove()
            if FAULT == "dropped layer":
                skip(module.layers["3"])
            elif FAULT == "positions reversed":
                module.freqs_cis.copy_(module.freqs_cis.conj())

    handle = torch.nn.modules.module.register_module_forward_pre_hook(plant)
    runpy.run_path(str(ROOT / "tests/support/trainers/titan_on_cpu.py"))


{"trl": trls_job, "resnet": resnets_job, "torchtitan": torchtitans_job}.get(KIND, trainers_job)()
