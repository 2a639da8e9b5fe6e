trainer:
  command: python3 train.py --batch {mbs} --tp {tp} --config {deepspeed_config} {recompute?--ckpt}
  trial_args: --steps {steps} --out {scratch}
  step_time: 'took (?P<ms>[\d.]+) ms'
  deepspeed_config: ds.json
gbs: 64
layouts:
  - {mbs: 2, zero: 1}
  - {mbs: 4, mp: 2, recompute: full}
  - {mbs: 8, zero: 3}
