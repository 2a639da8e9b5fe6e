#!/usr/bin/env bash
# Layout:   dp1 mp2 pp1 mbs1 gbs16 zero1 sequence-parallel cp2
# Study:    every-field in fp32, trial 20
# Trainer:  trials
# Devices:  4 x cpu, 4 to a node
# Software: torch 2.13.0
# Measured: 1.753 s a step, 292 tokens/s, 400.0 MiB at the peak, 2% waiting for data, over 2 runs
# Baseline: 1.14x the speed of your own layout, dp2 mp2 pp1 mbs2 gbs8 zero1 recompute=full partitioned
# Trials forced even routing, as a fresh router misleads. The launch script does not: while
# experts are unevenly loaded, it is slower and needs more memory.
#
# One node:   NNODES=1 bash launch.sh
# Many nodes: on each, NNODES=2 NODE_RANK=<0, 1, ...> MASTER_ADDR=<node 0> bash launch.sh
# Arguments go on to the trainer. PYTHON and MASTER_PORT may be set too.
#
# Quoted text is meant as it stands, dollar signs and all, and `rank` is called by its name:
# shellcheck disable=SC1003,SC1112,SC2016,SC2088,SC2329
set -euo pipefail

gpus=4
users=1
measured_python=python3
python=${PYTHON:-$measured_python}

# Writes the trainer's files to $files, and sets `environment`, `prefix` and `trainer`.
prepare() {
  place ds_config.json '{
  "train_batch_size": 32,
  "train_micro_batch_size_per_gpu": 1,
  "gradient_accumulation_steps": 16,
  "gradient_clipping": 1.0,
  "bf16": {
    "enabled": false
  },
  "fp16": {
    "enabled": false
  },
  "zero_optimization": {
    "stage": 1,
    "reduce_bucket_size": 12288,
    "allgather_bucket_size": 12288
  }
}
'
  place store ''
  environment=(
    DS_ACCELERATOR=cpu
    OMP_NUM_THREADS=1
    PYTHONSAFEPATH=1
    NCCL_DEBUG=WARN
    "LOCAL_SIZE=$each"
  )
  prefix=()
  trainer=(
    "$python" -m trials
    --arch llama
    --layers 4
    --hidden 64
    --heads 4
    --kv-heads 2
    --head-size 16
    --ffn 96
    --vocab 256
    --seq 32
    --experts 2
    --top-k 1
    --positions 64
    --qkv-bias
    --qk-norm
    --rope-theta 50000.0
    --rotary-share 0.5
    --norm-eps 1e-06
    --tied-embeddings
    --mp 2
    --pp 1
    --cp 2
    --dp 1
    --ep 1
    --gbs 16
    --mbs 1
    --interleave 1
    --zero 1
    --recompute none
    --recompute-layers 1
    --sequence-parallel
    --device cpu
    --precision fp32
    --memory-mib 900.0
    --timeout-s 601
    --warmup-steps 3
    --steps 50
    --data-type uint16
    --lr 0.002
    --min-lr 0.0001
    --lr-warmup 5
    --lr-decay cosine
    --weight-decay 0.05
    --clip 0.5
    --save-every 25
    --keep 2
    --deepspeed-config "$files"/ds_config.json
    --local-store "$files"/store
  )
}

# Whole or not at all, and once: the ranks of a node share the folder.
place() {
  printf %s "$2" >"$files/.$$"
  ln "$files/.$$" "$files/$1" 2>/dev/null || [[ -e $files/$1 ]]
  rm "$files/.$$"
}

# The last of the $users who share the folder removes it.
leave() {
  kill "$(jobs -p)" 2>/dev/null || true
  wait
  touch "$files/.left-$$"
  local left=("$files"/.left-*)
  ((${#left[@]} < users)) || rm -rf "$files"
}

# In the background, so that a signal to this script ends the ranks at once.
supervise() {
  trap leave EXIT
  "$@" &
  wait $!
}

nodes=${NNODES:-1}
if ! [[ $nodes =~ ^[1-9][0-9]*$ ]] || ((gpus % nodes)); then
  echo "NNODES must divide the layout's $gpus ranks." >&2
  exit 2
elif ((nodes == 1)); then
  rendezvous=(--standalone --local-addr 127.0.0.1)
else
  rendezvous=(
    --nnodes "$nodes"
    --node-rank "${NODE_RANK:?set it to the number of this node, from 0}"
    --master-addr "${MASTER_ADDR:?set it to the address of node 0}"
    --master-port "${MASTER_PORT:-29500}"
  )
fi

each=$((gpus / nodes))
files=$(mktemp -d)
prepare
torchrun=("$python" -m torch.distributed.run "${rendezvous[@]}" --nproc-per-node "$each" --no-python)
supervise env "${environment[@]}" "${prefix[@]}" "${torchrun[@]}" "${trainer[@]}" "$@"
