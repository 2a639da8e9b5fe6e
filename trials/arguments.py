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
    Decay,
    DeviceKind,
    Layout,
    Precision,
    Recompute,
    Saving,
    check_layout,
    check_shape,
)
from trials.models.shape import Arch, Shape

Settings = TypeVar("Settings", Shape, Layout, AdamW)


def parse(argv: Sequence[str], world_size: int) -> Config:
    args = _parser().parse_args(argv)
    _complete_shape(args)
    args.lr_decay_steps = args.lr_decay_steps or args.steps
    args.dp = args.dp or max(1, world_size // (args.mp * args.pp * args.cp))
    args.gbs = args.gbs or args.dp * args.mbs
    shape, layout = _pick(Shape, args), _pick(Layout, args)
    check_shape(shape)
    check_layout(shape, layout, world_size)
    if layout.compile and args.device == "cpu" and args.memory_mib:
        raise ConfigError(
            "--compile on CPU takes no --memory-mib, which would cap the compiler too"
        )
    if args.fake_process_group and args.save:
        raise ConfigError("--fake-process-group learns nothing, so it takes no --save")
    for count in args.short_steps:
        if count > layout.micro_batches:
            raise ConfigError(f"--short-steps {count} is more than a whole step's micro-batches")
        check_layout(shape, dataclasses.replace(layout, gbs=count * args.dp * args.mbs), world_size)
    return Config(
        shape=shape,
        layout=layout,
        adamw=_pick(AdamW, args),
        clip=args.clip,
        data=tuple(args.data),
        data_type=args.data_type,
        saving=Saving(args.save, args.save_every, args.keep, args.rehearse_save),
        device=args.device,
        precision=args.precision,
        deepspeed_json=args.deepspeed_config,
        steps=args.steps,
        warmup_steps=args.warmup_steps,
        short_steps=args.short_steps,
        memory_mib=args.memory_mib,
        timeout_s=args.timeout_s,
        local_store=args.local_store,
        is_rehearsal=args.fake_process_group,
        seed=args.seed,
    )


def _complete_shape(args: argparse.Namespace) -> None:
    if args.arch == "vit":
        if not (args.image and args.patch) or args.image % args.patch or args.data:
            raise ConfigError("--arch vit needs --image, a --patch that divides it, and no --data")
        args.seq = (args.image // args.patch) ** 2 + 1
    if args.seq is None:
        raise ConfigError("--seq is required")
    if args.head_size is None and args.hidden % args.heads:
        raise ConfigError(f"--hidden {args.hidden} is not a multiple of {args.heads} heads")
    args.head_size = args.head_size or args.hidden // args.heads
    args.kv_heads, args.ffn = args.kv_heads or args.heads, args.ffn or 4 * args.hidden
    args.positions = max(args.positions, args.seq)
    if args.tied_embeddings is None:
        args.tied_embeddings = args.arch == "gpt"


def _pick(kind: type[Settings], args: argparse.Namespace) -> Settings:
    return kind(**{field.name: getattr(args, field.name) for field in dataclasses.fields(kind)})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m trials",
        description="Train a transformer and report step times. Start with torchrun.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("model").add_argument
    for name in ("layers", "hidden", "heads", "vocab"):
        add(f"--{name}", type=_count, required=True)
    add("--arch", choices=get_args(Arch), default="gpt")
    add("--seq", type=_count, help="required, but for a ViT")
    add("--kv-heads", type=_count, help="default: heads")
    add("--head-size", type=_count, help="default: hidden / heads")
    add("--tied-embeddings", action=argparse.BooleanOptionalAction, help="default: in a GPT")
    add("--experts", type=_count, default=1)
    add("--top-k", type=_count, default=2)
    add("--positions", type=_count, default=1, help="that a GPT learns; default: seq")
    add("--qkv-bias", action="store_true")
    add("--qk-norm", action="store_true")
    add("--rope-theta", type=_positive, default=10_000.0)
    add("--rotary-share", type=_positive, default=1.0)
    add("--norm-eps", type=_positive, default=1e-5)
    add("--image", type=_count, help="a ViT's; a side in pixels")
    add("--patch", type=_count, default=0)
    add("--ffn", type=_count, help="default: 4 x hidden")
    add("--dropout", type=_probability, default=0.0)

    add = parser.add_argument_group("layout").add_argument
    add("--dp", type=_count, help="default: ranks / (mp x pp x cp)")
    for name in ("mp", "pp", "cp", "ep", "mbs", "interleave", "recompute-layers"):
        add(f"--{name}", type=_count, default=1)
    add("--gbs", type=_count, help="default: dp x mbs")
    add("--zero", type=int, choices=range(4), default=0)
    add("--recompute", choices=get_args(Recompute), default="none")
    add(
        "--recompute-block",
        type=_count_or_0,
        default=0,
        metavar="N",
        help="recompute only the first N layers of each chunk; default: 0, which is all",
    )
    for name in ("scatter-gather", "partition-activations", "sequence-parallel"):
        add(f"--{name}", action=argparse.BooleanOptionalAction, default=False)
    add("--compile", action="store_true", help="torch.compile each layer")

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
    add("--balanced-routing", action="store_true", help="for timing only: experts take turns")
    add("--rehearse-save", action="store_true", help="for trials: one save, to nowhere")
    add("--fake-process-group", action="store_true", help="rehearse $RANK of $WORLD_SIZE, alone")
    add("--memory-mib", type=_positive, help="cap on each rank's memory")
    add("--timeout-s", type=_positive, default=1800.0, help="longest wait for another rank")
    add("--deepspeed-config", type=_json_object, default={}, metavar="FILE")
    add("--local-store", type=Path, metavar="FILE", help="empty; ranks on one node meet in it")

    add = parser.add_argument_group("training").add_argument
    add("--data", type=Path, nargs="+", default=(), metavar="FILE", help="default: synthetic")
    add("--data-type", choices=("uint8", "uint16", "uint32", "int32", "int64"), help="if flat")
    add("--save", type=Path, metavar="DIR", help="for checkpoints; the latest there is resumed")
    add("--save-every", type=_count, default=500, metavar="STEPS")
    add("--keep", type=_count, default=3, help="the latest checkpoints; older ones are removed")
    add("--clip", type=_at_least_0, help="the gradient's norm; 0 is off; default: 1")
    add("--lr", type=_positive, default=1e-4)
    add("--lr-warmup", type=_count_or_0, default=0)
    add("--lr-decay", choices=get_args(Decay), default="none")
    add("--lr-decay-steps", type=_count, help="default: steps")
    add("--min-lr", type=_at_least_0, default=0.0)
    add("--weight-decay", type=_at_least_0, default=0.1)
    add("--adam-eps", type=_positive, default=1e-8)
    add("--seed", type=int, default=0)
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _count_or_0(text: str) -> int:
    return 0 if text == "0" else _count(text)


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def _at_least_0(text: str) -> float:
    return 0.0 if float(text) == 0 else _positive(text)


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
