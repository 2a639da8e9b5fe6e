"""torchtitan's commands, read from their flags."""

import pytest

from tests.support.commands import Reading, write
from tuner.adapters import pinning

pytestmark = pytest.mark.usefixtures("own_folder")
TITAN = "torchrun --nproc-per-node 8 -m torchtitan.train"
LLAMA = f"{TITAN} --module llama3 --config llama3_8b"
BATCH = "--training.num_tokens_per_train_step 131072"


def test_an_unread_config_keeps_its_own_expert_parallelism_and_says_so():
    job = Reading.of(
        f"{TITAN} --module deepseek_v3 --config deepseek_v3_16b --training.max_context_length 4096"
        " --training.num_tokens_per_train_step 131072"
    )
    assert not any(flags.has("*expert_parallel*") for _, flags in job.every(mbs=1))
    assert job.baseline is None
    assert "its own expert parallelism stays" in job.said


@pytest.mark.parametrize(
    "own",
    [
        "--compile.enable activation-checkpoint:memory-budget"
        " --activation-checkpoint.memory-budget 0.3",
        "--parallelism.pipeline_parallel_degree 2 --parallelism.num_pp_microbatches 4"
        " --training.num_tokens_per_train_step 524288",
    ],
)
def test_the_baseline_is_the_users_command_word_for_word(own):
    command = f"{LLAMA} {own}"
    assert list(Reading.of(command).launch().command[1:]) == command.split()[3:]


def test_a_memory_budget_stays_under_other_sizes_and_is_named():
    job = Reading.of(f"{LLAMA} activation-checkpoint:memory-budget")
    assert job.flags(mp=2, recompute="selective").words[-1].endswith(":memory-budget")
    write({"t.toml": '[activation_checkpoint]\nmode = "memory_budget"'})
    for each in (job, Reading.of(f"{TITAN} --job.config_file t.toml")):
        assert "stands for your memory budget" in each.said


def test_a_stock_configs_schedule_gives_the_interleave():
    job = Reading.of(
        f"{TITAN} --module llama3 --config llama3_debugmodel"
        " --parallelism.pipeline_parallel_degree 2"
    )
    assert job.spec.trainer.present.interleave == 2


def test_only_the_same_dp_resumes_the_data_loader():
    job = Reading.of(f"{LLAMA} {BATCH} --parallelism.tensor_parallel_degree 2")
    assert "does not load under another dp: the data loader's state" in job.said
    kept = job.with_spec(pinning.keeping_checkpoints(job.spec, 8))
    assert {(x.dp, x.mp * x.pp) for x in kept.layouts()} == {(4, 2)}
    assert len({x.mp for x in kept.layouts()}) == 2


def test_one_gpu_shards_nothing_and_has_no_other_dp():
    alone = LLAMA.replace("--nproc-per-node 8", "--nproc-per-node 1")
    job = Reading.of(alone, gpus=1)
    assert (job.baseline.zero, "checkpoint" in job.said) == (0, False)
    assert Reading.of(f"{alone} {BATCH}", gpus=8).baseline.zero == 3, "on more, it would shard"
    assert "another dp" in Reading.of(LLAMA, gpus=1).said
