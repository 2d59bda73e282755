# Use with --spec recipes/specs/fsdp-tp-64.yaml
model: meta-llama/Llama-3.3-70B-Instruct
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
out: runs/llama-3.3-70b-64-gpus
