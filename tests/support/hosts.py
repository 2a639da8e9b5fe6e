"""Network namespaces as hosts, joined by a bridge, with no route out."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil
import pytest


def needs(*programs):
    if os.geteuid() or not all(map(shutil.which, programs)):
        pytest.skip(f"needs root, and {', '.join(programs)}")


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def inside(self):
        """The words that run a command there. `ip netns exec` would hide the cgroups."""
        return ["nsenter", f"--net=/run/netns/{self.namespace}"]

    def ip(self, *steps):
        for step in steps:
            subprocess.run([*self.inside, "ip", *step.split()], check=True)

    def processes(self):
        """Only what the test has started can be in a namespace of its own making."""
        pids = subprocess.run(["ip", "netns", "pids", self.namespace], capture_output=True).stdout
        found = []
        for pid in pids.split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found

    def kill(self):
        while alive := self.processes():
            for process in alive:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def _host(name, address):
    host = Host(f"tune-test-{os.getpid()}-{name}", address)
    subprocess.run(["ip", "netns", "add", host.namespace], check=True)
    try:
        host.ip("link set lo up")
        yield host
    finally:
        host.kill()
        subprocess.run(["ip", "netns", "delete", host.namespace], check=True)


@contextmanager
def hosts(count):
    needs("ip")
    with ExitStack() as stack:
        switch = stack.enter_context(_host("switch", None))
        switch.ip("link add name hub type bridge", "link set dev hub up")
        made = [stack.enter_context(_host(n, f"192.0.2.{n + 1}")) for n in range(count)]
        for n, host in enumerate(made):
            switch.ip(
                f"link add name port{n} type veth peer name wire netns {host.namespace}",
                f"link set dev port{n} master hub up",
            )
            host.ip(f"address add {host.address}/24 dev wire", "link set dev wire up")
        yield made
