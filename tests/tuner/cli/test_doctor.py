"""`tune doctor` with no GPU. tests/cuda has it beside stub ones."""

import json
import resource
import sys
from types import SimpleNamespace

import pytest

from tests.support.program import ProcessWatch, tune
from tuner.command.launch import Launch
from tuner.dispatch.gang import LocalGang
from tuner.dispatch.node import gpus
from tuner.dispatch.trial.recorder import RunError
from tuner.doctor import memlock
from tuner.doctor.checks import check_this_machine
from tuner.doctor.deep import testbed
from tuner.doctor.deep.losses import Reference
from tuner.knobs.layout import Layout
from tuner.logs.readings import Step
from tuner.spec.job import Request
from tuner.spec.schema import Spec

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def findings_here(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    request = Request(spec=Spec(name="test", gbs=(1,)), gpus=1)
    return lambda: {each.check: each for each in check_this_machine(request, sys.executable)}


@pytest.mark.parametrize(
    ("adapter", "limit", "level"),
    [(True, 2**16, "warning"), (True, resource.RLIM_INFINITY, "ok"), (False, 2**16, None)],
)
def test_memlock_matters_beside_infiniband(
    adapter, limit, level, findings_here, monkeypatch, tmp_path
):
    (tmp_path / ("uverbs0" if adapter else "other")).touch()
    monkeypatch.setattr(memlock, "_ADAPTERS", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", {resource.RLIMIT_MEMLOCK: (limit, limit)}.get)
    found = findings_here().get("memlock")
    assert (found and found.level) == level
    assert level != "warning" or "`ulimit -l` is 64 KiB on this machine" in found.detail


def test_only_the_nodes_with_a_low_memlock_are_named():
    hosts = {"n0": memlock.Memlock(True, None), "n1": memlock.Memlock(True, 8192)}
    assert memlock.check_memlock(hosts).detail.endswith("is 8,192 KiB on n1")


def test_amd_gpus_are_refused_by_name(findings_here, monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "_AMD_DRIVER", tmp_path)
    monkeypatch.setattr(gpus, "visible_gpus", lambda _: [])
    found = findings_here()["devices"]
    assert (found.level, found.fix) == ("error", "Use NVIDIA GPUs, or --device cpu.")
    assert "AMD GPUs (ROCm)" in found.detail


@pytest.mark.parametrize(("last_loss", "level"), [(3.05, "ok"), (3.2, "error")])
def test_half_precision_must_follow_the_reference(last_loss, level):
    run = SimpleNamespace(steps=[Step(1, 1.0, 5.0), Step(2, 1.0, last_loss)])
    reference = Reference(SimpleNamespace(train=lambda *_, **__: run), (5.0, 3.0))
    assert reference.compare("bf16", Layout(), "bf16").level == level


@pytest.mark.parametrize(
    ("script", "timeout_s", "outcome"),
    [
        ("sleep 600", 0.1, "hang_timeout"),
        ("[ $RANK = 0 ] && sleep 600; echo 'CUDA out of memory'; exit 1", 600, "oom_device"),
    ],
)
def test_a_deep_run_that_fails_is_ended_and_classified(script, timeout_s, outcome):
    spec = Spec(name="test", gbs=(1,), trial={"startup_timeout": timeout_s})
    watch = ProcessWatch()
    with LocalGang() as gang:
        with pytest.raises(RunError) as failed:
            testbed.Testbed(Request(spec=spec, gpus=1), gang, (), None).run(
                Launch(("sh", "-c", script)), 2
            )
        assert "sleep" not in [process.name() for process in watch.alive()]
    assert failed.value.outcome == outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--deep", "--address", "127.0.0.1:1"), 2, "Run it on a node"),
        (("--python", "no/python"), 2, "--python: no/python is no Python"),
        (("--deep", "--device", "cuda"), 1, "| training        | error   | there is no GPU"),
    ],
)
def test_what_cannot_be_checked_is_refused(arguments, status, message, tmp_path):
    done = tune("doctor", *arguments, cwd=tmp_path, env=NO_GPU, status=status)
    assert message in done.stdout + done.stderr


@pytest.mark.slow
def test_deep_runs_what_applies_on_cpu_without_ray(tmp_path):
    for package in ("ray", "optuna"):
        (tmp_path / f"{package}.py").write_text("raise SystemExit('not for --deep')")
    watch, env = ProcessWatch(), NO_GPU | {"PYTHONPATH": str(tmp_path)}
    done = tune("doctor", "--deep", "--json", cwd=tmp_path, env=env)
    found = {each["check"]: each for each in json.loads(done.stdout)["findings"]}
    for check in ("fp32", "bf16", "memory cap", "fork", "gloo", "gloo mp2", "gloo pp2"):
        assert found[check]["level"] == "ok", found[check]
    assert {found[check]["level"] for check in ("fp16", "out of memory", "NVML")} == {"skipped"}
    assert found["bf16"]["figures"]["loss_difference"] > 0, "it is not the reference again"
    figures = found["predicted GPT"]["figures"]
    assert figures["predicted_mib"] == pytest.approx(figures["measured_mib"], rel=0.1)
    figures = found["rehearsal"]["figures"]
    assert figures["predicted_mib"] == pytest.approx(figures["rehearsed_mib"], rel=0.1)
    assert not watch.alive()


@pytest.mark.slow
def test_a_cluster_is_checked_with_the_torch_of_a_users_python(ray_cluster, tmp_path):
    arguments = ("--address", ray_cluster.address, "--device", "cpu", "--python", sys.executable)
    said = tune("doctor", *arguments, cwd=tmp_path, env=ray_cluster.env).stdout
    assert "an all-reduce ran on 4 nodes, all with 1 x cpu and torch 2." in said
