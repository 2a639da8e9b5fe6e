"""A switch is on by default only where it keeps the job. Each answer here is a trainer's."""

import json

import pytest

from tests.support.commands import Reading, flags_in, write
from tuner.adapters import pinning
from tuner.adapters.registry import problem_of_job, trainer_of
from tuner.cost.arrays import LayoutColumns
from tuner.cost.cases import setting_of_job
from tuner.cost.memory.peak import tensors_of
from tuner.errors import InputError
from tuner.knobs.layout import Layout
from tuner.knobs.switches import (
    COMPILE,
    FP8,
    FUSED_LOSS,
    GROUPED_GEMM,
    OVERLAP_GRAD_REDUCE,
    TP_OVERLAP,
)
from tuner.rehearsal.launches import rehearsing
from tuner.space.switching import Switches
from tuner.spec.schema import CHUNKS_LOSS
from tuner.study.asking import Answer

GPT = """python pretrain_gpt.py --num-layers 2 --hidden-size 1024 --num-attention-heads 2
    --seq-length 2048 --micro-batch-size 2 --global-batch-size 64"""
MOE = f"{GPT} --bf16 --num-experts 2 --disable-bias-linear --load ck"
TRAINER = """torchrun --nproc-per-node 8 train.py --model_name_or_path m --output_dir out
    --block_size 64 --per_device_train_batch_size 2 --gradient_accumulation_steps 2"""
TITAN = "python -m torchtitan.train --job.config_file titan.toml"
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 99}
LLAMA |= {"num_attention_heads": 4, "intermediate_size": 128, "max_position_embeddings": 64}
PLAIN, SFT, DPO = "transformers.trainer", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"


@pytest.fixture
def read(own_folder, monkeypatch):
    """Reads a command under a spec's `knobs`, as if the trainer had answered with these facts."""
    write({"m/config.json": json.dumps(LLAMA), "titan.toml": '[model]\nflavor = "8B"'})
    monkeypatch.setattr("tuner.study.asking._why_not_asked", lambda _: None)

    def read(command, knobs="", **facts):
        write({"spec.yaml": f"knobs: {{{knobs}}}"})
        monkeypatch.setattr("tuner.study.asking.ask", lambda *_, **__: Answer(facts))
        return Reading.of(command, asking=facts and print, switches="all", source="spec.yaml")

    return read


def reachable(job):
    """The listed layouts, and those up to two switches away."""
    switches, found = Switches(problem_of_job(job.job)), set(job.layouts())
    for _ in range(2):
        found |= {other for layout in found for other in switches.neighbours(layout)}
    return found


@pytest.mark.parametrize(
    ("flags", "held"),
    [
        ("--use-distributed-optimizer", {OVERLAP_GRAD_REDUCE, GROUPED_GEMM}),
        ("--use-distributed-optimizer --dist-ckpt-optim-fully-reshardable", set()),
        ("--use-distributed-optimizer --no-load-optim", set()),
        ("--use-distributed-optimizer --ckpt-format torch", {GROUPED_GEMM}),
        ("--ckpt-format torch_dcp --no-load-optim", {GROUPED_GEMM}),
        ("", set()),
    ],
)
def test_switches_that_move_a_checkpoints_state_are_named_and_held(read, flags, held):
    job, both = read(f"{MOE} {flags}", "mp: 1, pp: 1, mbs: 2"), (OVERLAP_GRAD_REDUCE, GROUPED_GEMM)
    kept = job.with_spec(pinning.keeping_checkpoints(job.spec, 8))
    assert {knob for knob in both if not any(x[knob] for x in kept.layouts())} == held
    started = next(x for x in job.layouts() if all(x[knob] for knob in both))
    for said in (job.said, " ".join(pinning.on_resuming(job.spec, 8, started))):
        assert {knob for knob in both if knob.name in said} == held
        assert ("on the wrong weights" in said) == (len(held) == 2)
    assert "does not load" not in kept.said


