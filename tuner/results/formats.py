"""A study as JSON and as a table. Keys are public: add to them, never change them."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tuner.cost.cases import setting_of_job
from tuner.knobs.layout import CORE_BY_NAME
from tuner.profiling.fixes import described
from tuner.records import Ending, Outcome, Trial
from tuner.results.notes import is_loss_checked, notes, on_the_loss, warnings
from tuner.results.payback import Payback
from tuner.results.ranking import Ranking
from tuner.results.sameness import on_the_job
from tuner.results.verdict import Verdict
from tuner.spec.job import Job
from tuner.store.folder import StudyFolder
from tuner.store.imported import read_imported
from tuner.store.ledger import read_ledger
from tuner.tables.rows import Run

_FIGURES = ("step_s", "tokens_per_s", "mem_alloc_mib", "mem_reserved_mib", "steps_s", "loss")
_STATUS = {"complete": "ok", "pruned": "oom", "failed": "failed"}


def to_json(ranking: Ranking, folder: StudyFolder, changes: Sequence[dict[str, Any]] = ()) -> str:
    """The study's trials, winner, final, notes and cost as one JSON object."""

    def describe(trial: Trial) -> dict[str, Any]:
        result, measurement = trial.result, trial.measurement
        return {
            "number": trial.number,
            "state": trial.state,
            "outcome": trial.outcome,
            "phase": trial.phase,
            "source": measurement.source if measurement else "measured",
            "layout": trial.layout.as_dict(),
            **{name: getattr(measurement, name, None) for name in _FIGURES},
            "unit": ranking.job.spec.unit,
            "samples_per_s": measurement and trial.layout.gbs / measurement.step_s,
            "data_wait_s": measurement and measurement.data_wait_s,
            "sustained_s": measurement and measurement.sustained_s,
            "real_tokens_per_s": measurement and measurement.real_tokens_per_s,
            "profile": result
            and result.profile
            and described(result.profile, ranking.job.spec.command.settings),
            "steps": [asdict(step) for step in result.steps] if result else [],
            "cause": result and result.cause,
            "log": str(log) if (log := folder.log_of(trial)) else None,
            "wall_s": result and result.wall_s,
            "hosts": result.hosts if result else [],
            "software": dict(result.software) if result else {},
        }

    spent = read_ledger(folder)
    payback = Payback.of(ranking, spent)
    return json.dumps(
        {
            "trials": [*map(describe, ranking.trials), *_imported(folder)],
            "best": ranking.best and describe(ranking.best),
            "final": ranking.verdict and _describe_verdict(ranking.verdict),
            "ending": ranking.ending and _describe_ending(ranking.ending),
            "changes": list(changes),
            "notes": notes(ranking),
            "warnings": warnings(ranking),
            "same_job": _describe_sameness(ranking),
            "loss_check": _describe_losses(ranking),
            "spent": spent.model_dump(include={"wall_s", "gpu_hours"}),
            "payback": payback and asdict(payback),
        }
    )


def imported_to_json(folder: StudyFolder) -> str:
    """The JSON of a study that has only imported runs so far."""
    return json.dumps({"trials": _imported(folder), "best": None, "final": None, "notes": []})


def _imported(folder: StudyFolder) -> list[dict[str, Any]]:
    """The imported runs as JSON trials, numbered down from -1 so that more renumber nothing."""
    outcomes = {"ok": Outcome.OK, "oom": Outcome.OOM_DEVICE}
    described: list[dict[str, Any]] = []
    for place, run in enumerate(read_imported(folder), 1):
        outcome, rate = outcomes.get(run.status or "ok", Outcome.UNKNOWN), run.samples_per_s
        figures = {name: getattr(run, name, None) for name in (*_FIGURES, "samples_per_s")}
        described.append(
            {"number": -place, "state": outcome.policy.state, "outcome": outcome, "phase": "search"}
            | {"source": "imported", "layout": run.knob_values()}
            | figures
            | {"tokens_per_s": rate and run.seq and rate * run.seq, "cause": run.note or None}
            | {"log": None, "wall_s": None, "hosts": [], "software": {}, "build": run.build or None}
        )
    return described


