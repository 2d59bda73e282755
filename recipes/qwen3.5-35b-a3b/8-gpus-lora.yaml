# Use with --spec recipes/specs/ep-8-remat.yaml
model: Qwen/Qwen3.5-35B-A3B
data:
  path: chats.jsonl  # your data
  seq_len: 4096
steps: 1000
batch: 32
micro_batches: 1
lora:
  rank: 16
  alpha: 32
optimizer:
  lr: 2e-4
  schedule: cosine
  warmup: 30
out: runs/qwen3.5-35b-a3b-8-gpus-lora
