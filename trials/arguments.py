"""The trainer's command line. A flag given twice takes its last value."""

import argparse
import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from trials.config import (
    AdamW,
    Config,
    ConfigError,
    DeviceKind,
    Layout,
    Precision,
    Recompute,
    check_layout,
)
from trials.models.gpt import GPTShape

Settings = TypeVar("Settings", GPTShape, Layout, AdamW)


def parse(argv: Sequence[str], world_size: int) -> Config:
    args = _parser().parse_args(argv)
    args.ffn = args.ffn or 4 * args.hidden
    args.dp = args.dp or max(1, world_size // (args.mp * args.pp))
    args.gbs = args.gbs or args.dp * args.mbs
    shape, layout = _pick(GPTShape, args), _pick(Layout, args)
    check_layout(shape, layout, world_size)
    for count in args.short_steps:
        if count > layout.micro_batches:
            raise ConfigError(f"--short-steps {count} is more than a whole step's micro-batches")
        check_layout(shape, dataclasses.replace(layout, gbs=count * args.dp * args.mbs), world_size)
    return Config(
        shape=shape,
        layout=layout,
        adamw=_pick(AdamW, args),
        device=args.device,
        precision=args.precision,
        deepspeed_json=args.deepspeed_config,
        steps=args.steps,
        warmup_steps=args.warmup_steps,
        short_steps=args.short_steps,
        memory_mib=args.memory_mib,
        timeout_s=args.timeout_s,
        local_store=args.local_store,
        seed=args.seed,
    )


def _pick(kind: type[Settings], args: argparse.Namespace) -> Settings:
    return kind(**{field.name: getattr(args, field.name) for field in dataclasses.fields(kind)})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m trials",
        description="Train a GPT on synthetic tokens and report step times. Start with torchrun.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("model").add_argument
    for name in ("layers", "hidden", "heads", "vocab", "seq"):
        add(f"--{name}", type=_count, required=True)
    add("--ffn", type=_count, help="default: 4 x hidden")
    add("--dropout", type=_probability, default=0.0)

    add = parser.add_argument_group("layout").add_argument
    add("--dp", type=_count, help="default: ranks / (mp x pp)")
    for name in ("mp", "pp", "mbs", "interleave", "recompute-layers"):
        add(f"--{name}", type=_count, default=1)
    add("--gbs", type=_count, help="default: dp x mbs")
    add("--zero", type=int, choices=range(4), default=0)
    add("--recompute", choices=get_args(Recompute), default="none")
    for name in ("scatter-gather", "partition-activations"):
        add(f"--{name}", action=argparse.BooleanOptionalAction, default=False)

    add = parser.add_argument_group("run").add_argument
    add("--device", choices=get_args(DeviceKind), default="cuda")
    add("--precision", choices=get_args(Precision), help="default: follows the device")
    add("--steps", type=_count, default=10, help="optimizer steps to apply, warm-up included")
    add("--warmup-steps", type=_count, default=2, help="first applied steps, which are not timed")
    add(
        "--short-steps",
        type=lambda text: tuple(map(_count, text.split(","))),
        default=(),
        metavar="N,M",
        help="for timing only: steps take these counts of micro-batches in turn",
    )
    add("--memory-mib", type=_positive, help="cap on each rank's memory")
    add("--timeout-s", type=_positive, default=1800.0, help="longest wait for another rank")
    add("--deepspeed-config", type=_json_object, default={}, metavar="FILE")
    add("--local-store", type=Path, metavar="FILE", help="empty; ranks on one node meet in it")
    add("--lr", type=_positive, default=1e-4)
    add("--weight-decay", type=float, default=0.1)
    add("--adam-eps", type=_positive, default=1e-8)
    add("--seed", type=int, default=0)
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def _probability(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not at least 0 and below 1")
    return float(text)


def _json_object(path: str) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise argparse.ArgumentTypeError(f"{path} must hold one JSON object")
    return content
