import os
import sys
from pathlib import PurePath

import pytest

from tests.support.commands import write
from tests.support.trainer_commands import FILES
from tuner.command.shell import speed_variables


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    """An empty working folder, with none of this machine's caches or variables."""
    monkeypatch.chdir(tmp_path)
    for name in speed_variables(os.environ):
        monkeypatch.delenv(name)
    for name in ("HF_HOME", "XDG_CACHE_HOME", "MODELSCOPE_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture
def trainers_files(tmp_path, monkeypatch):
    """A working folder with the files that each known trainer's command reads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(PurePath(sys.executable).parent))
    write(FILES)
