# Use with --spec recipes/specs/ep-fsdp-64.yaml
model: openai/gpt-oss-120b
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
out: runs/gpt-oss-120b-64-gpus
