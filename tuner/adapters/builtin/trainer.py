"""The built-in trainer, `python -m trials`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tuner.adapters.base import Purpose, Rehearsing, Trainer
from tuner.adapters.bindings import Binding
from tuner.adapters.context import EXPORT_STEPS, warmup_steps
from tuner.adapters.placeholders import fixed_env, with_own_values
from tuner.command.flags import Flags
from tuner.command.hiding import without_secrets
from tuner.command.launch import File, Launch, Python
from tuner.command.launchers.ranks import TORCHRUN_DEFAULTS, as_launched
from tuner.knobs.knob import Knob
from tuner.knobs.layout import CORE, CP, DP, EP, INTERLEAVE, MP, PP, ZERO, Layout
from tuner.knobs.switches import COMPILE, RECOMPUTE_BLOCK
from tuner.logs.own import OwnLog
from tuner.logs.readings import Reader
from tuner.space.rules import ONE_WAY_TO_SPLIT_TRANSFERS, SEQUENCE_RULES, Rule, largest_chunk
from tuner.spec.document import Document
from tuner.spec.job import Job, Request
from tuner.spec.models.blocks import Architecture
from tuner.spec.models.model import COST_ONLY, Model
from tuner.spec.schema import BUILT_IN, Spec
from tuner.spec.validation import validated_spec

LARGEST_BUCKET = 100_000_000  # elements
BUILT_IN_SWITCHES = (COMPILE, RECOMPUTE_BLOCK)  # searched only if the spec's `knobs` names them
_PRELOAD = "trials.preload"
_DEEPSPEED_JSON = "ds_config.json"
_STORE = "store"
_RULES = (
    Rule(
        "zero3-needs-pp1",
        ZERO,
        lambda x, p: x.zero < 3 or x.pp == 1,
        "ZeRO 3 gathers weights in an order that a pipeline (pp {x.pp}) does not keep",
        "Allow knobs.pp 1, or a lower knobs.zero",
    ),
    Rule(
        "cp-divides-heads",
        CP,
        lambda x, p: x.cp == 1 or _model_of(p.spec).heads % (x.mp * x.cp) == 0,
        "cp ranks trade tokens for heads, and mp {x.mp} x cp {x.cp} does not divide {m.heads}",
        "Lower knobs.cp or knobs.mp",
    ),
    Rule(
        "ep-divides-replicas",
        EP,
        lambda x, p: x.dp * x.cp % x.ep == 0,
        "experts are spread over dp {x.dp} x cp {x.cp}, which ep {x.ep} does not divide",
        "Lower knobs.ep, knobs.mp or knobs.pp",
    ),
    Rule(
        "zero3-needs-ep1",
        ZERO,
        lambda x, p: x.zero < 3 or x.ep == 1,
        "ZeRO 3 cannot gather experts that ep {x.ep} has spread",
        "Allow knobs.ep 1, or a lower knobs.zero",
    ),
    *SEQUENCE_RULES,
    ONE_WAY_TO_SPLIT_TRANSFERS,
    Rule(
        "compile-needs-no-dropout",
        COMPILE,
        lambda x, p: not (x[COMPILE] and _model_of(p.spec).dropout),
        "a compiled layer cannot seed each mask of dropout {m.dropout}",
        "Allow knobs.compile false, or set model.dropout 0",
    ),
    Rule(
        "compile-needs-no-experts",
        COMPILE,
        lambda x, p: not x[COMPILE] or _model_of(p.spec).experts == 1,
        "a layer is compiled for fixed shapes, which the tokens of {m.experts} experts lack",
        "Allow knobs.compile false",
    ),
    Rule(
        "block-needs-single-layers",
        RECOMPUTE_BLOCK,
        lambda x, p: not x[RECOMPUTE_BLOCK] or x.recompute_layers == 1,
        "recompute_block checkpoints each layer alone, not {x.recompute_layers} together",
        "Allow knobs.recompute_layers 1, or knobs.recompute_block 0",
    ),
    Rule(
        "block-below-chunk",
        RECOMPUTE_BLOCK,
        lambda x, p: x[RECOMPUTE_BLOCK] < largest_chunk(x, p),
        "recompute_block covers every chunk at pp {x.pp} and interleave {x.interleave}, as 0 does",
        "Lower knobs.recompute_block",
    ),
)


class BuiltinTrainer(Trainer):
    """The trainer of a spec with no command: tune's own, on DeepSpeed."""

    kind = BUILT_IN
    can_shorten = True
    bindings = tuple(map(Binding, (*CORE, *BUILT_IN_SWITCHES)))  # `launch` writes them by name

    def checked_spec(self, content: dict[str, Any], documents: list[Document]) -> Spec:
        """The validated spec, which must ask for nothing that this trainer lacks."""
        spec = without_secrets(validated_spec(content, documents, self.own_knobs))
        document = documents[0]
        if spec.model is None:
            fix = "Set it, or start from a preset with `extends`."
            raise document.error(None, f"model: is missing. {fix}")
        for key, why in _lacking(spec):
            raise document.error(document.lines.get(key), f"{'.'.join(key)}: {why}")
        # `baseline` and `layouts` would lose a switch that is not in `knobs`, so it is pinned.
        named = {name for x in (spec.baseline, *spec.layouts) if x for name in x.as_dict()}
        named -= dict(spec.knobs).keys()
        pins = {knob.name: (knob.default,) for knob in self.own_knobs if knob.name in named}
        knobs = spec.knobs.model_copy(update=pins)
        return spec.model_copy(update={"knobs": knobs}) if pins else spec

    def survey(self, request: Request) -> Launch:
        command = (Python(), "-m", "trials.survey", request.device, File(_STORE))
        env = _environment(request) | fixed_env(request.spec)
        # With a trial's variables, the survey's rank server and its imports serve the trials too.
        defaults = TORCHRUN_DEFAULTS | _defaults(request)
        return Launch(command, env, {_STORE: ""}, preload=_PRELOAD, defaults=defaults)

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        model, limits = _model_of(job.spec), job.spec.trial
        tying_flag = "tied_embeddings" if model.is_tied else "no_tied_embeddings"
        settings = {
            **model.model_dump(exclude_defaults=True, exclude={"tied_embeddings"}),
            "ffn": model.ffn_size,
            tying_flag: model.tied_embeddings is not None,
            **{knob.name: layout[knob] for knob in CORE},
            **{k.name: layout[k] for k in BUILT_IN_SWITCHES if layout[k] != k.default},
            "device": job.device,
            "precision": job.precision,
            "memory_mib": job.memory_mib,
            # Longer than the tuner's own limits, so that it is the tuner that calls a hang.
            "timeout_s": round(2 * max(limits.startup_timeout, limits.step_timeout)) + 1,
            "warmup_steps": warmup_steps(job.spec, layout),
            **(_training(job.spec) if purpose == "export" else self._trial(job, layout, purpose)),
        }
        flags = Flags(()).setting((name.replace("_", "-"), v) for name, v in settings.items())
        files = ("--deepspeed-config", File(_DEEPSPEED_JSON), "--local-store", File(_STORE))
        env = _environment(job) | job.spec.env
        launch = Launch(
            command=(Python(), "-m", "trials", *flags.words, *files),
            env={name: with_own_values(text, layout) for name, text in env.items()},
            files={_DEEPSPEED_JSON: _deepspeed_json(job, layout), _STORE: ""},
            preload=_PRELOAD if purpose == "search" else None,
            secrets=job.spec.secrets,
            defaults=_defaults(job),
        )
        return as_launched(launch, job, head=3)

    def reader(self, spec: Spec) -> Reader:
        return OwnLog()

    def knobs(self, spec: Spec) -> Sequence[Knob]:
        return [k for k in super().knobs(spec) if k is not CP or _model_of(spec).arch != "vit"]

    def why_not(self, knob: Knob) -> str:
        return "a ViT has no context to split"

    def rules(self, spec: Spec) -> Sequence[Rule]:
        return _RULES

    def resuming(self, spec: Spec) -> Mapping[Knob, str]:
        why = "each rank saves its own shard of the weights and of the optimizer's state"
        return dict.fromkeys((MP, PP, CP, DP, EP, INTERLEAVE, ZERO), why)

    def rehearsing(self, spec: Spec) -> Rehearsing:
        def faked(launch: Launch, steps: int) -> Launch:
            words = ("--steps", str(steps), "--fake-process-group")
            return replace(launch, command=(*launch.command, *words))

        return Rehearsing(faked=faked, replicas_differ=True)

    def balances_routing(self, spec: Spec) -> bool:
        return _model_of(spec).experts > 1

    def _trial(self, job: Job, layout: Layout, purpose: Purpose) -> dict[str, object]:
        """The settings that only a trial has: its length, short steps, routing and data."""
        spec, limits = job.spec, job.spec.trial
        counts = self._context(job, layout, purpose).short_counts
        timed = limits.most_steps * (2 if counts or not limits.max_steps else 1)
        data_keys = {"data", "data_type"} if limits.real_data else set()
        return {
            # The tuner ends it sooner if it can.
            "steps": warmup_steps(spec, layout) + timed,
            "short_steps": counts and ",".join(map(str, counts)),
            "balanced_routing": self.balances_routing(spec),
            "rehearse_save": purpose == "confirm" and spec.training.checkpoints is not None,
            **spec.training.model_dump(include=data_keys),
        }


