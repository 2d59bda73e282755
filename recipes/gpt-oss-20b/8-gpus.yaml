# Use with --spec recipes/specs/ep-8.yaml
model: openai/gpt-oss-20b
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
out: runs/gpt-oss-20b-8-gpus
