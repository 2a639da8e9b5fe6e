import os

import pytest
from hypothesis import settings

from tests.support.ranks import Ranks
from tests.support.ray_cluster import RayCluster

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")
os.environ.pop("RAY_ADDRESS", None)


def pytest_configure(config):
    """Each worker keeps to its own cores, as ranks that wait for each other share them badly."""
    if worker := getattr(config, "workerinput", None):
        cores, place = sorted(os.sched_getaffinity(0)), int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[place :: worker["workercount"]] or cores)


def pytest_addoption(parser):
    parser.addoption(
        "--system", action="store_true", help="also run the tests marked system or slow"
    )


def pytest_collection_modifyitems(config, items):
    reasons = {"system": "needs root or pip", "slow": "takes long"}
    for item in () if config.getoption("--system") else items:
        for marker in filter(item.get_closest_marker, reasons):
            item.add_marker(pytest.mark.skip(reason=f"{reasons[marker]}: run with --system"))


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
