# 8 ranks: rows over dp and ep, experts over ep, the dense layers over tp, and ZeRO-1.
mesh: {dp: 2, ep: 2, tp: 2}
batch: [dp, ep]
split:
  experts: ep
  heads: tp
  mlp: tp
  expert_mlp: tp
  vocab: tp
zero: {stage: 1}
leaves:
  # A claim about where some leaves are replicated. The spec is refused if it is not true.
  "layers.*.attn_norm": {replicated: [dp, ep, tp]}
