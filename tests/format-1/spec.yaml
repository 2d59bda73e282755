# Resolved by fn-parallel.
mesh: {dp: 2}
batch: [dp]
split: {}
zero: {stage: 1, over: null}
leaves: {}
