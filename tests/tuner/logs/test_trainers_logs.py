"""The logs that only `import` reads, each as its trainer prints it."""

import json
from datetime import timedelta

import pytest

from tuner.importers.logged_run import read_run
from tuner.logs.readings import Peak


def swift_time(seconds):
    days, hours, minutes = seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60
    return (
        f"{days}d " * (seconds >= 86400)
        + f"{hours}h " * (seconds >= 3600)
        + f"{minutes}m " * (seconds >= 60)
        + f"{seconds % 60}s"
    )


@pytest.mark.parametrize("start_s", [20, 3500, 86300])
@pytest.mark.parametrize("dump", [str, json.dumps])
@pytest.mark.parametrize(
    ("key", "framework"), [("global_step/max_steps", "hf-trainer"), ("iteration", "megatron-swift")]
)
def test_ms_swift_resumed_at_step_700(start_s, dump, key, framework):
    records = [
        {
            "loss": -0.01,
            key: f"{700 + 5 * n}/900",
            "elapsed_time": swift_time(start_s + 35 * n),
            "remaining_time": "2h 0m 1s",
            "memory(GiB)": 40 + n,
            "train_speed(iter/s)": (700 + 5 * n) / (start_s + 35 * n),
        }
        for n in range(8)
    ]
    run = read_run(map(dump, records))
    assert (run.framework, run.step_s, run.peak) == (framework, 7, Peak(None, 47 * 1024))


def test_a_record_that_lost_its_braces_in_pasting():
    line = "'loss': 1, 'global_step/max_steps': '5/90', 'elapsed_time': '1m 30s', 'remaining_ti"
    assert read_run([line]).step_s == 18


def test_llama_factorys_trainer_log():
    def record(step, seconds, **figures):
        elapsed = str(timedelta(seconds=seconds))
        return json.dumps({"current_steps": step, **figures, "elapsed_time": elapsed})

    lines = [record(10 * n, 86200 + 64 * n, loss=2.5, vram_reserved=9.5) for n in range(1, 7)]
    run = read_run([*lines, record(60, 90000, loss=None, eval_loss=2.4)])
    assert (run.framework, run.step_s, run.peak.reserved_mib) == ("hf-trainer", 6.4, 9728)
    assert read_run(record(5 * n, 60 * n) for n in range(1, 7)).step_s is None  # a prediction


def test_axolotl_has_its_peaks_in_its_records():
    record = "{'loss': '2.3', 'memory/max_allocated (GiB)': '2.5', "
    record += "'memory/device_reserved (GiB)': '4', 'epoch': '0.1'}"
    run = read_run(f" 1%|  | {n}/500 [0{n}:10<50:00, 61.00s/it]{record}" for n in range(1, 6))
    assert (run.step_s, run.peak) == (60, Peak(2560, 4096))


RUNTIMES = [f"{{'loss': 2.1, 'train_runtime': {5 + 20 * n}.1234}}" for n in range(1, 6)]
SUMMARY = "{'train_runtime': 105.2, 'train_steps_per_second': 0.475, 'train_loss': 2.1}"


def test_trainers_runtime_needs_the_steps_between_two_records():
    bars = [f" 5%|  | {n}0/900 [0{n // 3}:{n % 3 * 2}5<30:00, 2.10s/it]" for n in range(1, 6)]
    with_bars = [line for pair in zip(bars, RUNTIMES, strict=True) for line in pair]
    assert read_run(with_bars).step_s == pytest.approx(2)
    assert read_run([*bars, *RUNTIMES]).step_s == 2  # standard output was buffered
    assert read_run(["logging_steps=10,", *RUNTIMES]).step_s == pytest.approx(2)
    assert read_run([*RUNTIMES, SUMMARY]).step_s == 1 / 0.475
    assert read_run(RUNTIMES[-1:]).step_s is None


def test_the_closing_summary_is_the_last_resort():
    assert read_run(["***** train metrics *****", "  train_steps_per_second =  0.25"]).step_s == 4
    assert read_run(["Continuing training from global step 40", SUMMARY]).step_s is None


def test_trainer_state():
    def step_s(*history):
        text = json.dumps({"log_history": history, "train_batch_size": 2}, indent=2, sort_keys=True)
        run = read_run(text.splitlines())
        assert "gbs" not in run.facts
        return run.step_s

    logged = [{"loss": 2.0, "step": 10 * n} for n in range(1, 5)]
    summary = {"step": 40, "train_runtime": 9000.0, "train_steps_per_second": 0.004}
    assert step_s(*(each | {"train_runtime": 9.5 + 3 * each["step"]} for each in logged)) == 3
    assert step_s(*logged, summary | {"train_loss": 2.0}) == 225
    assert step_s(*logged, summary | {"train_loss": 0.5}) is None  # resumed at step 30
    assert step_s(*logged, summary | {"train_loss": 2.0, "train_steps_per_second": 0.001}) is None
    evaluation = {"eval_loss": 2.0, "eval_runtime": 1000.0, "step": 40}
    assert step_s(*logged, evaluation, summary | {"train_loss": 2.0}) == 200
    assert step_s(*logged) is None


