# Use with --spec recipes/specs/single.yaml
model: Qwen/Qwen3-0.6B
data:
  path: chats.jsonl  # your data
  seq_len: 4096
steps: 1000
batch: 16
micro_batches: 4
optimizer:
  lr: 2e-5
  schedule: cosine
  warmup: 30
out: runs/qwen3-0.6b-1-gpu
