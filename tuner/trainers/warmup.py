"""The warm-up that a command's own flags announce."""

import re

from tuner.spec.schema import Spec

COMPILES = "compiles"  # a trainer's feature: its config file turns torch.compile on
_OFF = r"(?![ =](?:false|no|none|off|0)\b)"
_COMPILE = re.compile(
    rf"(?<![\w-])--(?:\w+\.)?(?:torch[_-])?compile(?:\.enable|[_-]backend|[_-]mode)?(?![\w.-]){_OFF}"
    rf"|ACCELERATE_DYNAMO_BACKEND(?==){_OFF}",
    re.I,
)
_GRAPHS = re.compile(rf"--(?:enable.|external.)?cuda.graphs?(?:.impl)?(?![\w-]){_OFF}", re.I)
_EAGER_STEPS = re.compile(r"--cuda.graph.warmup.steps[ =](\d{1,3})\b")
_COMPILE_STEPS = 5  # the first step compiles, and the next few recompile for new shapes
_USUAL_EAGER_STEPS = 3  # Megatron's default before it captures its graphs


def warmup_steps(spec: Spec) -> int:
    """The applied steps that are never timed. A trial may find that more were warm-up."""
    found = [spec.trial.warmup_steps]
    if spec.trainer:
        text = " ".join([*spec.trainer.command, *(f"{k}={v}" for k, v in spec.env.items())])
        if COMPILES in spec.trainer.features or _COMPILE.search(text):
            found.append(_COMPILE_STEPS)
        if (eager := _EAGER_STEPS.search(text)) or _GRAPHS.search(text):
            found.append((int(eager[1]) if eager else _USUAL_EAGER_STEPS) + 1)  # and the capture
    return max(found)
