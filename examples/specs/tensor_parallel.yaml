# 2 ranks. Both take all the rows, and each holds half of the heads, MLPs and vocabulary.
mesh: {tp: 2}
split:
  heads: tp
  mlp: tp
  expert_mlp: tp
  vocab: tp
