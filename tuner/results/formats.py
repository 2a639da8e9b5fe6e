"""A study as JSON and as CSV. Keys and columns are public: add to them, never change them."""

import csv
import io
import json
from dataclasses import asdict
from typing import Any

from tuner.records import Outcome, Trial
from tuner.results.standings import Standings
from tuner.store.folder import StudyFolder

_FIGURES = ("step_s", "tokens_per_s", "mem_alloc_mib", "mem_reserved_mib", "steps_s", "loss")
_COLUMNS = (
    *("sweep", "framework", "gpu", "gpu_mem_gib", "gpus", "gpus_per_node"),
    *("arch", "layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "tied_embeddings", "seq"),
    *("precision", "flash", "dp", "mp", "pp", "cp", "mbs", "gbs", "interleave", "scatter_gather"),
    *("sequence_parallel", "zero", "recompute", "partition_activations"),
    *("status", "step_s", "mem_alloc_mib", "mem_reserved_mib", "note", "recompute_layers"),
)
_STATUS = {"complete": "ok", "pruned": "oom", "failed": "failed"}


def to_json(standings: Standings, folder: StudyFolder) -> str:
    def describe(trial: Trial) -> dict[str, Any]:
        result, measurement = trial.result, trial.measurement
        return {
            "number": trial.number,
            "state": trial.state,
            "outcome": trial.outcome,
            "phase": trial.phase,
            "source": "measured",
            "layout": asdict(trial.layout),
            **{name: getattr(measurement, name, None) for name in _FIGURES},
            "cause": result and result.cause,
            "log": str(log) if (log := folder.log_of(trial)) else None,
            "wall_s": result and result.wall_s,
            "hosts": result.hosts if result else [],
        }

    best = standings.best
    trials = [describe(trial) for trial in standings.trials]
    return json.dumps({"trials": trials, "best": best and describe(best.trial)})


def to_csv(standings: Standings) -> str:
    """One row for each trial that came to an end of its own."""
    job, model = standings.job, standings.job.spec.model
    memory_mib = job.memory_mib or job.hardware.memory_mib
    common = {
        **model.model_dump(),
        "sweep": f"{job.spec.name}-{job.gpus}gpu",
        "framework": "trials",
        "gpu": job.hardware.name,
        "gpu_mem_gib": memory_mib and round(memory_mib / 1024, 4),
        "gpus": job.gpus,
        "gpus_per_node": job.hardware.gpus_per_node,
        "arch": "gpt",
        "kv_heads": model.heads,
        "ffn": model.ffn_size,
        "tied_embeddings": True,
        "precision": job.precision,
        "flash": job.device == "cuda" or not model.dropout,  # the CPU's kernel has no dropout
        "cp": 1,
        "sequence_parallel": False,
    }
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for trial in standings.trials:
        if trial.result is None or trial.outcome is Outcome.INTERRUPTED:
            continue
        figures = {name: getattr(trial.measurement, name, None) for name in _FIGURES}
        verdict = {"status": _STATUS[trial.state], "note": trial.result.cause}
        row = common | asdict(trial.layout) | figures | verdict
        writer.writerow(_cell(row[column]) for column in _COLUMNS)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it
    return int(value) if isinstance(value, bool) else value
