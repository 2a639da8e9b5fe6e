"""The words that people use in headings, and the column that each name stands for.

A figure is a measured time, throughput or memory peak. A setting is any other column.
"""

import difflib
import re
from functools import lru_cache

from tuner.knobs.layout import SYNONYMS
from tuner.tables.case_names import ACCUMULATION, NODES
from tuner.tables.rows import Run

# Fields that a table may have, but that are not columns of a `Run`.
TOKENS_PER_S = "tokens_per_s"
SPEED = "speed"  # a step time or a throughput; its unit tells which
OOM = "oom"  # yes or no
BATCH = "batch"  # may be mbs or gbs, so it is only a note
IGNORED = "ignore"
EACH = " of each GPU"  # the suffix of a per-GPU rate's name

MEMORY = ("mem_alloc_mib", "mem_reserved_mib")
FIGURES = (*MEMORY, SPEED)
SIZES, TIMES, RATES = ("mib", "gib"), ("s", "ms"), ("samples/s", "tokens/s", "steps/s")

# Other spellings of a word, and its Chinese. The empty word says nothing about a column.
_SPELLINGS = {
    "": "of the in 的",
    "num": "# n nb number count 数 数量",
    "pct": "% percent",
    "size": "degree 大小 规模 度",
    "batch": "批 批次 批量",
    "batch size": "bs bsz",
    "micro": "微",
    "global": "全局",
    "gpu": "npu card 卡 显卡",
    "gpus": "npus cards devices ranks",
    "hardware": "硬件 设备",
    "node": "节点",
    "model": "模型",
    "name": "名称",
    "mode": "模式",
    "params": "parameters 参数量",
    "layer": "层",
    "seq": "sequence 序列",
    "len": "length 长度",
    "parallel": "parallelism 并行",
    "tensor": "张量",
    "pipeline": "pipe 流水线 流水",
    "data": "数据",
    "expert": "专家",
    "context": "ctx 上下文",
    "grad": "gradient 梯度",
    "acc": "accum accumulation 累积 累加",
    "act": "activation activations 激活",
    "ckpt": "checkpoint checkpointing 检查点",
    "recompute": "recomputation 重计算",
    "precision": "dtype 精度",
    "config": "configuration 配置",
    "method": "strategy 方法 方案 策略",
    "framework": "框架",
    "status": "状态 结果",
    "note": "notes comment comments remark remarks 备注 说明",
    "step": "it iter iteration 步 单步 每步 迭代",
    "time": "timing 时间 耗时 用时",
    "step time": "steptime itertime",
    "latency": "延迟 时延",
    "throughput": "speed performance perf 吞吐 吞吐量 速度 性能",
    "train": "training 训练",
    "mem": "memory vram gram hbm 显存",
    "used": "usage use footprint consumption 占用 消耗",
    "alloc": "allocated active",
    "reserved": "resv rsvd",
    "max": "maximum 最大",
    "peak": "峰值",
    "mean": "avg average 平均",
    "median": "p50 中位数",
    "per": "/",
    "per gpu": "单卡 每卡",
    "s": "秒",
    "ms": "毫秒",
    "samples": "样本",
}
_WORDS = {other: word for word, others in _SPELLINGS.items() for other in others.split()}
_CHINESE = sorted((word for word in _WORDS if not word.isascii()), key=len, reverse=True)
_WORD = re.compile(rf"{'|'.join(_CHINESE)}|[a-z0-9]+|[^\W_]|[#%/]")
_OFTEN_MISSPELT = (
    *("latency", "throughput", "memory", "allocated", "reserved", "parallel", "pipeline", "global"),
    *("sequence", "precision", "interleaved", "checkpointing", "accumulation", "hidden", "length"),
)

