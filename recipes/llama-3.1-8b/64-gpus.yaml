# Use with --spec recipes/specs/hsdp-64.yaml
model: meta-llama/Llama-3.1-8B-Instruct
data:
  path: chats.jsonl  # your data
  seq_len: 4096
steps: 1000
batch: 256
micro_batches: 2
optimizer:
  lr: 1e-5
  schedule: cosine
  warmup: 30
out: runs/llama-3.1-8b-64-gpus
