import json

import pytest

from tests.support.program import tune
from tests.support.ranks import ROOT
from tuner.importers.logged_run import read_run
from tuner.logs.errors.failures import Classifier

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
        "n1:3:4 [0] NCCL WARN HIP failure 'out of memory'",
        "Queue 0x1 aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES",
        "RuntimeError: CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate`",
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Error allocating device buffer",
        "RuntimeError: Ran out of memory in memory space hbm. Used 17G of 16G",
        "MemoryError: Out of memory error on GPU 1. Cannot allocate 2GB memory on GPU 1",
        "RuntimeError: MPS backend out of memory (MPS allocated: 9 GB)",
        "RuntimeError: UR backend returns:39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "RuntimeError: NPU out of memory. Tried to allocate 1 GiB",
        "RuntimeError: FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::1024",
        "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000 bytes",
        "RuntimeError: gemm.cu:12 in function run: CUDA Error: out of memory",
        "ValueError: Free memory on startup is less than desired GPU memory utilization (0.9)",
        "F0102 03:04:05.6 77 a.cpp:8] Check failed: cudaMalloc(p, n) : out of memory (2)",
    ],
    "oom_host": [
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried",
        "MemoryError",
        "OSError: [Errno 12] Cannot allocate memory",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
        "Memory cgroup out of memory: Killed process 4242 (python)",
        "slurmstepd: error: Step 5.0 exceeded virtual memory limit (9 > 8), being killed",
        "srun: error: n1: tasks 0-3: Out Of Memory",
        "77.batch   batch  OUT_OF_ME+  0:125",
        "=>> PBS: job killed: mem 9gb exceeded limit 8gb",
        "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
        'job 77 exceeds job hard limit "h_vmem" of queue "all.q@n1"',
        "Reason:  OOMKilled",
        "Message: The node was low on resource: memory.",
    ],
    "infra": [
        "n1:3:4 [0] NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
        "libibverbs: RLIMIT_MEMLOCK is 65536 bytes. This will severely limit memory registrations",
        "DistNetworkError: failed to listen, name: EADDRINUSE",
        "OSError: [Errno 28] No space left on device",
        "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.",
        "n1:3:4 [0] NCCL WARN NET/IB : Got completion from peer 10.0.0.2 with error 12",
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
        "AssertionError: TP*CP*DP*PP=2*1*2*4=16 != WORLD_SIZE=8",
        "ValueError: ParallelismConfig total_size (4) does not match num_processes (8).",
        "RuntimeError: Mesh should not be bigger than default world size 8, but found 16 ranks!",
        "RuntimeError: Pipeline group size 4 cannot be larger than number of stages 2",
        "AssertionError: Not enough layers in the last virtual pipeline stage",
        "NotImplementedError: our fused loss does not work with context parallelism",
    ],
    "user_error": [
        "RuntimeError: The NVIDIA driver on your system is too old (found version 12040).",
        "ModuleNotFoundError: No module named 'deepspeed'",
        "python: can't open file '/x/train.py': [Errno 2] No such file or directory",
        "ValueError: Some specified arguments are not used by the HfArgumentParser: ['--x']",
        "RuntimeError: HIP error: invalid device function",
        "RuntimeError: Error building extension 'fused_adam'",
    ],
    "unknown": [
        "AssertionError: tensor model parallel group is not initialized",
        "RuntimeError: DistributedDataParallel can only mark a variable ready once",
        "F20260102 03:04:05.6 77 shape.cpp:8] Check failed: index < size (2 vs. 2)",
        "Memory access fault by GPU node-2 on address 0x1000",
        "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 200000",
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
        "RuntimeError: some new backend failed to allocate its workspace",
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
        "  distributed_timeout_minutes ..................... 10",
        "Namespace(ddp_timeout=1800, logging_nan_inf_filter=True, max_grad_norm=inf)",
        '"OOMKilled": false, "oom_kill_disable": true',
        "+ grep -c 'CUDA out of memory' train.log",
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
        "Mean Absolute Error: 0.25",
        "resuming with best_val_loss=inf",
        "n1:3:4 [0] NCCL WARN NET/IB : mlx5_0:1 Got async event : GID table change",
        "2026-01-02: W tensorflow/bfc.cc:1] Allocator (GPU_0_bfc) ran out of memory trying to",
        "E driver.cc:1] failed call to cuInit: no CUDA-capable device is detected",
        "│ ❱ 12 │   except torch.OutOfMemoryError:",
    ],
)
def test_a_line_that_only_mentions_a_failure_is_none(line):
    assert classify(line) is None


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("UCX  ERROR failed to create QP: Cannot allocate memory", "ulimit -l"),
        ("NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9 bytes", "/dev/shm"),
        ("OSError: [Errno 24] Too many open files", "ulimit -n"),
        ("Failed to initialize NVML: Driver/library version mismatch", "rebooted"),
        ("RuntimeError: Error 802: system not yet initialized", "fabricmanager"),
        ("Unable to determine the device handle for GPU3: Unknown Error", "dmesg"),
        ("HW Exception by GPU node-2 reason :GPU Hang", "dmesg"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "nvidia-smi"),
        ("OSError: [Errno 122] Disk quota exceeded", "space"),
        ("RuntimeError: PytorchStreamWriter failed writing file data/9", "space"),
        ("NCCL WARN NET/IB: Got completion with status=IBV_WC_RETRY_EXC_ERR(12)", "ibstat"),
        ("*** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO NODE FAILURE ***", "that node"),
        ("*** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO PREEMPTION ***", "resume"),
        ("*** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***", "time"),
        ("*** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 ***", "scheduler"),
        ("=>> PBS: job killed: walltime 61 exceeded limit 60", "time"),
        ("TERM_RUNLIMIT: job killed after reaching LSF run time limit.", "time"),
        ("job 7.1 exceeded hard wallclock time - initiate terminate method", "time"),
        ("Reason:  Evicted", "resume"),
        ("srun: error: Task launch for 7.0 failed on node n1: Communication failure", "that node"),
        ("slurmstepd: error: pyxis: container start failed with error code: 1", "image"),
        ("W0102 03:04:05 api.py:7] Received 1 death signal, shutting down workers", "tmux"),
    ],
)
def test_a_sites_fault_is_infra_with_its_fix(line, fix):
    found = classify(PEER, line, LAUNCHER).pattern
    assert (found.outcome, fix in found.fix) == ("infra", True)


