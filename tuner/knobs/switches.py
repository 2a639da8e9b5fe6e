"""The switches that the cost models know. Each trainer binds those that it has, and may add more.

Their standard deviations are assumed: wider where published gains differ more between jobs.
"""

from functools import partial
from typing import Any

from tuner.knobs.knob import SWITCH, Knob, KnobValues

SWITCHES: list[Knob] = []  # a switch's `applies` and its rules read only those before it
SWITCHES_BY_NAME: dict[str, Knob] = {}


def choice(name: str, help: str, after: Knob | None = None, **fields: Any) -> Knob:
    """Declares a switch with several values, and lists it last or else `after` another."""
    usual: dict[str, Any] = {"distance": 0.1, "time_sd": 0.02, "memory_sd": 0.02}
    knob = SWITCHES_BY_NAME[name] = Knob(name, help, level="switch", **usual | fields)
    SWITCHES.insert(SWITCHES.index(after) + 1 if after else len(SWITCHES), knob)
    return knob


switch = partial(choice, default=False, values=SWITCH, expert=True)

OVERLAP_GRAD_REDUCE = switch(
    "overlap_grad_reduce",
    "Reduces gradients beside the backward pass.",
    applies=lambda x: x.dp * x.cp > 1,
    words="overlap.(grad.reduce|comm)",
)
OVERLAP_PARAM_GATHER = switch(
    "overlap_param_gather",
    "Gathers the updated weights beside the next forward pass.",
    applies=lambda x: x.zero > 0 and x[OVERLAP_GRAD_REDUCE],
    words="param.gather",
)
COMPILE = switch(
    "compile",
    "Compiles the model with `torch.compile`.",
    expert=None,
    start_s=120,  # on an H200: 32 s for GPT-2, 55 for ResNet-50, and over 180 for a 1.5B model
    needs_gpu=True,
    time_sd=0.1,
    memory_sd=0.06,
    words="dynamo|inductor|triton|torch.compile",
)
TP_OVERLAP = switch(
    "tp_overlap",
    "Runs mp's collectives beside its matmuls.",
    applies=lambda x: x.mp > 1 and x.sequence_parallel,
    needs_gpu=True,
    time_sd=0.03,
    words="tp.comm.overlap|userbuffer|async.t(p|ensor)|symm(etric)?.mem",
)
FUSED_LOSS = switch(
    "fused_loss", "Fuses the cross-entropy's kernels.", time_sd=0.03, words="cross.entropy"
)
ETP = choice(
    "etp",
    "The experts' tensor parallelism. 0 follows mp.",
    default=0,
    values=(0, 1, 2, 4, 8, 16),
    expert=1,
    applies=lambda x: x.mp > 1,
    words=r"expert.tensor|\betp\b",
)
DISPATCHER = choice(
    "dispatcher",
    "How tokens reach their experts. `flex` is DeepEP or HybridEP.",
    default="allgather",
    values=("allgather", "alltoall", "flex"),
    expert="alltoall",
    time_sd=0.04,
    words="dispatcher|deep.?ep|hybrid.?ep",
)
GROUPED_GEMM = switch(
    "grouped_gemm", "Runs a rank's experts in one kernel.", needs_gpu=True, words="grouped.?(ge)?mm"
)
PERMUTE_FUSION = switch(
    "permute_fusion",
    "Fuses the sorting of tokens by expert.",
    needs_gpu=True,
    words="permut(e|ation)",
)
RECOMPUTE_BLOCK = choice(
    "recompute_block",
    "Only this many layers of each chunk are recomputed. 0 is all.",
    default=0,
    values=tuple(range(257)),
    applies=lambda x: x.recompute == "full",
    time_sd=0.005,
    memory_sd=0.005,
)
RECOMPUTE_EVERY = choice(
    "recompute_every",
    "Only every Nth layer is recomputed, whole. 0 leaves it to `recompute`.",
    default=0,
    values=tuple(range(257)),
    applies=lambda x: x.recompute != "none",
    time_sd=0.01,
    words="every.n.layers|selective.ac",
)
RECOMPUTE_MODULES = choice(
    "recompute_modules",
    "What selective recomputes: the attention core; norms and activations; or those and the MLP.",
    default="attention",
    values=("attention", "activations", "mlp"),
    expert="activations",
    applies=lambda x: x.recompute == "selective",
    words="recompute.modules",
)
EP_OVERLAP = switch(
    "ep_overlap",
    "Runs one micro-batch's all-to-alls beside another's compute.",
    applies=lambda x: x.ep > 1 and (x.pp == 1 or x.interleave > 1) and x.recompute != "full",
    needs_gpu=True,
    time_sd=0.06,
    memory_sd=0.05,
    words="overlap.moe|combined.1f1b|schedule.plan",
)
SCHEDULE = choice(
    "schedule",
    "The interleaved pipeline's schedule. The others fill its bubble with weight gradients.",
    default="1f1b",
    values=("1f1b", "zero_bubble", "zbv", "dualpipe_v"),
    applies=lambda x: x.interleave > 1,
    time_sd=0.04,
    memory_sd=0.08,
    words="zero.?bubble|dual.?pipe|stage.backward.(input|weight)",
)
HSDP = switch(
    "hsdp",
    "FSDP shards within each node, and replicates across nodes.",
    expert=None,
    applies=lambda x: x.zero >= 2 and x.dp > 2,
    words="replicate",
)
SKIP_UNUSED_SEARCH = switch(
    "skip_unused_search",
    "DDP does not search each step's graph for unused parameters.",
    applies=lambda x: x.dp > 1,
    time_sd=0.01,
    memory_sd=0.005,
    words="unused.parameters|finished reduction",
)
FP8 = switch(
    "fp8",
    "Multiplies the layers' matrices in 8 bits.",
    is_searched=False,
    is_lossy=True,
    time_sd=0.1,
    memory_sd=0.06,
    words="fp8|float8",
)
NARROW_STATE = switch(
    "narrow_state",
    "Keeps Adam's moments in bf16.",
    applies=lambda x: x.zero > 0,
    is_searched=False,
    is_lossy=True,
    words="precision.aware",
)
OFFLOAD = switch(
    "offload",
    "Keeps the optimizer's state, and its update, on the host.",
    expert=None,
    applies=lambda x: x.zero > 0,
    is_searched=False,
    time_sd=0.2,
    words="offload",
)
OF_EXPERTS = (ETP, DISPATCHER, GROUPED_GEMM, PERMUTE_FUSION, EP_OVERLAP)


def added_start_s(layout: KnobValues, other: KnobValues | None) -> float:
    """The seconds that the layout's switches add to a launch, beyond those of `other`."""
    return sum(k.start_s for k in SWITCHES if k.start_s and layout[k] and not (other and other[k]))
