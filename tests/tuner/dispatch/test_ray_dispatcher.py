"""Gangs on four real Ray nodes, with stand-in ranks for the faults."""

import json
import os
import signal
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import make_spec
from tests.support.program import is_alive, wait_until
from tuner.adapters.builtin.trainer import BuiltinTrainer
from tuner.dispatch.ray.cluster import Cluster, connect
from tuner.errors import InputError
from tuner.knobs.layout import Layout
from tuner.measure.rule import Terms
from tuner.records import Trial
from tuner.spec.job import Job, Request

FAULTS = ["oom", "crash", "killed", "silent", "stuck_starting", "stuck_in_step", "no_steps"]
FAULTS += ["bad_import", "daemon", "endless", "flood", "terminated", "compiling"]
MBS = {fault: mbs for mbs, fault in enumerate(FAULTS, 2)} | {None: 1}
SMALL, LARGE, LARGER = (Layout(gbs=8, mbs=mbs) for mbs in (1, 4, 8))
ENV = {"FAULTS": json.dumps({mbs: fault for fault, mbs in MBS.items()})}


@pytest.fixture(scope="module")
def place(ray_cluster):
    gangs = []

    def placed(gpus=4, each=2, env=ENV):
        from tuner.dispatch.ray.gang_allocator import GangAllocator
        from tuner.dispatch.trial.runner import TrialRunner

        request = Request(spec=make_spec(env=env), gpus=gpus, gpus_per_node=each)
        allocator = GangAllocator(request, cluster, BuiltinTrainer(), print)
        gangs.append(gang := allocator.new_gang())
        allocator.recruit(gang, is_needed=True)
        hasty = make_spec(env=env, trial={"startup_timeout": 6, "step_timeout": 3})
        job = Job.of(Request(spec=hasty, gpus=gpus), allocator.first.hardware)
        return TrialRunner(gang, BuiltinTrainer(), job, None)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in ray_cluster.env.items():
            patch.setenv(name, value)
        with connect(Request(spec=make_spec(), gpus=4, address=ray_cluster.address)) as cluster:
            yield placed
            for gang in gangs:
                gang.release()


@pytest.fixture(scope="module")
def dispatcher(place):
    return place()


def run(dispatcher, folder, fault=None, phase="search"):
    trial = Trial(0, Layout(dp=4, gbs=100 * MBS[fault], mbs=MBS[fault]), None, phase)
    logging_there = replace(dispatcher, study=SimpleNamespace(trial=lambda _: folder))
    return logging_there.run(trial, Terms(purpose=phase), lambda step: None)


def seen(folder):
    lines = (log.read_text().partition("\n")[0] for log in sorted(folder.glob("rank*.log")))
    return [json.loads(line.removeprefix("seen ")) for line in lines if line]


@pytest.mark.parametrize(("phase", "source"), [("search", "extrapolated"), ("confirm", "measured")])
def test_only_applied_steps_after_the_warm_up_are_measured(dispatcher, tmp_path, phase, source):
    result = run(dispatcher, tmp_path, phase=phase)
    assert result.measurement.steps_s[:3] == pytest.approx([1.62] * 3)
    assert result.measurement.tokens_per_s == pytest.approx(100 * 64 / 1.62)
    assert result.measurement.source == source
    assert len(result.hosts) == 2


def test_a_search_trial_is_ended_once_its_step_time_is_stable(dispatcher, tmp_path):
    assert run(dispatcher, tmp_path, "endless").outcome == "ok"
    assert not any(is_alive(rank["pid"]) for rank in seen(tmp_path))


def test_the_profile_has_the_rates_that_were_timed_and_the_known_ones_for_the_rest(dispatcher):
    profile = dispatcher.job.profile
    assert (profile.name, profile.matmul_tflops, profile.network_gb_s) == ("v100-16g", 90, 5.5)


@pytest.mark.parametrize(
    ("fault", "state", "outcome", "cause", "log"),
    [
        ("oom", "pruned", "oom_device", "CUDA out of memory", None),
        ("crash", "failed", "unknown", "ValueError: the real cause", "rank3.log"),
        ("killed", "pruned", "oom_host", "signal 9", "rank3.log"),
        ("silent", "failed", "unknown", "exit status 3", "rank3.log"),
        ("bad_import", "failed", "user_error", "transformer_engine", "rank3.log"),
        ("stuck_starting", "failed", "hang_timeout", "start-up took over 6 s", "rank0.log"),
        ("stuck_in_step", "failed", "hang_timeout", "no step ended in 3 s", "rank0.log"),
        ("terminated", "failed", "infra", "SIGTERM", "rank3.log"),
        ("no_steps", "failed", "unknown", "status 0 after 0 of 3", "rank0.log"),
    ],
)
def test_a_fault_ends_the_gang_and_is_named(
    dispatcher, tmp_path, fault, state, outcome, cause, log
):
    result = run(dispatcher, tmp_path, fault)
    assert (result.outcome.policy.state, result.outcome, result.measurement) == (
        state,
        outcome,
        None,
    )
    assert cause in result.cause
    assert log in (None, result.log)
    assert seen(tmp_path)
    assert not any(is_alive(rank["pid"]) for rank in seen(tmp_path))
    assert run(dispatcher, tmp_path / "next").outcome == "ok"


