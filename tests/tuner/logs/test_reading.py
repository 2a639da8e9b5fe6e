import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.program import tune
from tests.support.ranks import ROOT
from tuner.importers import logged_run
from tuner.importers.logged_run import read_run
from tuner.logs.formats.known import AnyLog
from tuner.logs.lines import Lines, lines_of
from tuner.logs.readings import Step
from tuner.spec.document import read_text

PUBLISHED = ROOT.parent / "shared/logs"
# For each format, the line for step n, in a run whose steps take 2 s after a first of 10.
LINES = {
    "trials": lambda n: f'[tune] {{"step_s": {took(n)}, "gbs": 8}}',
    "megatron-lm": lambda n: (
        f" iteration {n}/ 99 | elapsed time per iteration (ms): {took(n) * 1000} | "
        "global batch size: 8 | number of skipped iterations: 0 |"
    ),
    "nanotron": lambda n: (
        f"[INFO|DP=0]: iteration: {n} / 99 | elapsed_time_per_iteration_ms: {took(n)}K | "
        f"tokens_per_sec: {8 / took(n)}K | global_batch_size: 8 | lm_loss: 2"
    ),
    "libai": lambda n: (
        f"iteration: {n + 1}/99  consumed_samples: {8 * (n + 2)}  total_loss: 9  "
        f"time: {total(n) / n:.4f} s/iter  data_time: 0.0019 s/iter"
    ),
    "oneflow": lambda n: (
        f"step={n},micro_batches={n},samples={8 * n},throughput=4.0,latency={took(n)},loss=9.1,"
    ),
    "hf-trainer": lambda n: (
        "Total train batch size (w. parallel, distributed & accumulation) = 8 "
        f"{{'loss': '2.5', 'grad_norm': '1', 'train_runtime': '{total(n):.2f}'}}"
    ),
    "deepspeed": lambda n: f"'train_batch_size=8 0/{n + 2}, SamplesPerSec={8 * n / total(n)}",
    "nemo": lambda n: (
        f"Training epoch 0, iteration {n - 1}/99 | lr: 3e-05 | global_batch_size: 8 | "
        f"train_step_timing in s: {took(n)} | val_loss: 4.1"
    ),
    "torchtitan": lambda n: (
        "[titan] 2026-01-01 10:00:00,000 - Training starts at step 1; Trainer is initialized with "
        "global batch size 8, sequence length 4\n"
        * (n == 1)
        + f"[titan] 2026-01-01 10:00:{total(n)},000 - \x1b[31mstep: {n:2}  \x1b[32mloss: 3.2  "
        "grad_norm: 0.8  memory:  9.46GiB(64.99%)  tps: 7,282"
    ),
}


def took(n):
    return 10 if n == 1 else 2


def total(n):
    return 8 + 2 * n


def run_of(text, chunk=2**16):
    lines, data = Lines(), text.encode()
    cut = [line for at in range(0, len(data), chunk) for line in lines.feed(data[at : at + chunk])]
    return read_run([*cut, *lines.finish()])


@pytest.mark.parametrize("name", LINES)
@given(
    st.sampled_from(["", "[default7]:", "12: ", "[1,12]<stdout>:", "\x1b[36m(w pid=1)\x1b[0m "]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 300),
)
def test_each_format_through_any_prefix_line_end_and_chunking(name, prefix, end, chunk):
    run = run_of(end.join(prefix + LINES[name](n) for n in range(1, 7)), chunk)
    assert (run.framework, run.facts["gbs"], run.failure) == (name, 8, None)
    assert run.steps_s == pytest.approx([10, 2, 2, 2, 2, 2], rel=1e-3)
    assert run.step_s == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("name", ["trials", "megatron-lm", "nanotron", "hf-trainer", "torchtitan"])
def test_glued_lines(name):
    assert run_of("".join(LINES[name](n) for n in range(1, 5))).steps_s == [10, 2, 2, 2]