@pytest.mark.parametrize(
    ("flags", "facts", "knob", "is_on"),
    [
        ("--bf16", {}, FUSED_LOSS, True),
        ("--fp16", {}, FUSED_LOSS, False),
        ("", {}, FUSED_LOSS, False),
        ("--fp16 --cross-entropy-loss-fusion", {}, FUSED_LOSS, True),
        ("--bf16 --cross-entropy-fusion-impl te", {}, FUSED_LOSS, False),
        ("--bf16 --num-experts 2 --use-checkpoint-args", {}, GROUPED_GEMM, False),
        ("--bf16 --num-distributed-optimizer-instances 2", {}, OVERLAP_GRAD_REDUCE, False),
        ("--bf16", {"packages": {"transformer_engine": "2.1.0+8eb1712"}}, TP_OVERLAP, False),
        ("--bf16", {"packages": {"transformer_engine": "2.2.0"}}, TP_OVERLAP, True),
        ("--bf16", {"packages": {"transformer_engine": "1.13.0"}}, TP_OVERLAP, True),
    ],
)
def test_a_megatron_switch_is_on_only_where_it_is_right(read, flags, facts, knob, is_on):
    job = read(f"{GPT} {flags}", "pp: 1, mbs: 2, recompute: none", **facts)
    assert any(x[knob] for x in reachable(job)) == is_on


@pytest.mark.parametrize("knob", [FUSED_LOSS, FP8])
def test_allow_searches_a_switch_that_is_left_out(read, knob):
    precision = "--fp16" if knob is FUSED_LOSS else "--bf16"
    job = read(f"{GPT} {precision}", "pp: 1, mbs: 2, recompute: none")
    assert not any(x[knob] for x in reachable(job))
    allowed = job.with_spec(pinning.allowing(job.spec, 8, [knob.name]))
    assert {x[knob] for x in reachable(allowed)} == {False, True}


def test_a_specs_own_precision_keeps_the_fused_loss_off(own_folder):
    write({"spec.yaml": "extends: gpt1.3b\nprecision: fp16\nknobs: {mp: 1, pp: 1}"})
    job = Reading.of("python pretrain_gpt.py", switches="all", source="spec.yaml")
    assert not any(x[FUSED_LOSS] for x in job.layouts())


@pytest.mark.parametrize(
    ("facts", "trl", "is_offered"),
    [
        ({"loss_modules": [PLAIN]}, None, True),
        ({"loss_modules": [SFT]}, "0.22.0", True),
        ({"loss_modules": [SFT]}, "0.21.0", False),
        ({"loss_modules": [SFT]}, None, False),
        ({"loss_modules": [SFT], "arguments": {"loss_type": "dft"}}, "1.0.0", False),
        ({"loss_modules": [PLAIN, DPO]}, "1.0.0", False),
        ({"loss_modules": [PLAIN, "__main__"]}, None, False),
        ({"loss_modules": [PLAIN], "stock_loss": False}, None, False),
    ],
)
def test_liger_is_offered_only_where_it_keeps_the_loss(read, facts, trl, is_offered):
    facts = {"stock_loss": True, "packages": {"liger_kernel": "0.8.7", "trl": trl}, **facts}
    assert (True in read(TRAINER, **facts).spec.knobs.liger) == is_offered
    assert read(TRAINER, "liger: true", **facts).flags(mbs=1).is_on("use_liger_kernel")


@pytest.mark.parametrize(
    ("trl", "loss", "chunks"),
    [("1.20.0", "nll", True), ("1.7.0", "chunked_nll", True), ("1.0.0", "nll", False)],
)
def test_trls_own_chunked_loss_is_credited(read, trl, loss, chunks):
    job = read(TRAINER, loss_modules=[SFT], packages={"trl": trl}, arguments={"loss_type": loss})
    assert (CHUNKS_LOSS in job.spec.command.features) == chunks


def overlaps_and_compiles(job, zero):
    """Each pair of the two that the launches at this stage really have."""
    found = set()
    for layout in (x for x in reachable(job) if x.zero == zero):
        launch = trainer_of(job.spec).launch(job.job, layout, "export")
        section = json.loads(launch.files["ds_config.json"])["zero_optimization"]
        found.add((bool(section.get("overlap_comm")), flags_in(launch).is_on("torch_compile")))
    return found


NEITHER, OVERLAP, COMPILED, BOTH = (False, False), (True, False), (False, True), (True, True)


