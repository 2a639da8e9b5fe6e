"""One rehearsed rank: its launch, what is read from its output, and its peak beside a real one."""

import json
from pathlib import PurePath

import pytest

from tests.support.jobs import gpu_job, make_job, make_spec
from tests.support.program import ProcessWatch, trainer_lines, tune
from tuner.adapters.builtin.trainer import BuiltinTrainer
from tuner.adapters.registry import trainer_of
from tuner.adapters.specs import load_spec
from tuner.command.launch import Launch
from tuner.dispatch.gang import LocalGang
from tuner.dispatch.node.messages import Exited, Output, Reported
from tuner.dispatch.survey import survey
from tuner.dispatch.trial.recorder import Recorder
from tuner.errors import InputError
from tuner.knobs.layout import Layout
from tuner.rehearsal.launches import fullest_ranks, rehearsal_launch, rehearsing, why_not
from tuner.rehearsal.reading import rehearsal_of
from tuner.rehearsal.running import rehearse

MEGATRON = """python pretrain_gpt.py --num-layers 12 --hidden-size 1024 --num-attention-heads 8
    --seq-length 2048 --micro-batch-size 2 --global-batch-size 16 --save out --data-path mine"""
TRAINER = "deepspeed clm.py --per_device_train_batch_size 4 --output_dir out --push_to_hub"
LAYOUT = Layout(dp=2, pp=2, gbs=16)


def spec_of(command):
    return load_spec(None, command.split(), 16)


def read(job, text, status, *reports):
    run = Recorder(LocalGang(), job.spec.trial, lambda: trainer_of(job.spec).reader(job.spec))
    for message in (*(Reported(0, each) for each in reports), Output(0, text.encode())):
        run.take(message)
    if status is not None:
        run.take(Exited(0, status))
    run.finish(None)
    return rehearsal_of(job, LAYOUT, run, rehearsal_launch(job, LAYOUT, 0))


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "oom"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 87544.3 GiB.", "failed"),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 64 bytes", "failed"),
        ("FloatingPointError: step 1 is not finite", "failed"),
    ],
    ids=["full", "terabytes", "the-host", "numerics"],
)
def test_only_a_sane_request_of_the_device_is_out_of_memory(line, outcome):
    assert read(gpu_job(make_spec(), 4, per_node=4), line, 1).outcome == outcome


@pytest.mark.parametrize(("size", "outcome"), [(2**20, "oom"), (94 * 10**12, "failed")])
def test_on_cpu_the_cap_is_the_device(size, outcome):
    line = f"DefaultCPUAllocator: can't allocate memory: you tried to allocate {size} bytes."
    assert read(make_job(memory_mib=50), line, 1).outcome == outcome


def test_a_peak_counts_only_from_a_rank_that_ended_well_after_two_steps():
    def steps(*counts):
        records = ({"step_s": 1 + n, "micro_batches": n, "mem_alloc_mib": 7} for n in counts)
        return "".join(f"[trials] {json.dumps(each)}\n" for each in records)

    whole = read(make_job(), steps(2, 6, 2, 6), 0)
    assert (whole.outcome, whole.mem_alloc_mib, whole.compute_s) == ("ok", 7, 9)
    assert "second step" in read(make_job(), steps(2), 0).cause
    assert "timeout" in read(make_job(), steps(2, 6, 2), None).cause


@pytest.mark.parametrize(
    ("text", "status", "reason"),
    [
        ("OSError: harmless\npython -m trials: error: no such\nbye", 2, "error: no such"),
        ("I need peers\n\n[W102 13:00:00.1 a.cpp:1] no destroy_process_group()", 1, "I need peers"),
        ("Traceback (most recent call last):\n  main()\nRefusal: I need peers", 1, "I need peers"),
        ("I need peers", 0, "I need peers"),
    ],
    ids=["built-in", "sys-exit", "own-exception", "status-0"],
)
def test_a_ranks_own_reason_is_the_cause(text, status, reason):
    assert reason in read(make_job(), text, status).cause


def test_doctor_and_the_survey_give_a_ranks_own_reason_too(monkeypatch):
    refusal = Launch(("sh", "-c", "echo I need peers; exit 2"))
    monkeypatch.setattr(BuiltinTrainer, "survey", lambda *_: refusal)
    with LocalGang() as gang:
        failure = Recorder(gang, make_spec().trial).run(refusal)
        assert "status 2, after printing `I need peers`" in failure.cause
        with pytest.raises(InputError, match="I need peers"):
            survey(gang, BuiltinTrainer(), make_job())


def test_both_ends_are_rehearsed_and_a_fuller_stage_between_them():
    job = gpu_job(make_spec("gpt13b"), 96)
    assert fullest_ranks(job, Layout(dp=96)) == [0]
    assert fullest_ranks(job, Layout(dp=48, pp=2)) == [0, 48]
    assert fullest_ranks(job, Layout(dp=48, mp=2, zero=2)) == [0, 94], "and its shards differ"
    uneven = gpu_job(make_spec(model={"layers": 5}), 8)
    first, between, last = fullest_ranks(uneven, Layout(dp=2, pp=4))
    assert (first, last) == (0, 6)
    assert between in (2, 4)


