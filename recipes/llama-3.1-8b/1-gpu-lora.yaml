# Use with --spec recipes/specs/single.yaml
model: meta-llama/Llama-3.1-8B-Instruct
data:
  path: chats.jsonl  # your data
  seq_len: 4096
steps: 1000
batch: 16
micro_batches: 16
lora:
  rank: 16
  alpha: 32
optimizer:
  lr: 2e-4
  schedule: cosine
  warmup: 30
out: runs/llama-3.1-8b-1-gpu-lora
