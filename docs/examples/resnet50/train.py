"""ResNet-50 (He et al. 2016) under DistributedDataParallel, on made-up images.

It stands for a script of your own. All that it does for tune is to print a line after each step.
"""

import argparse
import json
import os
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

CLASSES = 1000


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *(convolution(inputs, width, 1), nn.ReLU()),
            *(convolution(width, width, 3, stride), nn.ReLU()),
            convolution(width, 4 * width, 1),
        )
        nn.init.zeros_(self.path[-1][1].weight)  # each block starts as its shortcut
        is_same = inputs == 4 * width
        self.shortcut = nn.Identity() if is_same else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.path(x) + self.shortcut(x))


def resnet50() -> nn.Module:
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES))


class Images(Dataset):
    """Noise with a tint for each of ten classes. Resizing it stands for decoding a JPEG."""

    def __init__(self, side: int) -> None:
        self.side = side

    def __getitem__(self, number: int) -> tuple[Tensor, int]:
        label = number % 10
        noise = torch.randn(1, 3, 375, 500, generator=torch.Generator().manual_seed(number))
        tint = torch.tensor([1.0, 2.0, 3.0]).mul(label).sin().view(3, 1, 1)
        return F.interpolate(noise, self.side, mode="bilinear", antialias=True)[0] + tint, label


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32, help="on each rank")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--side", type=int, help="default: 224 on a GPU, 64 on a CPU")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available() and os.environ.get("DS_ACCELERATOR") != "cpu"
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    gbs = args.batch * args.accumulate * ranks
    model = nn.parallel.DistributedDataParallel(resnet50().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    images, mine = (
        Images(args.side or (224 if on_gpu else 64)),
        range(rank, gbs * args.steps, ranks),
    )
    batches = iter(DataLoader(images, args.batch, sampler=mine, num_workers=args.workers))

    for _ in range(args.steps):
        start, waited_s, total = time.perf_counter(), 0.0, torch.zeros((), device=device)
        for left in reversed(range(args.accumulate)):
            asked = time.perf_counter()
            x, labels = next(batches)
            waited_s += time.perf_counter() - asked
            with model.no_sync() if left else nullcontext():
                loss = F.cross_entropy(model(x.to(device)), labels.to(device)) / args.accumulate
                loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        line = {"loss": total.item(), "gbs": gbs, "data_wait_s": waited_s}  # item() synchronises
        if rank == 0:
            print("[tune]", json.dumps({"step_s": time.perf_counter() - start, **line}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
