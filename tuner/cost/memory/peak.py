"""The worst rank's peak memory: the highest of a few moments in the step, on the fullest stage.

`x` holds the knobs of many layouts as columns, and each result has one value for each layout.
"""

from dataclasses import dataclass

import numpy as np

from tuner.cost.arrays import Array, LayoutColumns, Parts
from tuner.cost.cases import Setting
from tuner.cost.engines import engine_of
from tuner.cost.memory.activations import activations_of
from tuner.cost.memory.state import state_of
from tuner.cost.stages import Stages

_MIB = 2**20
_CUDA_CONTEXT_MIB = 700  # assumed
_COMMUNICATOR_MIB = 250  # NCCL's buffers for one group; assumed
# `scripts/bench memory` checks these two against the built-in trainer's peaks.
_LEFT_OF_A_LAYER = 0.85  # of its activations, when its gradients first appear
_CPU_OBJECTS_MIB = 8  # what a rank's process grows by, beside its tensors


@dataclass(frozen=True)
class Tensors(Parts):
    """The MiB that torch has allocated at the peak, by kind of tensor."""

    weights: Array
    gradients: Array
    optimizer: Array
    activations: Array
    logits: Array
    buffers: Array

    @property
    def state(self) -> Array:
        """The MiB of model state: weights, gradients and optimizer state."""
        return self.weights + self.gradients + self.optimizer


def tensors_of(setting: Setting, x: LayoutColumns) -> Tensors:
    """Predicts each layout's tensors at the fullest moment of its fullest stage."""
    engine = engine_of(setting)
    stages = Stages.of(setting.model, engine, x)
    state = state_of(setting, engine, x, stages)
    held = activations_of(setting, engine, x, stages)

    everything = held.chunks_in_flight * held.chunk + held.ends
    others = everything - held.chunk
    # A trainer that frees its gradients has none until the step's first backward, and then only
    # that chunk's. Where no forward follows, that is when it holds the most activations.
    forwards_go_on = x.micro_batches * x.interleave > held.chunks_in_flight
    has_gradients = engine.keeps_gradients | forwards_go_on | (x.zero == 3)
    early = np.where(has_gradients, state.gradients, state.kept_gradients)
    late = early + (state.gradients - early) / x.interleave
    # While a layer's gradients first appear, its activations go.
    last_layer = (held.layer + held.working) * np.where(has_gradients, 1, _LEFT_OF_A_LAYER)
    buffers, none = state.buffers, np.zeros_like(everything)
    in_backward = buffers.early_in_backward * has_gradients + held.in_transit
    late_buffers = np.where(has_gradients, buffers.late_in_backward, buffers.late_in_first_backward)
    moments = (  # gradients, activations, logits, buffers
        (early, everything, held.logits, buffers.at_loss + held.in_transit),
        (early, everything + held.working, none, in_backward),
        (late, others + last_layer, none, late_buffers + held.in_transit),
        (late, others, none, buffers.at_embedding + held.in_transit),
        (state.gradients, none, none, buffers.reducing),
        (state.gradients, none, none, buffers.updating),
    )
    by_part = np.concatenate(
        [
            np.array([state.weights, gradients, state.optimizer, *rest])
            for gradients, *rest in moments
        ],
        axis=1,
    )
    worst = by_part.sum(axis=0).argmax(axis=0)
    return Tensors(*by_part[:, worst, np.arange(len(worst))] / _MIB)


def context_mib(setting: Setting, x: LayoutColumns) -> Array:
    """The MiB in use before any tensor: the CUDA context and NCCL's buffers, or a CPU's objects."""
    if setting.profile.kind == "cpu":
        return np.full_like(x.mp, _CPU_OBJECTS_MIB)
    groups: Array = 1.0 * (x.replicas > 1) + (x.mp > 1) + (x.pp > 1) + (x.cp > 1) + (x.ep > 1)
    return _CUDA_CONTEXT_MIB + groups * _COMMUNICATOR_MIB


def limit_mib(setting: Setting, x: LayoutColumns) -> Array:
    """The MiB that a rank's allocator can have, or infinity where nothing limits it."""
    cap_mib, device_mib = setting.cap_mib or np.inf, setting.profile.memory or np.inf
    if setting.profile.kind == "cpu":  # the cap is on the process
        device_mib = min(cap_mib, device_mib)
    return (device_mib - context_mib(setting, x)).clip(1, cap_mib)
