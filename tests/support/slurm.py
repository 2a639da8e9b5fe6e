"""A real Slurm whose nodes are network namespaces."""

import socket
import subprocess
from contextlib import contextmanager

from tests.support.hosts import hosts, needs
from tests.support.program import wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(192.0.2.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
GresTypes=gpu
KillWait=20
SchedulerParameters=batch_sched_delay=0,sched_interval=1
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
NODE = "NodeName=n{n} NodeHostname=h{n} NodeAddr={address} CPUs=4 RealMemory=8000 Gres=gpu:2"


@contextmanager
def slurm(folder, nodes):
    """Gives the words that run a command on the first node, and the nodes."""
    needs("slurmctld", "slurmd")
    with hosts(nodes) as made:
        config, host = folder / "slurm.conf", socket.gethostname().partition(".")[0]
        lines = "\n".join(NODE.format(n=n, address=h.address) for n, h in enumerate(made))
        config.write_text(CONFIG.format(host=host, folder=folder, nodes=lines))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        on = [[*each.inside, "env", f"SLURM_CONF={config}"] for each in made]
        daemons = [subprocess.Popen([*on[0], "slurmctld", "-D"])]
        daemons += [subprocess.Popen([*on[n], "slurmd", "-D", f"-Nn{n}"]) for n in range(nodes)]
        idle = [*on[0], "sinfo", "--noheader", "--Node", "--format=%t"]
        wait_until(
            lambda: subprocess.run(idle, capture_output=True).stdout == b"idle\n" * nodes, 60
        )
        yield on[0], made
    for daemon in daemons:
        daemon.wait()
