"""The parts of scripts/gpu-check that need neither a network nor torch."""

import random
import shutil
import time
from importlib.machinery import SourceFileLoader
from types import ModuleType

import pytest

from tests.support.ranks import ROOT


@pytest.fixture
def script(tmp_path):
    module = ModuleType("gpu_check")
    module.__file__ = str(ROOT / "scripts/gpu-check")
    SourceFileLoader("gpu_check", module.__file__).exec_module(module)
    return module


@pytest.fixture
def wheels(script, tmp_path):
    """Packed in batches that are smaller than one of them."""
    script.ROOT, script.WHEELS = tmp_path, tmp_path / ".wheels"
    made = {"large.whl": random.randbytes(50_000), "small.whl": b"small"}
    for name, content in made.items():
        (tmp_path / name).write_bytes(content)
    script.pack("search", [tmp_path / name for name in made], 20_000)
    (tmp_path / "out").mkdir()
    return made


def test_wheels_come_back_whole_from_small_batches(script, wheels, tmp_path):
    assert max(part.stat().st_size for part in script.WHEELS.glob("*/part")) == 20_000
    script.unpack("search", tmp_path / "out")
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == wheels


@pytest.mark.parametrize("lost", ["search-1", "search-3"])
def test_a_missing_batch_is_named(lost, script, wheels, tmp_path):
    shutil.rmtree(script.WHEELS / lost)
    with pytest.raises(script.CheckError, match=f"{lost} is missing"):
        script.unpack("search", tmp_path / "out")


def test_only_the_search_needs_ray(script):
    def needs_ray(sets):
        return any(each.startswith("ray") for name in sets for each in script.requirements(name))

    assert [part for part, sets in script.WHEEL_SETS.items() if needs_ray(sets)] == ["search"]


def test_a_command_is_logged_and_ended_at_the_deadline(script, tmp_path):
    log = tmp_path / "log"
    assert script.run(["sh", "-c", "echo why >&2; exit 3"], log, time.monotonic() + 600) == 3
    assert log.read_text() == "why\n"
    with pytest.raises(script.CheckError, match="out of time"):
        script.run(["sleep", "600"], log, time.monotonic())
