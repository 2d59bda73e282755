# Use with --spec recipes/specs/single-remat.yaml
model: Qwen/Qwen3-30B-A3B
data:
  path: chats.jsonl  # your data
  seq_len: 4096
steps: 1000
batch: 16
micro_batches: 8
lora:
  rank: 8  # each expert has adapters, so rank 16 would leave too little room
  alpha: 16
optimizer:
  lr: 2e-4
  schedule: cosine
  warmup: 30
out: runs/qwen3-30b-a3b-1-gpu-lora