def test_a_trials_daemons_end_with_it(dispatcher, tmp_path):
    assert run(dispatcher, tmp_path, "daemon", "confirm").outcome == "ok"
    assert [is_alive(rank["daemon"]) for rank in seen(tmp_path)] == [False] * 4


def test_a_flood_hides_no_step_and_fills_no_disk(dispatcher, tmp_path):
    spec = make_spec(env=ENV, trial={"steps": 5})
    patient = replace(dispatcher, job=dispatcher.job.model_copy(update={"spec": spec}))
    result = run(patient, tmp_path, "flood", "confirm")
    assert len(result.measurement.steps_s) == 5
    assert len(result.steps) == 8, "with the one that was skipped, and the warm-up"
    assert "are left out" in (tmp_path / "rank0.log").read_text()
    assert (tmp_path / "rank0.log").stat().st_size < 9 * 2**20


def test_a_lock_that_a_killed_rank_held_goes_and_an_old_one_is_named(place, tmp_path):
    ours, theirs = (tmp_path / "cache" / name / "lock" for name in ("ours", "theirs"))
    theirs.parent.mkdir(parents=True)
    theirs.touch()
    os.utime(theirs, (0, 0))
    waiting = place(gpus=1, each=1, env=ENV | {"TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")})
    result = run(waiting, tmp_path, "compiling")
    waiting.gang.release()
    assert (result.outcome, str(theirs) in result.cause) == ("user_error", True)
    assert (ours.parent.exists(), ours.exists(), theirs.exists()) == (True, False, True)


def test_two_gangs_share_no_gpu_and_no_port_and_ranks_see_no_token(dispatcher, place, tmp_path):
    wide = place(gpus=8, each=2)  # on every node, so also on those of the first
    gpus, ports = [], []
    for name, each in (("narrow", dispatcher), ("wide", wide)):
        run(each, tmp_path / name, phase="confirm")
        for rank in seen(tmp_path / name):
            visible = rank["env"].pop("CUDA_VISIBLE_DEVICES").split(",")
            assert len(visible) == 2
            gpus.append((rank["env"].pop("TEST_NODE"), visible[rank["local_rank"]]))
            assert not [name for name in rank["env"] if name.startswith("RAY_")]
        ports.append({rank["port"] for rank in seen(tmp_path / name)})
    wide.gang.release()
    assert len(set(gpus)) == 12
    assert [len(each) for each in ports] == [1, 1]
    assert ports[0] != ports[1]


def test_a_dead_agent_is_an_infrastructure_fault_and_the_gang_is_placed_again(dispatcher, tmp_path):
    import ray

    def kill_an_agent():
        wait_until(lambda: len(seen(tmp_path)) == 4)
        pid = ray.get(dispatcher.gang._agents[1].__ray_call__.remote(lambda _: os.getpid()))
        os.kill(pid, signal.SIGKILL)

    killer = threading.Thread(target=kill_an_agent)
    killer.start()
    result = run(dispatcher, tmp_path, "stuck_starting")
    killer.join()
    assert result.outcome == "infra"
    assert "was lost" in result.cause
    wait_until(lambda: not any(is_alive(rank["pid"]) for rank in seen(tmp_path)), timeout_s=10)
    assert dispatcher.gang.place(set(), lambda: True)
    dispatcher.gang.check_installations()
    assert run(dispatcher, tmp_path / "next").outcome == "ok"


@pytest.mark.slow
def test_ranks_end_by_themselves_when_the_driver_goes_quiet(dispatcher):
    gang, layout = dispatcher.gang, Layout(mbs=MBS["stuck_starting"])
    gang.start(dispatcher.trainer.launch(dispatcher.job, layout, "search"))
    output = {}
    while len(output) < 4 or not all(b"\n" in data for data in output.values()):
        for news in gang.poll():
            output[news.rank] = output.get(news.rank, b"") + news.data
    pids = [json.loads(data.removeprefix(b"seen "))["pid"] for data in output.values()]
    time.sleep(1)
    assert all(map(is_alive, pids))
    wait_until(lambda: not any(map(is_alive, pids)), timeout_s=40)
    assert "heard nothing from the driver" in gang.poll()[0].reason


def test_nodes_with_different_software_are_refused(place):
    with pytest.raises(InputError, match=r"torch differs .* 2\.0 for rank 0 .* 1\.0 for rank 1"):
        place(gpus=2, each=1, env={"OLD_TORCH_ON_RANK": "1"})


def test_a_node_with_another_tune_is_refused(place, monkeypatch):
    monkeypatch.setattr("tuner.dispatch.ray.gang.installation", lambda: "0.0.1+other")
    with pytest.raises(InputError, match=r"but this is 0\.0\.1\+other"):
        place(gpus=1, each=1)


