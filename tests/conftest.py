import json
import os
import shutil
import signal
import sys
import threading

import pytest
from hypothesis import settings

from tests.support import stub_gpus
from tests.support.ranks import Ranks
from tests.support.ray_cluster import RayCluster
from tuner.command.shell import speed_variables

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")
os.environ.pop("RAY_ADDRESS", None)
TIMER = pytest.StashKey[threading.Timer]()


def pytest_configure(config):
    """Each worker keeps to its own cores, as ranks that wait for each other share them badly."""
    if worker := getattr(config, "workerinput", None):
        cores, place = sorted(os.sched_getaffinity(0)), int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[place :: worker["workercount"]] or cores)


def pytest_addoption(parser):
    parser.addoption(
        "--system", action="store_true", help="also run the tests marked system or slow"
    )
    parser.addoption("--record", action="store_true", help="rewrite tests/compatibility/expected")


def pytest_collection_modifyitems(config, items):
    assert "ray" not in sys.modules, "Ray reads its settings on import: import it inside the test"
    reasons = {"system": "needs root or pip", "slow": "takes long"}
    for item in () if config.getoption("--system") else items:
        for marker in filter(item.get_closest_marker, reasons):
            item.add_marker(pytest.mark.skip(reason=f"{reasons[marker]}: run with --system"))
    for item in () if stub_gpus.has_cuda_build() else items:
        if item.get_closest_marker("cuda_build"):
            reason = "needs a CUDA build of torch: run with scripts/test --oldest"
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(optionalhook=True)
def pytest_timeout_set_timer(item, settings):
    """Fails the test by a signal of its own, so that its fixtures still clean up.

    pytest-timeout would use SIGALRM, which a study takes over for its time budget.
    """

    def fail(*_):
        pytest.fail(f"timed out after {settings.timeout:g} s")

    signal.signal(signal.SIGRTMIN, fail)
    target = (threading.get_ident(), signal.SIGRTMIN)
    timer = item.stash[TIMER] = threading.Timer(settings.timeout, signal.pthread_kill, target)
    timer.daemon = True
    timer.start()
    return True


@pytest.hookimpl(optionalhook=True)
def pytest_timeout_cancel_timer(item):
    if timer := item.stash.get(TIMER, None):
        timer.cancel()
    return True


@pytest.fixture(scope="session")
def ranks():
    warm = Ranks()
    yield warm
    warm.close()


@pytest.fixture(scope="session")
def ray_cluster():
    cluster = RayCluster()
    yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def describe_machine(tmp_path_factory):
    """Makes a machine with stub GPUs."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, as cc")
    libraries = stub_gpus.build(tmp_path_factory.mktemp("libraries"))
    return lambda **how: stub_gpus.Gpus(libraries, tmp_path_factory.mktemp("gpus"), **how)


@pytest.fixture
def reported(tmp_path, monkeypatch):
    """Gives the reports that the probe has made in this process since the last call."""
    monkeypatch.setenv("TUNE_PROBE", str(channel := tmp_path / "reports"))
    channel.touch()
    with channel.open() as file:
        yield lambda: [json.loads(line) for line in file]


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    """An empty working folder, with none of this machine's caches or variables."""
    monkeypatch.chdir(tmp_path)
    for name in speed_variables(os.environ):
        monkeypatch.delenv(name)
    for name in ("HF_HOME", "XDG_CACHE_HOME", "MODELSCOPE_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    return tmp_path
