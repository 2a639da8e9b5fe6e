"""The Trainer's family, read from flags and files as where it cannot be asked."""

import json

import pytest

from tests.support.commands import Reading, flags_in, write
from tuner.adapters import pinning
from tuner.adapters.context import warmup_steps
from tuner.errors import InputError
from tuner.spec.schema import NEEDS_PROBE
from tuner.study.asking import Answer

pytestmark = pytest.mark.usefixtures("own_folder")
MBS, STEPS = "per_device_train_batch_size", "gradient_accumulation_steps"
FLAGS = f"--model_name_or_path m --output_dir MINE --{MBS} 2 --{STEPS} 4"
TORCHRUN = "torchrun --nproc-per-node 8"
ACCELERATE = "accelerate launch --num_processes 8"
RECIPE = f"""{STEPS}: 16
push_to_hub: true
resume_from_checkpoint: MINE/checkpoint-100
eval_strategy: steps
"""
ZERO3 = """distributed_type: DEEPSPEED
mixed_precision: bf16
num_processes: 8
deepspeed_config: {zero_stage: 3, zero3_save_16bit_model: true, gradient_clipping: 0.5}
"""
SAVES_WEIGHTS = "stage3_gather_16bit_weights_on_model_save"


def deepspeed_json(launch):
    return json.loads(launch.files["ds_config.json"])


@pytest.mark.parametrize("start", [f"{TORCHRUN} sft.py", "trl sft --num_processes 8"])
def test_a_recipe_gives_the_batch_and_its_settings_are_written_off(start):
    write({"sft.yaml": RECIPE})
    job = Reading.of(f"{start} --config sft.yaml --{MBS} 2 --output_dir MINE")
    assert job.spec.gbs == (256,)
    trial, export = (job.flags(purpose, mbs=8) for purpose in ("search", "export"))
    assert (trial.count(STEPS), export.count(STEPS)) == (4, 4)
    off = {"push_to_hub": "false", "eval_strategy": "no", "resume_from_checkpoint": ""}
    assert {name: trial.value(name) for name in off} == off
    assert not export.has(*off)
    assert NEEDS_PROBE in job.spec.trainer.features


def test_accelerates_default_file_is_read_with_all_that_it_says_of_deepspeed():
    write({"cache/accelerate/default_config.yaml": ZERO3})
    job = Reading.of(f"accelerate launch run_clm.py {FLAGS}")
    assert (job.spec.gbs, job.spec.precision, job.baseline.zero) == ((64,), "bf16", 3)
    config = deepspeed_json(job.launch())
    assert (config["gradient_clipping"], config["zero_optimization"][SAVES_WEIGHTS]) == (0.5, True)


def test_accelerates_sequence_parallelism_is_kept_and_divides_the_batch():
    write({"a.yaml": f"{ZERO3}parallelism_config: {{parallelism_config_sp_size: 4}}"})
    job = Reading.of(f"accelerate launch --config_file a.yaml run_clm.py {FLAGS}")
    assert {(x.gbs, x.cp, x.dp) for x in job.layouts()} == {(16, 4, 2)}
    assert job.launch(mbs=1).env["PARALLELISM_CONFIG_SP_SIZE"] == "4"


@pytest.mark.parametrize(
    ("options", "config", "variable", "value"),
    [
        ("", "mixed_precision: fp8", "ACCELERATE_MIXED_PRECISION", "fp8"),
        ("--dynamo_backend inductor", "debug: false", "ACCELERATE_DYNAMO_BACKEND", "INDUCTOR"),
        ("", "dynamo_config: {dynamo_backend: INDUCTOR}", "ACCELERATE_DYNAMO_BACKEND", "INDUCTOR"),
    ],
)
def test_accelerates_fp8_and_compilation_reach_every_launch(options, config, variable, value):
    write({"a.yaml": config})
    job = Reading.of(f"{ACCELERATE} --config_file a.yaml {options} run_clm.py {FLAGS}")
    assert [job.launch(each, mbs=1).env[variable] for each in ("search", "export")] == [value] * 2
    assert warmup_steps(job.spec, job.baseline) == (2 if value == "fp8" else 5)


