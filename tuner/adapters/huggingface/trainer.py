"""Any script that hands its settings to Hugging Face's Trainer."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tuner.adapters.base import MICRO_BATCHES, Arguments, Description, Question, Rehearsing, Trainer
from tuner.adapters.bindings import checked_layout, read_values, release_of
from tuner.adapters.context import COMPILES, LaunchContext, flags_of
from tuner.adapters.huggingface import guards, reading
from tuner.adapters.huggingface.bindings import (
    BINDINGS,
    HAS_FLASH,
    OPTIONS,
    PACKAGES,
    has_flash,
    offered,
)
from tuner.adapters.huggingface.dialects import (
    AXOLOTL,
    IN_CODE,
    SWIFT,
    TRAINER,
    TRL,
    dialect_in,
    dialect_of,
)
from tuner.adapters.huggingface.reading import TrainerJob
from tuner.adapters.huggingface.rules import of_switches
from tuner.adapters.overrides import carried
from tuner.command import deepspeed_json
from tuner.command.config_files import digest_of
from tuner.command.flags import Flags
from tuner.command.launch import File
from tuner.command.launchers import accelerate
from tuner.command.line import CommandLine
from tuner.command.sources import line_with, sources_of
from tuner.errors import InputError
from tuner.knobs.knob import Knob
from tuner.knobs.layout import CP, DP, MBS, MP, RECOMPUTE, ZERO
from tuner.knobs.levers import PADDING_FREE, SORT_BY_LENGTH
from tuner.knobs.switches import COMPILE, OVERLAP_GRAD_REDUCE
from tuner.logs.formats.huggingface import HuggingFaceLog
from tuner.logs.readings import Reader
from tuner.space.rules import HSDP_NEEDS_NODES, Rule, no_selective
from tuner.spec import schema
from tuner.spec.models.model import Model
from tuner.spec.schema import Command, Setting, Spec

_ARGUMENTS = "arguments"  # a command's setting, if its script builds them
_UNSET = (None, "no", "false", "False")
_FSDP_FILE = File("fsdp_config.json")
_NO_ENGINE = dict.fromkeys(
    ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_PARALLELISM_CONFIG"),
    "false",
) | {"ACCELERATE_MIXED_PRECISION": "no"}
_OTHER_ENGINES = ("USE_RAY", "USE_MCA", "USE_V1", "USE_MEGATRON_BRIDGE")  # LLaMA-Factory's
_NO_TELEMETRY = {"AXOLOTL_DO_NOT_TRACK": "1"}


class HuggingFace(Trainer):
    """A script or a tool built on Hugging Face's Trainer, under DDP, FSDP or DeepSpeed."""

    kind = "hf-trainer"
    can_shorten = False  # on a GPU, with samples of uneven length, short steps were 13-19% low
    bindings = BINDINGS

    def recognises(self, line: CommandLine) -> bool:
        dialect, flags = dialect_of(line), line.flags
        if dialect not in (TRAINER, TRL) or (dialect is TRL and flags.has("config")):
            return True
        with suppress(InputError):
            flags = TrainerJob(line, dialect, 1).stated
        has_model = flags.has("model_name_or_path", "do_train")
        return flags.has(reading.MBS) or (has_model and (dialect is TRL or flags.has("output_dir")))

    def still_recognises(self, line: CommandLine) -> bool:
        """A script may share the Trainer's flags and have a loop of its own."""
        job = TrainerJob(line, dialect_of(line), 1)
        return "loss_modules" in line.answer or not (job.dialect is IN_CODE or job.has_own_loop)

    def rehearsing(self, spec: Spec) -> Rehearsing:
        return Rehearsing(replicas_differ=_has_deepspeed(spec.command))

    def caches(self, spec: Spec) -> Sequence[str]:
        return list(filter(None, [flags_of(spec).value("cache_dir")]))

    def question(self, line: CommandLine) -> Question | None:
        job = TrainerJob(line, dialect_of(line), 1)
        if job.has_own_loop:
            return None
        flags = (
            line.flags
            if job.dialect is IN_CODE
            else guards.for_a_trial(
                line.flags, job.dialect, Flags.of(job.config), reading.ASKED_STEPS
            )
        )
        if job.dialect in (SWIFT, AXOLOTL) and job.stated.has("deepspeed"):  # they start it early
            flags = job.dialect.setting(flags, {"deepspeed": None})
        env = _NO_ENGINE | _NO_TELEMETRY
        return Question("trainers.huggingface_asking", "transformers", flags, env, {}, PACKAGES)

    def sketch(self, model: Model) -> Sequence[str] | None:
        stage = json.dumps({"zero_optimization": {"stage": 2}})
        settings = {reading.MBS: 1, "block_size": model.seq, "bf16": True, "deepspeed": stage}
        return ("python", "train.py", *map(str, Flags.of(settings).words))

    def describe(self, line: CommandLine, gpus: int) -> Description:
        job = TrainerJob(line, dialect_of(line), line.ranks or gpus)
        settings, text = job.settings, job.deepspeed_json
        _refuse_what_cannot_be_overridden(job)
        own = checked_layout(values := read_values(BINDINGS, job))
        is_named = job.named_stage is not None and "offload" not in str(settings.value("deepspeed"))
        stages = deepspeed_json.zero_stages(text or "{}") if text or is_named else [job.zero]
        has_file = job.stated.has("fsdp_config") and job.dialect is not AXOLOTL
        is_fsdp2 = str((job.fsdp_config or {}).get("version")) == "2"
        may_reshard = is_fsdp2 and (has_file or "FSDP_VERSION" in line.env)
        stages = [2, 3] if may_reshard else stages
        major = str(line.answer.get("version", "4")).partition(".")[0]
        # No flag sets a file's value back to None.
        cannot_unset = job.dialect in (TRAINER, TRL) and job.config.get("resume_from_checkpoint")
        deepspeed = release_of(line, "deepspeed")
        has_new_options = OPTIONS in line.answer.get("names", ()) or job.stated.has(OPTIONS)
        features = {
            job.dialect.name: job.dialect is not TRAINER,
            schema.PLAIN_ATTENTION: settings.value("attn_implementation") == "eager",
            schema.UNEVEN_LENGTHS: not settings.has("block_size"),
            COMPILES: job.compiles,
            schema.CHUNKS_LOSS: job.chunks_loss,
            schema.NEEDS_PROBE: "set_in_code" in line.answer
            or cannot_unset
            or job.dialect is IN_CODE,
            schema.ADAPTERS: job.has_adapters and "frozen" not in line.answer,
            schema.NO_MASTER: not job.has_master,
            HAS_FLASH: has_flash(job),
            reading.MAY_RESHARD: may_reshard,
            reading.FSDP: job.fsdp_config is not None,
            reading.FSDP_RECOMPUTES: job.fsdp_recomputes,
            reading.NAMED_STAGE: is_named,
            reading.COUNTS_TOKENS: settings.value("include_num_input_tokens_seen") not in _UNSET,
            reading.KEEPS_SAVED_MBS: major == "4",
            reading.NO_SYNC: job.fsdp_config is not None and not job.syncs_each_batch,
            reading.NO_TF32: not job.has_tf32,
            reading.OLD_OPTIONS: not has_new_options,
            reading.OVERLAP_RACES: text and () < deepspeed < (0, 19),
            reading.COMPILED_OVERLAP_RACES: text and deepspeed < (0, 19, 3),
        }
        fsdp_config = {k: v for k, v in (job.fsdp_config or {}).items() if k != "mode"}
        return Description(
            model=job.model,
            gbs=own.gbs,
            precision=job.precision,
            values=values,
            knobs={
                MBS: sorted({*(() if job.mbs_sets_rollouts else MICRO_BATCHES), own.mbs}),
                ZERO: stages,
                RECOMPUTE: [own.recompute] if job.forces_recompute else ["none", "full"],
                **({MP: [own.mp], CP: [own.cp]} if own.mp * own.cp > 1 else {}),
                **offered(job),
            },
            deepspeed_json=text,
            features=tuple(name for name, is_so in features.items() if is_so),
            sizes={k: line.answer[k] for k in ("trainable", "frozen") if k in line.answer},
            fsdp_json=json.dumps(fsdp_config) if has_file and job.fsdp_config else None,
            resolved=guards.names_set_by(Flags.of(job.config), job.dialect),
            config_digest=digest_of(job.config) if job.config else None,
            run_samples=job.max_steps * own.gbs,
            notices=list(job.notices()),
            unmodelled=job.unmodelled,
            settings={_ARGUMENTS: _where_built(line)} if job.dialect is IN_CODE else {},
        )

    def knobs(self, spec: Spec) -> Sequence[Knob]:
        present = spec.command.present
        is_split = present and present.mp * present.cp > 1
        knobs = [knob for knob in super().knobs(spec) if is_split or knob not in (MP, CP)]
        if reading.COMPILED_OVERLAP_RACES in spec.command.features:  # the later one gives way
            knobs.insert(knobs.index(OVERLAP_GRAD_REDUCE), knobs.pop(knobs.index(COMPILE)))
        return knobs

    def rules(self, spec: Spec) -> Sequence[Rule]:
        command, present = spec.command, spec.command.present
        assert present is not None
        rules = [no_selective("the Trainer recomputes whole layers or none"), HSDP_NEEDS_NODES]
        rules += of_switches(spec)
        if reading.MAY_RESHARD in command.features:
            why, fix = "FSDP2 shards as ZeRO 2 or 3", "Allow knobs.zero 2 or 3"
            rules.append(Rule("fsdp-shards", ZERO, lambda x, p: x.zero >= 2, why, fix))
        elif not _has_deepspeed(command):
            why, fix = "the ZeRO stage is DeepSpeed's to set", "Give the job a DeepSpeed config"
            rules.append(
                Rule("zero-needs-deepspeed", ZERO, lambda x, p: x.zero == present.zero, why, fix)
            )
        if CP in self.knobs(spec):
            why, fix = "the command's mp and cp stay as they are", "Leave knobs.mp and knobs.cp out"
            sizes = present.mp, present.cp
            rules.append(Rule("sizes-are-fixed", CP, lambda x, p: (x.mp, x.cp) == sizes, why, fix))
        return rules

    def arguments(self, context: LaunchContext) -> Arguments:
        command, found = context.command, _with_layout(context)
        dialect, precision, settings = dialect_in(command.features), context.job.precision, {}
        if dialect is IN_CODE:
            return _as_overrides(found, context)
        # DeepSpeed's "auto" reads the Trainer's flag, and not accelerate's variable.
        is_accelerates = context.env.get("ACCELERATE_MIXED_PRECISION") == precision
        # A bare launcher does not set that variable at all.
        needs_flag = (command.deepspeed_json and is_accelerates) or command.launcher.name == "bare"
        if needs_flag and precision != "fp32" and not found.flags.is_on(precision):
            settings[str(precision)] = True
        if context.job.device == "cpu" and dialect is not AXOLOTL:
            settings["use_cpu"] = True  # or each rank trains alone, and exits with 0
        files, flags = found.files, dialect.setting(found.flags, settings)
        batches, edits = _of_batches(context)
        found = replace(found, flags=flags, files={**files, **carried(batches)}, edits=edits)
        if not context.is_trial:
            return found
        is_probed = self.needs_probe(context.job.spec)
        return replace(
            found,
            flags=guards.for_a_trial(found.flags, dialect, Flags(command.resolved), context.steps),
            env={**found.env, **(_NO_TELEMETRY if dialect is AXOLOTL else {})},
            probe={"trainers.huggingface": _probe_settings(context)} if is_probed else {},
        )

    def needs_probe(self, spec: Spec) -> bool:
        return schema.WITHOUT_PROBE not in spec.command.features

    def resuming(self, spec: Spec) -> Mapping[Knob, str]:
        command, found = spec.command, {}
        if _has_deepspeed(command):
            why = "DeepSpeed saves each rank's shard; convert it with ds_to_universal.py first"
            found = {ZERO: why, DP: why}
        if reading.KEEPS_SAVED_MBS in command.features:
            found[MBS] = "before version 5, transformers resumes with the saved mbs, at another gbs"
        return found

    def engine(self, spec: Spec) -> str | None:
        if _has_deepspeed(spec.command):
            return "deepspeed"
        return "fsdp-no-sync" if reading.NO_SYNC in spec.command.features else None

    def reader(self, spec: Spec) -> Reader:
        return HuggingFaceLog()

    def guarded(self, flags: Flags, line: CommandLine) -> Flags:
        return guards.for_a_template(flags, dialect_of(line))


