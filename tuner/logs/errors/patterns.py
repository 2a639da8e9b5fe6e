"""Patterns of the libraries' own error messages, ranked. The most conclusive come first.

Case is ignored. `keywords` picks the lines to try by a word outside any group, so each
alternative of a message, or of its context if it has one, needs a word that step lines lack.
Repeats have a bound wherever a long line could make them slow.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tuner.logs.errors import refusals, site_faults
from tuner.records import Outcome


@dataclass(frozen=True)
class ErrorPattern:
    """Regular expressions for error messages, and the outcome that any of them indicates."""

    outcome: Outcome
    messages: tuple[str, ...] = ()
    fix: str | None = None  # advice, if the message itself gives none
    context: str | None = None  # the line must match this too
    unless: str | None = None  # and must not match this
    is_suspected: bool = False  # the message often means this outcome, but has other causes too
    is_secondary: bool = False  # a rank may print this because another rank failed
    is_ending: bool = False  # a launcher or a scheduler says that the run is over
    is_logged_as_warning: bool = False

    @property
    def in_a_trial(self) -> "ErrorPattern":
        """What it means for a study, which a user's error stops: that needs more than suspicion."""
        if self.outcome is Outcome.USER_ERROR and self.is_suspected:
            return replace(self, outcome=Outcome.UNKNOWN, is_suspected=False)
        return self

    def with_fixes(self, messages: Mapping[str, tuple[str, ...]]) -> Iterator["ErrorPattern"]:
        """Yields a copy for each fix and its messages."""
        return (replace(self, fix=fix, messages=each) for fix, each in messages.items())


