# Use with --spec recipes/specs/ep-8-remat.yaml
model: Qwen/Qwen3-30B-A3B
data:
  path: chats.jsonl  # your data
  seq_len: 4096
steps: 1000
batch: 64
micro_batches: 8
optimizer:
  lr: 1e-5
  schedule: cosine
  warmup: 30
out: runs/qwen3-30b-a3b-8-gpus
