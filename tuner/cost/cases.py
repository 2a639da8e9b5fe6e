"""The cost models' inputs, from a job or from a table's rows of measured runs.

A profile is the hardware's memory size, rates and latencies.
"""

from dataclasses import dataclass, replace
from typing import Any

from tuner.knobs.layout import Layout
from tuner.spec.blocks import Architecture
from tuner.spec.job import Job
from tuner.spec.model import GPT2_VOCAB, Model
from tuner.spec.profile import FALLBACK_PROFILE, Profile, profile_of, profiles
from tuner.spec.schema import PLAIN_ATTENTION, Spec
from tuner.tables.rows import Row, Run
from tuner.trainers.registry import trainer_of

# Assumed, for what a table's row does not state.
_USUAL_HEAD_SIZE, _LLAMA_VOCAB, _GPT2_DROPOUT = 128, 32000, 0.1
_OTHER_SIZE = 0.1  # a GPU whose memory differs from its profile's by this share is another model
_USABLE_SHARE = 0.988  # of the size that a GPU is sold as; assumed


@dataclass(frozen=True)
class Setting:
    """All that a prediction depends on, but for the layout."""

    model: Architecture
    precision: str
    has_flash: bool  # the attention kernel never stores its scores
    trainer: str
    profile: Profile
    gpus_per_node: int
    cap_mib: float | None = None  # on the allocator, as `--memory` sets it
    engine: str | None = None  # None is the trainer's usual one

    @property
    def element_bytes(self) -> int:
        """The bytes of one weight or activation."""
        return 4 if self.precision == "fp32" else 2


@dataclass(frozen=True)
class Case:
    """One layout in one setting, for the cost models to predict."""

    setting: Setting
    layout: Layout


def setting_of_spec(
    spec: Spec, profile: Profile, gpus_per_node: int, cap_mib: float | None = None
) -> Setting | None:
    """Builds the setting of a spec on this hardware, or returns None if the spec has no model."""
    model, trainer = spec.model, spec.trainer
    if model is None:
        return None
    has_kernel = profile.kind == "cuda" or not model.dropout  # CPU flash attention has no dropout
    return Setting(
        model=replace(model.architecture, counts_samples=spec.unit == "samples"),
        precision=profile.precision if spec.precision == "auto" else spec.precision,
        has_flash=has_kernel and not (trainer and PLAIN_ATTENTION in trainer.features),
        trainer=spec.trainer_kind,
        profile=profile,
        gpus_per_node=gpus_per_node,
        cap_mib=cap_mib,
        engine=trainer_of(spec).engine(spec),
    )


def setting_of_job(job: Job) -> Setting | None:
    """Builds the setting of a job on its own hardware, or returns None if it has no model."""
    return setting_of_spec(job.spec, job.profile, job.hardware.gpus_per_node, job.memory_mib)


def case_of_row(row: Row, profile: Profile | None = None) -> Case:
    """Builds the case that a table's row describes, on `profile` or else on the row's own GPU.

    An empty cell takes the value that is usual for the architecture.
    """
    is_llama = row.arch == "llama"
    profile = profile or _resized(profile_of_row(row) or profiles()[FALLBACK_PROFILE], row)
    stated = row.model_dump(include=set(Model.model_fields), exclude_none=True)
    usual: dict[str, Any] = {
        "heads": max(1, row.hidden // _USUAL_HEAD_SIZE),
        "ffn": 8 * row.hidden // 3 if is_llama else None,  # Touvron et al. 2023, "LLaMA"
        "vocab": _LLAMA_VOCAB if is_llama else GPT2_VOCAB,
        "dropout": 0 if is_llama or row.flash else _GPT2_DROPOUT,
    }
    is_cpu = profile.kind == "cpu"
    setting = Setting(
        model=Model.model_construct(**usual | stated).architecture,  # its sizes need not divide
        precision=row.precision or profile.precision,
        has_flash=is_llama if row.flash is None else row.flash,
        trainer=row.framework.lower(),
        profile=profile,
        gpus_per_node=row.gpus_per_node or profile.gpus_per_node,
        cap_mib=row.gpu_mem_gib * 1024 if is_cpu and row.gpu_mem_gib else None,
    )
    dp = max(1, (row.gpus or 1) // (row.mp * row.pp * row.cp))
    layout = Layout.of({"dp": dp, "scatter_gather": True} | row.knob_values())
    return Case(setting, layout.effective())


def profile_of_row(row: Run) -> Profile | None:
    """Returns the hardware profile of the row's GPU, or None if that GPU is unknown."""
    return profile_of(row.gpu, row.gpu_mem_gib and row.gpu_mem_gib * 1024)


def _resized(profile: Profile, row: Row) -> Profile:
    """Gives the profile the row's memory size, if the row's GPU is a larger or smaller model."""
    memory_mib = row.gpu_mem_gib and row.gpu_mem_gib * 1024
    if memory_mib and profile.memory and abs(memory_mib / profile.memory - 1) > _OTHER_SIZE:
        return profile.model_copy(update={"memory": memory_mib * _USABLE_SHARE})
    return profile
