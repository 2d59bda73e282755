# 8 stages of 64 GPUs. Each has experts over a machine's 8 GPUs, FSDP and recomputation.
mesh: {pp: 8, dp: 8, ep: 8}
batch: [dp, ep]
split: {experts: ep}
zero: {stage: 3}
pipeline: {axis: pp}
remat: full