@pytest.mark.parametrize(
    ("version", "own", "flags", "knobs", "pairs"),
    [
        ("0.19.3", {}, "", "", {NEITHER, OVERLAP, COMPILED, BOTH}),
        ("0.19.2", {}, "", "", {NEITHER, OVERLAP, COMPILED}),
        (None, {}, "", "", {NEITHER, OVERLAP, COMPILED}),
        ("0.18.9", {}, "", "", {NEITHER, COMPILED}),
        ("0.20.3", {"overlap_comm": False}, "", "", {NEITHER, COMPILED}),
        ("0.19.2", {}, "--torch_compile", "", {COMPILED}),
        ("0.19.2", {"stage": 1}, "", ", compile: true", {COMPILED}),
        ("0.14.2", {"overlap_comm": True}, "", "", {OVERLAP, COMPILED}),
        ("0.19.2", {"overlap_comm": True}, "--torch_compile", "", {BOTH}),
        ("0.18.9", {"overlap_comm": True, "stage": 3}, "", "", {NEITHER, COMPILED}),
        ("0.19.2", {"overlap_comm": True, "stage": 3}, "--torch_compile", "", {COMPILED}),
    ],
)
def test_tune_adds_none_of_deepspeeds_races(read, version, own, flags, knobs, pairs):
    write({"ds.json": json.dumps({"zero_optimization": {"stage": 2, **own}})})
    packages = {"deepspeed": version, "triton": None}
    job = read(f"{TRAINER} --deepspeed ds.json {flags}", f"mbs: 2{knobs}", packages=packages)
    assert overlaps_and_compiles(job, zero=2) == pairs


def test_compile_is_still_one_step_from_a_layout_with_the_overlap(read):
    write({"ds.json": "{}"})
    job = read(f"{TRAINER} --deepspeed ds.json")
    start = job.layouts(zero=2)[0]
    (compiled,) = (x for x in Switches(problem_of_job(job.job)).neighbours(start) if x[COMPILE])
    assert (start[OVERLAP_GRAD_REDUCE], compiled[OVERLAP_GRAD_REDUCE]) == (True, False)


@pytest.mark.parametrize(
    ("flags", "facts", "has_tf32"),
    [
        ("", {}, False),
        ("--bf16", {}, False),
        ("--tf32 false", {}, False),
        ("--tf32 true", {}, True),
        ("", {"tf32": True}, True),
    ],
)
def test_compile_leaves_tf32_as_it_was(read, flags, facts, has_tf32):
    launch = read(f"{TRAINER} {flags}", "compile: true", **facts).launch(mbs=1)
    assert flags_in(launch).is_on("torch_compile")
    assert (flags_in(launch).value("tf32") != "false") == has_tf32
    assert launch.env.get("NVIDIA_TF32_OVERRIDE") == (None if has_tf32 else "0")


@pytest.mark.parametrize(
    "command",
    [
        f"{TRAINER} --torch_compile_mode max-autotune",
        f"{TRAINER} --torch_compile --torch_compile_backend=inductor",
        f"ACCELERATE_DYNAMO_BACKEND=INDUCTOR {TRAINER}",
    ],
)
def test_compile_is_turned_off_however_it_was_turned_on(read, command):
    job = read(command, "compile: false")
    trial = job.launch("search", mbs=1)
    assert job.baseline[COMPILE]
    assert flags_in(trial).only("torch_compile*").words == ("--torch_compile", "false")
    assert trial.env["ACCELERATE_DYNAMO_BACKEND"] == "NO"
    assert trial.probe["trainers.huggingface"]["expected"]["compile"] == "off"


def test_a_files_compile_mode_is_unset_or_else_compile_stays(read):
    write({"job.yaml": "torch_compile_mode: default\nper_device_train_batch_size: 2"})
    job = read("llamafactory-cli train job.yaml", "compile: false")
    assert "torch_compile_mode=null" in job.flags(mbs=1).words
    job = read("trl sft --config job.yaml", "compile: free")
    assert all(x[COMPILE] for x in reachable(job))


@pytest.mark.parametrize("name", ["gradient", "activation"])
def test_recompute_every_is_written_under_a_name_that_the_trainer_has(read, name):
    names = ["gradient_checkpointing_kwargs", f"{name}_checkpointing_kwargs"]
    job = read(TRAINER, "recompute_every: 2", recomputes_partly=True, names=names)
    options = job.flags(recompute="full").only("*_kwargs")
    assert options.names == names[1:]
    assert json.loads(options.words[1])["every_n_layers"] == 2