# Each pattern is for a name's words, joined with no spaces.
_PARALLEL = "(model)?parallel(size)?"
_BATCH = "(train)?batch(size)?"
_SETTINGS = {
    "case": "(case|test|testcase|config|experiment|run|benchmark|recipe)(name)?|name|variant|mode"
    "|setup|settings?|layout|(parallel)?(method|config)|parallel",
    "model": "(model)?(size|params)|numparams|modelname",
    "build": "version|commit|branch",
    "framework": "trainer",
    "gpu": "gpu(name|type|model)|device|hardware|accelerator",
    "gpus": "(num|n|total)gpus?|gpus?num|worldsize",
    NODES: "(num|n)?nodes?|nodes?num",
    "gpus_per_node": "gpus?(per)?node",
    "layers": "(num|n)(hidden)?layers|layernum",
    "hidden": "hidden(size|dim)|hs|dmodel",
    "heads": "(num|n)?(attention)?heads|nah",
    "seq": "sl|(max)?(seq|context|cutoff)(len|length)(t|tokens)?|maxlen",
    "vocab": "vocabsize|vocabulary",
    "precision": "(mixed)?precision(mode)?",
    "dp": f"dpsize|data{_PARALLEL}",
    "mp": f"[tm]psize|(tensor|model){_PARALLEL}",
    "pp": f"ppsize|pipeline{_PARALLEL}",
    "cp": f"cpsize|context{_PARALLEL}",
    "ep": f"epsize|expert{_PARALLEL}",
    "mbs": f"(train)?(micro|local|device){_BATCH}(pergpu)?|pergpu{_BATCH}|({_BATCH}|mbs)pergpu",
    "gbs": f"(global|total|effective){_BATCH}",
    BATCH: _BATCH,
    ACCUMULATION: "gas?|acc|(grad)?acc(steps?)?|(num)?microbatches|nummicrobatch|micronum",
    "interleave": f"interleaved|vpp?(size)?|virtualpipeline({_PARALLEL})?",
    "scatter_gather": "scattered",
    "sequence_parallel": "sp",
    "zero": "zerostage",
    "recompute": "ac|(act|grad)ckpt|ckpt|actrecompute|recomputegranularity",
    "recompute_layers": "acchunks?",
    "partition_activations": "dac|partitioned",
    "tflops": "(throughput)?(pergpu)?(model|achieved)?tflops?(per)?(s|sec)?(pergpu)?",
    "status": "result|state|outcome|success|passed|converged",
    "note": "error(message)?|failure",
    OOM: "oom|outmem",
    # These follow from the other columns.
    IGNORED: "btokens(perday)?|estaggrpetaflops|[mh]fu(pct)?|unnamed0|num|std(dev)?"
    "|(speedup|delta|\u03b4|diff|difference|change|ratio|gain|improvement|加速比)(pct|x)?",
}
_SETTING = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _SETTINGS.items()))

_STATISTICS = {"mean", "median", "steady", "state", "warm"}
_OF_MEMORY = {"mem", "alloc", "reserved", "peak", "max", "used", "gpu", "cuda", "nvidia", "smi"}
_OF_A_STEP = {"time", "latency", "duration", "elapsed", "wall", "per", "step", "batch"}
_OF_A_RUN = {"train", "total", "global", "overall", "e2e"}


@lru_cache(maxsize=4096)
def _usual(word: str) -> str:
    """Returns a word's usual spelling, which may be several words or none."""
    alike = [w for w in _OFTEN_MISSPELT if w[0] == word[0] and abs(len(w) - len(word)) <= 1]
    word = next(iter(difflib.get_close_matches(word, alike, 1, 0.8)), word)
    return _WORDS.get(word, word)


def words_of(name: str) -> list[str]:
    """Splits a name into words in their usual spelling. A long word may have a letter wrong."""
    return " ".join(map(_usual, _WORD.findall(name.lower()))).split()


# Figures are read with their units: `GPU mem (GiB)` is a peak, and `steps` is a count.
_COLUMNS = (name for name in Run.model_fields if not re.search("_(s|[mg]ib)$", name))
_NAMED = {"".join(words_of(name)): name for name in _COLUMNS} | SYNONYMS


def setting_named(words: list[str]) -> str | None:
    """Returns the field that is no figure and has this name, if there is one."""
    key = re.sub("per(device|rank)", "pergpu", "".join(words))
    found = _SETTING.fullmatch(key)
    return _NAMED.get(key) or (found and found.lastgroup)


def figure_named(words: list[str], unit: str | None, *, is_per_step: bool) -> str | None:
    """Returns the figure that these words name. A unit of time or of size alone names none.

    `is_per_step` is true for a unit such as `s/it`.
    """
    named = set(words) - _STATISTICS
    if len(set(words)) < len(words):  # two headings side by side
        return None
    if named - {"train"} <= _OF_MEMORY and unit in (None, *SIZES):
        is_memory = named & {"mem", "alloc", "reserved"} or (unit and "peak" in named)
        return MEMORY["alloc" not in named] if is_memory else None
    if unit in SIZES:
        return None
    if named - _OF_A_RUN <= {"throughput"} and (unit in RATES or "throughput" in named):
        return SPEED
    if not named <= _OF_A_STEP | _OF_A_RUN:
        return None
    is_a_time = unit or named & {"time", "latency", "duration"}
    is_of_a_step = is_per_step or "step" in named or named >= {"batch", "time"}
    is_bare = named in ({"time"}, {"latency"}) or (words and not named)  # or only `median ms`
    return SPEED if is_a_time and (is_of_a_step or is_bare) else None
