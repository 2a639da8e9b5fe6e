"""The built-in trainer, `python -m trials`."""

import json
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from tuner.space.layout import Layout
from tuner.space.shortening import short_counts
from tuner.spec.fields import Precision
from tuner.spec.job import Job, Request
from tuner.spec.profile import Rate
from tuner.trainers.base import DeviceReport, Purpose, Reading, Started, Step
from tuner.trainers.launch import File, Launch, Python

EXPORT_STEPS = 1000
_PRELOAD = "trials.preload"
_DEEPSPEED_JSON = "ds_config.json"
_STORE = "store"
_MARK = "[trials] "
_KNOBS = (
    *("dp", "mp", "pp", "gbs", "mbs", "interleave", "scatter_gather", "zero"),
    *("recompute", "recompute_layers", "partition_activations"),
)


class BuiltinTrainer:
    def probe(self, request: Request) -> Launch:
        command = (Python(), "-m", "trials.probe", request.device, File(_STORE))
        return Launch(command, _environment(request), {_STORE: ""}, preload=_PRELOAD)

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        model, limits = job.spec.model, job.spec.trial
        settings = {
            **model.model_dump(),
            "ffn": model.ffn_size,
            **{knob: getattr(layout, knob) for knob in _KNOBS},
            "device": job.device,
            "precision": job.precision,
            "memory_mib": job.memory_mib,
            # Longer than the tuner's own limits, so that it is the tuner that calls a hang.
            "timeout_s": round(2 * max(limits.startup_timeout, limits.step_timeout)) + 1,
            "warmup_steps": limits.warmup_steps,
            **_length(job, layout, purpose),
        }
        flags = [word for name, value in settings.items() for word in _flag(name, value)]
        files = ("--deepspeed-config", File(_DEEPSPEED_JSON), "--local-store", File(_STORE))
        return Launch(
            command=(Python(), "-m", "trials", *flags, *files),
            env=_environment(job),
            files={_DEEPSPEED_JSON: _deepspeed_json(job, layout), _STORE: ""},
            preload=_PRELOAD if purpose == "search" else None,
        )

    def read(self, line: str) -> Reading | None:
        _, mark, text = line.partition(_MARK)
        try:
            return _LINE.validate_json(text).reading() if mark else None
        except ValidationError:
            return None


def _length(job: Job, layout: Layout, purpose: Purpose) -> dict[str, object]:
    limits = job.spec.trial
    if purpose == "export":
        return {"steps": EXPORT_STEPS}
    most = limits.most_steps  # the tuner ends it sooner if it can
    if purpose == "search" and limits.shorten and (counts := short_counts(layout)):
        return {"steps": limits.warmup_steps + 2 * most, "short_steps": ",".join(map(str, counts))}
    return {"steps": limits.warmup_steps + most}


def _flag(name: str, value: object) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if value is None or value is False:
        return []
    return [flag] if value is True else [flag, str(value)]


def _environment(request: Request) -> dict[str, str]:
    return {
        "DS_ACCELERATOR": request.device,
        "OMP_NUM_THREADS": "1",
        "PYTHONSAFEPATH": "1",  # a ./trials folder of the user's must not shadow the trainer
        **request.spec.env,
    }


def _deepspeed_json(job: Job, layout: Layout) -> str:
    model = job.spec.model
    widest = max(model.ffn_size, 3 * model.hidden)
    # Two of the rank's largest matrices. DeepSpeed's default, 500M elements, ignores the model.
    bucket = min(2 * (model.hidden * widest // layout.mp), 100_000_000)
    zero = {"stage": layout.zero}
    if layout.zero:
        zero |= {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if layout.zero == 3:
        zero |= {
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 3 * bucket,
            "stage3_max_reuse_distance": 3 * bucket,
            "stage3_param_persistence_threshold": widest,
        }
    config = {
        "train_batch_size": layout.gbs,
        "train_micro_batch_size_per_gpu": layout.mbs,
        "gradient_accumulation_steps": layout.micro_batches,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": job.precision == "bf16"},
        "fp16": {"enabled": job.precision == "fp16"},
        "zero_optimization": zero,
    }
    return json.dumps(config, indent=2) + "\n"


class _ProbeLine(BaseModel):
    event: Literal["probe"]
    device: str
    memory_mib: float | None
    precision: Precision
    software: dict[str, str]
    context_mib: float
    rates: dict[str, Rate | None]

    def reading(self) -> Reading:
        rates = {name: rate for name, rate in self.rates.items() if rate}
        return DeviceReport(
            self.device, self.memory_mib, self.precision, self.software, self.context_mib, rates
        )


class _StartLine(BaseModel):
    event: Literal["start"]

    def reading(self) -> Reading:
        return Started()


class _StepLine(BaseModel):
    event: Literal["step"]
    step: int
    step_s: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    loss: float | None
    warmup: bool
    skipped: bool
    micro_batches: int
    mem_alloc_mib: float | None
    mem_reserved_mib: float | None

    def reading(self) -> Reading:
        figures = self.model_dump(exclude={"event", "step", "warmup", "skipped"})
        return Step(self.step, is_timed=not (self.warmup or self.skipped), **figures)


_LINE: TypeAdapter[_ProbeLine | _StartLine | _StepLine] = TypeAdapter(
    Annotated[_ProbeLine | _StartLine | _StepLine, Field(discriminator="event")]
)
