"""The fix for each finding, in the job's own words as far as they are known."""

import math
from collections.abc import Mapping
from typing import Any

from tuner.records import Bottleneck, StepProfile
from tuner.spec.schema import Setting

_ALIGNED = 64
_USUAL_WORDS = {
    "loader_workers": "the DataLoader's num_workers",
    "mbs": "the micro-batch",
    "recompute": "activation checkpointing",
    "compile": "torch.compile",
}
_FIXES = {  # by a finding's kind, or else its cause
    "data_loading": "Give the loader more workers, by {loader_workers}, and the cores for them; or "
    "decode and transform the data ahead.",
    "pinning": "Give the DataLoader pin_memory=True, and copy with non_blocking=True.",
    "gradient_sync": "Run every micro-batch but a step's last under `with model.no_sync():`.",
    "communication": "Shard less or only within a node, accumulate more between reductions, and "
    "check that NCCL uses NVLink and the fabric.",
    "pipeline_bubble": "Use more micro-batches, or stages that are fewer, interleaved or even.",
    "straggler": "Give the ranks equal work, and check the slow one's GPU and cores.",
    "host_work": "Take that work out of the step, or do it less often, as logging and `.item()`.",
    "gc": "Drop gc.collect() from the step, or call gc.freeze() once the job has started.",
    "cache": "Drop torch.cuda.empty_cache() from the step. If it has none, the allocator is short "
    "of memory, so lower {mbs}.",
    "small_kernels": "Raise {mbs}, or compile the model, by {compile}.",
    "padding": "Sort each step's samples by length across micro-batches, or train padding-free.",
    "recomputation": "Turn {recompute} off, if the job then fits.",
    "precision": "Train under bf16 autocast, which changes the job's rounding.",
    "unaligned_shapes": "Pad the size, which is often the vocabulary's, to a multiple of 64.",
    "attention": "Use scaled_dot_product_attention or FlashAttention.",
    "fallback": "Try another release of torch or cuDNN, or another type for that layer.",
    "transposes": "Move the inputs with `.to(memory_format=torch.channels_last)`.",
    "optimizer": "Give the optimizer fused=True.",
    "offload": "Turn offloading off, if the job then fits.",
    "saving": "Save less often, or in the background.",
    "evaluation": "Evaluate less often, or on fewer samples.",
}


def workers_for(own: int, finding: Bottleneck) -> int:
    """The loader workers that would keep up with the rest of the step."""
    return math.ceil(max(1, own) * finding.speedup)


def fix_for(finding: Bottleneck, settings: Mapping[str, Setting]) -> str:
    """What to do about a finding. `settings` are the job's own, by knob."""
    if finding.kind.isdecimal():
        size = int(finding.kind)
        return f"Pad it from {size:,} to {-(-size // _ALIGNED) * _ALIGNED:,}."
    words = {knob: str(each) for knob, each in settings.items() if each.library != "model"}
    return _FIXES[finding.kind or finding.cause].format_map(_USUAL_WORDS | words)


def described(profile: StepProfile, settings: Mapping[str, Setting]) -> dict[str, Any]:
    """The profile as JSON has it. Keys are public: add to them, never change them."""
    findings = [
        {"cause": each.cause, "share": each.share, "most_speedup": each.speedup}
        | {"evidence": each.evidence, "fix": fix_for(each, settings)}
        for each in profile.bottlenecks
    ]
    found = {"step_s": profile.step_s, "shares": dict(profile.shares), "findings": findings}
    return found | {"untraced": profile.problem}
