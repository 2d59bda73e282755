# Use with --spec recipes/specs/pp-ep-fsdp-512.yaml
model: moonshotai/Kimi-K2-Instruct
data:
  path: tokens.jsonl  # your data as token ids, since this model's tokenizer is code
  seq_len: 4096
steps: 1000
batch: 1024
micro_batches: 16
optimizer:
  lr: 1e-5
  schedule: cosine
  warmup: 30
out: runs/kimi-k2-512-gpus
