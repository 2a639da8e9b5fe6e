"""Megatron's commands as people have them. The rules are those of Megatron-LM d98e8a64dd."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.commands import Reading, write
from tuner.adapters import pinning
from tuner.adapters.bindings import Settings
from tuner.adapters.context import warmup_steps
from tuner.adapters.megatron import batch, reading, stages
from tuner.command.flags import Flags
from tuner.errors import InputError
from tuner.knobs.layout import MBS

pytestmark = pytest.mark.usefixtures("own_folder")
NO_BATCH = """torchrun --nproc-per-node 8 pretrain_gpt.py --num-layers 8 --hidden-size 1024
    --num-attention-heads 8 --seq-length 2048 --bf16 --train-iters 1000 --mock-data
    --vocab-size 50256 --eval-interval 100 --eval-iters 10 --micro-batch-size 1"""
GPT = f"{NO_BATCH} --global-batch-size 64"
MOE = f"{GPT} --num-experts 8 --moe-router-topk 2 --disable-bias-linear --swiglu"
TP, PP, EP = (f"--{kind}-model-parallel-size" for kind in ("tensor", "pipeline", "expert"))
OVERLAP = "overlap-moe-expert-parallel-comm"
OVERLAPPED = f"""{MOE} {PP} 2 --num-layers-per-virtual-pipeline-stage 2 {EP} 4 --{OVERLAP}
    --moe-token-dispatcher-type alltoall --delay-wgrad-compute --use-distributed-optimizer"""
GRAPHS = f"{GPT} --cuda-graph-impl transformer_engine --cuda-graph-modules attn"
QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"


@pytest.mark.parametrize(
    "command",
    [
        OVERLAPPED,
        GRAPHS,
        f"{GPT} {TP}=2 --recompute-granularity full --recompute-method block"
        " --recompute-num-layers 3",
        f"{GPT} --use-megatron-fsdp {TP} 8 --sequence-parallel",
        f"{GPT} {TP} 8 --use-distributed-optimizer --overlap-param-gather",
        f"{GPT} {PP} 2 --pipeline-model-parallel-layout 'Ettt|tt|tt|tL'",
    ],
)
def test_the_baseline_is_the_users_command_word_for_word(command):
    launch = Reading.of(f"{QUEUES}=32 {command}").launch()
    assert list(launch.command[1:]) == shlex.split(command)[3:]
    assert launch.env[QUEUES] == "32"


@pytest.mark.parametrize(
    ("own", "flags", "device", "mp", "expected"),
    [
        ("", "", "H100", 2, "1"),
        ("", "", "H100", 1, None),
        ("", "", "B200", 2, None),
        (f"{QUEUES}=32", "", "H100", 1, "32"),
        (f"{QUEUES}=32", "", "H100", 2, "1"),
        (f"{QUEUES}=32", "--use-megatron-fsdp", "H100", 2, "32"),
    ],
)
def test_cudas_queues_change_only_where_megatron_insists(own, flags, device, mp, expected):
    assert Reading.of(f"{own} {GPT} {flags}", 8, device).launch(mp=mp).env.get(QUEUES) == expected


def test_ep_overlap_stays_wherever_it_is_valid_and_takes_its_dependent_along():
    found = Reading.of(OVERLAPPED).every(mbs=1, zero=1)
    for x, flags in found:
        is_valid = x.ep > 1 and (x.pp == 1 or x.interleave > 1) and x.recompute != "full"
        assert flags.has(OVERLAP) == flags.has("delay-wgrad-compute") == is_valid, x
    assert {(1, 1), (2, 4), (4, 2)} <= {(x.pp, x.interleave) for x, f in found if f.has(OVERLAP)}


@pytest.mark.parametrize(
    ("command", "flag", "is_valid"),
    [
        (GRAPHS, "cuda-graph-*", lambda x: x.recompute == "none"),
        (f"{GRAPHS} --attention-dropout 0.0", "cuda-graph-*", lambda x: x.recompute != "full"),
        (
            f"{GPT} --seq-length 8192 --context-parallel-size 4 --cp-comm-type a2a+p2p"
            " --hierarchical-context-parallel-sizes 2 2",
            "cp-comm-type hierarchical-*",
            lambda x: x.cp == 4,
        ),
        (
            f"{GPT} --cpu-offloading-num-layers 2",
            "cpu-offloading-*",
            lambda x: x.pp == 1 and x.recompute == "none",
        ),
        (
            f"{MOE} {EP} 2 --moe-token-dispatcher-type flex --moe-flex-dispatcher-backend deepep",
            "moe-flex-*",
            lambda x: x.mp * x.ep > 1,
        ),
    ],
)
def test_an_optimisation_is_dropped_just_where_megatron_refuses_it(command, flag, is_valid):
    found = Reading.of(command).every(mbs=1, zero=0)
    assert {is_valid(x) for x, _ in found} == {True, False}
    assert [x for x, flags in found if flags.has(*flag.split()) != is_valid(x)] == []


@pytest.mark.parametrize(
    ("flags", "holds"),
    [
        ("--use-torch-fsdp2 --ckpt-format torch_dcp", lambda x: x.mp == x.pp == 1),
        (f"--num-experts 8 {EP} 2", lambda x: x.mp == 1),
        ("--eval-global-batch-size 8", lambda x: 8 % (x.dp * x.mbs) == 0),
        ("--deepspeed --num-experts 8", lambda x: x.zero < 3 and not x.scatter_gather),
    ],
)
def test_what_megatron_would_refuse_is_not_offered(flags, holds):
    assert all(map(holds, Reading.of(f"{GPT} {flags}").layouts()))
    assert not all(map(holds, Reading.of(f"{GPT} {'--deepspeed' * ('deeps' in flags)}").layouts()))


@pytest.mark.parametrize(
    "flag",
    [
        "--moe-use-upcycling",
        "--enable-ft-package",
        "--record-memory-history",
        "--config-logger-dir logs",
        "--adlr-autoresume",
    ],
)
def test_a_trial_lacks_what_writes_or_needs_a_save(flag):
    job, name = Reading.of(f"{MOE} --save ck {flag}"), flag.split()[0][2:]
    assert (job.flags("search").has(name), job.flags().has(name)) == (False, True)
    assert "Trials do not save" in job.said


@pytest.mark.parametrize("flag", ["--dataloader-fast-cache-load", "--data-cache-path cache"])
def test_a_trial_keeps_the_key_of_the_data_cache_and_ends_before_an_evaluation(flag):
    trial = Reading.of(f"{GPT.replace('--mock-data', '--data-path d')} {flag}").flags("confirm")
    assert [trial.count(name) for name in ("eval-iters", "eval-interval")] == [10, 100]
    assert trial.count("exit-interval") < 100


def test_a_batch_schedule_is_tuned_at_its_last_batch_and_valid_for_all():
    job = Reading.of(f"{NO_BATCH} --step-batch-size-schedule '0:16 1B:256 2B:1024'")
    trial, export = (job.flags(purpose, mp=2) for purpose in ("confirm", "export"))
    assert (trial.count(batch.GLOBAL), trial.has(batch.SCHEDULE)) == (1024, False)
    assert (export.has(batch.GLOBAL), export.value(batch.SCHEDULE)) == (
        False,
        "0:16 1B:256 2B:1024",
    )
    assert max(x.dp * x.mbs for x in job.layouts()) == 16


@given(st.lists(st.integers(1, 4096), min_size=1, max_size=6), st.randoms(), st.sampled_from(" ,"))
def test_a_schedule_reads_in_the_order_of_training(batches, draw, separator):
    starts = ["0", "900K", "1.5M", "20m", "3B", "1T"]
    entries = [f"{start}:{size}" for start, size in zip(starts, batches, strict=False)]
    draw.shuffle(entries)
    flags = Flags((f"--{batch.SCHEDULE}", separator.join(entries)))
    assert batch.scheduled_batches(flags) == batches


def test_graph_capture_is_warm_up():
    jobs = map(Reading.of, (GPT, GRAPHS, f"{GRAPHS} --cuda-graph-warmup-steps 7"))
    assert [warmup_steps(job.spec, job.baseline) for job in jobs] == [2, 4, 8]


def test_block_recomputation_is_a_layout_of_its_own_under_other_sizes_too():
    block = "--recompute-granularity full --recompute-method block --recompute-num-layers 3"
    job = Reading.of(f"{GPT} {block}")
    assert "recompute_block=3" in str(job.baseline)
    methods = {
        (f.value("recompute-method"), f.count("recompute-num-layers"), "block" in str(x))
        for x, f in job.every(mp=2, pp=2, recompute="full")
    }
    assert methods == {("block", 3, True)}


@pytest.mark.parametrize(
    ("layout", "interleave"), [("Ettt|tt|tt|tL", 2), ("E(t|)*7tL", 4), ("Et*4|t*4,L", 1)]
)
def test_a_layout_string_gives_the_interleave(layout, interleave):
    job = Reading.of(f"{GPT} {PP} 2 --{stages.LAYOUT} '{layout}'")
    assert job.baseline.interleave == interleave


def test_uneven_stages_are_cut_anew_for_each_pp_and_lose_no_layer():
    job = Reading.of(f"{GPT} --num-layers 13 {PP} 2 --decoder-last-pipeline-num-layers 6")
    assert {x.pp for x in job.layouts()} == {1, 2, 4, 8}
    for x, flags in job.every(mbs=1, zero=0, recompute="none"):
        if (x.pp, x.interleave) != (2, 1):
            cut = flags.value(stages.LAYOUT) or "t" * 13
            assert (cut.count("t"), cut.count("|") + 1) == (13, x.pp * x.interleave)
            assert not flags.has("decoder-last-*")
            assert stages.read_interleave(Settings(flags, 8)) == x.interleave


def test_a_hybrids_pattern_is_cut_anew_and_keeps_its_layers():
    job = Reading.of(f"{GPT} --hybrid-layer-pattern 'M-M*|M-M*' {PP} 2")
    assert job.spec.model.pattern == "M-M*M-M*"
    for x, flags in job.every(mbs=1, zero=0, recompute="none"):
        pattern = flags.value("hybrid-layer-pattern")
        assert (pattern.replace("|", ""), pattern.count("|") + 1) == (
            "M-M*M-M*",
            x.pp * x.interleave,
        )
        assert not flags.has("num-layers-per-virtual-*")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--decoder-last-pipeline-num-layers 1", "at pp 1, .* cannot hold 8 layers"),
        (
            f"--num-layers 30 {PP} 2 --decoder-first-pipeline-num-layers 5"
            " --decoder-last-pipeline-num-layers 5",
            "cannot hold 30 layers",
        ),
        (f"{PP} 2 --{stages.LAYOUT} 'Ett|tt|ttttL'", "3 stages"),
        (f"{PP} 2 --{stages.LAYOUT} 'E(t|)*999999999L'", "over 10,000 layers"),
        (f"--{batch.SCHEDULE} '0:32 1B:128'", "remove one"),
        (f"--{batch.SCHEDULE} 0:32:1", "not of the form"),
        ("--num-experts 8 --moe-layer-freq '[0]*3+[1]*4'", "each of the 8 layers"),
        ("--yaml-cfg job.yaml", "ignores the flags"),
    ],
)
def test_a_doubt_about_the_model_or_the_batch_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        Reading.of(f"{GPT} {flags}")


@given(st.lists(st.tuples(st.sampled_from("01"), st.integers(1, 9)), min_size=1), st.integers(1, 3))
def test_dense_layers_are_counted_from_any_list(runs, times):
    text = "(" + "+".join(f"[{kind}]*{count}" for kind, count in runs) + f")*{times}"
    layers = times * sum(count for _, count in runs)
    flags = Flags.of({"num-layers": layers, "num-experts": 2, "moe-layer-freq": text})
    dense = times * sum(count for kind, count in runs if kind == "0")
    assert reading.model_of(flags).get("dense_layers", 0) == dense


def test_deepseek_v3_has_its_published_size():
    """671B in all and 37B for a token, without its MTP layer (DeepSeek-AI 2024)."""
    shape = """--num-layers 61 --hidden-size 7168 --num-attention-heads 128 --vocab-size 129280
        --ffn-hidden-size 18432 --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512
        --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048
        --moe-shared-expert-intermediate-size 2048 --moe-layer-freq '([0]*3+[1]*58)'
        --untie-embeddings-and-output-weights"""
    plain, with_mtp = (
        Reading.of(f"{MOE} {shape} {more}").spec.model.architecture
        for more in ("", "--mtp-num-layers 1")
    )
    assert round(plain.parameters / 1e9) == 671
    assert round((plain.layer.active_weights * 61 + 2 * 129280 * 7168) / 1e9) in (37, 38)
    assert round((with_mtp.parameters - plain.parameters) / 1e9) == 12


def test_what_the_models_do_not_know_is_named():
    assert "do not know --fp4-format" in Reading.of(f"{GPT} --fp4-format e2m1").said


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sft", "mean over unmasked tokens"),
        ("--eod-mask-loss --calculate-per-token-loss", None),
        ("--moe-aux-loss-coeff 1e-2", "aux_loss"),
        ("--moe-aux-loss-coeff 1e-2 --moe-router-load-balancing-type seq_aux_loss", None),
        ("--moe-expert-capacity-factor 1.0", "expert capacity"),
    ],
)
def test_it_says_where_mbs_changes_the_objective(flags, cause):
    said = Reading.of(f"{MOE} {flags}").said
    assert (f"has its own {cause}" in said) if cause else "objective" not in said


def piece(text):
    return bytes([0x0A, len(text) + 2, 0x0A, len(text)]) + text


@pytest.mark.parametrize(
    ("flag", "content", "size"),
    [
        ("--vocab-file vocab.txt", b"a\nb\nc", 3),
        ("--vocab-file vocab.json", b'{"a": 0, "b": 1}', 2),
        ("--tokenizer-model sp.model", piece(b"a") * 5 + b"\x12\x00", 5),
        (
            "--tokenizer-model tokenizer.json",
            b'{"model": {"vocab": {"a": 0}}, "added_tokens": [{"id": 6}]}',
            7,
        ),
    ],
)
def test_the_vocabulary_comes_from_the_tokenizers_file_or_is_said_to_be_unknown(
    flag, content, size
):
    command = GPT.replace("--vocab-size 50256", flag)
    assert "vocabulary is not known" in Reading.of(command).said
    Path(flag.split()[1]).write_bytes(content)
    job = Reading.of(command)
    assert (job.spec.model.vocab, job.said.count("vocabulary")) == (size, 0)


@pytest.mark.parametrize(
    ("flags", "mps", "zeros"),
    [
        ("", {1, 2, 4, 8}, {0}),
        ("--use-distributed-optimizer", {2}, {1}),
        ("--use-distributed-optimizer --dist-ckpt-optim-fully-reshardable", {1, 2, 4, 8}, {1}),
        ("--ckpt-format torch", {2}, {0}),
    ],
)
def test_keeping_checkpoints_leaves_only_layouts_that_load_them(flags, mps, zeros):
    job = Reading.of(f"{GPT} {TP} 2 --load ck {flags}")
    kept = job.with_spec(pinning.keeping_checkpoints(job.spec, 8))
    assert {x.mp for x in kept.layouts()} == mps
    assert {x.zero for x in kept.layouts(dp=4)} == zeros
    assert ("does not load under another mp" in job.said) == (mps == {2})
    assert "does not load" not in kept.said


def test_the_remedy_for_the_distributed_optimizer_is_named():
    job = Reading.of(f"{GPT} --use-distributed-optimizer")
    (note,) = pinning.on_resuming(job.spec, 8, job.layouts(mp=2, pp=1, zero=1)[0])
    assert "under this mp" in note
    assert "save once with --dist-ckpt-optim-fully-reshardable" in note


def test_only_pins_every_other_knob():
    job = Reading.of(f"{GPT} {TP} 2 --use-distributed-optimizer")
    only = job.with_spec(pinning.only(job.spec, 8, ["mbs"]))
    assert {x.effective() for x in only.layouts()} == {
        job.baseline.effective().with_value(MBS, mbs) for mbs in (1, 2, 4, 8, 16)
    }
    with pytest.raises(InputError, match="Did you mean recompute"):
        pinning.only(job.spec, 8, ["recompte"])


SWIFT = """NPROC_PER_NODE=8 megatron sft --model m --max_length 2048 --tensor_model_parallel_size 2
    --sequence_parallel true --micro_batch_size 2 --global_batch_size 32 --output_dir MINE
    --save_steps 5 --num_train_epochs 1"""
LLAMA = {"model_type": "llama", "num_hidden_layers": 8, "hidden_size": 512, "vocab_size": 1000}
LLAMA |= {"num_attention_heads": 8, "intermediate_size": 2048}


def test_swifts_megatron_is_searched_in_its_own_words_and_with_its_own_defaults():
    with pytest.raises(InputError, match=r"config\.json of m is not on this machine"):
        Reading.of(SWIFT)
    write({"m/config.json": json.dumps(LLAMA)})
    job = Reading.of(SWIFT)
    x = job.baseline
    assert (x.mp, x.mbs, x.gbs, x.zero, x.recompute) == (2, 2, 32, 1, "selective")
    assert list(job.launch().command[3:]) == SWIFT.split()[3:]
    trial = job.flags("search", mp=1, pp=2, interleave=2, zero=0, recompute="none")
    assert " ".join(trial.words).count("MINE") == 0
    expected = {
        "tensor_model_parallel_size": "1",
        "virtual_pipeline_model_parallel_size": "2",
        "use_distributed_optimizer": "false",
        "recompute_granularity": "none",
    }
    assert {name: trial.value(name) for name in expected} == expected
