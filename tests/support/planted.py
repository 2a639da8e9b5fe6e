"""A training loop with one cause of slowness planted in it, or with `healthy` its twin.

Usage: planted.py CAUSE slow|healthy
"""

import contextlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

CAUSE, IS_SLOW = sys.argv[1], sys.argv[2] == "slow"
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STEPS, WIDTH, LENGTH, PASSES, ROWS = 30, 256, 64, 1, 16
if CAUSE == "gradient_sync":
    WIDTH, PASSES, ROWS = 768, 12, 1
elif CAUSE == "communication":
    WIDTH, LENGTH, ROWS = 768, 8 if IS_SLOW else 64, 1 if IS_SLOW else 16
elif CAUSE == "small_kernels" and IS_SLOW:
    WIDTH, LENGTH, ROWS = 4, 2, 1
elif CAUSE == "slow_kernel":
    WIDTH, LENGTH, ROWS = 64, 512, 4
elif CAUSE == "pipeline_bubble":
    PASSES = 1 if IS_SLOW else 16
    ROWS = 160 // PASSES


def has(cause):
    return cause == CAUSE and IS_SLOW


class Samples(torch.utils.data.Dataset):
    rows = torch.randn(64, LENGTH, WIDTH)

    def __len__(self):
        return STEPS * PASSES * ROWS

    def __getitem__(self, place):
        if has("data_loading"):
            time.sleep(0.003)
        length = LENGTH // 4 if has("padding") and place % ROWS else LENGTH
        return {
            "x": self.rows[place % 64],
            "attention_mask": (torch.arange(LENGTH) < length).long(),
        }


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        pairs = [(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(8 if WIDTH > 4 else 200)]
        self.layers = nn.Sequential(*(layer for pair in pairs for layer in pair))

    def forward(self, x, attention_mask=None):
        if has("recomputation"):
            return checkpoint(self.layers, x, use_reentrant=False)
        x = self.layers(x)
        if CAUSE == "slow_kernel":
            x = x.unflatten(-1, (4, -1)).transpose(1, 2)
            fused = nn.functional.scaled_dot_product_attention
            return (x @ x.mT).softmax(-1) @ x if IS_SLOW else fused(x, x, x)
        return x


def through_two_stages(batches):
    """GPipe's schedule: every forward pass, and then every backward pass."""
    kept, others = [], [torch.empty_like(batch["x"]) for batch in batches]
    arrivals = [dist.irecv(each, 1 - RANK) for each in others]  # activations, or their gradients
    for batch, other, arrival in zip(batches, others, arrivals, strict=True):
        if RANK:
            arrival.wait()
        x = (other if RANK else batch["x"]).requires_grad_()
        kept.append((x, y := model(x)))
        if not RANK:
            sends.append(dist.isend(y.detach(), 1))
    for (x, y), other, arrival in zip(kept, others, arrivals, strict=True):
        if not RANK:
            arrival.wait()
        y.backward(torch.ones_like(y) if RANK else other)
        if RANK:
            sends.append(dist.isend(x.grad, 0))


torch.manual_seed(0)
torch.set_num_threads(1)
model, sends = Model(), []
if RANKS > 1:
    dist.init_process_group("gloo")
    model = model if CAUSE == "pipeline_bubble" else nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
loader = iter(torch.utils.data.DataLoader(Samples(), ROWS))
for step in range(1, STEPS + 1):
    batches = [next(loader) for _ in range(PASSES)]
    if CAUSE == "pipeline_bubble":
        through_two_stages(batches)
    for place, batch in enumerate(batches * (CAUSE != "pipeline_bubble"), 1):
        if has("straggler") and RANK:
            batch = {name: torch.cat([value] * 3) for name, value in batch.items()}
        waits = RANKS > 1 and place < PASSES and not has("gradient_sync")
        with model.no_sync() if waits else contextlib.nullcontext():
            model(**batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if has("host_work"):
        sum(number * number for number in range(500_000))
    if has("saving") and step % 3 == 0:
        torch.save([torch.zeros(2**20) for _ in range(16)], "last.pt")
    if CAUSE == "evaluation" and step % (3 if IS_SLOW else 20) == 0:
        model.eval()
        with torch.no_grad():
            for _ in range(9 if IS_SLOW else 1):
                model(**batches[0])
        model.train()
if RANKS > 1:
    dist.barrier()
    os._exit(0)  # gloo may abort as Python shuts down
