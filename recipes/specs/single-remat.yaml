# One GPU, which computes each block again in the backward pass.
mesh: {dp: 1}
remat: full
