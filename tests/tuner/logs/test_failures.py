import json

import pytest

from tests.support.program import tune
from tests.support.ranks import ROOT
from tuner.importers.logged_run import read_run
from tuner.logs.failures import Classifier

PEER = "[rank0]: RuntimeError: [pair.cc:534] Connection closed by peer [127.0.0.1]:4000"
LAUNCHER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
SURE = {
    "oom_device": [
        "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate",
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "n1:3:4 [0] NCCL WARN Cuda failure 2 'out of memory'",
    ],
    "oom_host": [
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried",
        "MemoryError",
        "OSError: [Errno 12] Cannot allocate memory",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
        "Memory cgroup out of memory: Killed process 4242 (python)",
    ],
    "infra": [
        "n1:3:4 [0] NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
        "libibverbs: RLIMIT_MEMLOCK is 65536 bytes. This will severely limit memory registrations",
        "DistNetworkError: failed to listen, name: EADDRINUSE",
        "OSError: [Errno 28] No space left on device",
        "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.",
        "n1:3:4 [0] NCCL WARN NET/IB : Got completion from peer 10.0.0.2 with error 12",
        "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
    ],
    "hang_timeout": [
        "RuntimeError: [unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation",
        "[E ProcessGroupNCCL.cpp:1] ProcessGroupNCCL's watchdog got stuck for 600 seconds",
    ],
    "numeric": [
        "FloatingPointError: step 3 is not finite",
        "Exception: Current loss scale already at minimum - cannot decrease scale anymore.",
    ],
    "invalid_config": [
        "python -m trials: error: invalid layout: zero 3 needs pp 1",
        "AssertionError: 40 is not divisible by 16",
        "AssertionError: ZeRO-2 and ZeRO-3 are incompatible with pipeline parallelism",
    ],
    "user_error": [
        "RuntimeError: The NVIDIA driver on your system is too old (found version 12040).",
        "ModuleNotFoundError: No module named 'deepspeed'",
        "python: can't open file '/x/train.py': [Errno 2] No such file or directory",
        "ValueError: Some specified arguments are not used by the HfArgumentParser: ['--x']",
    ],
    "unknown": [
        "[rank1]: IndexError: list index out of range",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
    ],
}


def classify(*lines):
    classifier = Classifier()
    for rank, line in enumerate(lines):
        classifier.feed(rank, line)
    return classifier.root_cause


@pytest.mark.parametrize(("outcome", "line"), [(k, line) for k in SURE for line in SURE[k]])
def test_the_root_cause_beats_the_peers_complaints(outcome, line):
    found = classify(PEER, line, PEER, LAUNCHER)
    assert (found.pattern.outcome, found.rank, found.line) == (outcome, 1, line)
    assert not found.pattern.is_suspected


@pytest.mark.parametrize(
    "line",
    [
        "failed (exitcode: -9) local_rank: 0 (pid: 438) of binary: python",
        "[launch.py:321:sigkill_handler] ['python'] exits with return code = -9",
        "run.sh: line 3:  4242 Killed                  python train.py",
        "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
    ],
)
def test_without_an_allocators_word_out_of_memory_is_only_suspected(line):
    found = classify(PEER, line, LAUNCHER).pattern
    assert (found.outcome.policy.state, found.is_suspected) == ("pruned", True)


@pytest.mark.parametrize(
    "line",
    [
        "UserWarning: CUDA out of memory may follow",
        "Sample 12 of the training set: {'text': 'How do I fix CUDA out of memory?'}",
        "[W socket.cpp:464] [c10d] failed to bind (errno: 98 - Address already in use).",
        "[rank0]:     except torch.cuda.OutOfMemoryError:",
        "  check_for_nan_in_loss_and_grad .................. True",
        " iteration 3/ 9 | loss scale: 8.0 | grad norm: nan | number of nan iterations:   0 |",
    ],
)
def test_a_line_that_only_mentions_a_failure_is_none(line):
    assert classify(line) is None


def test_each_published_excerpt_gets_its_kind():
    excerpts = ROOT.parent / "shared/logs/failures.jsonl"
    if not excerpts.exists():
        pytest.skip("the published failure excerpts are not beside this checkout")
    for case in map(json.loads, excerpts.read_text().splitlines()):
        found = classify(*case["text"].splitlines())
        assert (found.pattern.outcome if found else "none") == case["kind"], case["id"]


def test_diagnose_names_the_log_that_shows_the_cause(tmp_path):
    (tmp_path / "0.log").write_text(PEER)
    (tmp_path / "1.log").write_text("step 1\nMemoryError\n", encoding="utf-16")
    assert "1.log: MemoryError" in tune("diagnose", "0.log", "1.log", cwd=tmp_path).stdout
    found = json.loads(tune("diagnose", tmp_path / "1.log", "--json").stdout)
    assert (found["kind"], found["evidence"]) == ("oom_host", "MemoryError")


def test_errors_that_were_handled_or_ignored_are_not_the_cause():
    def cause(*lines):
        return read_run(lines).failure

    assert cause("Exception ignored in atexit callback", "FileNotFoundError: x", "done") is None
    chain = ("TypeError: a", "During handling of the above exception, another", "KeyError: 'b'")
    assert cause(*chain).line == "KeyError: 'b'"


@pytest.mark.parametrize(
    ("frame", "outcome"),
    [
        ('megatron/training/arguments.py", line 582, in validate_args', "invalid_config"),
        ('core/transformer/transformer_config.py", line 2857, in __post_init__', "invalid_config"),
        ('megatron/training/training.py", line 12, in train_step', "unknown"),
    ],
)
def test_whatever_fails_in_the_trainers_own_checks_is_an_invalid_layout(frame, outcome):
    classifier = Classifier()
    for line in (f'[rank0]:   File "/code/{frame}', "[rank0]: AssertionError: not with that"):
        classifier.feed(0, line)
    assert classifier.root_cause.pattern.outcome == outcome
