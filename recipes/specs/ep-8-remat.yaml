# Experts over one machine of 8 GPUs, and FSDP for the other weights, with recomputation.
mesh: {ep: 8}
batch: [ep]
split: {experts: ep}
zero: {stage: 3}
remat: full
