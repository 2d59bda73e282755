# FSDP over one machine of 8 GPUs, with recomputation.
mesh: {dp: 8}
batch: [dp]
zero: {stage: 3}
remat: full
