"""The levers: switches that a search tries where a profile shows the cause that they cure."""

from functools import partial

from tuner.knobs.switches import choice, switch

# One that is pulled may change a step several times over.
_lever = partial(switch, expert=None, time_sd=0.3)

LOADER_WORKERS = choice(
    "loader_workers",
    "The processes that load a rank's data.",
    default=0,
    values=tuple(range(257)),
    cures=("data_loading",),
    time_sd=0.5,
    words="workers",
)
WORKER_COUNTS, PREFETCHED = (2, 4, 8, 16, 32), 8
PREFETCH = _lever(
    "prefetch",
    f"Each loader worker keeps {PREFETCHED} batches ready, and not 2.",
    applies=lambda x: x[LOADER_WORKERS] > 0,
    cures=("data_loading",),
    time_sd=0.05,
)
PIN_MEMORY = _lever(
    "pin_memory",
    "The loader pins its batches, so that they reach the GPU sooner.",
    cures=("pinning",),
    needs_gpu=True,
    words="pin.memory",
)
FAST_ATTENTION = _lever(
    "fast_attention",
    "FlashAttention where it is installed, or else SDPA in place of eager attention.",
    cures=("attention", "padding"),
    words="flash.?att|sdpa",
)
PADDING_FREE = _lever(
    "padding_free",
    "Lays a micro-batch's samples end to end. Attention keeps them apart.",
    applies=lambda x: x.mbs > 1,
    cures=("padding",),
    expert=False,  # it also pays where little is padded, as it makes a larger micro-batch cheap
    words="position_ids",
)
SORT_BY_LENGTH = switch(
    "sort_by_length",
    "Sorts each step's own samples by length across a rank's micro-batches, so that they pad less.",
    applies=lambda x: x.mbs > 1 and x.gbs > x.mbs * x.dp and not x[PADDING_FREE],
    time_sd=0.15,
)
SYNC_ONCE = _lever(
    "sync_once",
    "DDP reduces gradients only at a step's last micro-batch.",
    applies=lambda x: x.dp > 1 and x.gbs > x.mbs * x.dp,
    cures=("gradient_sync",),
)
CHANNELS_LAST = _lever(
    "channels_last",
    "Convolutions take their inputs in NHWC. The weights stay as they are.",
    cures=("transposes",),
    needs_gpu=True,
    words="view size is not compatible|channels.last",
)
FUSED_OPTIMIZER = _lever(
    "fused_optimizer",
    "Adam, AdamW or SGD updates all parameters in a few kernels.",
    cures=("optimizer", "small_kernels"),
    needs_gpu=True,
    time_sd=0.05,
    words="fused",
)
BF16 = _lever(
    "bf16",
    "Runs the model under bf16 autocast. It is measured, and wins only with `--allow bf16`.",
    cures=("precision",),
    is_lossy=True,
    needs_gpu=True,
    time_sd=0.5,
    memory_sd=0.2,
    words="bfloat16|bf16",
)
