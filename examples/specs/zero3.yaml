# Any number of ranks. Each takes a share of the rows, and stores a share of every weight.
mesh: {dp: auto}
batch: [dp]
zero: {stage: 3}
