# Use with --spec recipes/specs/ep-8-remat.yaml
model: openai/gpt-oss-120b
data:
  path: chats.jsonl  # your data
  seq_len: 4096
steps: 1000
batch: 32
micro_batches: 2
lora:
  rank: 16
  alpha: 32
optimizer:
  lr: 2e-4
  schedule: cosine
  warmup: 30
out: runs/gpt-oss-120b-8-gpus-lora
