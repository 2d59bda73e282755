# Resolved by fn-parallel.
model: tiny
tokenizer: null
data: {path: ids.jsonl, seq_len: 4, pack: true, shuffle: true, eos: null}
steps: 1
epochs: null
batch: 2
micro_batches: 1
precision: fp32
seed: 0
trainable: ['*']
optimizer:
  name: adamw
  lr: 0.0
  betas: [0.9, 0.95]
  eps: 1e-08
  momentum: 0.0
  weight_decay: 0.1
  clip: null
  norm: 2.0
  schedule: constant
  warmup: 0
  min_lr: 0.0
  decay_until: 1
  decay_steps: null
out: out
