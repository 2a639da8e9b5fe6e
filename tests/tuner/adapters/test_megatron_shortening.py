"""Short trials of Megatron. Its arithmetic here is that of Megatron-LM d98e8a64dd."""

import json
from itertools import count

import pytest

from tests.support.commands import Reading, flags_in, write
from tuner.adapters.megatron.batch import GLOBAL, SCHEDULE
from tuner.adapters.registry import trainer_of
from tuner.dispatch.trial.observer import Observer
from tuner.dispatch.trial.stopwatch import Stopwatch
from tuner.logs.formats.megatron import MegatronLog
from tuner.records import Outcome

pytestmark = pytest.mark.usefixtures("own_folder")
SEQ = 2048
SHAPE = f"""pretrain_gpt.py --num-layers 8 --hidden-size 1024 --num-attention-heads 8 --bf16
    --seq-length {SEQ} --vocab-size 50256 --micro-batch-size 1 --global-batch-size 2048"""
GPT = f"torchrun --nproc-per-node 8 {SHAPE} --data-path d --eval-interval 500"
BY_ITERATIONS = f"{GPT} --train-iters 10000 --eval-iters 10 --lr-warmup-iters 100"
BY_SAMPLES = f"{GPT} --train-samples 20000000"
NO_SCHEDULES = {"megatron/training/arguments.py": "--global-batch-size"}


def batches(flags):
    """Each step's global batch."""
    stages = [
        x.split(":") for x in (flags.value(SCHEDULE) or f"0:{flags.value(GLOBAL)}").split(",")
    ]
    consumed = 0
    while True:
        yield (batch := [int(size) for at, size in stages if int(at) // SEQ <= consumed][-1])
        consumed += batch


def cache_key(flags, layout):
    """The samples that Megatron builds its training, validation and test indexes for."""
    gbs, samples = flags.count(GLOBAL) or layout.dp * layout.mbs, flags.count("train-samples")
    iterations = flags.count("train-iters") or samples // gbs
    if samples and flags.has(SCHEDULE):
        consumed, steps = 0, batches(flags)
        iterations = next(n for n in count(1) if (consumed := consumed + next(steps)) >= samples)
    each = (flags.count("eval-iters") or 100) * gbs
    evaluations = iterations // flags.count("eval-interval") + 1
    return samples or iterations * gbs, evaluations * each, each


def trial(job, step_s, layout=None, logged=None):
    """Megatron's lines through the reader. `step_s` takes a step's number and micro-batches."""
    layout = layout or job.layouts(dp=8, mbs=2)[0]
    launch = trainer_of(job.spec).launch(job.job, layout, "search")
    watch = Stopwatch(layout, job.job, counts=launch.micro_batches)
    observer, reader = Observer(watch, lambda _: None), MegatronLog()
    for number, gbs in enumerate(batches(flags_in(launch)), 1):
        ms = 1000 * step_s(number, gbs // (layout.dp * layout.mbs))
        line = f" iteration {number}/ 9 | elapsed time per iteration (ms): {ms:.1f} | "
        for reading in reader.read(f"{line}global batch size: {logged or gbs} | lm loss: 7.0 |"):
            observer.take(0, reading)
        if watch.has_enough or observer.failure:
            break
    return observer.failure or watch


@pytest.mark.parametrize("files", [{}, NO_SCHEDULES], ids=["a schedule", "one count"])
@pytest.mark.parametrize("command", [BY_ITERATIONS, BY_SAMPLES], ids=["iterations", "samples"])
def test_short_steps_keep_megatrons_rules_and_the_key_of_its_data_cache(command, files):
    write(files)
    job, shortened = Reading.of(command), 0
    for x in job.layouts()[::23]:
        short, whole = (trainer_of(job.spec).launch(job.job, x, p) for p in ("search", "confirm"))
        flags, counts = flags_in(short), short.micro_batches or (x.micro_batches,)
        ran = [gbs / (x.dp * x.mbs) for gbs, _ in zip(batches(flags), counts, strict=False)]
        assert ran == list(counts) == sorted(counts), "Megatron refuses a count that falls"
        assert all(n % x.pp == 0 for n in short.micro_batches[: max(1, len(counts) - 1)])
        assert flags.has(SCHEDULE) != flags.has(GLOBAL)
        assert cache_key(flags, x) == cache_key(flags_in(whole), x)
        assert flags.count("exit-interval") < flags.count("eval-interval")
        assert not whole.micro_batches
        assert not (files and flags.has(SCHEDULE))
        shortened += counts[0] < x.micro_batches
    assert shortened > 5


def test_the_export_has_none_of_it():
    flags = Reading.of(BY_ITERATIONS).flags("export", dp=8, mbs=2)
    names = (GLOBAL, SCHEDULE, "train-iters", "eval-iters", "eval-interval", "lr-warmup-iters")
    assert [flags.count(name) for name in names] == [2048, None, 10000, 10, 500, 100]


@pytest.mark.parametrize("flag", ["--cuda-graph-impl local", "--phase-transition-iterations 5"])
def test_what_depends_on_the_count_gets_no_schedule(flag):
    assert not Reading.of(f"{BY_ITERATIONS} {flag}").flags("search").has(SCHEDULE)


def test_two_counts_give_the_whole_step_for_less_than_one_costs():
    watch = trial(Reading.of(BY_ITERATIONS), lambda _, n: 2 + n)
    assert (watch.measurement.source, watch.measurement.step_s) == ("extrapolated", 130)
    assert sum(step.step_s for step in watch.records) < 130


def test_a_launch_ends_before_its_schedule_turns_to_whole_steps():
    watch = trial(Reading.of(BY_ITERATIONS), lambda number, n: (2 + n) / 1000)
    assert (len(watch.records), watch.measurement.source) == (10, "extrapolated")


def test_one_count_is_scaled_by_the_cost_models_and_its_error_says_so():
    write(NO_SCHEDULES)
    found = trial(Reading.of(BY_ITERATIONS), lambda _, n: 0.2 + n).measurement
    assert found.source == "extrapolated"
    assert found.step_s == pytest.approx(128.2, rel=0.03)
    assert found.error > 0.005, "its steps are all equal"


@pytest.mark.parametrize("logged", [2048, 24])
def test_a_trainer_that_ignores_the_schedule_is_not_misread(logged):
    failure = trial(Reading.of(BY_ITERATIONS), lambda _, n: 130, logged=logged)
    assert failure.outcome is Outcome.INVALID_CONFIG


def test_megatron_deepspeeds_json_has_the_short_count_too():
    write({"megatron/arguments.py": "--deepspeed", "ds.json": '{"train_batch_size": 2048}'})
    job = Reading.of(f"{BY_ITERATIONS} --deepspeed --deepspeed_config ds.json")
    launch = job.launch("search", dp=8, mbs=2)
    (config,) = map(json.loads, launch.files.values())
    assert config["gradient_accumulation_steps"] == 32 == flags_in(launch).count(GLOBAL) / 16


@pytest.mark.parametrize(("command", "samples"), [(BY_ITERATIONS, 20480000), (BY_SAMPLES, 2e7)])
def test_the_length_of_the_run_is_read_from_the_command(command, samples):
    assert Reading.of(command).spec.run_samples == samples
