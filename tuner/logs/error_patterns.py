"""Patterns of the libraries' own error messages. The most conclusive come first."""

from dataclasses import dataclass

from tuner.records import Outcome


@dataclass(frozen=True)
class ErrorPattern:
    """A regular expression for an error message, and the outcome that it indicates."""

    outcome: Outcome
    pattern: str
    is_suspected: bool = False  # the message often means this outcome, but has other causes too
    is_secondary: bool = False  # a rank may print this because another rank failed
    fix: str | None = None  # advice, if the message itself gives none


def _any(*patterns: str) -> str:
    return "|".join(patterns)


_PEER_LOST = _any(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|BrokenPipeError",
    r"ncclRemoteError|remote process exited|Failed to recv, got 0 bytes",
)
_TIMED_OUT = _any(
    r"Watchdog caught collective operation timeout|watchdog got stuck|Socket Timeout",
    r"[Tt]imed out (after|waiting|initializing)|wait timeout after|RendezvousTimeoutError",
    r"failed to pass monitoredBarrier|Application timeout caused pair closure",
    r"ran for \d+ milliseconds before timing out",
)
_NETWORK = _any(
    r"NCCL error|NCCL communicator was aborted|Dist(Backend|Network|Store)Error",
    r"nccl(UnhandledCuda|Internal)Error|RendezvousConnectionError|Connection refused",
)
_LAUNCHER = r"ChildFailedError|CalledProcessError|ProcessExitedException|SignalException"
_ENDED = r"Exited with exit code|exits with return code|core dumped|terminate called"
_ERROR = r"(?:^|[\s:])[\w.]*(?:Error|Exception)(?::|$)"

