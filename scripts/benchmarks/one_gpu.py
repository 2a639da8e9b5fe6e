"""The built-in trainer on one device, beside a plain torch loop over the same model.

Targets, for gpt1.3b in bf16 on an H100: 40% MFU or more, and at most 1.05 times the plain loop's
step. MFU counts the operations of `Model.flops`.
"""

import argparse
import gc
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from trials import arguments
from trials.config import Config
from trials.data.batches import Batches
from trials.devices.base import Device
from trials.models.transformer import Transformer
from trials.rendezvous import Place
from tuner.adapters.specs import load_spec

MFU_TARGET, RATIO_TARGET = 0.40, 1.05
WARMUP_STEPS = 3


def plain_loop_s(config: Config, device: Device) -> float:
    """Autocast, fused AdamW, clipping and a padded vocabulary: a careful user's loop."""
    where = device.torch_device
    with where:
        model = Transformer(replace(config.shape, vocab=-(-config.shape.vocab // 64) * 64))
    for matrix in (parameter for parameter in model.parameters() if parameter.dim() == 2):
        torch.nn.init.normal_(matrix, std=0.02)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.adamw.lr, fused=True)
    times_s = []
    for step in range(config.steps):
        device.synchronize()
        start = time.perf_counter()
        batches = Batches(config, 0, 0, where).of_step(step)
        for batch in batches:
            with torch.autocast(where.type, torch.bfloat16):
                loss = model(batch.inputs(), batch.labels, batch.seed)
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        device.synchronize()
        times_s.append(time.perf_counter() - start)
    return statistics.median(times_s[WARMUP_STEPS:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default="gpt1.3b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--mbs", default="8")
    parser.add_argument("--gbs", default="64")
    parser.add_argument("--peak-tflops", type=float, default=989, help="default: H100 SXM, bf16")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU here. --device cpu --spec gpt-tiny runs the same code, without MFU.")
    os.environ.update(DS_ACCELERATOR=args.device, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    from trials import train  # DeepSpeed reads DS_ACCELERATOR as it loads

    model = load_spec(args.spec).model
    shape = model.model_dump(exclude_defaults=True)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in shape.items()]
    flags += [f"--{name}={getattr(args, name)}" for name in ("device", "mbs", "gbs")]
    with tempfile.TemporaryDirectory() as scratch:
        flags += ["--precision=bf16", "--steps=10", f"--local-store={Path(scratch, 'store')}"]
        config = arguments.parse(flags, world_size=1)
        grid, device = train.connect(config, Place.from_environment())
        plain_s = plain_loop_s(config, device)
        gc.collect()
        torch.cuda.empty_cache()
        steps = list(train.Trainer(config, grid, device).steps_until(config.steps))
        torch.distributed.destroy_process_group()
    ours_s = statistics.median(step.step_s for step in steps[WARMUP_STEPS:])
    ratio = ours_s / plain_s
    print(f"{device.name}: ours {ours_s:.3f} s, plain {plain_s:.3f} s, ratio {ratio:.3f}")
    if args.device == "cpu":
        return 0
    mfu = model.architecture.flops * config.layout.gbs / ours_s / (args.peak_tflops * 1e12)
    print(
        f"MFU {mfu:.1%} of {args.peak_tflops:g} TFLOP/s; targets {MFU_TARGET:.0%}, {RATIO_TARGET}"
    )
    return int(mfu < MFU_TARGET or ratio > RATIO_TARGET)


if __name__ == "__main__":
    sys.exit(main())