ASSERT = "a.cu:9: gather: block: [1,0,0], thread: [2,0,0] Assertion `i < n` failed."
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02 DUE TO TIME LIMIT ***"
OPTIONAL = "ModuleNotFoundError: No module named 'an_optional_kernel'"
STEPS = [f"step {n} loss: {3 - n / 10:.2f}" for n in range(4)]
SUMMARY = ["wandb: train/loss 2.1", "wandb: train/aux_loss 0.1", "wandb: train/z_loss 0.2"]


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ([ASSERT, "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED"], "user_error"),
        ([ASSERT, "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"], "user_error"),
        (["ValueError: File data/a.json not found."], "user_error"),
        (["TypeError: __init__() got an unexpected keyword argument 'a'"], "user_error"),
        # What follows the scheduler's kill is its effect, and what precedes it may be its cause.
        ([TIME_LIMIT, "FileNotFoundError: /tmp/a", "srun: error: n1: task 0: Killed"], "infra"),
        (["KeyError: 'a'", TIME_LIMIT], "unknown"),
        (["step 9 loss: nan", TIME_LIMIT], "numeric"),
        ([OPTIONAL, *STEPS], "none"),
        ([OPTIONAL, *STEPS, TIME_LIMIT], "infra"),
        ([OPTIONAL, *STEPS, "IndexError: a"], "unknown"),
        ([OPTIONAL, *SUMMARY], "user_error"),
        ([OPTIONAL, *STEPS, LAUNCHER], "user_error"),  # the steps had waited in a buffer
        ([OPTIONAL, LAUNCHER, *STEPS], "user_error"),
        (["torch.OutOfMemoryError: CUDA out of memory.", *STEPS], "oom_device"),
        (["pool.h:6: Memory allocation failed.", *STEPS], "none"),
        (["pool.h:6: Memory allocation failed."], "oom_device"),
        (["RuntimeError: Failed to allocate CPU memory"], "oom_host"),
        (["Exception ignored in: <f>", "Traceback (most recent call last):", "OSError: a"], "none"),
    ],
)
def test_the_order_of_a_log_decides_between_its_signs(lines, kind):
    classifier = Classifier()
    for line in lines:
        classifier.feed(0, line)
    found = classifier.root_cause
    assert (found.pattern.outcome if found else "none") == kind
    assert classifier.witnesses == ({0} if found else set())


def test_a_traceback_with_no_known_error_is_a_failure_but_no_explanation():
    classifier = Classifier()
    for line in ("Traceback (most recent call last):", "our.Refusal: no"):
        classifier.feed(0, line)
    assert (classifier.root_cause.pattern.outcome, classifier.witnesses) == ("unknown", set())


def test_one_ranks_steps_do_not_clear_anothers_error():
    classifier = Classifier()
    for rank, line in [(1, OPTIONAL), *((0, step) for step in STEPS)]:
        classifier.feed(rank, line)
    assert (classifier.root_cause.rank, classifier.witnesses) == (1, {1})


def test_no_published_healthy_log_is_a_failure():
    logs = sorted(ROOT.parent.glob("shared/**/logs/*.log"))
    if not logs:
        pytest.skip("the published logs are not beside this checkout")
    for log in logs:
        assert classify(*log.read_text().splitlines()) is None, log.name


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


@pytest.mark.parametrize(
    ("line", "in_a_trial"),
    [
        ("RuntimeError: CUDA error: device-side assert triggered", "unknown"),
        ("TypeError: fused() got an unexpected keyword argument 'group'", "unknown"),
        ("ModuleNotFoundError: No module named 'apex'", "user_error"),
    ],
)
def test_only_an_error_that_every_layout_would_meet_stops_a_study(line, in_a_trial):
    (classifier := Classifier()).feed(0, line)
    pattern = classifier.root_cause.pattern
    assert (pattern.outcome, pattern.in_a_trial.outcome) == ("user_error", in_a_trial)