def _describe_sameness(ranking: Ranking) -> dict[str, Any]:
    """The JSON's `same_job`: the best layout's findings, the layouts that differ, and the holds."""
    same, best = ranking.same_job, ranking.best
    findings = same.findings(best.layout.effective()) if best else ()
    return {
        "summary": best and on_the_job(ranking, best),
        "reference": same.reference and same.reference.as_dict(),
        "findings": [each._asdict() for each in findings],
        "failed": [{"layout": x.key.as_dict(), "why": x.fault} for x in ranking.ranked if x.fault],
        "held": [{"knob": hold.knob, "why": hold.why} for hold in same.holds],
    }


def _describe_losses(ranking: Ranking) -> dict[str, Any]:
    """The JSON's `loss_check`: the best layout's result, and each layout that failed it."""
    losses, best = ranking.losses, ranking.best
    return {
        "checked": bool(best and is_loss_checked(ranking, best)),
        "summary": best and on_the_loss(ranking, best),
        "reference": losses.reference and losses.reference.as_dict(),
        "failed": [{"layout": x.as_dict(), "why": why} for x, why in losses.faults.items()],
    }


def _describe_verdict(verdict: Verdict) -> dict[str, Any]:
    """The JSON's `final`: the finalists, winner first, and the speed-up over the baseline."""
    finalists = [
        {
            "layout": each.layout_result.layout.as_dict(),
            "trials": [run.number for run in each.runs],
            "set_aside": [run.number for run in each.set_aside],
            "tokens_per_s": each.tokens_per_s._asdict(),
            "spare": each.layout_result.spare,
            "tied": each.is_tied,
            "baseline": each.layout_result.is_baseline,
        }
        for each in verdict.results
    ]
    speedup = verdict.speedup and verdict.speedup._asdict()
    return {"finalists": finalists, "speedup": speedup, "sure": verdict.sure}


def _describe_ending(ending: Ending) -> dict[str, Any]:
    """The JSON's `ending`: why the study stopped, and what a budget left untried."""
    return {
        "reason": ending.reason,
        "is_cut_short": ending.is_cut_short,
        "untried": ending.untried,
        "likeliest": [layout.as_dict() for layout in ending.likeliest],
    }


def to_runs(ranking: Ranking) -> list[Run]:
    """A table row for each trial that ended uninterrupted. An unknown model leaves cells empty."""
    job, setting = ranking.job, setting_of_job(ranking.job)
    model, memory_mib = job.spec.model, job.memory_mib or job.hardware.memory_mib
    common: dict[str, Any] = {
        "sweep": f"{job.spec.name}-{job.gpus}gpu",
        "framework": job.spec.trainer_kind,
        "gpu": job.hardware.name,
        "gpu_mem_gib": memory_mib and memory_mib / 1024,
        "gpus": job.gpus,
        "gpus_per_node": job.hardware.gpus_per_node,
        "precision": job.precision,
        "flash": setting and setting.has_flash,
    }
    if model:
        common |= model.model_dump() | {"kv_heads": model.kv_heads or model.heads}
        common |= {"ffn": model.ffn_size, "tied_embeddings": model.is_tied}
        common |= {"mla": model.kv_rank is not None or None}
    runs = []
    for trial in ranking.trials:
        if trial.result and trial.outcome is not Outcome.INTERRUPTED:
            x = trial.layout.effective()
            cells = common | {name: getattr(x, name) for name in CORE_BY_NAME}
            cells |= {"own": " ".join(f"{name}={value}" for name, value in x.own)}
            cells |= {"status": _STATUS[trial.state], "note": trial.result.cause or ""}
            if found := trial.measurement:
                cells |= {key: getattr(found, key) for key in (*_FIGURES, "source")}
                cells |= {"samples_per_s": x.gbs / found.step_s, "step_error": found.error}
                cells["tflops"] = tflops_of(job, x.gbs, found.step_s)
            runs.append(Run.model_validate(cells))
    return runs


def tflops_of(job: Job, gbs: int, step_s: float) -> float | None:
    """Model TFLOP/s a device, without recomputation. None if a step's work is not known."""
    if job.spec.model is None or job.spec.has_uneven_lengths or job.spec.command.unmodelled:
        return None
    return job.spec.model.architecture.flops * gbs / step_s / job.gpus / 1e12
