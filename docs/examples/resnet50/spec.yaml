# tune run docs/examples/resnet50/spec.yaml --gpus 2 --device cpu
name: resnet50
gbs: 16  # small, for a CPU. On GPUs, give --gbs 256.
trainer:
  directory: .
  command: train.py --batch {mbs} --accumulate {micro_batches} --workers {workers} --steps {steps}
knobs:
  mbs: [4, 8, 32, 64, 128]
own_knobs:
  workers: [0, 2]
baseline: {mbs: 4, own: {workers: 0}}
final: {finalists: 2}
