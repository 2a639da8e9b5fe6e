"""Four real Ray nodes on loopback, each with eight logical GPUs and two CPUs."""

import json
import os
import secrets
import sys
from pathlib import Path

from tests.support.ranks import ROOT
from tuner.dispatch.node.keeper import SupervisedProcess, owner_channel
from tuner.dispatch.ray.private_ray import LOOPBACK_ENV, prepare_home

STAND_IN = Path(__file__).parent / "stand_in"
# As Slurm sets it; and on one node as a user who prefers another order would.
VISIBLE = ["0,1,2,3,4,5,6,7"] * 3 + ["4,5,6,7,0,1,2,3"]


def ranks_of(folder):
    """What each stand-in rank said of itself in the folder's logs, by rank."""
    lines = (line for log in folder.glob("rank*.log") for line in log.read_text().splitlines())
    said = (json.loads(line[5:]) for line in lines if line.startswith("seen "))
    return sorted(said, key=lambda each: each["rank"])


def places(ranks):
    return [(each["rank"], each["node"], each["local_rank"], each["gpu"]) for each in ranks]


class RayCluster:
    def __init__(self):
        self.env = {**LOOPBACK_ENV, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # Ray reports even that usage reports are off, unless ray.init started it.
        own = {"RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9", "PYTHONPATH": str(ROOT)}
        own |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        self._supervised = SupervisedProcess.of_module(__name__, os.environ | self.env | own)
        try:
            self.address, self.busy = self._supervised.channel.recv()
        except EOFError:
            raise RuntimeError(self._supervised.last_words()) from None

    def close(self):
        self._supervised.close()


def _serve(scratch):
    channel = owner_channel()
    prepare_home(scratch)
    os.environ.update(HOME=str(scratch), RAY_TMPDIR=str(scratch), PYTHONPATH=str(STAND_IN))
    from ray.cluster_utils import Cluster

    cluster, busy = Cluster(), scratch / "busy"
    busy.mkdir()
    for node in range(4):
        os.environ.update(TEST_NODE=str(node), SLURMD_NODENAME=f"n{node}", TEST_BUSY=str(busy))
        os.environ["CUDA_VISIBLE_DEVICES"] = VISIBLE[node]
        head = {"include_dashboard": False} if node == 0 else {}
        cluster.add_node(num_cpus=2, num_gpus=8, node_ip_address="127.0.0.1", **head)
    channel.send((cluster.address, busy))
    channel.recv()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
