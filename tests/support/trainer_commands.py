"""A command for each known trainer, and the files that they read. MINE marks a user's output."""

GPT = """pretrain_gpt.py --num-layers 40 --hidden-size 5120 --num-attention-heads 40
    --seq-length 2048 --wandb-project MINE
    --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 --micro-batch-size 2
    --global-batch-size 256 --fp16 --save MINE --load MINE --tensorboard-dir=MINE"""
TITAN = "-m torchtitan.train --parallelism.tensor-parallel-degree=2 --metrics.enable_wandb"
COMMANDS = {
    "megatron-lm": f"{GPT} --use-distributed-optimizer --overlap-param-gather",
    "old fork": f"old/{GPT} --checkpoint-activations",
    "megatron-deepspeed": f"{GPT} --deepspeed --deepspeed_config ds.json --zero-stage 1",
    "hf-trainer": """run_clm.py --per_device_train_batch_size 4 --gradient_accumulation_steps 2
        --config_name . --block_size 512 --bf16 --deepspeed ds.json --output_dir MINE
        --resume_from_checkpoint MINE --report_to MINE""",
    "torchtitan": f"{TITAN} --job.config_file titan.toml --job.dump_folder MINE",
    "torchtitan now": f"{TITAN} --module llama3 --config llama3_8b --dump_folder MINE",
}
FILES = {
    "ds.json": '{"zero_optimization": {"stage": 1}, "wandb": {"project": "MINE"}, "fp16": {}}',
    "config.json": '{"n_layer": 4, "n_embd": 64, "n_head": 4, "vocab_size": 99}',
    "titan.toml": '[model]\nflavor = "8B"\n[training]\nlocal_batch_size = 2',
    "old/megatron/arguments.py": "'--checkpoint-activations'",
    "old/megatron/p2p_communication.py": "if args.scatter_gather_tensors_in_pipeline:",
}
