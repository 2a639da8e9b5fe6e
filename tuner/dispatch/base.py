"""The dispatcher seam."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from tuner.records import Result
from tuner.space.layout import Layout
from tuner.trainers.base import Step


class Dispatcher(Protocol):
    def run(self, layout: Layout, folder: Path, on_step: Callable[[Step], None]) -> Result:
        """Try one layout, with its logs in `folder`. A trial that fails is a result too."""
