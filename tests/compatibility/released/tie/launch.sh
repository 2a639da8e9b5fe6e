#!/usr/bin/env bash
# Layout:   dp1 mp1 pp1 mbs1 gbs16
# Study:    gpt-tiny in fp32, trial 3
# Trainer:  trials
# Devices:  1 x cpu, 1 to a node
# Software: torch 2.0
# Measured: 1.072 s a step, 955.3 tokens/s, 10.0 MiB at the peak, over 2 runs
# Baseline: this is your own layout
#
# One node:   NNODES=1 bash launch.sh
# Many nodes: on each, NNODES=2 NODE_RANK=<0, 1, ...> MASTER_ADDR=<node 0> bash launch.sh
# Arguments go on to the trainer. PYTHON and MASTER_PORT may be set too.
#
# Quoted text is meant as it stands, dollar signs and all, and `rank` is called by its name:
# shellcheck disable=SC1003,SC1112,SC2016,SC2088,SC2329
set -euo pipefail

gpus=1
users=1
measured_python=python3
python=${PYTHON:-$measured_python}

# Writes the trainer's files to $files, and sets `environment`, `prefix` and `trainer`.
prepare() {
  place ds_config.json '{
  "train_batch_size": 16,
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
    "stage": 0
  }
}
'
  place store ''
  environment=(
    DS_ACCELERATOR=cpu
    OMP_NUM_THREADS=1
    PYTHONSAFEPATH=1
    "LOCAL_SIZE=$each"
  )
  prefix=()
  trainer=(
    "$python" -m trials
    --layers 4
    --hidden 128
    --heads 4
    --vocab 512
    --seq 64
    --dropout 0.1
    --ffn 512
    --mp 1
    --pp 1
    --cp 1
    --dp 1
    --ep 1
    --gbs 16
    --mbs 1
    --interleave 1
    --zero 0
    --recompute none
    --recompute-layers 1
    --device cpu
    --precision fp32
    --timeout-s 361
    --warmup-steps 2
    --steps 1000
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
