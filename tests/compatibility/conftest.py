import shutil
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    """A copy of `released`, which earlier releases wrote. Its trials' figures are made up."""
    shutil.copytree(HERE / "released", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