@pytest.mark.parametrize("name", LINES)
def test_every_line_that_matters_has_a_cue(name, monkeypatch):
    text = "\n".join(LINES[name](n) for n in range(1, 7))
    whole = run_of(text)
    monkeypatch.setattr(logged_run, "_BLOCK_LINES", 1)
    assert run_of(text) == whole


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_byte_order_mark_gives_the_encoding(encoding, tmp_path):
    text = "50%|█▌ |\nlast"
    (tmp_path / "f").write_text("\ufeff" * (encoding == "utf-16-be") + text, encoding=encoding)
    assert list(lines_of(tmp_path / "f")) == text.split("\n")
    assert read_text(tmp_path / "f", 1, "table") == text


def test_a_log_may_hold_any_bytes(tmp_path):
    (tmp_path / "f").write_bytes(b"\0\0\0\0caf\xe9\r\n\x1b[?25l\x1b[1;32mgo\x1b[0m\xc2\xa0on\n7")
    assert list(lines_of(tmp_path / "f")) == ["caf\ufffd", "go on", "7"]


def test_a_live_log_waits_for_a_trainers_own_line():
    chatter = [
        "iter 5: loss 2.1, time 70.00ms",
        "Step Time : 0.07s GPU utilization: 3.0MODEL_TFLOP/s/GPU",
        *(f"Epoch 0:  1%|  | {n}/900 [0{n}:00<20:00, 60.00s/it, loss=2.1]" for n in range(1, 6)),
    ]
    reader = AnyLog()
    readings = [each for line in [*chatter, LINES["trials"](2)] for each in reader.read(line)]
    assert [each.step_s for each in readings if isinstance(each, Step)] == [2]


def test_skipped_steps_are_read_and_left_out_of_the_median():
    skipped = [
        LINES["megatron-lm"](n).replace("2000", "5").replace(": 0 |", ": 1 |") for n in range(9)
    ]
    run = run_of("\n".join([*skipped, LINES["megatron-lm"](9)]))
    assert (len(run.steps_s), run.step_s) == (10, 2)


@given(st.sampled_from(sorted(LINES)), st.integers(0, 150), st.integers(0, 9), st.text("09.e-n/ |"))
def test_a_damaged_line_raises_nothing(name, at, length, noise):
    line = LINES[name](3)
    damaged = line[:at] + noise + line[at + length :]
    assert all(0 < step_s < 1e200 for step_s in run_of(f"{damaged}\n{line}\n{damaged}").steps_s)


def test_the_published_logs_read_as_their_index_says(tmp_path):
    if not PUBLISHED.exists():
        pytest.skip("the published logs are not beside this checkout")
    index = json.loads((PUBLISHED / "index.json").read_text())
    paths = [PUBLISHED / entry["file"] for entry in index]
    (tmp_path / "packed.gz").write_bytes(gzip.compress(paths[0].read_bytes()))
    lines = tune("import", tmp_path / "packed.gz", *paths[1:], "--json").stdout.splitlines()
    for entry, row in zip(index, map(json.loads, lines), strict=True):
        assert row["steps_s"] == pytest.approx(entry["step_seconds"], rel=1e-4)
        assert (row["status"], row.get("gbs")) == ("ok", entry["gbs"])
        reserved_mib = entry.get("peak_reserved_mib") or entry.get("peak_device_mib")
        assert row.get("mem_reserved_mib") == pytest.approx(reserved_mib)


def test_a_trials_short_steps_give_the_whole_one():
    start = {"event": "start", "layout": {"gbs": 32, "dp": 2, "mbs": 1}}
    steps = [{"step_s": 1 + count, "micro_batches": count} for count in (1, 4) * 3]
    lines = [f"[trials] {json.dumps(record)}" for record in (start, *steps)]
    assert (read_run(lines).step_s, read_run(lines).is_extrapolated) == (17, True)
    assert read_run(lines[:3]).step_s is None