def _model_of(spec: Spec) -> Model:
    assert spec.model is not None, "a spec for the built-in trainer is refused without one"
    return spec.model


def _lacking(spec: Spec) -> Iterator[tuple[tuple[str, str], str]]:
    """Each key of the spec that asks for what the trainer cannot do, with the reason."""
    model = _model_of(spec)
    if model.experts > 1 and model.arch != "llama":
        yield ("model", "experts"), "the built-in trainer has them only in arch llama."
    why = (
        "the built-in trainer cannot train this model. Give your own trainer's command after "
        "`--`; `tune plan` needs none."
    )
    yield from ((("model", name), why) for name in COST_ONLY if getattr(model, name))
    if model.arch == "vit" and spec.training.data:
        yield ("training", "data"), "the built-in ViT has only synthetic images."


def _training(spec: Spec) -> dict[str, object]:
    """The settings that only an exported script has: the spec's `training` section."""
    settings = spec.training.model_dump(exclude={"checkpoints"})
    steps = spec.training.steps or EXPORT_STEPS
    return settings | {"steps": steps, "save": spec.training.checkpoints}


def _environment(request: Request) -> dict[str, str]:
    """The variables that every rank gets, over the shell's."""
    return {
        "DS_ACCELERATOR": request.device,
        "PYTHONSAFEPATH": "1",  # a ./trials folder of the user's must not shadow the trainer
    }


