"""A real Slurm of two nodes, in a network namespace of its own."""

import os
import socket
import subprocess
from contextlib import contextmanager

from tests.support.program import wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=n0 NodeHostname={host} NodeAddr=127.0.0.1 Port=17000 CPUs=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextmanager
def namespace():
    """Gives the words that run a command in it. It has an address, and no route out."""
    name = f"tune-test-{os.getpid()}"
    inside = ["nsenter", f"--net=/run/netns/{name}"]  # `ip netns exec` would hide the cgroups
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        for step in (
            "link set lo up",
            "link add name near type veth peer name far",
            "address add 192.0.2.1/24 dev near",
            "link set dev near up",
            "link set dev far up",
        ):
            subprocess.run([*inside, "ip", *step.split()], check=True)
        yield inside
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


@contextmanager
def two_node_slurm(folder):
    config = folder / "slurm.conf"
    config.write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder))
    with namespace() as in_namespace:
        inside = [*in_namespace, "env", f"SLURM_CONF={config}"]
        commands = ["slurmctld -D", "slurmd -D -N n0", "slurmd -D -N n1"]
        daemons = [subprocess.Popen([*inside, *command.split()]) for command in commands]
        idle = [*inside, "sinfo", "--noheader", "--Node", "--format=%t"]
        try:
            wait_until(
                lambda: subprocess.run(idle, capture_output=True).stdout == b"idle\nidle\n", 60
            )
            yield inside
        finally:
            for daemon in daemons:
                daemon.terminate()
            for daemon in daemons:
                daemon.wait(timeout=30)
