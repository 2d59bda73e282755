"""The layers that the built-in families are made of, to be used, wrapped or replaced.

Shape letters are listed in `fn_parallel.ops`. Activations between layers are [T, D], T = B * S.
"""

from fn_parallel.models.layers.attention import Attention
from fn_parallel.models.layers.block import Block
from fn_parallel.models.layers.context import Context
from fn_parallel.models.layers.delta import DeltaNet
from fn_parallel.models.layers.latent import LatentAttention
from fn_parallel.models.layers.layer import Layer
from fn_parallel.models.layers.mlp import MLP
from fn_parallel.models.layers.moe import MoE
from fn_parallel.models.layers.norms import LayerNorm, OffsetNorm, RMSNorm
from fn_parallel.models.layers.rotary import Rotary
from fn_parallel.models.layers.router import Choices, Router

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Choices",
    "Context",
    "DeltaNet",
    "LatentAttention",
    "Layer",
    "LayerNorm",
    "MoE",
    "OffsetNorm",
    "RMSNorm",
    "Rotary",
    "Router",
]