def test_a_users_rank_has_a_trials_guards_and_one_device():
    launch = rehearsal_launch(gpu_job(spec_of(TRAINER), 16), Layout(dp=16, gbs=64), 0)
    words = launch.spelled(PurePath("/scratch"), "python", "5")
    assert words[words.index("--output_dir") + 1] == "/scratch/output"
    assert ("--local_rank=0" in words, "--push_to_hub" in words) == (True, False)
    own = [launch.rank_env[name] for name in ("WORLD_SIZE", "CROSS_SIZE", "CUDA_VISIBLE_DEVICES")]
    assert own == ["16", "2", "$own_gpu"]


def test_megatron_takes_its_own_flag_and_is_not_trusted():
    job = gpu_job(spec_of(f"{MEGATRON} --bf16"), 4, per_node=4)
    launch = rehearsal_launch(job, LAYOUT, 2)
    assert {"--fake-process-group", "--mock-data"} <= {*launch.command}
    assert not {"--save", "--data-path"} & {*launch.command}
    found = read(job, "", 0, {"event": "peak", "alloc_mib": 900.5, "reserved_mib": 1000.0})
    assert (found.mem_alloc_mib, found.compute_s, found.is_trusted) == (900.5, None, False)


def test_what_cannot_be_rehearsed_has_a_reason():
    assert "fp16" in why_not(spec_of(f"{MEGATRON} --fp16"))
    assert "template" in why_not(load_spec(None, ["python", "train.py", "{mbs}"], 2, gbs=8))
    titan = spec_of("python -m torchtitan.train --module llama3 --config llama3_8b")
    assert (why_not(titan), rehearsing(titan).refuses(Layout(dp=4))) == (None, None)
    assert "shapes" in rehearsing(titan).refuses(LAYOUT)


def test_a_rank_that_hangs_is_ended_and_spoils_no_other(monkeypatch):
    step = '[trials] {"step_s": 1, "mem_alloc_mib": \'$PEAK\'}'

    def launch_of(job, layout, rank):
        script = "sleep 600" if layout.mbs == 2 else f"echo '{step}'; echo '{step}'"
        return Launch(("sh", "-c", script), {"PEAK": str(10 + rank)})

    monkeypatch.setattr("tuner.rehearsal.running.rehearsal_launch", launch_of)
    job, watch, devices = make_job(), ProcessWatch(), LocalGang(ranks=3)
    rehearse(job, [LAYOUT], devices)  # so that the server's start is outside the short timeout
    job = make_job(make_spec(trial={"startup_timeout": 2}))
    ran, hung = rehearse(job, [LAYOUT, Layout(dp=4, mbs=2, gbs=16)], devices)
    assert (ran.mem_alloc_mib, hung.outcome) == (12, "failed")
    assert "sleep" not in [process.name() for process in watch.alive()]
    devices.release()


@pytest.mark.parametrize(
    "layout",
    [
        Layout(dp=2, pp=2, gbs=8, zero=1),
        pytest.param(Layout(dp=4, gbs=16, mbs=2, zero=2), marks=pytest.mark.slow),
        pytest.param(Layout(dp=2, mp=2, gbs=8, zero=3), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_rehearsed_peak_is_that_of_real_ranks(layout, ranks):
    job = make_job(make_spec(model={"hidden": 32}, trial={"steps": 1, "max_steps": 1}))
    real = ranks.run(4, BuiltinTrainer().launch(job, layout, "search"))
    peaks = []
    for rank in fullest_ranks(job, layout):
        alone = ranks.run(1, rehearsal_launch(job, layout, rank))
        peaks.append(read(job, alone.logs[0], alone.statuses[0]).mem_alloc_mib)
    assert len(set(peaks)) >= layout.pp, "each stage is its own"
    assert max(peaks) == pytest.approx(trainer_lines(real.logs[0])[-1]["mem_alloc_mib"], rel=0.01)


@pytest.mark.slow
def test_plan_rehearses_the_likeliest_layouts_of_a_large_job(tmp_path):
    words = ("plan", "gpt-tiny", "--gpus", 64, "--gbs", 64, "--hardware", "cpu", "--json")
    watch, done = ProcessWatch(), tune(*words, "--rehearse", 2, cwd=tmp_path)
    rows = json.loads(done.stdout)["layouts"]
    assert [row["source"] for row in rows[:3]] == ["rehearsed", "rehearsed", "predicted"]
    assert f"{rows[0]['mem_alloc_mib']:.1f} MiB at the peak" in done.stderr
    assert not [*tmp_path.iterdir(), *watch.alive()]
