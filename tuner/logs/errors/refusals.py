"""Patterns of a trainer's refusals: of a command that cannot work, or of only this layout."""

# A kernel's assertion breaks the CUDA context, so the next call fails in words of its own.
DEVICE_ASSERTS = (
    r"thread: \[[\d, ]{1,20}\] Assertion|device-side assert triggered|cudaErrorAssert",
    r"Device-side assertion .{0,200} failed|CUDA_ERROR_ASSERT",
)
OLD_DRIVER = (
    r"driver on your system is too old|CUDA driver version is insufficient",
    r"cudaErrorInsufficientDriver|compiled with an unsupported toolchain",
)
WRONG_BUILD = (
    r"no kernel image is available|invalid device function|NoBinaryForGpu",
    r"not compiled with CUDA enabled|CUDAMismatchException|detected CUDA version.{0,20} mismatch",
    r"error building extension|ninja is required|CUDA_HOME (does not exist|environment variable)",
    r"symbol lookup error|error while loading shared libraries|version `GLIBC\S{1,20} not found",
    r"could not load library|unable to load any of|doesn't have NCCL built in",
)
WRONG_COMMAND = (
    r"ModuleNotFoundError|ImportError: |: No module named |SyntaxError: |IndentationError: ",
    r"\S: error: (unrecognized|argument|the following|ambiguous)|Unrecognized options",
    r"not used by the HfArgumentParser|is no longer valid, use|command not found",
    r"execve\(\): |\.bin files cannot be found|Unable to allocate resources",
    r"FileNotFoundError|NotADirectoryError|IsADirectoryError|PermissionError|can't open file",
    r"setting the environment variable|requires CUDA_DEVICE_MAX_CONNECTIONS",
    r"Type (fp|bf)16 is not supported on your device|doesn't support bf16|^cannot run ",
    r"GatedRepoError|RepositoryNotFoundError|HFValidationError|is not a local folder",
    r"invalid device ordinal|Duplicate GPU detected|tune does not support AMD",
    r"tune cannot hold",
    r"environment variable \w+ expected, but not set|batch job submission failed",
)
# These count only in an exception's message.
WRONG_SETTING = (
    r": \w{1,60} argument is None|index out of range in self|\bTarget -?\d+ is out of bounds",
    r"found no NVIDIA driver|gated repo|does not appear to have a file named|remaining_argv",
    r"does not recognize this architecture|trust_remote_code=True|api_key not configured",
    r"does not have a padding token|attempting to unscale FP16 gradients",
    r"hydra\.errors\.|omegaconf\.errors\.|yaml\.(scanner|parser)\.|KeyError: '(LOCAL_)?RANK'",
)
# So do these: a file, a value, a version or a device. Only some layouts may meet them.
WRONG_SETUP = (
    r"(file|path|dir|folder|dataset|checkpoint|tokenizer|template|config).{0,200}"
    r"(not found|not exist|n't exist|no such)|no such file|NotFoundError|cannot open shared",
    r"(not|n't|unable to) (find|load|open) .{0,40}(file|data|checkpoint|tokenizer|config|model)",
    r"(unknown|undefined|unrecognized|invalid) (argument:|option|key|dataset|choice|config)",
    r"please (install|upgrade|update|specify|provide|set|pass)|pip install|is not installed",
    r"version.{0,60}(required|supported|mismatch)|requires? .{0,60}(version|[>=]= ?\d+\.\d)",
    r"unexpected keyword argument|module '[\w.]+' has no attribute|NameError: |undefined symbol",
    r"only supports Ampere|not support bfloat16|compute capability|loading state_dict for",
)

INVALID_LAYOUT = (r"invalid layout: |Invalid parallel dims|Check batch related parameters",)
# These count only in an exception's message.
LAYOUT_RULES = (
    r"divisible|(must|should|needs to) be (a )?multiple|must (evenly )?divide|The remainder of M",
    r"number of micro.?batches|as many microbatches|range in \[PP=|stages? per rank",
    r"do not match TrainingArguments|Cannot specify both --|not tested with megatron",
    r"ETP ?(==?|>)|TPxEP > 1|overlap_moe_expert_parallel_comm|delay_wgrad_compute",
    r"CPU offloading does not work|with CPU offloading|only supported with full iteration CUDA",
    r"--hybrid-layer-pattern|MoE not supported with Stage 3|is not supported with",
    r"recomputed?[ _](activations|method)|graphed \w+ recomput|would result in empty stages",
    r"mesh should not be bigger|exceeds minimum layers per stage|There is no pipeline parallelism",
)
# Any other rule on a layout has one of its terms, and words of a rule.
LAYOUT_TERMS = (
    r"(tensor|pipe|sequence|context|expert|data|model)[ _-]parallel|parallelism|interleav",
    r"pipeline.{0,20}(parallel|size|stage|degree|schedule|layout|enabled)|pipelining",
    r"number of (virtual )?stages|num_stages|layers.per.(virtual.)?stage|\b(tp|pp|cp|ep)\b",
    r"world.size|num_processes|micro.?batch|global.batch|gradient.accumulation|mp_size|device.?mesh",
    r"\bzero[ _-]?(stage|[123]\b)|recomput|activation.checkpoint|distributed.optimizer",
    r"(?<![a-z])(tp|pp|cp|ep|dp|sp|vpp)[ _-](size|degree|shard|replicate|comm.overlap)",
)
RULE_WORDS = (
    r"(Assertion|Value|NotImplemented|Runtime)Error: .{0,400}?"
    r"(\b(must|should|require[sd]?|needs?|can ?not|can't|only|exceeds?|at (least|most)|without)\b"
    r"|(not|n't) (\w{1,20} )?(support|compatible|work|match|equal|allowed"
    r"|implemented|enough|tested)"
    r"|incompatible|unsupported|mutually exclusive|conflict|mismatch|no more than|please|!="
    r"|do not set|has no dimension)"
)
NOT_A_RULE = r"initialized|NCCL error|CUDA error|state.dict"
# A traceback's frame in a trainer's own checks of its settings. Whatever fails there is invalid.
CHECKING_FRAMES = (
    r'megatron/(\w+/)?arguments\.py", line \d+, in validate_args',
    r'(transformer|model_parallel|optimizer)_config\.py", line \d+, in __post_init__',
    r'megatron/core/parallel_state\.py", line \d+, in initialize_model_parallel',
    r'(parallel_dims|parallelism_config|layer_layout)\.py", line \d+, in _?validate',
)
