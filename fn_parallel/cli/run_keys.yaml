model: HuggingFaceTB/SmolLM2-135M   # a hub id, a folder, a run's out, or your own .py file
revision: null        # a hub model's branch, tag or commit
config: {}            # fields of the model's config to change
tokenizer: null       # a hub id or a folder; null: the model's tokenizer
new_tokens: []        # special tokens to add, with rows in the embedding and the head
data:
  path: corpus.txt    # a file, a folder, a glob, a hub dataset, or a list of those
  seq_len: 1024       # tokens in a row (one sequence of the batch)
  pack: null          # tight: fit whole records into rows; true: pack in file order; false: no packing
  too_long: null      # refuse | cut | skip: what happens to a record longer than seq_len
  shuffle: true       # false: rows in file order
  eos: null           # the id that ends each document in a flat .npy; null: one document
eval: null            # the validation set: {path, every: 500, rows: null}
steps: 1000           # or give `epochs` instead
time_limit: null      # such as 2d, 3h50m, 3:50:00 or 1-12:00:00: save and stop by then
timeout: 10m          # if a rank is silent this long, the run ends and names the rank
batch: 16             # the global batch size, in rows (in pairs under DPO)
micro_batches: 1      # gradient accumulation: equal consecutive parts; the last may be short
precision: null       # fp64 | fp32 | bf16 | fp16 | fp8; null: bf16 on a GPU, fp32 on a CPU
seed: 0               # seeds fresh weights, the shuffle and dropout
trainable: ["*"]      # patterns over leaf paths; "!pattern" excludes
lora: null            # {rank: 16, alpha: null, targets: null, also_train: []}
objective: null       # {name: dpo}, {name: distill, teacher: MODEL} or a .py file; null: next-token loss
optimizer:
  name: adamw         # adamw | sgd | muon, or a .py file
  lr: null            # null: 2e-5 for a full fine-tune, 3e-4 for LoRA or fresh weights
  lr_scale: {}        # learning rate factors by leaf pattern, such as {embed: 0.1}
  betas: [0.9, 0.95]
  eps: 1e-8
  momentum: 0         # sgd only
  weight_decay: 0.1   # never applied to norm weights or biases
  clip: 1.0           # the maximum gradient norm; null: no clipping
  norm: 2             # the order of the gradient norm; inf is allowed
  schedule: constant  # constant | cosine | linear | wsd (warm-up, stable, decay)
  warmup: 0           # step t <= warmup uses lr * t / warmup
  min_lr: 0
  decay_until: null   # the step that reaches min_lr; null: `steps` at the first launch
  decay_steps: null   # wsd only: the length of the decay; null: a fifth of decay_until
moe:
  balance: null       # the weight of the load-balancing loss
  balance_over: micro_batch   # or sequence
  z_loss: 0.0         # the weight of the router z-loss
  bias_rate: null     # the update rate of the routers' selection biases
mtp: 0.0              # the weight of the multi-token prediction loss
checkpoint:
  every: 500          # in steps; a run also saves when it ends or is stopped
  keep: null          # how many recent checkpoints to keep
deterministic: false  # true: bitwise reproducible on GPUs too
tensorboard: false    # true: write logs to out/tensorboard
trackers: []          # wandb, mlflow
skip_steps: []        # these steps consume their rows and update nothing
resume_from: null     # continue from another run's out, or from a checkpoint
out: runs/my-run
