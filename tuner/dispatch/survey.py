"""Asking every rank of a gang what it would train on, before any trial is paid for.

A gang is the set of devices that runs a trial. The survey is a short program that runs in place of
the trainer, and prints each rank's device, software versions and any rates that it measured.
"""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

from tuner.adapters.base import Trainer
from tuner.dispatch.gang import Gang, NodeError
from tuner.dispatch.node.agent import Node
from tuner.dispatch.trial.recorder import Recorder, RunError
from tuner.errors import InputError
from tuner.logs.readings import DeviceReport
from tuner.records import Outcome
from tuner.spec.job import Hardware, Job, Request


@dataclass(frozen=True)
class Survey:
    """The hardware that a gang's ranks reported, and the seconds that the survey took."""

    hardware: Hardware
    rates: Mapping[str, float]  # those that were timed, by `Profile`'s fields
    tflops: Mapping[Node, float]  # of each node's slowest device, where it was timed
    took_s: float


def survey(gang: Gang, trainer: Trainer, request: Request) -> Survey:
    """Runs the trainer's survey on every rank, checks that they agree, and returns the result.

    The gang must hold its devices. Raises `NodeError` if a node fails, and `InputError` if the
    survey cannot run or the ranks differ.
    """
    began, recorder = time.monotonic(), Recorder(gang, request.spec.trial)
    failure = recorder.run(launch := trainer.survey(request))
    reports = {n: each for n in range(gang.size) for each in recorder.found(DeviceReport, n)}
    if failure and failure.outcome is Outcome.INFRA:
        problem = f"failed its check: {failure.cause}"
        raise NodeError(gang.node_of(failure.rank), problem, is_transient=True)
    if failure or len(reports) < gang.size:
        cause = failure.cause if failure else "a rank did not describe its device"
        if "No module named" in cause and launch.preload:  # only a trainer of tune's own has one
            cause += "\nInstall the `train` extra of parallelism-tuner on every node."
        outcome = failure.outcome if failure else Outcome.UNKNOWN
        raise RunError(outcome, f"the trainer cannot start: {cause}")
    first = reports[0]
    for rank, report in reports.items():
        ours, theirs = _facts(first), _facts(report)
        for fact in sorted(ours.keys() | theirs.keys()):
            if ours.get(fact) != theirs.get(fact):
                raise InputError(
                    f"{fact} differs between ranks: {ours.get(fact)} for rank 0 on "
                    f"{gang.node_of(0).host}, {theirs.get(fact)} for rank {rank} on "
                    f"{gang.node_of(rank).host}. Use nodes with the same devices and installation."
                )
    hardware = Hardware(
        name=first.name,
        memory_mib=first.memory_mib,
        gpus_per_node=gang.ranks_per_node,
        default_precision=first.default_precision,
        python=gang.nodes[0].python,
        software=dict(first.software),
        context_mib=max(report.context_mib for report in reports.values()),
        has_probe=all(report.has_probe for report in reports.values()),
        cores=min(node.cores for node in gang.nodes),
        slurm_memory_mib=gang.slurm_memory_mib,
        shell={k: v for k, v in gang.nodes[0].shell if all((k, v) in n.shell for n in gang.nodes)},
    )
    # What could not be timed, such as the network of a single node, comes from a known device.
    rates = {
        name: statistics.median(report.rates[name] for report in reports.values())
        for name in first.rates
    }
    profile = Job.of(request, hardware).profile.model_copy(update=rates)
    tflops: dict[Node, float] = {}
    for rank, report in reports.items():
        if rate := report.rates.get("matmul_tflops"):
            tflops[gang.node_of(rank)] = min(rate, tflops.get(gang.node_of(rank), rate))
    measured = hardware.model_copy(update={"profile": profile})
    return Survey(measured, rates, tflops, time.monotonic() - began)


def _facts(report: DeviceReport) -> Mapping[str, str]:
    """Returns what all ranks must have in common: the device's name and software versions."""
    return {"the device": report.name, **report.software}
