"""Settings and layouts, from a job or from a table's rows."""

from dataclasses import dataclass

from tuner.knobs.layout import Layout
from tuner.predict.setting import Setting, Shape
from tuner.spec.job import Job
from tuner.spec.profile import STAND_BY, Profile, profile_of, profiles
from tuner.spec.schema import PLAIN_ATTENTION, Spec
from tuner.tables.rows import Row

_USABLE_SHARE = 0.988  # of the size that a GPU is sold as


@dataclass(frozen=True)
class Case:
    setting: Setting
    layout: Layout


def setting_of_spec(
    spec: Spec, profile: Profile, gpus_per_node: int, cap_mib: float | None = None
) -> Setting | None:
    """None where the spec has no model."""
    model, trainer = spec.model, spec.trainer
    if model is None:
        return None
    shape = Shape(
        layers=model.layers,
        hidden=model.hidden,
        heads=model.heads,
        kv_heads=model.kv_heads or model.heads,
        ffn=model.ffn_size,
        vocab=model.vocab,
        seq=model.seq,
        arch=model.arch,
        is_tied=model.is_tied,
        has_dropout=model.dropout > 0,
        head_size=model.head_width,
        experts=model.experts,
        top_k=model.active_experts,
        patch_size=model.patch_size,
        positions=model.positions or 0,
    )
    has_kernel = profile.kind == "cuda" or not model.dropout  # the CPU's has no dropout
    return Setting(
        shape=shape,
        precision=profile.precision if spec.precision == "auto" else spec.precision,
        has_flash=has_kernel and not (trainer and PLAIN_ATTENTION in trainer.features),
        trainer=spec.trainer_kind,
        profile=profile,
        gpus_per_node=gpus_per_node,
        cap_mib=cap_mib,
    )


def setting_of_job(job: Job) -> Setting | None:
    return setting_of_spec(job.spec, job.profile, job.hardware.gpus_per_node, job.memory_mib)


def case_of_row(row: Row, profile: Profile | None = None) -> Case:
    """An empty cell takes the value that is usual for the architecture."""
    is_llama, heads = row.arch == "llama", row.heads or max(1, row.hidden // 128)
    profile = profile or _resized(profile_of_row(row) or profiles()[STAND_BY], row)
    shape = Shape(
        layers=row.layers,
        hidden=row.hidden,
        heads=heads,
        kv_heads=row.kv_heads or heads,
        ffn=row.ffn or (8 * row.hidden // 3 if is_llama else 4 * row.hidden),
        vocab=row.vocab or (32000 if is_llama else 50257),
        seq=row.seq,
        arch=row.arch,
        head_size=row.hidden / heads,
        experts=row.experts or 1,
        top_k=min(row.top_k or 2, row.experts or 1),
        is_tied=row.arch == "gpt" if row.tied_embeddings is None else row.tied_embeddings,
        has_dropout=not (is_llama or row.flash) if row.dropout is None else row.dropout > 0,
    )
    is_cpu = profile.kind == "cpu"
    setting = Setting(
        shape=shape,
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


def profile_of_row(row: Row) -> Profile | None:
    return profile_of(row.gpu, row.gpu_mem_gib and row.gpu_mem_gib * 1024)


def _resized(profile: Profile, row: Row) -> Profile:
    memory_mib = row.gpu_mem_gib and row.gpu_mem_gib * 1024
    if memory_mib and profile.memory and abs(memory_mib / profile.memory - 1) > 0.1:
        return profile.model_copy(update={"memory": memory_mib * _USABLE_SHARE})
    return profile