def test_nemos_bar_shows_the_last_steps_time_before_its_own():
    bar = "Epoch 0: :  4%|▏  | {}/50 [06:19<07:13, global_step=1.000, train_step_timing in s={}]"
    run = read_run(bar.format(*each) for each in [(1, 60), (2, 60), (2, 5.5), (3, 5.5), (3, 5.25)])
    assert (run.framework, run.steps_s, run.step_s) == ("nemo", [60, 5.5, 5.25], 5.25)


@pytest.mark.parametrize(
    "line",
    [
        "iter {n}: loss 3.1000, time {ms}ms, mfu 30.00%",
        "step {n:5} | loss: 3.1 | lr 1e-4 | norm: 0.3 | dt: {ms}ms | tok/sec: 9000",
        "step {n:05}/21400 (0.01%) | loss: 3.1 | lrm: 1.00 | dt: {ms}ms | tok/sec: 9,000",
    ],
)
def test_nanogpt(line):
    lines = [line.format(n=n, ms=ms) for n, ms in enumerate([9000.5, 700.5, 250.0, 250.0])]
    run = read_run(["step 0: train loss 10.9, val loss 10.9", *lines])
    assert (run.framework, run.step_s) == ("nanogpt", 0.25)


@pytest.mark.parametrize(
    ("framework", "line"),
    [
        ("verl", "step:{n} - timing_s/gen:0.100 - timing_s/step:{s:.3f} - timing_s/ref:0.050"),
        ("timm", "Train: 0 [{n:4}/900 (  0%)]  Loss: 6.9 (6.9)  Time: {s:.3f}s,  9/s  (3.0s, 1/s)"),
        ("olmo-core", "  throughput/device/BPS={rate}\n  throughput/device/BPS (actual avg)=0.5"),
    ],
)
def test_a_steps_own_time_is_read_and_not_its_parts_or_the_mean(framework, line):
    steps = (line.format(n=n, s=s, rate=1 / s) for n, s in enumerate([8, 0.5, 0.25, 0.25], 1))
    run = read_run("\n".join(steps).splitlines())
    assert (run.framework, run.steps_s, run.step_s) == (framework, [8, 0.5, 0.25, 0.25], 0.25)


@pytest.mark.parametrize("every", [1, 3, 10])
@pytest.mark.parametrize(
    ("line", "mark", "first"),
    [
        ("Epoch 1 | iter {} step {} | loss train: 1.1, val: n/a | iter time: {} ms", " (step)", 1),
        ("iter {} | step {}: loss 1.1, iter time: {} ms", " (optimizer.step)", 1),
        ("iter {} step {}: loss 1.1, iter time: {}ms", " (optimizer.step)", 0),
    ],
)
def test_litgpt_adds_up_the_four_iterations_of_a_step(every, line, mark, first):
    lines = [
        line.format(done - 1 + first, done // 4, 100 if done % 4 else 300) + mark * (done % 4 == 0)
        for done in range(every, 200, every)
    ]
    run = read_run(lines)
    assert (run.framework, run.step_s) == ("litgpt", pytest.approx(0.6))


def test_litgpt_with_no_line_that_ran_the_optimizer():
    line = "Epoch 1 | iter {} step {} | loss train: 1.1, val: n/a | iter time: 100.00 ms"
    assert read_run([line.format(4001, 500)]).step_s == 0.8
    assert read_run([line.format(100, 3)]).step_s is None  # 26 to 33 iterations a step


def test_megatrons_relatives():
    line = " iteration {}/ 9 | elapsed time per iteration (ms): 2004.0 | lm loss: 2.1E+00 |"
    iterations = [line.format(n) for n in range(1, 5)]
    first_rank = [
        "[Rank 0] (after 1 iterations) memory (GB) | mem-allocated-gigabytes: 1.0 | "
        "mem-max-allocated-gigabytes: 2.097152 | mem-max-reserved-gigabytes: 4.194304 |",
        *["Step Time : 2.00s GPU utilization: 400.0MODEL_TFLOP/s/GPU"] * 4,
    ]
    for lines, step_s in ((first_rank, 2), ([*first_rank, *iterations], 2.004)):
        run = read_run(lines)
        assert (run.framework, run.step_s) == ("megatron-bridge", step_s)
        assert (run.peak.alloc_mib, run.peak.reserved_mib) == pytest.approx((2000, 4000))
    assert read_run(["[INFO:swift] Start", *iterations]).framework == "megatron-swift"
