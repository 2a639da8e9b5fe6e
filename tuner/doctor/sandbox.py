"""Saying which kind of sandbox each machine allows."""

from collections.abc import Iterator, Mapping

from tuner.doctor.finding import Finding
from tuner.sandbox.hold import KINDS, LANDLOCK, OVERLAY

_FIX = "Allow user namespaces, as with Docker's --security-opt seccomp=unconfined."


def check_sandbox(hosts: Mapping[str, str | None]) -> Iterator[Finding]:
    """One finding for each kind that some of the hosts have."""
    for kind in (*KINDS, None):
        if not (names := ", ".join(host for host, own in hosts.items() if own == kind)):
            continue
        if kind == OVERLAY:
            yield Finding("sandbox", "ok", f"an overlay throws away what trials write on {names}")
        elif kind:
            how = "Landlock refuses" if kind == LANDLOCK else "read-only mounts refuse"
            detail = f"{how} what trials write on {names}, so a job that must write fails"
            yield Finding("sandbox", "warning", detail, _FIX)
        else:
            detail = f"none is allowed on {names}, so your own code runs only with --no-sandbox"
            yield Finding("sandbox", "warning", detail, _FIX)
