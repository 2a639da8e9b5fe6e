#!/usr/bin/env bash
# Layout:   dp4 mp2 pp1 mbs4 gbs64 recompute=full
# Study:    template in bf16, trial 3
# Trainer:  template
# Devices:  8 x NVIDIA A100-SXM4-80GB, 8 to a node
# Software: torch 2.13.0
# Measured: 7.800 s a step, 8.205 samples/s, 400.0 MiB at the peak, 2% waiting for data, over 2 runs
#
# One node:   NNODES=1 bash launch.sh
# Many nodes: on each, NNODES=2 NODE_RANK=<0, 1, ...> MASTER_ADDR=<node 0> bash launch.sh
# Arguments go on to the trainer. PYTHON and MASTER_PORT may be set too.
#
# Quoted text is meant as it stands, dollar signs and all, and `rank` is called by its name:
# shellcheck disable=SC1003,SC1112,SC2016,SC2088,SC2329
set -euo pipefail

gpus=8
users=1
measured_python=python3
python=${PYTHON:-$measured_python}
directory=/home/user/job

# Writes the trainer's files to $files, and sets `environment`, `prefix` and `trainer`.
prepare() {
  place ds_config.json '{
  "zero_optimization": {
    "stage": 0
  },
  "fp16": {
    "enabled": true
  },
  "train_micro_batch_size_per_gpu": 4,
  "gradient_accumulation_steps": 4
}
'
  environment=(
    OMP_NUM_THREADS=1
    "LOCAL_SIZE=$each"
  )
  prefix=()
  trainer=(
    "$python" train.py
    --batch 4
    --tp 2
    --config "$files"/ds_config.json
    --ckpt
  )
  cd "$directory"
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
