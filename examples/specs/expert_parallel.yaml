# 4 ranks. Each takes a quarter of the rows and holds half of the experts.
mesh: {dp: 2, ep: 2}
batch: [dp, ep]
split:
  experts: ep
zero: {stage: 1}
