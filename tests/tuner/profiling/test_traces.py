"""What `tune profile` reads from torch profiler traces."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tuner
from tests.support.program import tune
from tests.support.ranks import ROOT
from tuner.errors import InputError
from tuner.probe.profile.spans import Spans
from tuner.probe.profile.trace import Trace
from tuner.profiling import traces

REAL = ROOT.parent / "shared/traces"
SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=8)


@given(SPANS, SPANS)
def test_spans_are_sets_of_moments(one, other):
    def moments(spans):
        return {n for n in range(31) if n + 0.5 in spans}

    a, b = ({n for start, end in each for n in range(start, end)} for each in (one, other))
    x, y = Spans(one), Spans(other)
    assert [moments(each) for each in (x, x | y, x & y, x - y)] == [a, a | b, a & b, a - b]
    assert (x - y).length == len(a - b)


def event(category, name, start_ms, end_ms, **args):
    span = {"ts": 1000 * start_ms, "dur": 1000 * (end_ms - start_ms)}
    return {"ph": "X", "cat": category, "name": name, "args": args, **span}


def kernel(name, start_ms, end_ms, **args):
    return event("kernel", name, start_ms, end_ms, **args)


def trace_of(*events, rank=0):
    about = {"deviceProperties": [{"computeMajor": 9}], "distributedInfo": {"rank": rank}}
    step = event("user_annotation", "ProfilerStep#1", 0, 100)
    return json.dumps({**about, "traceEvents": [step, *events]})


def profile_of(folder, *ranks):
    for rank, events in enumerate(ranks):
        (folder / f"{rank}.json").write_text(trace_of(*events, rank=rank))
    return tuner.profile(folder)


LOADER = event("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter", 0, 50)
BUSY = kernel("nvjet_bf16", 40, 100)
PLANTED = {  # in the first 40 ms of a step of 100
    "data_loading": [LOADER],
    "communication": [kernel("ncclDevKernel_AllGather", 0, 70)],
    "host_work": [],
    "small_kernels": [kernel("add", n / 10, n / 10 + 1e-9) for n in range(400)],
    "precision": [kernel("sm90_xmma_gemm_f32f32_tf32f32", 0, 40)],
    "unaligned_shapes": [kernel("cutlass_75_tensorop_bf16_s1688gemm_bf16_tn_align1", 0, 40)],
    "slow_kernel": [kernel("cudnn::nchwToNhwcKernel", 0, 40)],
    "offload": [event("gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 0, 40)],
    "pipeline_bubble": [
        event("user_annotation", "nccl:recv", 0, 1),
        event("cuda_runtime", "cudaLaunchKernel", 0.5, 0.6, correlation=7),
        kernel("ncclDevKernel_SendRecv", 0, 40, correlation=7),
    ],
}


@pytest.mark.parametrize("cause", PLANTED)
def test_a_cause_is_the_only_finding_and_has_its_share(tmp_path, cause):
    found = profile_of(tmp_path, [BUSY, *PLANTED[cause]])
    assert {x.cause: x.share for x in found.findings} == {cause: pytest.approx(0.4, abs=1e-3)}
    assert found.findings[0].most_speedup == pytest.approx(1 / 0.6, abs=0.01)
    assert sum(found.shares.values()) == pytest.approx(1)


@pytest.mark.parametrize(("later", "named"), [("t.py:12", "t.py:9"), ("t.py:9", None)])
def test_host_work_names_its_line_unless_the_whole_step_is_in_it(later, named):
    lines = [(10_000, "t.py:9"), (20_000, "t.py:9"), (60_000, later)]
    assert Trace(trace_of(BUSY)).summary(lines=lines)["line"] == named


def test_waits_that_compute_hides_are_no_finding(tmp_path):
    found = profile_of(tmp_path, [kernel("nvjet", 0, 100), LOADER, kernel("ncclKernel", 0, 90)])
    assert (found.findings, found.shares["compute"]) == ([], 1)


def test_the_rank_that_the_others_wait_for_is_named(tmp_path):
    waiting = [kernel("nvjet", 0, 50), kernel("ncclKernel_AllReduce", 50, 100)]
    late = [kernel("nvjet", 0, 98), kernel("ncclKernel_AllReduce", 98, 100)]
    (found,) = profile_of(tmp_path, waiting, waiting, late, waiting).findings
    assert (found.cause, found.share) == ("straggler", pytest.approx(0.36))
    assert "rank 2" in found.evidence


@pytest.mark.skipif(not REAL.exists(), reason="needs the real traces")
@pytest.mark.parametrize(
    ("name", "compute", "communication", "data", "first"),
    [
        ("kineto/resnet50-workers-0", 0.549, 0, 0.339, "data_loading"),
        ("tracelens/resnet-8-ranks-recompute", 0.265, 0.661, 0, "communication"),
        ("param/dlrm-rank-0", 0.072, 0.383, 0.076, ...),
        ("hta/one-rank-compute-bound", 0.965, 0, 0, None),
        ("hta/sharded-16-ranks", 0.168, 0.151, 0, ...),
        ("h200/resnet-as-written", 0.184, 0, 0.72, "data_loading"),
        ("h200/gpt-bf16-empty_cache", 0.348, 0, 0, "small_kernels"),
        ("h200/gpt-bf16-mbs32-fused", 0.972, 0, 0, "unaligned_shapes"),
    ],
)
def test_real_traces(name, compute, communication, data, first):
    found = tuner.profile(REAL / f"{name}.json.gz")
    shares = [found.shares[part] for part in ("compute", "communication", "data")]
    assert shares == pytest.approx([compute, communication, data], abs=0.005)
    assert first in (..., next((each.cause for each in found.findings), None))


@pytest.mark.skipif(not REAL.exists(), reason="needs the real traces")
def test_recomputation_has_the_share_that_the_traces_source_states():
    found = tuner.profile(REAL / "tracelens/resnet-8-ranks-recompute.json.gz")
    (share,) = (each.share for each in found.findings if each.cause == "recomputation")
    assert share == pytest.approx(4.12 / 56.5, abs=0.03)


WHOLE = trace_of(BUSY, LOADER)


@pytest.mark.parametrize(
    "saved",
    [gzip.compress(WHOLE.encode()), WHOLE.encode("utf-8-sig"), WHOLE.encode("utf-16")],
    ids=["gzip", "a byte order mark", "UTF-16"],
)
def test_the_command_reads_a_trace_however_it_was_saved(tmp_path, saved):
    (tmp_path / "t.json").write_bytes(saved)
    found = json.loads(tune("profile", tmp_path / "t.json", "--json").stdout)
    assert found["shares"] == pytest.approx(
        {"compute": 0.6, "communication": 0, "copies": 0, "data": 0.4, "idle": 0}
    )


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (WHOLE[:-40].encode(), "cut short"),
        (gzip.compress(WHOLE.encode())[:-20], "cut short"),
        (b"", "no trace"),
        (b"[1, 2]", "no operators and no kernels"),
        (trace_of(event("cuda_runtime", "cudaLaunchKernel", 0, 1)).encode(), "has no kernels"),
        (trace_of(kernel("add", 0, float("nan"))).encode(), "no numbers"),
        (gzip.compress(b" " * (2**20 + 1)), "over 1 MiB"),
    ],
    ids=["cut", "cut gzip", "empty", "other JSON", "no kernels", "NaN", "large"],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, monkeypatch, saved, said):
    monkeypatch.setattr(traces, "MOST_MIB", 1)
    (tmp_path / "t.json").write_bytes(saved)
    with pytest.raises(InputError, match=said):
        tuner.profile(tmp_path / "t.json")
