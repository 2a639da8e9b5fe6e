"""The cost models' inputs, from a job or from a table's rows of measured runs.

A profile is the hardware's memory size, rates and latencies.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from tuner.adapters.registry import trainer_of
from tuner.knobs import switches
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import Layout
from tuner.spec.job import Job
from tuner.spec.models.blocks import Architecture
from tuner.spec.models.model import GPT2_VOCAB, Model
from tuner.spec.profile import FALLBACK_PROFILE, Profile, profile_of, profiles
from tuner.spec.schema import ADAPTERS, CHUNKS_LOSS, NO_MASTER, PLAIN_ATTENTION, Spec
from tuner.tables.rows import Row, Run

# Assumed, for what a table's row does not state.
_USUAL_HEAD_SIZE, _LLAMA_VOCAB, _GPT2_DROPOUT = 128, 32000, 0.1
_GUESSED_HIDDEN = {"cuda": 1024, "cpu": 64}
_USUAL_ADAPTERS = 0.005  # of the parameters
_LATENT = {"q_rank": 1536, "kv_rank": 512, "head_size": 128, "value_head_size": 128}
# What published runs of Megatron's experts have on, and what NVIDIA's tuned recipes add.
_USUAL: dict[Knob, Value] = {switches.DISPATCHER: "alltoall", switches.GROUPED_GEMM: True}
_USUAL |= {switches.OVERLAP_GRAD_REDUCE: True, switches.OVERLAP_PARAM_GATHER: True}
_TUNED = {knob: knob.expert for knob in switches.SWITCHES if knob.expert and knob.is_searched}
_TUNED |= {switches.DISPATCHER: "flex", switches.COMPILE: False}
_TUNED[switches.SWITCHES_BY_NAME["liger"]] = False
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
    trained_share: float = 1  # of the parameters; the others are frozen, as under LoRA
    has_master: bool = True  # the optimizer keeps an fp32 copy of half-precision weights
    chunks_loss: bool = False  # so it never holds all logits
    is_a_guess: bool = False  # the job's work is not known, and `model` stands in for it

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
    model, features = spec.model, spec.command.features
    if model is None:
        return None
    has_kernel = profile.kind == "cuda" or not model.dropout  # CPU flash attention has no dropout
    return Setting(
        model=replace(model.architecture, counts_samples=spec.unit == "samples"),
        precision=profile.precision if spec.precision == "auto" else spec.precision,
        has_flash=has_kernel and PLAIN_ATTENTION not in features,
        trainer=spec.trainer_kind,
        profile=profile,
        gpus_per_node=gpus_per_node,
        cap_mib=cap_mib,
        engine=trainer_of(spec).engine(spec),
        trained_share=_trained_share(spec),
        has_master=NO_MASTER not in features,
        chunks_loss=CHUNKS_LOSS in features,
        is_a_guess=bool(spec.command.unmodelled),
    )


def _trained_share(spec: Spec) -> float:
    """The share of the parameters that train: as the trainer counted them, or else LoRA's usual."""
    sizes = spec.command.sizes
    if sizes.get("frozen"):
        return sizes["trainable"] / (sizes["trainable"] + sizes["frozen"])
    return _USUAL_ADAPTERS if ADAPTERS in spec.command.features else 1


def setting_of_job(job: Job) -> Setting | None:
    """The setting of a job on its own hardware; None if the cost models cannot predict it."""
    setting = guessed_setting(job)
    return None if setting.is_a_guess else setting


def guessed_setting(job: Job) -> Setting:
    """The search's prior for any job. An unknown model is a Llama of its size and length.

    Where those are not known either, it is one that its device holds with ease.
    """
    hardware = job.profile, job.hardware.gpus_per_node, job.memory_mib
    if known := setting_of_spec(job.spec, *hardware):
        return known
    sizes, usual = job.spec.command.sizes, _GUESSED_HIDDEN[job.profile.kind]
    hidden = 16 * round(math.sqrt(sizes.get("parameters", 0) / (12 * 24)) / 16)
    hidden = max(hidden, 16) if "length" in sizes else usual  # other models' work is not a Llama's
    seq = max(sizes.get("length", usual), 2)
    model = Model(arch="llama", layers=24, hidden=hidden, heads=8, vocab=8 * hidden, seq=seq)
    setting = setting_of_spec(job.spec.model_copy(update={"model": model}), *hardware)
    assert setting is not None
    return replace(setting, model=replace(setting.model, counts_samples=True), is_a_guess=True)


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
    usual |= _LATENT if row.mla else {}
    model = Model.model_construct(**usual | stated)
    is_cpu, layer = profile.kind == "cpu", model.architecture.layer  # its sizes need not divide
    adapters = (row.lora_rank or 0) * (4 * row.hidden + 2 * layer.q_size + 2 * layer.kv_size)
    setting = Setting(
        model=model.architecture,
        precision="bf16" if row.precision == "fp8" else row.precision or profile.precision,
        has_flash=is_llama if row.flash is None else row.flash,
        trainer=row.framework.lower(),
        profile=profile,
        gpus_per_node=row.gpus_per_node or profile.gpus_per_node,
        cap_mib=row.gpu_mem_gib * 1024 if is_cpu and row.gpu_mem_gib else None,
        engine="megatron-core-bf16-gradients" if _is_tuned(row) else None,
        trained_share=min(1, adapters / layer.parameters) or 1,
        has_master=row.master_weights is not False,
    )
    dp = max(1, (row.gpus or 1) // (row.mp * row.pp * row.cp))
    layout = Layout.of({"dp": dp, "scatter_gather": True} | row.knob_values()).effective()
    for knob, value in _switches_of(row).items():
        layout = layout.with_value(knob, value)
    return Case(setting, layout)


def _is_tuned(row: Row) -> bool:
    """True for a published run of one of NVIDIA's tuned recipes."""
    return row.framework.lower() == "megatron-bridge" and not row.source


def _switches_of(row: Row) -> dict[Knob, Value]:
    """The row's switches, in their order. A row that tune wrote states all that were on."""
    assumed = _TUNED if _is_tuned(row) else _USUAL if (row.experts or 1) > 1 else {}
    words = {name: word.lower() for name, word in row.own_values().items()}
    columns = {"etp": row.etp, "compile": row.compile, "fp8": row.precision == "fp8" or None}
    words |= {name: str(value).lower() for name, value in columns.items() if value is not None}
    found = {}
    for knob in switches.SWITCHES:
        stated = (value for value in knob.values if str(value).lower() == words.get(knob.name))
        is_assumed = not row.source and ((row.experts or 1) > 1 or knob not in switches.OF_EXPERTS)
        value = next(stated, None) if knob.name in words else is_assumed and assumed.get(knob)
        if value:
            found[knob] = value
    return found


def profile_of_row(row: Run) -> Profile | None:
    """Returns the hardware profile of the row's GPU, or None if that GPU is unknown."""
    return profile_of(row.gpu, row.gpu_mem_gib and row.gpu_mem_gib * 1024)


def _resized(profile: Profile, row: Row) -> Profile:
    """Gives the profile the row's memory size, if the row's GPU is a larger or smaller model."""
    memory_mib = row.gpu_mem_gib and row.gpu_mem_gib * 1024
    if memory_mib and profile.memory and abs(memory_mib / profile.memory - 1) > _OTHER_SIZE:
        return profile.model_copy(update={"memory": memory_mib * _USABLE_SHARE})
    return profile
