"""The built-in trainer, `python -m trials`."""

import json
from collections.abc import Sequence

from tuner.logs.own import OwnLog
from tuner.logs.readings import Reader
from tuner.space.layout import Layout
from tuner.space.rules import Rule, switched_off
from tuner.space.shortening import short_counts
from tuner.spec.job import Job, Request
from tuner.spec.schema import Model, Spec
from tuner.trainers.base import EXPORT_STEPS, Purpose
from tuner.trainers.launch import File, Launch, Python

SHAPE = {"layers", "hidden", "heads", "ffn", "vocab", "seq", "dropout"}
_PRELOAD = "trials.preload"
_DEEPSPEED_JSON = "ds_config.json"
_STORE = "store"
_KNOBS = (
    *("dp", "mp", "pp", "gbs", "mbs", "interleave", "scatter_gather", "zero"),
    *("recompute", "recompute_layers", "partition_activations"),
)
_RULES = (
    Rule(
        "zero3-needs-pp1",
        "zero",
        lambda x, p: x.zero < 3 or x.pp == 1,
        "ZeRO 3 gathers weights in an order that a pipeline (pp {x.pp}) does not keep",
        "Allow knobs.pp 1, or a lower knobs.zero",
    ),
    switched_off("cp", "the built-in trainer has no context parallelism"),
    switched_off("sequence_parallel", "the built-in trainer has no sequence parallelism"),
)


class BuiltinTrainer:
    def probe(self, request: Request) -> Launch:
        command = (Python(), "-m", "trials.probe", request.device, File(_STORE))
        return Launch(command, _environment(request), {_STORE: ""}, preload=_PRELOAD)

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        model, limits = _model_of(job.spec), job.spec.trial
        settings = {
            **model.model_dump(include=SHAPE),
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
            secrets=job.spec.secrets,
        )

    def reader(self, spec: Spec) -> Reader:
        return OwnLog()

    def rules(self, spec: Spec) -> Sequence[Rule]:
        return _RULES


def _model_of(spec: Spec) -> Model:
    assert spec.model is not None, "a spec for the built-in trainer is refused without one"
    return spec.model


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
    model = _model_of(job.spec)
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