def _defaults(request: Request) -> dict[str, str]:
    """The variables that a rank gets unless the shell sets them."""
    # NCCL otherwise makes an algorithm's buffers at its first use, when torch holds the device.
    connects_early = {"NCCL_RUNTIME_CONNECT": "0"} if request.device == "cuda" else {}
    return {"OMP_NUM_THREADS": "1", **connects_early}


def bucket_elements(model: Architecture) -> int:
    """A ZeRO bucket's size in elements: two of the largest matrices, before mp splits them.

    DeepSpeed's default of 500M ignores the model.
    """
    return 2 * model.hidden * max(model.ffn, 3 * model.hidden)


def _deepspeed_json(job: Job, layout: Layout) -> str:
    """The DeepSpeed config for a layout, with ZeRO's buckets sized to the model."""
    model = _model_of(job.spec)
    widest = max(model.ffn_size, 3 * model.hidden)
    bucket = min(bucket_elements(model.architecture) // (2 * layout.mp) * 2, LARGEST_BUCKET)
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
        "train_batch_size": layout.gbs * layout.cp,  # it takes cp ranks for dp ranks
        "train_micro_batch_size_per_gpu": layout.mbs,
        "gradient_accumulation_steps": layout.micro_batches,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": job.precision == "bf16"},
        "fp16": {"enabled": job.precision == "fp16"},
        "zero_optimization": zero,
    }
    return json.dumps(config, indent=2) + "\n"
