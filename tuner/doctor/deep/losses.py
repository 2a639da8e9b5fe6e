"""Half precision and two ranks must train as one rank does in fp32.

An argument named `check` is the name of the finding's row in the report.
"""

from dataclasses import dataclass

from tuner.doctor.deep.testbed import Testbed
from tuner.doctor.finding import Finding
from tuner.knobs.layout import Layout
from tuner.logs.readings import DeviceReport
from tuner.spec.fields import Precision
from tuner.spec.models.model import Model

# Grouped-query attention, so that each precision takes its own code path through attention.
_MODEL = Model(arch="llama", layers=2, hidden=128, heads=4, kv_heads=2, vocab=128, seq=64)
_ONE_RANK = Layout(gbs=8, mbs=2)
PAIRS = {
    "dp2 zero2": Layout(gbs=8, mbs=2, dp=2, zero=2),
    "mp2": Layout(gbs=8, mbs=2, mp=2),
    "pp2": Layout(gbs=8, mbs=2, pp=2),
}
_STEPS = 12
# A large eps keeps Adam from hiding a wrongly scaled gradient, and from amplifying rounding.
_FLAGS = ("--lr", "0.02", "--adam-eps", "0.01")
_LEAST_FALL = 0.5  # of the reference's loss, or matching it would prove nothing
_TOLERANCE = {"bf16": 0.05, "fp16": 0.02, "fp32": 0.005}  # as a share of that fall
_FIX = "Do not train with this installation. Try another build of torch, or another GPU."


@dataclass(frozen=True)
class Reference:
    """The losses of one rank in fp32, one for each step, which other runs must match."""

    testbed: Testbed
    losses: tuple[float, ...]

    @classmethod
    def train(cls, testbed: Testbed) -> "Reference":
        """Trains the test model on one rank in fp32, and keeps its losses."""
        return cls(testbed, _losses(testbed, _ONE_RANK, "fp32"))

    @property
    def fall(self) -> float:
        """How far the loss fell from the first step to the last."""
        return self.losses[0] - self.losses[-1]

    @property
    def has_learned(self) -> bool:
        """True if the loss fell enough for a comparison with it to mean something."""
        return self.fall >= _LEAST_FALL

    def check(self) -> Finding:
        """Checks that the fp32 run itself learned."""
        first, last = self.losses[0], self.losses[-1]
        detail = f"the loss went from {first:.3f} to {last:.3f} in {_STEPS} steps"
        figures = {"first_loss": first, "last_loss": last}
        if self.has_learned:
            return Finding("fp32", "ok", detail, figures=figures)
        return Finding("fp32", "error", f"{detail}, so nothing was learned", _FIX, figures)

    def check_precision(self, precision: Precision) -> Finding:
        """Checks that one rank in half precision matches fp32, if the device supports it."""
        device = self.testbed.hardware()
        if precision == "fp16" and not self.testbed.gpus:
            return Finding(precision, "skipped", "fp16 is for GPUs")
        if precision == "bf16" and device.default_precision == "fp16":
            return Finding(precision, "skipped", f"{device.name} has no bf16")
        return self.compare(precision, _ONE_RANK, precision)

    def compare(self, check: str, layout: Layout, precision: Precision = "fp32") -> Finding:
        """Trains with this layout and precision, and compares each step's loss with fp32's."""
        losses = _losses(self.testbed, layout, precision)
        if not self.has_learned:
            return Finding(check, "skipped", "it ran, but there is no fp32 loss to compare with")
        worst = max(abs(ours - fp32) for ours, fp32 in zip(losses, self.losses, strict=True))
        allowed = _TOLERANCE[precision] * self.fall
        detail = (
            f"the loss is at most {worst:.2g} from the fp32 reference; {allowed:.2g} is allowed"
        )
        figures = {"loss_difference": worst, "allowed": allowed}
        if worst <= allowed:
            return Finding(check, "ok", detail, figures=figures)
        return Finding(check, "error", detail, _FIX, figures)


def check_link(check: str, testbed: Testbed) -> Finding:
    """Reports the bandwidth and latency of an all-reduce between two ranks."""
    if len(testbed.gpus) == 1:
        layouts = (
            "this one takes only one process, so no layout is checked"
            if testbed.gpus[0].is_exclusive
            else "the layouts below share this one, over loopback sockets"
        )
        return Finding(check, "skipped", f"timing a link takes two GPUs; {layouts}")
    rates = testbed.run(testbed.survey_launch, 2).found(DeviceReport)[0].rates
    gb_s, latency_us = rates["link_gb_s"], rates["link_latency_us"]
    detail = f"two ranks all-reduce at {gb_s:,.1f} GB/s, with {latency_us:,.0f} us a hop"
    return Finding(check, "ok", detail, figures={"link_gb_s": gb_s, "link_latency_us": latency_us})


def _losses(testbed: Testbed, layout: Layout, precision: Precision) -> tuple[float, ...]:
    """Trains the test model with this layout and precision, and returns each step's loss."""
    run = testbed.train(_MODEL, layout, *_FLAGS, steps=_STEPS, precision=precision)
    return tuple(step.loss for step in run.steps if step.loss is not None)