# An exception's last line, a C++ one's, or a fatal line of glog, which OneFlow and Paddle use.
# Each look-behind checks the case of a keyword, which must itself stay outside any group.
_RAISED = (
    r"Error(?-i:(?<=\wError))(:|$)|Exception(?-i:(?<=Exception))(:|$)|what\(\):|check failed"
    r"|Error:(?-i:(?<=Error:)) +[^\d\s]|OutOfResources: |EnforceNotMet: "
    r"|(?-i:\bF)\d{4,8} [\d:. ]{8,30}\w+\.cpp:"
)
_GARBAGE = "more than 1EB"  # after a collective has failed, sizes read from its buffers are garbage
_DEVICE_FULL = (
    r"(CUDA|HIP|[GXNH]PU|MLU|MUSA|MPS backend|device) out of memory|out of (GPU|device) memory",
    r"(cuda|hip|musa).{0,60}\W out of memory|(CUDA|HIP) (error|failure)\W.{0,12}out of memory",
    r"check failed.{0,200}out of memory|ErrorMemoryAllocation|ErrorOutOfMemory",
    r"(CUDA|CUBLAS|CURAND|NVSHMEM|HIP)_ERROR_OUT_OF_MEMORY|_OUT_OF_DEVICE_MEMORY",
    r"(CU|HIP|ROC)[a-z]{2,8}_(STATUS_)?ALLOC_FAILED|DEVICE_ALLOCATION_FAILED",
    r"miopenStatusAllocFailed|rocblas_status_memory_error|HSA_STATUS_ERROR_OUT_OF_RESOURCES",
    r"failed to (CUDA|HIP) c?m?alloc|(cuda|hip|rt)Malloc\w{0,8}(\(\))? fail|cuMem\w{0,12} failed",
    r"(torch|cuda|cupy|oneflow)\b[\w.]{0,30}\.OutOfMemoryError|OutOfMemoryError: Out of memory",
    # XLA, TensorFlow and Paddle
    r"RESOURCE.EXHAUSTED.{0,200}(memory|allocat|\bhbm|\bOOM)|OOM when allocating tensor",
    r"ResourceExhaustedError|out of memory in memory space|exceeded hbm capacity",
    r"out of memory while trying to allocate|at the bottom of memory|Dst tensor is not initialized",
    r"out of memory error on [GXND][PC]U|ErrorProto\.out_of_memory_error|allocating <= available",
    # Gaudi, Ascend, Intel and Apple
    r"PT_DEVMEM.{0,20}Allocation failed|workspace allocation of size|synOutOfDeviceMemory",
    r"\bEL0004\b.{0,80}failed to allocate|ACL_ERROR_RT_MEMORY_ALLOCATION",
    r"allocation is out of device memory|CL_MEM_OBJECT_ALLOCATION_FAILURE|error code is 207001",
    r"CommandBufferCallbackErrorOutOfMemory|not enough GPU video memory",
    r"no executable batch size found|no available memory for the cache blocks",
    r"is less than desired GPU memory utilization",
)
# Any other allocator's exception.
_ALLOCATION_FAILED = (
    r"out.of.memory|\bOOM\b|(not enough|insufficient) (\w{1,10} )?memory|memory (is )?(not enough"
    r"|insufficient|exhausted)",
    r"(fail\w{0,3} to|unable to|cannot|could not|n't) alloc|alloc\w{0,6} (fail|error)",
)
_HOST_ALLOCATION_FAILED = (r"(to allocate|out of|insufficient) (CPU|host|pinned|system) mem",)
_HOST_FULL = (
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|CPU can't allocate memory",
    r"(?<![^\s:])([\w.]{0,60}_Array)?MemoryError\b|std::bad_alloc|cannot allocate memory",
    r"out of memory error on CPU|_OUT_OF_HOST_MEMORY|HOST_ALLOCATION_FAILED",
    r"ArrowMemoryError|memory allocation of \d+ bytes failed|paging file is too small",
    r"ray\.exceptions\.OutOfMemoryError|node running low on memory|killed due to memory",
    # The kernel and its cgroups, then Slurm, PBS, LSF, SGE and Kubernetes
    r"oom[-_]kill(ed|er)?\b(?![-_]|['\"]?[:=]? *(0|false)\b)|OOM ?Killed(?!\W+false)",
    r"out of memory: Kill|memory cgroup out of memory|cgroup out-of-memory handler",
    r"tasks? \d[\d,-]{0,60}: Out Of Memory|(?<!\w)OUT_OF_ME(MORY\b|\+)(?-i:(?<![a-z]))",
    r"exceeded (job |step |its |virtual |real |a )?memory (resource )?limit|MEMLIMIT: ",
    r"job killed: p?v?mem|cgroup mem(sw|ory)? limit exceeded|due to exceeding memory",
    r"gone over (cgroup )?memory limit|out.of.memory (handler|killer)",
    r"exceeds job (master )?hard limit .h_(vmem|rss)|low on resource: memory|\[MemoryPressure",
)
_LOADER_SHM = (r"insufficient shared memory|out of shared memory|unable to write to file </torch_",)
_NOT_FINITE = (
    r"FloatingPointError|loss scale (is )?already at minimum|Minimum loss scale reached",
    r"probability tensor contains either|returned nan values|NanLossDuringTraining",
    r"model diverged with loss|non-finite loss, ending",
)
_NOT_FINITE_RAISED = (
    r"(found|detected|contains?|encountered|has|had|got|result|is|are|became) (an? )?.?nans?\b",
    r"(found|detected|contains?|encountered|result|is|became) inf(inite)?\b|non.?finite|not finite",
    r"\bnans?\b.{0,12} (loss|grad|detected|found|encountered|values?|in )",
)
_PEER_LOST = (
    r"connection (closed|reset) by (remote )?peer|broken ?pipe|Machine \d+ lost",
    r"ncclRemoteError|remote process exited|Failed to recv, got 0 bytes|RendezvousClosedError",
)
_TIMED_OUT = (
    r"Watchdog caught collective operation timeout|watchdog got stuck|Socket Timeout",
    r"timed out (after|waiting|initializing)|wait timeout after|RendezvousTimeoutError",
    r"failed to pass monitoredBarrier|Application timeout caused pair closure",
    r"milliseconds before timing out|DeepEP.{0,20}timeout|barrier timed out",
    r"observed flight recorder dump signal|received a dump signal|Stalled ranks:",
)
_NETWORK = (
    r"[NRH]CCL error|NCCL communicator was aborted|DistBackendError|DistNetworkError",
    r"DistStoreError|nccl(System|UnhandledCuda|Internal)Error|unhandled system error",
    r"RendezvousConnectionError|Connection refused|connectFullMesh failed",
    r"NCCL WARN.{0,60}connect to.{0,80} failed|NCCL WARN (CUDA|HIP) failure|test NCCL failure",
    r"connect\(\) timed out|name or service not known|failure in name resolution",
)
_LAUNCHER = (
    r"ChildFailedError|CalledProcessError|ProcessExitedException|SignalException",
    r"failed \(exitcode|by signal|exited on signal|exited with exit code [1-9]|core dumped",
    r"exits with return code|terminate called|MPI_ABORT was invoked|KeyboardInterrupt$",
    r"TerminatedWorkerError|ActorDiedError|RayActorError|WorkerCrashedError",
)
_AFTERMATH = "|".join((*_PEER_LOST, *_TIMED_OUT, *_NETWORK, *_LAUNCHER, _GARBAGE))