ERROR_PATTERNS = (
    # These two name memory, or come with errors that do, but no layout would fix them.
    ErrorPattern(
        Outcome.INFRA,
        _any(
            r"\b(ibv|fi|mlx5dv)_\w+.{0,120}[Cc]annot allocate memory|RLIMIT_MEMLOCK",
            r"Unable to register memory.{0,80}[Cc]annot allocate memory",
        ),
        fix="InfiniBand could not lock memory: `ulimit -l` must be unlimited on every node",
    ),
    ErrorPattern(
        Outcome.USER_ERROR,
        _any(
            r"driver on your system is too old|CUDA driver version is insufficient",
            r"cudaErrorInsufficientDriver|compiled with an unsupported toolchain",
        ),
        fix="Update the NVIDIA driver, or install a torch built for an older CUDA",
    ),
    ErrorPattern(
        Outcome.OOM_DEVICE,
        _any(
            # After a collective has failed, sizes read from its buffers are garbage.
            r"(CUDA|HIP|XPU|NPU|MPS backend) out of memory(?!.*more than 1EB)",
            r"(CUDA|HIP|Cuda|cuda) ([Ee]rror|failure|runtime error|driver error)\W[^:]{0,12}"
            r"\W{0,3}out of memory",
            r"Triton Error \[CUDA\]: out of memory|(cuda|hip)Error(MemoryAllocation|OutOfMemory)",
            r"CUDA_ERROR_OUT_OF_MEMORY|CU(BLAS|DNN|SOLVER|SPARSE|FFT)_(STATUS_)?ALLOC_FAILED",
            r"CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED|Failed to CUDA c?m?alloc",
            r"RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor",
            r"torch\.(cuda\.)?OutOfMemoryError(?!.*more than 1EB)|cupy\S+OutOfMemoryError",
            r"CUDA Error: out of memory|UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
        ),
    ),
    ErrorPattern(
        Outcome.OOM_HOST,
        _any(
            r"DefaultCPUAllocator: (can't allocate|not enough) memory|CPU can't allocate memory",
            r"(?:^|[\s:])(\S*_Array)?MemoryError\b|std::bad_alloc|[Cc]annot allocate memory",
            r"oom[-_]kill|OOM ?Killed|task \d\S*: Out Of Memory|[Oo]ut of memory: Kill",
            r"[Ee]xceeded (job|step) memory limit|job killed: v?mem|TERM_MEMLIMIT",
            r"insufficient shared memory|out of shared memory|unable to write to file </torch_",
            r"ray\.exceptions\.OutOfMemoryError|node running low on memory",
        ),
    ),
    ErrorPattern(
        Outcome.INFRA,
        _any(
            r"uncorrectable (ECC|NVLink) error|\bXid\b.{0,30}\d|fallen off the bus|GPU is lost",
            r"CUDA(.{0,20}error:?| unknown) ?(unknown )?error\b|unspecified launch failure",
            r"busy or unavailable|system not yet initialized|Driver/library version mismatch",
            r"EADDRINUSE|[Aa]ddress already in use|No route to host|Network is unreachable",
            r"No space left on device|Disk quota exceeded|Stale file handle|Input/output error",
            r"CANCELLED AT .* DUE TO|[Nn]ode failure on|job killed: walltime",
            r"NET/IB ?: Got (completion|async)|ibv_\w+ failed|IBV_WC_RETRY_EXC_ERR",
        ),
    ),
    ErrorPattern(
        Outcome.NUMERIC,
        _any(
            r"FloatingPointError|[Ll]oss scale (is )?already at minimum|Minimum loss scale reached",
            r"(Error|Exception)\b.*\b(found (NaN|Inf)|Unexpected result (nan|inf)|non-finite)",
            r"(Error|Exception)\b.*\b([Ll]oss (is|became) (NaN|nan|inf|not finite)|returned nan)",
            r"(Error|Exception)\b.*\b(NaN|[Nn]an) (loss|detected|in )",
        ),
    ),
    ErrorPattern(
        Outcome.USER_ERROR,
        _any(
            r"ModuleNotFoundError|ImportError: |: No module named |(Syntax|Indentation)Error: ",
            r"\S: error: (unrecognized|argument|the following|ambiguous)|Unrecognized options",
            r"not used by the HfArgumentParser|is no longer valid, use|command not found",
            r"execve\(\): |\.bin files cannot be found|Unable to allocate resources",
            r"(FileNotFound|NotADirectory|IsADirectory|Permission)Error|can't open file",
            r"setting the environment variable|requires CUDA_DEVICE_MAX_CONNECTIONS",
            r"Type (fp|bf)16 is not supported on your device|doesn't support bf16|^cannot run ",
            r"(GatedRepo|RepositoryNotFound|HFValidation)Error|is not a local folder",
            r"invalid device ordinal|Duplicate GPU detected|no kernel image is available",
            r"(Error|Exception): \w+ argument is None|tune does not support AMD",
            r"environment variable \w+ expected, but not set",
        ),
    ),
    ErrorPattern(
        Outcome.INVALID_CONFIG,
        _any(
            r"invalid layout: |Invalid parallel dims|Check batch related parameters",
            r"(Error|Exception)\b.*\b(divisible|(must|should) be (a )?multiple|must divide)",
            r"(Error|Exception)\b.*\b([Nn]umber of micro-?batches|The remainder of M|interleaved)",
            r"(Error|Exception)\b.*(incompatible with pipeline|sequence.parallel|range in \[PP=)",
            r"(Error|Exception)\b.*(pipeline.{0,20}(size|stages?|degree))",
            r"(Error|Exception)\b.*recomputed?[ _](activations|method)",
            r"(Error|Exception)\b.*(is not supported with|do not match TrainingArguments)",
            r"(Error|Exception)\b.*(overlap_moe_expert_parallel_comm|delay_wgrad_compute)",
            r"(Error|Exception)\b.*(Cannot specify both --|not tested with megatron|ETP ?(==|>))",
            r"(Error|Exception)\b.*(CPU offloading does not work|with CPU offloading|TPxEP > 1)",
            r"(Error|Exception)\b.*(only supported with full iteration CUDA|graphed \w+ recomput)",
            r"(Error|Exception)\b.*(--hybrid-layer-pattern|MoE not supported with Stage 3)",
        ),
    ),
    ErrorPattern(
        Outcome.OOM_DEVICE,
        _any(
            r"CU(BLAS|DNN)_STATUS_NOT_INITIALIZED|CUSOLVER_STATUS_INTERNAL_ERROR",
            r"Unable to find a valid cuDNN algorithm|unable to find an engine to execute",
        ),
        is_suspected=True,
    ),
    ErrorPattern(
        Outcome.UNKNOWN,
        _any(
            rf"^(?!.*({_PEER_LOST}|{_TIMED_OUT}|{_NETWORK}|{_LAUNCHER}|1EB|nccl\w+Error|by signal))"
            rf".*?({_ERROR}|\bwhat\(\):)",
            "Segmentation fault|Fatal Python error",
        ),
    ),
    ErrorPattern(
        Outcome.OOM_HOST,
        _any(
            r"(exit ?code|return ?code|status)\s*[:=]?\s*(-9|137)\b|\bSIGKILL: 9|[Ss]ignal 9\b",
            r"signal SIGKILL|killed by signal: Killed|(^|\d+:? )Killed(\s\s|\s*$)",
        ),
        is_suspected=True,
    ),
    # The first rank to give up takes the others with it, so its time-out may be their only cause.
    ErrorPattern(Outcome.HANG_TIMEOUT, _TIMED_OUT, is_secondary=True),
    ErrorPattern(
        Outcome.INFRA, _any(r"ncclSystemError|unhandled system error", _NETWORK), is_secondary=True
    ),
    ErrorPattern(Outcome.NUMERIC, r"(?i)\b(total_|lm[ _-])?loss'?[:=] *'?nan\b", is_secondary=True),
    ErrorPattern(Outcome.INFRA, _any(_PEER_LOST, "CANCELLED AT"), is_secondary=True),
    ErrorPattern(
        Outcome.UNKNOWN,
        _any(_LAUNCHER, r"failed \(exitcode", "by signal", _ENDED),
        is_secondary=True,
    ),
)
# Lines that only mention a failure: warnings, advice, source code in a traceback, settings.
HARMLESS = _any(
    r"\[W\d{0,4} |(?<![\w-])W\d{4} |\bWARNING\b|\w*Warning: |\[WARN\]|\b[Ww]arning:",
    r"\bNCCL INFO\b|(^|:) {2,}(raise|assert|except|if|return|File) |\w \.{4,} ",
    r"[Rr]etrying|[Ff]alling back|Sample \d+ of the |['\"](text|content|prompt)['\"]: ",
)
# A traceback's frame in a trainer's own checks of its settings. Whatever fails there is invalid.
CHECKING_FRAME = _any(
    r'megatron/(\w+/)?arguments\.py", line \d+, in validate_args',
    r'(transformer|model_parallel|optimizer)_config\.py", line \d+, in __post_init__',
    r'megatron/core/parallel_state\.py", line \d+, in initialize_model_parallel',
)