@pytest.fixture(scope="module")
def allocator(ray_cluster):
    """Imported once the cluster is up, since it imports Ray."""
    from tuner.dispatch.ray import gang_allocator

    return gang_allocator


@pytest.mark.parametrize(
    ("gpus", "devices", "each"),
    [(32, (8, 8, 8, 8, 0), 8), (4, (8, 8), 4), (12, (8, 8), 6), (12, (8, 4, 4), 4)],
)
def test_ranks_go_on_as_few_nodes_as_can_be(allocator, gpus, devices, each):
    request = Request(spec=make_spec(), gpus=gpus)
    assert allocator.ranks_per_node(request, Cluster("a:1", devices, {})) == each


@given(st.lists(st.integers(0, 8), max_size=6), st.integers(1, 4), st.integers(1, 4))
def test_as_many_gangs_fit_as_can_be_placed_one_by_one(allocator, devices, each, nodes):
    left, placed = sorted(devices, reverse=True), 0
    while len(left) >= nodes and left[nodes - 1] >= each:
        left = sorted([count - each for count in left[:nodes]] + left[nodes:], reverse=True)
        placed += 1
    assert allocator.gangs_that_fit(devices, each, nodes) == placed


def test_too_few_devices_says_what_was_found(allocator):
    with pytest.raises(InputError, match=r"has 16 GPUs \(nodes: 2 with 8\)(.|\n)*--gpus 16"):
        allocator.ranks_per_node(Request(spec=make_spec(), gpus=32), Cluster("a:1", (8, 8), {}))


def test_a_cluster_with_no_workers_is_asked_for_them_if_their_size_is_given(
    place, allocator, monkeypatch
):
    empty, said = Cluster("a:1", (0,), {}), []
    with pytest.raises(InputError, match="ask for nodes: --gpus-per-node N"):
        allocator.ranks_per_node(Request(spec=make_spec(), gpus=1), empty)
    # The real nodes stand in for those that an autoscaler adds once the group is pending.
    monkeypatch.setattr(allocator, "live_devices", lambda _: {"head": 0})
    request = Request(spec=make_spec(env=ENV), gpus=1, gpus_per_node=1)
    waiting = allocator.GangAllocator(request, empty, BuiltinTrainer(), said.append)
    with waiting.new_gang() as gang:
        assert waiting.recruit(gang, is_needed=True)
    assert "for an autoscaler to add nodes" in said[0]
    with pytest.raises(InputError, match="cannot be placed"):
        allocator.ranks_per_node(request, replace(empty, is_allocation=True))


def test_nodes_that_never_come_are_waited_for_only_so_long(place, allocator):
    request = Request(spec=make_spec(trial={"startup_timeout": 1}), gpus=5, gpus_per_node=1)
    waiting = allocator.GangAllocator(
        request, Cluster("a:1", (8,) * 4, {}), BuiltinTrainer(), print
    )
    with pytest.raises(InputError, match=r"needs 5 nodes with 1 GPU each.*add devices"):
        waiting.recruit(waiting.new_gang(), is_needed=True)


@pytest.fixture
def site(allocator):
    """The health of two nodes, what the user was told, and the nodes."""
    said, nodes = [], [allocator.Node(name, name, "127.0.0.1", "python", "") for name in "ab"]
    return allocator.NodeHealth(said.append), said, *nodes


def test_crashes_that_follow_the_layout_are_not_the_nodes(site):
    health, said, a, _ = site
    health.note_success([a], SMALL)
    for layout in (LARGER, LARGER, LARGE):
        health.note_failure(a, layout)
    assert (health.doubted, said) == (set(), [])


@pytest.mark.parametrize("has_run", [False, True])
def test_a_node_keeps_failing_if_nothing_has_run_on_it_or_the_layout_has(site, has_run):
    health, said, a, _ = site
    if has_run:
        health.note_success([a], SMALL)
    health.note_failure(a, SMALL)
    assert not health.doubted
    health.note_failure(a, SMALL)
    health.note_failure(a, SMALL)
    assert health.doubted == {"a"}
    assert said == ["Node a keeps failing; it is avoided where others are free"]


def test_crashes_count_once_their_layouts_run_elsewhere(site):
    health, _, a, b = site
    health.note_success([a], SMALL)
    for layout in (LARGE, LARGER):
        assert not health.doubted
        health.note_failure(a, layout)
        health.note_success([b], layout)
    assert health.doubted == {"a"}


def test_a_success_clears_the_count(site):
    health, _, a, _ = site
    for _ in range(2):
        health.note_failure(a, SMALL)
        health.note_success([a], SMALL)
    assert not health.doubted


def test_one_infrastructure_fault_moves_the_trial_and_two_name_the_node(site):
    health, said, a, _ = site
    health.note_success([a], SMALL)
    health.note_failure(a)
    assert (health.doubted, said) == ({"a"}, [])
    health.note_failure(a)
    assert len(said) == 1
