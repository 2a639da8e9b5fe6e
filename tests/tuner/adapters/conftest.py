import sys
from pathlib import PurePath

import pytest

from tests.support.commands import write
from tests.support.trainer_commands import FILES


@pytest.fixture
def trainers_files(tmp_path, monkeypatch):
    """A working folder with the files that each known trainer's command reads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(PurePath(sys.executable).parent))
    write(FILES)
