"""A table of earlier runs, standing in for the cluster. Only `tune replay` uses it."""

from collections.abc import Mapping
from dataclasses import dataclass

from tuner.dispatch.base import InTurn
from tuner.records import Measurement, Outcome, Result, Trial
from tuner.space.layout import Layout
from tuner.tables.rows import Row


@dataclass(frozen=True)
class TableDispatcher(InTurn):
    rows: Mapping[Layout, Row]

    def run(self, trial: Trial) -> Result:
        row = self.rows[trial.layout]
        if not (row.samples_per_s and row.step_s):
            outcome = Outcome.OOM_DEVICE if row.status == "oom" else Outcome.UNKNOWN
            return Result(outcome, cause=f"the table says {row.status}")
        measurement = Measurement(
            steps_s=(row.step_s,),
            tokens_per_step=row.gbs * row.seq,
            mem_alloc_mib=row.mem_alloc_mib,
            mem_reserved_mib=row.mem_reserved_mib,
            source="imported",
        )
        return Result(Outcome.OK, measurement)
