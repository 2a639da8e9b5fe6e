"""Checkpoints: a folder for each, in a place that every rank sees.

One is written under a hidden name and then renamed, so a folder that shows is whole.
"""

import json
import os
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from trials.config import Config, ConfigError, Precision
from trials.engine import Engine
from trials.parallel.grid import Grid

FORMAT = 1
_ABOUT = "checkpoint.json"
_STATE_DEPENDS_ON = ("dp", "mp", "pp", "cp", "ep", "gbs", "interleave", "zero")


class Checkpoints:
    def __init__(self, config: Config, precision: Precision, grid: Grid, engine: Engine) -> None:
        self._saving, self._grid, self._engine = config.saving, grid, engine
        layout = {knob: getattr(config.layout, knob) for knob in _STATE_DEPENDS_ON}
        run = {"format": FORMAT, "precision": precision, "seed": config.seed}
        self._conditions = run | layout | asdict(config.shape)
        self._device = next(engine.stage.parameters()).device

    def resume(self) -> int:
        """From the latest, if there is one. Returns the steps that it had applied."""
        steps = self._steps()
        if len(set(self._from_every_rank(steps[-1] if steps else 0))) > 1:
            raise ConfigError(f"--save {self._saving.folder} must be a folder that all nodes share")
        if not steps:
            return 0
        folder = self._folder(steps[-1])
        stored = json.loads((folder / _ABOUT).read_bytes())
        for name, value in self._conditions.items():
            if stored.get(name) != value:
                raise ConfigError(
                    f"{folder} was saved with {name} {stored.get(name)}, and this run has {value}. "
                    "Resume with the same, or give another --save."
                )
        # DeepSpeed's state holds its loss scaler as an object, so these files must be your own.
        states = (torch.load(folder / n, "cpu", weights_only=False) for n in self._names())
        self._engine.restore(*states)
        return steps[-1]

    def save(self, step: int) -> None:
        final, is_first = self._folder(step), self._grid.world.index == 0
        draft = final.with_name(".draft")
        draft.mkdir(parents=True, exist_ok=True)
        for name, state in self._states().items():
            with (draft / name).open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
        self._from_every_rank(step)
        if is_first:
            (draft / _ABOUT).write_text(json.dumps(self._conditions, indent=2) + "\n")
            _sync(draft / _ABOUT, draft)
            draft.rename(final)
            _sync(final.parent)
            for old in self._steps()[: -self._saving.keep]:
                (self._folder(old) / _ABOUT).unlink()  # first, so that half of one never counts
                shutil.rmtree(self._folder(old))
        self._from_every_rank(step)

    def rehearse(self) -> None:
        """All of a save but the disk, to show the memory that it takes."""
        with Path(os.devnull).open("wb") as nowhere:
            for state in self._states().values():
                torch.save(state, nowhere)

    def _names(self) -> tuple[str, str]:
        grid = self._grid
        return f"stage{grid.pp.index}-mp{grid.mp.index}.pt", f"rank{grid.world.index}.pt"

    def _states(self) -> dict[str, dict[str, Any]]:
        shared, own = self._names()
        states = {own: self._engine.own_state()}
        return states | (
            {shared: self._engine.shared_state()} if self._grid.data.index == 0 else {}
        )

    def _folder(self, step: int) -> Path:
        assert self._saving.folder is not None
        return self._saving.folder / f"step-{step:08}"

    def _steps(self) -> list[int]:
        found = self._folder(0).parent.glob(f"step-*/{_ABOUT}")
        names = (path.parent.name for path in found)
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8}", name))

    def _from_every_rank(self, step: int) -> list[int]:
        """Also a barrier."""
        return self._grid.world.gather(torch.tensor([step], device=self._device)).tolist()


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
