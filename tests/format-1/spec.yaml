# Resolved by fn-parallel.
mesh: {dp: 2}
batch: [dp]
split: {}
sequence: {}
zero: {stage: 1, over: null}
pipeline: null
remat: none
offload: none
leaves: {}