def _has_deepspeed(command: Command) -> bool:
    return bool(command.deepspeed_json) or reading.NAMED_STAGE in command.features


def _refuse_what_cannot_be_overridden(job: TrainerJob) -> None:
    """Refuses a command in which a trial's settings would not take effect on its ranks."""
    file, stated = job.dialect.config_file(job.line.flags), job.stated
    if job.dialect is AXOLOTL and not file:
        raise InputError("axolotl's first argument must be a YAML file on this machine. Name one.")
    if job.dialect is AXOLOTL and stated.is_on("strict"):
        raise InputError(
            f"{file}: strict: axolotl then drops a trial's guards in silence. Set it to false."
        )
    env = {**os.environ, **job.line.env}
    engines = [name for name in _OTHER_ENGINES if accelerate.is_set(env, name)]
    if name := "use_ray" if stated.is_on("use_ray") else next(iter(engines), None):
        raise InputError(
            f"{name}: this job trains through Ray or another engine than the Trainer. Turn that "
            "off, or use the template form."
        )
    sizes = [stated.count(f"dp_{kind}_size") for kind in ("shard", "replicate")]
    if sizes[0] and (needed := sizes[0] * (sizes[1] or 1) * math.prod(job.split)) != job.ranks:
        raise InputError(f"{file}: its parallel sizes need {needed} GPUs. Give --gpus {needed}.")
    for name in (reading.MBS, reading.ACCUMULATION):
        if stated.count(name) not in (None, job.settings.count(name)):
            raise InputError(
                f"the command sets {name} to {stated.count(name)}, and the script changes it to "
                f"{job.settings.count(name)}. Use the template form, with the script's own flags."
            )


