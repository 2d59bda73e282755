# Use with --spec recipes/specs/ep-fsdp-64.yaml
model: Qwen/Qwen3.5-35B-A3B
data:
  path: chats.jsonl  # your data
  seq_len: 4096
steps: 1000
batch: 256
micro_batches: 1
optimizer:
  lr: 1e-5
  schedule: cosine
  warmup: 30
out: runs/qwen3.5-35b-a3b-64-gpus
