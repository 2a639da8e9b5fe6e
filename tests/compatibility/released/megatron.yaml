trainer:
  kind: megatron-deepspeed
  prefix: env NCCL_DEBUG=WARN
  directory: .
  command: >-
    python3 pretrain_gpt.py --num-layers 24 --hidden-size 2048 --num-attention-heads 16
    --seq-length 2048 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2
    --micro-batch-size 2 --global-batch-size 128 --fp16 --deepspeed --deepspeed_config ds.json
    --num-workers {workers} {pin?--pin-memory} --save checkpoints
own_knobs: {workers: [2, 8], pin: [false, true], algo: [Ring, Tree]}
baseline: {mp: 2, pp: 2, mbs: 2, zero: 1, scatter_gather: true, own: {workers: 8}}
env: {NCCL_ALGO: "{algo}"}
secrets: [HF_TOKEN]
