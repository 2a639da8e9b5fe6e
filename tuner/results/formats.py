"""A study as JSON and as a table. Keys are public: add to them, never change them."""

import json
from typing import Any

from tuner.predict.cases import setting_of_job
from tuner.records import Outcome, Trial
from tuner.results.notes import notes
from tuner.results.standings import Standings
from tuner.results.verdict import Verdict
from tuner.store.folder import StudyFolder
from tuner.store.ledger import read_ledger
from tuner.tables.rows import Row

_FIGURES = ("step_s", "tokens_per_s", "mem_alloc_mib", "mem_reserved_mib", "steps_s", "loss")
_STATUS = {"complete": "ok", "pruned": "oom", "failed": "failed"}


def to_json(standings: Standings, folder: StudyFolder) -> str:
    def describe(trial: Trial) -> dict[str, Any]:
        result, measurement = trial.result, trial.measurement
        return {
            "number": trial.number,
            "state": trial.state,
            "outcome": trial.outcome,
            "phase": trial.phase,
            "source": measurement.source if measurement else "measured",
            "layout": trial.layout.values(),
            **{name: getattr(measurement, name, None) for name in _FIGURES},
            "cause": result and result.cause,
            "log": str(log) if (log := folder.log_of(trial)) else None,
            "wall_s": result and result.wall_s,
            "hosts": result.hosts if result else [],
            "software": dict(result.software) if result else {},
        }

    return json.dumps(
        {
            "trials": [describe(trial) for trial in standings.trials],
            "best": standings.best and describe(standings.best),
            "final": standings.verdict and _describe_verdict(standings.verdict),
            "notes": notes(standings),
            "spent": read_ledger(folder).model_dump(include={"wall_s", "gpu_hours"}),
        }
    )


def _describe_verdict(verdict: Verdict) -> dict[str, Any]:
    finalists = [
        {
            "layout": each.entrant.layout.values(),
            "trials": [run.number for run in each.runs],
            "tokens_per_s": each.tokens_per_s._asdict(),
            "spare": each.entrant.spare,
            "tied": each.is_tied,
            "baseline": each.entrant.is_baseline,
        }
        for each in verdict.placings
    ]
    return {"finalists": finalists, "speedup": verdict.speedup and verdict.speedup._asdict()}


def to_rows(standings: Standings) -> list[Row]:
    """One for each trial that came to an end of its own. An unknown model leaves cells empty."""
    job, setting = standings.job, setting_of_job(standings.job)
    model, memory_mib = job.spec.model, job.memory_mib or job.hardware.memory_mib
    common: dict[str, Any] = {
        **(
            model.model_dump()
            if model
            else dict.fromkeys(("arch", "layers", "hidden", "heads", "seq"))
        ),
        "sweep": f"{job.spec.name}-{job.gpus}gpu",
        "framework": job.spec.trainer_kind,
        "gpu": job.hardware.name,
        "gpu_mem_gib": memory_mib and memory_mib / 1024,
        "gpus": job.gpus,
        "gpus_per_node": job.hardware.gpus_per_node,
        "kv_heads": model and (model.kv_heads or model.heads),
        "ffn": model and model.ffn_size,
        "precision": job.precision,
        "flash": setting and setting.has_flash,
    }
    rows = []
    for trial in standings.trials:
        if trial.result and trial.outcome is not Outcome.INTERRUPTED:
            cells = common.copy()
            cells |= {key: getattr(trial.measurement, key, None) for key in (*_FIGURES, "source")}
            cells |= {"status": _STATUS[trial.state], "note": trial.result.cause}
            cells |= trial.layout.values()
            rows.append(Row.model_construct(**cells))
    return rows
