"""Jobs whose work the cost models do not count, and readings that forks and tools get wrong."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from tests.support.commands import Reading, write
from tuner.adapters.megatron.known import unknown_in
from tuner.cli.app import app
from tuner.cost.cases import guessed_setting, setting_of_job
from tuner.errors import InputError
from tuner.results.formats import tflops_of
from tuner.spec.schema import ADAPTERS, CHUNKS_LOSS
from tuner.study.asking import Answer

LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 99}
LLAMA |= {"num_attention_heads": 4, "intermediate_size": 128, "max_position_embeddings": 64}
FLAGS = "--model_name_or_path m --output_dir out --per_device_train_batch_size 2"
SCRIPT = f"torchrun --nproc-per-node 8 fit.py {FLAGS} --block_size 64"
SHAPE = "--hidden-size 64 --num-attention-heads 4 --bf16 --micro-batch-size 1 --global-batch-size 8"
GPT = f"python pretrain_gpt.py --num-layers 4 --seq-length 64 {SHAPE}"
FACTORY, AXOLOTL = "llamafactory-cli train factory.yaml", "axolotl train axolotl.yaml"
TITAN = "python -m torchtitan.train --job.config_file titan.toml"


@pytest.fixture(autouse=True)
def files(own_folder):
    write({"m/config.json": json.dumps(LLAMA), "titan.toml": '[model]\nflavor = "8B"'})
    write({"factory.yaml": "model_name_or_path: m", "axolotl.yaml": "base_model: m"})
    write({"ds.json": "{}"})


def unmodelled(command):
    return Reading.of(command).spec.command.unmodelled


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        *((f"trl {each} {FLAGS}", each) for each in ("dpo", "kto", "grpo", "rloo", "reward")),
        (f"{FACTORY} stage=rm", "stage rm"),
        (f"{FACTORY} finetuning_type=freeze", "finetuning_type freeze"),
        (f"{FACTORY} use_galore=true", "use_galore"),
        ("swift rlhf --model m --max_length 64", "rlhf"),
        ("swift rlhf --model m --max_length 64 --rlhf_type grpo", "rlhf_type grpo"),
        ("swift sft --model m --max_length 64 --task_type embedding", "task_type embedding"),
        ("megatron rlhf --model m --max_length 64", "rlhf"),
        (f"{AXOLOTL} --rl=dpo", "rl dpo"),
        (f"{AXOLOTL} --process_reward_model=true", "process_reward_model"),
        (f"{SCRIPT} --teacher_model large", "teacher_model"),
        (f"{GPT} --attention-head-type multiquery", "--attention-head-type"),
        (f"{GPT} --logits-load-dir teacher", "--logits-load-dir"),
        (f"{GPT} --spec my.layers build", "--spec"),
        (f"{GPT} --deepspeed --num-experts 4 8", "--num-experts"),
        (f"{TITAN} --model.n_loops 2", "model.n_loops"),
        (f"{TITAN} --inference.local_batch_size 2", "inference.local_batch_size"),
    ],
)
def test_other_work_is_named_and_not_predicted(command, cause):
    job = Reading.of(command)
    assert job.spec.command.unmodelled == (cause,)
    assert f"do not know {cause}. Nothing is predicted" in job.said
    assert setting_of_job(job.job) is tflops_of(job.job, 8, 1) is None
    prior = guessed_setting(job.job)
    assert (prior.is_a_guess, prior.model.hidden) == (True, job.spec.model.hidden)


@pytest.mark.parametrize(
    "command",
    [
        f"trl sft {FLAGS}",
        f"{FACTORY} stage=pt finetuning_type=full use_galore=false",
        "swift sft --model m --max_length 64 --task_type causal_lm",
        "megatron sft --model m --max_length 64",
        f"{AXOLOTL} --reward_model=false",
        f"{GPT} --lr 1e-4 --wandb-project p --no-bias-gelu-fusion --cpu-offloading-num-layers 0",
        f"{GPT} --hybrid-layer-pattern M*M- --spec mamba stack",
        f"{TITAN} --training.steps 9 --checkpoint.no-enable",
    ],
)
def test_next_token_training_is_predicted(command):
    assert setting_of_job(Reading.of(command).job)


@pytest.mark.parametrize("flags", ["--num-experts 2 --disable-bias-linear", "--deepspeed"])
def test_the_flags_that_tune_writes_are_known(flags):
    job = Reading.of(f"{GPT} {flags}", gpus=4, switches="all")
    assert not {name for _, each in job.every(mbs=1) for name in unknown_in(each)}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("from trl import ORPOTrainer, TrlParser\nORPOTrainer(model)", "ORPOTrainer"),
        ("class Mine(Trainer):\n    def compute_loss(self): ...", "the loss of fit.py"),
    ],
)
def test_a_scripts_own_objective_is_found_in_its_source(source, cause):
    write({"fit.py": source})
    assert unmodelled(SCRIPT) == (cause,)


@pytest.mark.parametrize(
    ("module", "causes"),
    [
        ("lab.losses", ("the loss of lab.losses",)),
        ("__main__", ("the loss of fit.py",)),
        ("trl.trainer.sft_trainer", ()),
        ("axolotl.core.trainers.base", ()),
    ],
)
def test_the_trainers_answer_shows_a_loss_of_its_own(module, causes, monkeypatch):
    answer = Answer({"loss_modules": ["transformers.trainer", module]})
    monkeypatch.setattr("tuner.study.asking._why_not_asked", lambda _: None)
    monkeypatch.setattr("tuner.study.asking.ask", lambda *_, **__: answer)
    assert Reading.of(SCRIPT, asking=print).spec.command.unmodelled == causes


@pytest.mark.parametrize(("method", "causes"), [("awq", ("quantized weights",)), ("mxfp4", ())])
def test_a_checkpoint_says_that_it_is_quantized(method, causes):
    write({"m/config.json": json.dumps(LLAMA | {"quantization_config": {"quant_method": method}})})
    assert unmodelled(FACTORY) == causes


@pytest.mark.parametrize("options", ["--gpus 2", "--gpus 2-8", "--gpus 2 --json"])
def test_a_plan_has_no_figure_for_such_a_job(options):
    words = shlex.split(f"plan {options} --hardware h100-80g --no-ask -- trl dpo {FLAGS}")
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert (done.exit_code, "do not know dpo" in done.stderr) == (0, True)
    if "--json" in options:
        assert json.loads(done.stdout) == {"source": "none", "layouts": [], "unmodelled": ["dpo"]}
    else:
        assert done.stdout.startswith("There is no plan")
        assert "fit" not in done.stdout


@pytest.mark.parametrize(
    ("command", "layers"),
    [
        ("trl sft --model_name_or_path lab/net", 3),
        ("trl sft --model_name_or_path lab/net --model_revision deeper", 11),
        (f"{AXOLOTL} --base_model=lab/net --revision_of_model=deeper --cache_dir=hub", 11),
        ("trl sft --model_name_or_path lab/net --model_revision absent", None),
    ],
)
def test_a_model_is_read_at_its_revision(command, layers):
    for branch, commit, count in (("main", "a" * 40, 3), ("deeper", "b" * 40, 11)):
        config = json.dumps(LLAMA | {"num_hidden_layers": count})
        write({f"hub/models--lab--net/snapshots/{commit}/config.json": config})
        write({f"hub/models--lab--net/refs/{branch}": commit})
    job = Reading.of(command if "cache_dir" in command else f"{command} --cache_dir hub")
    assert (job.spec.model and job.spec.model.layers) == layers
    assert ("lab/net at absent is not on this machine" in job.said) == (not layers)


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("class Mine:\n    block_size: int = 8\ntokenize(max_length=8)", "--block_size"),
        ("parser.add_argument('--model_max_length')", "--model_max_length"),
        ("LENGTH = 8", "a spec that describes the model, or let trials decide"),
    ],
)
def test_the_advice_on_length_names_the_scripts_own_flag(source, advice):
    write({"fit.py": source})
    assert f"state it with {advice}\n" in Reading.of(f"python fit.py {FLAGS}").said + "\n"


def test_a_length_before_the_command_gives_a_plan():
    line = f"plan m --seq 32 --gpus 2 --hardware h100-80g --no-ask -- python fit.py {FLAGS}"
    assert "at length 32" in CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout


@pytest.mark.parametrize("has_them", [True, False])
def test_megatron_is_advised_only_flags_that_its_checkout_has(has_them):
    advised = ("--calculate-per-token-loss", "--dist-ckpt-optim-fully-reshardable")
    write({"megatron/training/arguments.py": f"--num-layers {advised if has_them else ''}"})
    said = Reading.of(f"{GPT} --eod-mask-loss --use-distributed-optimizer --load ck").said
    assert [flag in said for flag in advised] == [has_them] * 2


def test_an_encoders_flags_give_the_shape_and_get_no_others():
    t5 = "--encoder-num-layers 4 --encoder-seq-length 64 --decoder-num-layers 4"
    job = Reading.of(f"python pretrain_t5.py {t5} {SHAPE}")
    assert (job.spec.model.layers, job.spec.model.seq) == (4, 64)
    assert job.spec.command.unmodelled == ("--decoder-num-layers",)
    assert not job.flags("search", mp=2).has("num-layers", "seq-length")


def test_deepspeeds_sequence_parallelism_has_neither_mp_nor_pp():
    job = Reading.of(f"{GPT} --deepspeed --deepspeed_config ds.json --ds-sequence-parallel-size 2")
    assert {(x.mp, x.pp, x.cp) for x in job.layouts()} == {(1, 1, 2)}


@pytest.mark.parametrize(("flags", "dense"), [("", 2), ("--expert-interval 1", None)])
def test_deepspeed_has_experts_in_every_other_layer(flags, dense):
    job = Reading.of(f"{GPT} --deepspeed --num-experts 4 {flags}")
    assert job.spec.model.dense_layers == dense


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("python finetune.py --tensor_model_parallel_size 2 --micro_batch_size 1", "with _"),
        (f"{TITAN} --training.batch_size 1", "training.batch_size: is a setting of a fork"),
        (f"{TITAN} --experimental.pipeline_parallel_degree 2", "batch and layout"),
    ],
)
def test_a_fork_whose_layout_cannot_be_written_is_refused(command, why):
    with pytest.raises(InputError, match=why):
        Reading.of(command)


def test_swifts_megatron_takes_a_model_that_has_no_flags_here():
    experts = {"n_routed_experts": 8, "n_shared_experts": 1, "moe_intermediate_size": 32}
    latent = {"model_type": "deepseek_v3", "kv_lora_rank": 16, "first_k_dense_replace": 1}
    sizes = {"num_experts_per_tok": 2, "num_key_value_heads": 4}
    write({"m/config.json": json.dumps(LLAMA | experts | latent | sizes)})
    job = Reading.of("megatron sft --model m --max_length 64 --tuner_type lora")
    model = job.spec.model
    assert (model.kv_rank, model.experts, model.dense_layers, model.seq) == (16, 8, 1, 64)
    assert ADAPTERS in job.spec.command.features


def test_axolotls_fused_loss_holds_no_logits():
    job = Reading.of(f"{AXOLOTL} --liger_fused_linear_cross_entropy=true")
    assert CHUNKS_LOSS in job.spec.command.features
