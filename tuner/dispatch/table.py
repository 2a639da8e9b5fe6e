"""A table of earlier runs, standing in for the cluster. Only `tune replay` uses it."""

from collections.abc import Mapping
from dataclasses import dataclass

from tuner.dispatch.base import InTurn
from tuner.knobs.layout import Layout
from tuner.predict.borrowing import result_of
from tuner.records import Result, Trial
from tuner.tables.rows import Row


@dataclass(frozen=True)
class TableDispatcher(InTurn):
    rows: Mapping[Layout, Row]

    def run(self, trial: Trial) -> Result:
        row = self.rows[trial.layout]
        return result_of(row, row.seq)
