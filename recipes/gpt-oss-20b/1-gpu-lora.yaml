# Use with --spec recipes/specs/single-remat.yaml
model: openai/gpt-oss-20b
data:
  path: chats.jsonl  # your data
  seq_len: 4096
steps: 1000
batch: 16
micro_batches: 8
lora:
  rank: 16
  alpha: 32
optimizer:
  lr: 2e-4
  schedule: cosine
  warmup: 30
out: runs/gpt-oss-20b-1-gpu-lora
