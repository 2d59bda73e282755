# fn-parallel train examples/runs/finetune.yaml data.path=my-text.txt
model: HuggingFaceTB/SmolLM2-135M
data:
  path: corpus.txt
  seq_len: 256
steps: 100
batch: 8
optimizer:
  schedule: cosine
  warmup: 10
checkpoint:
  every: 50
out: runs/finetune