def _with_layout(context: LaunchContext) -> Arguments:
    """The user's flags, variables and files with the layout in them."""
    x, command = context.layout, context.command
    flags = Flags(()) if IN_CODE.name in command.features else context.flags
    sections: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    if x.zero == 3 and not context.keeps(ZERO):  # or the run would end with no weights file
        sections["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    for binding in BINDINGS:
        for key, value in binding.changes(flags, context).items():
            section, _, name = key.rpartition(".")
            sections["env" if name.isupper() else section][name] = value
    settings, env, fsdp, files = sections[""], sections["env"], sections["fsdp"], {}
    if fsdp and command.fsdp_json:
        settings["fsdp_config"] = _FSDP_FILE
        files[_FSDP_FILE.name] = json.dumps(json.loads(command.fsdp_json) | fsdp)
    else:
        env = {f"FSDP_{name.upper()}": value for name, value in fsdp.items()} | env
    if command.deepspeed_json:
        settings["deepspeed"] = deepspeed_json.FILE
    variables = {"ACCELERATE_DEEPSPEED_ZERO_STAGE": x.zero}
    variables["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = x.micro_batches
    env |= {name: value for name, value in variables.items() if name in context.env}
    flags = dialect_in(command.features).setting(flags, settings)
    found = Arguments(flags, {k: json.dumps(value).strip('"') for k, value in env.items()}, files)
    return found.with_deepspeed_json(context, zero_optimization=sections["zero_optimization"])


def _of_batches(context: LaunchContext) -> tuple[dict[str, dict[str, bool]], tuple[str, ...]]:
    """The overrides for the levers that no setting has, and the edits that would stand in."""
    pulled = [knob for knob in (SORT_BY_LENGTH, PADDING_FREE) if context.layout[knob]]
    edits = tuple(
        f"{each.name} has no setting: keep the script's set_in_batches" for each in pulled
    )
    return {"batches": {knob.name: True for knob in pulled}}, edits


def _where_built(line: CommandLine) -> Setting:
    where = line_with(r"(TrainingArguments|[OTD]Config|Trainer)\(", sources_of(line))
    return Setting(spellings=(_ARGUMENTS,), library="transformers", where=where or line.program)


def _as_overrides(found: Arguments, context: LaunchContext) -> Arguments:
    """The same settings, for a script that builds the Trainer's arguments itself."""
    values: dict[str, Any] = {}
    for name, value in zip(found.flags.words[::2], found.flags.words[1::2], strict=True):
        is_json = isinstance(value, str) and re.fullmatch(r"true|false|\d+", value)
        values[str(name).removeprefix("--")] = json.loads(str(value)) if is_json else value or None
    where = context.command.settings[_ARGUMENTS].where
    shown = {k: found.files[v.name] if isinstance(v, File) else v for k, v in values.items()}
    edits = tuple(f"{where}: {name}={value}" for name, value in shown.items())
    values |= {"max_steps": context.steps} if context.is_trial else {}
    env = {"ACCELERATE_USE_CPU": "true"} if context.job.device == "cpu" else {}
    batches, more = _of_batches(context)
    files = {**found.files, **carried({"transformers": values, **batches})}
    probe = {"trainers.huggingface": _probe_settings(context)}
    return Arguments(context.flags, {**found.env, **env}, files, probe, edits=edits + more)


def _probe_settings(context: LaunchContext) -> dict[str, object]:
    """The probe's settings in a trial. The baseline is the user's job, whatever it does."""
    x, command, expected = context.layout, context.command, dict[str, str]()
    if not context.is_baseline:
        if not context.keeps(RECOMPUTE) or x.recompute == "none":
            expected["recompute"] = x.recompute
        if _has_deepspeed(command):
            expected["engine"] = f"ZeRO {x.zero}"
        if context.switches(COMPILE):
            expected["compile"] = "on" if x[COMPILE] else "off"
    if reading.FSDP in command.features and context.job.device == "cuda" and context.job.gpus > 1:
        expected["engine"] = "FSDP"
    model, length = context.job.spec.model, context.flags.value(*reading.LENGTHS) or ""
    return {
        "steps": context.steps,
        "expected": expected,
        "stated_length": int(length) if length.isdecimal() else model and model.seq,
        "evaluates": guards.evaluates(context.flags, Flags(command.resolved)),
        "counts_tokens": reading.COUNTS_TOKENS in command.features,
        "split_by_wrapper": x.mp * x.cp if dialect_in(command.features) in (SWIFT, AXOLOTL) else 1,
    }
