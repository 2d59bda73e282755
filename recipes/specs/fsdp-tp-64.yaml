# TP and SP over 4 GPUs of a machine, and FSDP over 16 such groups, with recomputation.
mesh: {dp: 16, tp: 4}
batch: [dp]
sequence: {tp: gather}
split: {heads: tp, mlp: tp, vocab: tp}
zero: {stage: 3}
remat: full
