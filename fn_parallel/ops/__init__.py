"""Layers' building blocks: plain definitions, and the fast paths that stand in for them.

Shapes are suffixes: B rows, S positions, T tokens, D hidden size, H query heads, G key heads,
K a head's size (or a token's choices of experts), R rotary pairs, F an MLP's width, E experts,
V vocabulary, N ranks, P pairs of a token and an expert or a rank, I inputs and O outputs.
"""

from fn_parallel.ops.attention.causal import causal_attention
from fn_parallel.ops.head import cross_entropy, log_probs
from fn_parallel.ops.lookup import embedding
from fn_parallel.ops.moe.router import route
from fn_parallel.ops.moe.routing import routed_experts
from fn_parallel.ops.rotary import rotate
from fn_parallel.ops.weights import linear

__all__ = [
    "causal_attention",
    "cross_entropy",
    "embedding",
    "linear",
    "log_probs",
    "rotate",
    "route",
    "routed_experts",
]