def test_an_export_that_moves_to_zero_3_still_saves_weights():
    write({"z2.json": '{"zero_optimization": {"stage": 2}}'})
    job = Reading.of(f"{TORCHRUN} run_clm.py {FLAGS} --deepspeed z2.json")
    assert deepspeed_json(job.launch(zero=3))["zero_optimization"][SAVES_WEIGHTS]
    kept = job.with_spec(pinning.keeping_checkpoints(job.spec, 8))
    assert {x.zero for x in kept.layouts()} == {2}
    with pytest.raises(InputError, match="Give --gpus 8"):
        pinning.keeping_checkpoints(job.spec, 16)


def test_a_baseline_on_one_device_keeps_its_zero_stage():
    write({"z3.json": '{"zero_optimization": {"stage": 3}}'})
    job = Reading.of(f"python run_clm.py {FLAGS} --deepspeed z3.json", gpus=1)
    assert job.baseline in job.layouts()
    assert deepspeed_json(job.launch("search"))["zero_optimization"]["stage"] == 3


@pytest.mark.parametrize(
    ("command", "off"),
    [
        (f"{TORCHRUN} trl/scripts/sft.py {FLAGS}", "--gradient_checkpointing false"),
        ("llamafactory-cli train job.yaml", "disable_gradient_checkpointing=true"),
        ("swift sft --model m", "--gradient_checkpointing false"),
    ],
)
def test_checkpointing_that_is_on_by_default_is_written_off(command, off):
    write({"job.yaml": f"{MBS}: 2\nbf16: true"})
    job = Reading.of(command)
    assert (job.baseline.recompute, job.spec.precision) == ("full", "bf16")
    assert off in " ".join(job.flags(recompute="none").words)


def test_fsdps_own_checkpointing_is_the_one_that_is_turned_off():
    write({"f.json": '{"activation_checkpointing": true}'})
    job = Reading.of(f"{TORCHRUN} run_clm.py {FLAGS} --fsdp true --fsdp_config f.json")
    assert (job.baseline.recompute, job.baseline.zero) == ("full", 3)
    assert not job.flags(mbs=1, recompute="full").has("gradient_checkpointing")
    off = job.launch(recompute="none")
    assert json.loads(off.files["fsdp_config.json"]) == {"activation_checkpointing": False}
    assert flags_in(off).value("fsdp_config") == "SCRATCH/fsdp_config.json"


def test_llama_factory_takes_its_overrides_after_the_file():
    write({"job.yaml": f"{RECIPE}{MBS}: 1\noutput_dir: MINE\nreport_to: wandb"})
    job = Reading.of(f"llamafactory-cli train job.yaml {MBS}=2")
    words = job.flags("search", mbs=4).words
    assert (job.spec.gbs, words[1:4]) == ((256,), ("-m", "llamafactory.launcher", "job.yaml"))
    assert {f"{MBS}=4", f"{STEPS}=8", "resume_from_checkpoint=null", "report_to=none"} < {*words}
    assert {"output_dir=SCRATCH/output", 'save_strategy="no"', "push_to_hub=false"} < {*words}


def test_swift_names_its_zero_stages_and_accumulates_up_to_16():
    job = Reading.of("torchrun --nproc-per-node 4 swift/cli/sft.py --model m --deepspeed zero2", 4)
    assert (job.spec.gbs, job.baseline.zero) == ((16,), 2)
    trial = job.flags("search", zero=3, mbs=2)
    expected = {"deepspeed": "zero3", STEPS: "2", "add_version": "false", "check_model": "false"}
    assert {name: trial.value(name) for name in expected} == expected


@pytest.mark.parametrize("start", ["axolotl train", f"{ACCELERATE} -m axolotl.cli.train"])
def test_axolotl_has_its_own_names_and_loses_its_trackers(start):
    write({"job.yml": f"micro_batch_size: 2\n{STEPS}: 4\nuse_swanlab: true\nsaves_per_epoch: 1"})
    job = Reading.of(f"{start} job.yml")
    words = {*job.flags("search", mbs=4).words}
    assert job.spec.gbs == (64,)
    assert {"--micro_batch_size=4", f"--{STEPS}=2", "--use_swanlab=None"} < words
    assert {"--saves_per_epoch=None", "--output_dir=SCRATCH/output"} < words
    assert "--dataset_prepared_path=SCRATCH/prepared" in words


