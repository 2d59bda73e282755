# One GPU, which keeps all its activations.
mesh: {dp: 1}
