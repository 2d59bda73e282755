# Resolved by fn-parallel.
model: tiny
tokenizer: null
data: {path: ids.jsonl, seq_len: 4, pack: true, shuffle: true, eos: null}
eval: null
steps: 1
epochs: null
time_limit: null
batch: 2
micro_batches: 1
precision: fp64
seed: 0
trainable: ['*']
lora: null
optimizer:
  name: adamw
  lr: 0.0003
  betas: [0.9, 0.95]
  eps: 1e-08
  momentum: 0.5
  weight_decay: 0.1
  clip: null
  norm: 2.0
  schedule: constant
  warmup: 0
  min_lr: 0.0
  decay_until: 1
  decay_steps: null
moe: {balance: 0.0, balance_over: micro_batch, z_loss: 0.0, bias_rate: 0.0}
checkpoint: {every: 500, keep: 3}
deterministic: false
tensorboard: false
out: out