@pytest.mark.parametrize(
    ("command", "facts", "is_said"),
    [
        (TRAINER, {"weighs_tokens": False, "loss_modules": [SFT]}, True),
        (TRAINER, {"weighs_tokens": False, "loss_modules": [PLAIN, DPO]}, False),
        ("llamafactory-cli train job.yaml", {"weighs_tokens": True}, True),
        (TRAINER, {"weighs_tokens": True}, False),
    ],
)
def test_mbs_is_said_to_change_the_objective_where_it_does(read, command, facts, is_said):
    write({"job.yaml": "per_device_train_batch_size: 2"})
    job = read(command, config=LLAMA | {"vision_config": {}}, trainable=9, frozen=0, **facts)
    assert ("mbs changes the objective" in job.said) == is_said


@pytest.mark.parametrize("command", [f"{GPT} --bf16", f"{TITAN} --compile.enable"])
def test_a_layout_with_tp_overlap_is_not_rehearsed(read, command):
    job = read(command, "pp: 1, mp: [1, 2], mbs: 2")
    refused = {(x[TP_OVERLAP], bool(rehearsing(job.spec).why_not(x))) for x in job.layouts()}
    assert refused == {(True, True), (False, False)}


EACH_BATCH = """'{"gradient_accumulation_kwargs": {"sync_each_batch": true}}'"""


@pytest.mark.parametrize(
    ("command", "pp", "growth"),
    [
        (f"{TRAINER} --fsdp full_shard", 1, 4),
        (f"{TRAINER} --fsdp full_shard --accelerator_config {EACH_BATCH}", 1, 1),
        (f"{TRAINER} --deepspeed ds.json", 1, 1),
        (TITAN, 1, 1),
        (TITAN, 2, 4),
    ],
)
def test_fsdp_holds_whole_gradients_while_it_defers_their_reduction(read, command, pp, growth):
    write({"ds.json": '{"zero_optimization": {"stage": 3}}'})
    layouts = [Layout(dp=4, pp=pp, gbs=32, zero=zero) for zero in (0, 3)]
    found = tensors_of(setting_of_job(read(command).job), LayoutColumns.of(layouts))
    assert found.gradients[1] == pytest.approx(found.gradients[0] / 4 * growth, rel=0.01)


@pytest.mark.parametrize(("own", "written"), [("", "2"), ("eval_batch_size: 5", None)])
def test_axolotl_evaluates_at_the_users_batch(read, own, written):
    write({"job.yml": f"micro_batch_size: 2\ngradient_accumulation_steps: 4\n{own}"})
    job = read("axolotl train job.yml")
    assert [job.flags(mbs=n).value("eval_batch_size") for n in (1, 2, 8)] == [
        written,
        None,
        written,
    ]


@pytest.mark.parametrize(("name", "written"), [("eval_micro_batch_size", 2), ("eval_iters", None)])
def test_megatron_evaluates_at_the_users_batch_if_it_has_the_flag(read, name, written):
    job = read(f"{GPT} --bf16", "pp: 1, mp: 1", names=[name])
    found = [job.flags(mbs=n).count("eval-micro-batch-size") for n in (1, 2, 8)]
    assert found == [None, None, written]


@pytest.mark.parametrize("value", ["true", "false"])
def test_a_batch_that_the_trainer_may_shrink_is_noticed(read, value):
    said = read(f"{TRAINER} --auto_find_batch_size {value}").said
    assert ("auto_find_batch_size is on" in said) == (value == "true")


@pytest.mark.parametrize(
    ("words", "is_alone"),
    [
        ("{mbs}", True),
        ("{mbs} {micro_batches}", False),
        ("{mbs} {gbs}", False),
        ("{mbs} {deepspeed_config}", False),
        ("{zero}", False),
    ],
)
def test_a_template_is_told_what_is_known_of_its_batch(own_folder, words, is_alone):
    write({"spec.yaml": "gbs: 32"})
    said = Reading.of(f"python fit.py {words}", source="spec.yaml").said
    assert "its batch is not verified" in said
    assert ("unless the script accumulates by itself" in said) == is_alone


def test_a_switch_that_is_asked_for_in_spite_of_a_known_race_is_refused_with_its_source(read):
    write({"ds.json": "{}"})
    command, packages = f"{TRAINER} --deepspeed ds.json", {"deepspeed": "0.18.9"}
    job = read(command, "overlap_grad_reduce: true, zero: 2", packages=packages)
    with pytest.raises(InputError, match="pull request 7965"):
        job.layouts()
