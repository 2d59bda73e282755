# Any number of ranks. Each takes a share of the rows and holds everything.
mesh: {dp: auto}
batch: [dp]
