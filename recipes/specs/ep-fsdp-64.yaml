# Experts over the 8 GPUs of each machine, and FSDP over 8 machines, with recomputation.
mesh: {dp: 8, ep: 8}
batch: [dp, ep]
split: {experts: ep}
zero: {stage: 3}
remat: full