def test_speed_is_in_samples_where_lengths_differ():
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 9}
    write({"m/config.json": json.dumps(config)})
    lengths = ("--block_size 512", "--max_length 512")
    jobs = [Reading.of(f"{TORCHRUN} run_clm.py {FLAGS} {each}") for each in lengths]
    assert [job.spec.unit for job in jobs] == ["tokens", "samples"]


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("trl sft --config job.yaml", "a: [1", r"job\.yaml, line 1: is not YAML"),
        ("trl sft --config job.yaml", "- 1", "must hold `key: value`"),
        ("trl sft --config job.yaml", f"{MBS}: many", "whole number"),
        ("trl sft --config gone.yaml", "", r"gone\.yaml"),
        ("axolotl train job.yaml", "strict: true", "drops a trial's guards"),
        ("llamafactory-cli train job.yaml", "use_ray: true", "through Ray"),
        ("USE_V1=1 llamafactory-cli train job.yaml", "a: 1", "USE_V1: this job trains"),
        ("CUDA_VISIBLE_DEVICES=0,1 swift sft --model m", "", "spreads one rank's model"),
        ("axolotl train job.yaml", "{dp_shard_size: 8, dp_replicate_size: 2}", "need 16 GPUs"),
        (
            f"accelerate launch --config_file job.yaml t.py {FLAGS}",
            "distributed_type: MEGATRON_LM",
            "not carried over",
        ),
    ],
)
def test_a_job_that_cannot_be_read_or_guarded_is_refused(command, text, message):
    write({"job.yaml": text})
    with pytest.raises(InputError, match=message):
        Reading.of(command)


def test_a_loop_that_only_shares_the_trainers_flags_is_watched_and_gets_no_flag():
    job = Reading.of(f"{TORCHRUN} finetune.py {FLAGS} --with_tracking")
    assert job.spec.trainer_kind == "script"
    assert job.launch("search").command[2:] == (*FLAGS.split(), "--with_tracking")


def test_deepspeeds_own_tensor_parallelism_divides_the_batch():
    write({"z.json": '{"zero_optimization": {"stage": 2}, "tensor_parallel": {"autotp_size": 2}}'})
    x = Reading.of(f"{TORCHRUN} run_clm.py {FLAGS} --deepspeed z.json").baseline
    assert (x.dp, x.mp, x.gbs) == (4, 2, 32)


def test_a_stage_that_refuses_prescaled_gradients_loses_them():
    write({"z.json": '{"prescale_gradients": true}'})
    job = Reading.of(f"{TORCHRUN} run_clm.py {FLAGS} --deepspeed z.json")
    assert [deepspeed_json(job.launch(zero=n))["prescale_gradients"] for n in (0, 2)] == [1, 0]


@pytest.mark.parametrize(
    ("flags", "knob"), [("--steps_per_generation 32", "mbs"), ("--fsdp fsdp2", "recompute")]
)
def test_a_knob_that_would_not_mean_what_it_says_is_held(flags, knob):
    job = Reading.of(f"NPROC_PER_NODE=8 swift rlhf --model m --{MBS} 1 --{STEPS} 4 {flags}")
    assert {getattr(x, knob) for x in job.layouts()} == {getattr(job.baseline, knob)}
    assert f"{knob} is not searched" in job.said


@pytest.mark.parametrize(
    ("stated", "in_code", "samples"),
    [("--max_steps 500", None, 500 * 64), ("", None, None), ("--max_steps 500", 30, 30 * 64)],
)
def test_the_runs_length_is_not_that_with_which_it_was_asked(stated, in_code, samples, monkeypatch):
    def answer(line, question, **_):
        return Answer({"arguments": {"max_steps": in_code or question.flags.count("max_steps")}})

    monkeypatch.setattr("tuner.study.asking._why_not_asked", lambda _: None)
    monkeypatch.setattr("tuner.study.asking.ask", answer)
    job = Reading.of(f"{TORCHRUN} train.py {FLAGS} {stated}", asking=print)
    assert job.spec.run_samples == samples


@pytest.mark.parametrize("length", ["", "--max_length 64"])
def test_a_known_model_with_no_length_says_what_is_missing(length):
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 99}
    write({"m/config.json": json.dumps({"model_type": "llama", "intermediate_size": 99, **sizes})})
    write({"train.py": "class Mine:\n    max_length: int = 32"})
    job = Reading.of(f"{TORCHRUN} train.py {FLAGS} {length}")
    assert ("--max_length" in job.said) == (job.spec.model is None) == (not length)
