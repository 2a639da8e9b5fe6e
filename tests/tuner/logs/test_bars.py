"""Step times from progress bars, which tqdm itself draws here."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tqdm import tqdm

from tuner.importers.logged_run import read_run
from tuner.logs.formats import bars

LOSS = "{'loss': 1.5, 'grad_norm': 0.4, 'learning_rate': 1e-05, 'epoch': 0.1}"


def frame(count, total, elapsed_s, title="", shown_s=None, **more):
    rate = shown_s and 1 / shown_s
    return tqdm.format_meter(count, total, elapsed_s, prefix=title, rate=rate, **more)


def frames(counts, total, step_s, title="", first_s=0, **more):
    """A bar whose first step takes `first_s` longer, and whose rate is the mean since its start."""
    return [
        frame(count, total, first_s + (n + 1) * step_s, title, **more)
        for n, count in enumerate(counts)
    ]


def step_s(lines):
    return read_run(lines).step_s


@settings(max_examples=40, derandomize=True)
@given(
    st.floats(0.02, 300),
    st.floats(0, 500),
    st.integers(0, 5000),
    st.sampled_from(["", "Train", "Epoch 3", "1|20|Loss: 1.25", "Steps"]),
    st.sampled_from(["", "[rank0]:", "3: ", "gpu-07: ", "(RayTrainWorker pid=12) "]),
)
def test_a_bar_gives_its_pace_whatever_its_warm_up_and_wherever_it_resumed(
    pace_s, warm_up_s, resumed_at, title, prefix
):
    stride = max(1, round(1 / pace_s))
    counts = range(resumed_at + stride, resumed_at + 120 * stride, stride)
    lines = [frame(0, 20000, 0, title), *frames(counts, 20000, pace_s * stride, title, warm_up_s)]
    if title or pace_s * len(counts) * stride > 0.02 * counts[-1]:
        assert step_s(prefix + line for line in lines) == pytest.approx(pace_s, rel=0.021)


@pytest.mark.parametrize(
    "style",
    [{"ncols": 0}, {"ascii": True}, {"unit": "batch"}, {"postfix": "v_num=0"}, {"ncols": 150}],
)
def test_the_styles_of_a_bar(style):
    assert step_s(frames(range(1, 40), 90, 3, "Epoch 0", 20, **style)) == 3


def test_bars_with_no_total_and_lightnings_rich_bar():
    assert step_s(frames(range(1, 40), None, 3, "Epoch 0", 20)) == 3
    assert step_s(f"Epoch 1: |    | {n}0/? [0{n}:00<00:00, 0.17it/s]" for n in range(1, 5)) == 6
    rich = "Epoch 0/9 ━━━╸━━━━━━ {0}0/500 0:0{0}:00 • 0:40:00 0.17it/s v_num: 0.000"
    assert step_s(rich.format(n) for n in range(1, 5)) == 6


def test_the_smoothed_rate_is_not_believed_against_the_clock():
    assert step_s(frames(range(50, 58), 900, 4, first_s=300, shown_s=5.5)) == 4


def test_a_steady_rate_gives_the_fraction_of_a_second_that_the_clock_lacks():
    assert step_s(frames(range(50, 53), 900, 1.3, first_s=70, shown_s=1.3)) == 1.3


def test_pauses_and_new_epochs_are_left_out():
    def epoch(number):
        times = (2 * count + 45 * (count // 10) for count in range(1, 31))
        return [frame(count, 30, at_s, f"Epoch {number}") for count, at_s in enumerate(times, 1)]

    assert step_s([*epoch(0), *epoch(1)]) == 2


def test_ranks_that_each_draw_a_bar_and_drift_apart():
    drawn = sorted((3 * count + lag_s, count) for count in range(40, 60) for lag_s in (0, 2, 4, 5))
    assert step_s(frame(count, 900, at_s, "Epoch 1") for at_s, count in drawn) == 3


def test_one_frame_gives_the_mean_unless_the_run_was_resumed():
    assert step_s([frame(200, 900, 1000, shown_s=4.8)]) == 5
    assert step_s([frame(200, 900, 100, shown_s=4.8)]) is None
    assert step_s(["Continuing training from global step 199", frame(200, 900, 30)]) is None


@pytest.mark.parametrize(
    ("title", "unit"),
    [
        ("Loading checkpoint shards", "it"),
        ("Fetching 90 files", "it"),
        ("Tokenizing train dataset", " examples"),
        ("Train dataset reference log probs", "it"),
        ("Map (num_proc=8)", " examples"),
        ("model.safetensors", "B"),
        ("", "ba"),
        ("Validation DataLoader 0", "it"),
        ("Sanity Checking", "it"),
        ("evaluating Epoch", "it"),
        ("Val", "it"),
        ("Capturing CUDA graphs", "it"),
        ("Epoch", "it"),
    ],
)
def test_other_work_is_never_taken_for_training(title, unit):
    other = frames(range(1, 60), 90, 7, title, unit=unit)
    assert step_s(other) is None
    assert step_s([*other, *frames(range(1, 30), 500, 2), *other]) == 2


def test_trainers_evaluation_has_no_title_either():
    evaluation = frames(range(1, 40), 40, 3)
    record = "{'eval_loss': 1.2, 'eval_runtime': 120.2, 'eval_steps_per_second': 0.333}"
    training = frames(range(1, 30), 500, 2)
    assert step_s([*evaluation, record]) is None
    assert step_s(["***** Running Evaluation *****", *evaluation]) is None
    assert step_s([*evaluation, record, *training]) == 2
    assert step_s([*frames(range(100, 130), 500, 2, first_s=200), *evaluation]) == 2
    assert step_s(["  Total optimization steps = 500", *training, *evaluation]) == 2


def test_a_bar_with_no_title_that_ended_before_training_prepared_for_it():
    preparing = frames(range(1, 61), 60, 7)
    assert step_s(preparing) == 7
    assert step_s([*preparing, *frames(range(1, 30), 500, 2)]) == 2
    assert step_s([*preparing, frame(0, 500, 0)]) is None
    assert step_s([*preparing, "Traceback (most recent call last):"]) is None
    assert step_s([*preparing, " > using world size: 8, data-parallel size: 8"]) is None
    assert step_s([frame(2, 2, 0.004)]) is None


def test_a_bar_alone_names_no_trainer():
    training = frames(range(1, 30), 500, 2)
    assert read_run(training).framework is None
    assert read_run([*training, LOSS]).framework == "hf-trainer"


def test_skipping_frames_in_a_long_log_changes_no_time(monkeypatch):
    monkeypatch.setattr(bars, "_MANY_LINES", 5)
    training = frames(range(1, 300), 10**6, 2.5)
    assert step_s(training) == 2.5
    records = (f"{{'loss': 1.5, 'train_runtime': {2.5 * n:.4f}}}" for n in range(1, 300))
    lines = [line for pair in zip(training, records, strict=True) for line in pair]
    assert read_run(lines).steps_s == [2.5] * 299


@settings(max_examples=60, derandomize=True)
@given(st.integers(0, 50), st.integers(0, 6), st.text("019:/<[]|%?. ", max_size=6))
def test_a_damaged_frame_raises_nothing(at, length, noise):
    lines = frames(range(1, 4), 9, 30, "Train")
    lines[1] = lines[1][:at] + noise + lines[1][at + length :]
    assert all(each > 0 for each in read_run(lines).steps_s)