REFUSED = ErrorPattern(Outcome.INVALID_CONFIG, refusals.INVALID_LAYOUT)
DIVERGED = ErrorPattern(Outcome.NUMERIC, is_secondary=True)  # `divergence` finds it
NETWORK_FAILED = ErrorPattern(Outcome.INFRA, _NETWORK, is_secondary=True)
UNEXPLAINED = ErrorPattern(
    Outcome.UNKNOWN,
    (r"Traceback \(most recent call last\)|\bFATAL\b(?-i:(?<=FATAL))",),
    is_secondary=True,
)

ERROR_PATTERNS = (
    # These may name memory, or come with errors that do, but no layout would fix them.
    *ErrorPattern(Outcome.INFRA).with_fixes(site_faults.LIMITS),
    ErrorPattern(
        Outcome.USER_ERROR,
        refusals.OLD_DRIVER,
        "Update the NVIDIA driver, or install a torch built for an older CUDA",
    ),
    ErrorPattern(Outcome.NUMERIC, _NOT_FINITE),
    ErrorPattern(
        Outcome.USER_ERROR,
        refusals.DEVICE_ASSERTS,
        "Look for a token, label or position beyond the model's size. CUDA_LAUNCH_BLOCKING=1 "
        "shows the line",
        is_suspected=True,  # a kernel that only some layouts use may assert too
    ),
    ErrorPattern(Outcome.OOM_DEVICE, _DEVICE_FULL, unless=_GARBAGE),
    ErrorPattern(Outcome.OOM_HOST, _LOADER_SHM, "Enlarge /dev/shm, or use fewer loader workers"),
    ErrorPattern(Outcome.OOM_HOST, _HOST_FULL),
    *ErrorPattern(Outcome.INFRA).with_fixes(site_faults.FAULTS),
    ErrorPattern(Outcome.NUMERIC, _NOT_FINITE_RAISED, context=_RAISED),
    ErrorPattern(
        Outcome.USER_ERROR,
        refusals.WRONG_BUILD,
        "Install builds of torch and its extensions that match each other and this device",
    ),
    ErrorPattern(Outcome.USER_ERROR, refusals.WRONG_COMMAND),
    ErrorPattern(Outcome.USER_ERROR, refusals.WRONG_SETTING, context=_RAISED),
    REFUSED,
    ErrorPattern(Outcome.INVALID_CONFIG, refusals.LAYOUT_RULES, context=_RAISED),
    ErrorPattern(
        Outcome.INVALID_CONFIG,
        refusals.LAYOUT_TERMS,
        context=refusals.RULE_WORDS,
        unless=refusals.NOT_A_RULE,
    ),
    ErrorPattern(
        Outcome.OOM_DEVICE,
        (
            r"(BLAS|DNN)_STATUS_NOT_INITIALIZED|CUSOLVER_STATUS_INTERNAL_ERROR",
            r"Unable to find a valid cuDNN algorithm|unable to find an engine to execute",
            r"could not create cudnn handle|failed to get convolution algorithm",
            r"NVML_SUCCESS == r INTERNAL ASSERT|_ERROR_OUT_OF_RESOURCES",
            r"allocator.{0,30} ran out of memory trying",
        ),
        is_suspected=True,
    ),
    ErrorPattern(Outcome.OOM_HOST, _HOST_ALLOCATION_FAILED, context=_RAISED, is_suspected=True),
    ErrorPattern(
        Outcome.OOM_DEVICE,
        _ALLOCATION_FAILED,
        context=_RAISED,
        unless=_AFTERMATH,
        is_suspected=True,
    ),
    ErrorPattern(
        Outcome.USER_ERROR,
        refusals.WRONG_SETUP,
        context=_RAISED,
        unless=_AFTERMATH,
        is_suspected=True,
    ),
    ErrorPattern(Outcome.UNKNOWN, (r"python -m trials: error: ",)),  # any other refusal of ours
    ErrorPattern(Outcome.UNKNOWN, (_RAISED,), unless=_AFTERMATH),
    ErrorPattern(
        Outcome.UNKNOWN,
        (
            r"(?-i:S)egmentation fault|Fatal Python error",
            r"illegal memory access|illegal instruction",
            r"Memory access fault by GPU|HSA_STATUS_ERROR|double free or|\(\): invalid pointer",
        ),
    ),
    ErrorPattern(
        Outcome.OOM_DEVICE,
        (r"failed to allocate.{0,30} memory|memory allocation fail",),
        is_suspected=True,
    ),
    DIVERGED,
    *ErrorPattern(Outcome.INFRA, is_ending=True).with_fixes(site_faults.ENDINGS),
    ErrorPattern(
        Outcome.OOM_HOST,
        (
            r"(exit|return).?code\W{0,4}(-9|137)\b|status\W{0,4}(-9|137)\b|\bSIGKILL: 9",
            r"signal 9\b|SIGKILL\(-9\)|signal SIGKILL|killed by signal: Killed",
            r"(^|\d:? |\] ?)Killed(\s\s|\s*$)",
        ),
        is_suspected=True,
        is_ending=True,
    ),
    # The first rank to give up takes the others with it, so its time-out may be their only cause.
    ErrorPattern(Outcome.HANG_TIMEOUT, _TIMED_OUT, is_secondary=True),
    NETWORK_FAILED,
    *ErrorPattern(
        Outcome.INFRA, is_secondary=True, is_ending=True, is_logged_as_warning=True
    ).with_fixes(site_faults.SIGNALS),
    ErrorPattern(Outcome.INFRA, _PEER_LOST, is_secondary=True),
    ErrorPattern(Outcome.UNKNOWN, _LAUNCHER, is_secondary=True, is_ending=True),
    UNEXPLAINED,
)
WARNINGS = (
    r"\[W\d{0,8} |(?<![\w-])W\d{4,8} |: W \w+/|\bWARNING\b|Warning: |\[WARN\]|\bwarning:",
    r"\bNCCL INFO\b|[Rr]etrying|[Ff]alling back|[Ff]ailed call to cuInit",
)
# Lines that only quote a failure: source code in a traceback, settings, scripts and samples.
QUOTATIONS = (
    r"(^|[:\])]) {2,}+((raise|assert|except|if|elif|return|File) |f?[\"'])|\braise \w{1,60}\(",
    r"│ [ ❱]{0,8}\d{1,6} ",
    r"\w \.{4,}+ |^\++ |^#(SBATCH|PBS|BSUB)|Sample \d+ of the ",
    r"['\"](text|content|prompt)['\"]: ",
)
