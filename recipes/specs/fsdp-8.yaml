# FSDP over one machine of 8 GPUs.
mesh: {dp: 8}
batch: [dp]
zero: {stage: 3}
