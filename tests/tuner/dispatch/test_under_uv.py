"""Under `uv run`, Ray packages a driver's working directory unless its setting for that is off."""

import os
import subprocess
import sys

import pytest

from tests.support.ranks import ROOT

# Ends a process as it calls `ray.init`, with the setting that the real Ray has read by then.
SITE = """import sys
from tuner import probe
def stop_at_init(ray):
    from ray._private.ray_constants import RAY_ENABLE_UV_RUN_RUNTIME_ENV as packages
    ray.init = lambda **_: sys.exit(f"RuntimeError: packages={packages}")
probe.after_import("ray", stop_at_init)
sys.meta_path.insert(0, probe._Finder())
"""
DRIVERS = {
    "joining": """from tuner.dispatch.ray.cluster import connect
from types import SimpleNamespace
connect(SimpleNamespace(address="auto")).__enter__()""",
    "head": """from tuner.dispatch.ray.private_ray import PrivateRay
from contextlib import closing
with closing(PrivateRay(1)) as head:
    head.address()""",
}


@pytest.mark.parametrize("driver", DRIVERS)
def test_ray_packages_nothing(driver, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"}
    command = [sys.executable, "-c", DRIVERS[driver]]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert "packages=False" in done.stderr
