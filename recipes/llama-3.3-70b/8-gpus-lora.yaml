# Use with --spec recipes/specs/fsdp-8-remat.yaml
model: meta-llama/Llama-3.3-70B-Instruct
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
out: runs/llama-3.3-70b-8-gpus-lora
