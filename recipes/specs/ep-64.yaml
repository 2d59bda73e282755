# Experts over the 8 GPUs of each machine, and ZeRO-1 over 8 machines.
mesh: {dp: 8, ep: 8}
batch: [dp, ep]
split: {experts: ep}
zero: {stage: 1}
