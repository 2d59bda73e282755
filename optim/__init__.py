"""Optimizers as chains of pure transformations over trees of leaves."""

from fn_parallel.optim.adam import adamw
from fn_parallel.optim.clipping import clip_by_global_norm
from fn_parallel.optim.descent import sgd
from fn_parallel.optim.loss_scale import with_loss_scale
from fn_parallel.optim.orthogonal import muon
from fn_parallel.optim.rules import leafwise
from fn_parallel.optim.schedules import schedule
from fn_parallel.optim.transforms import (
    Transformation,
    apply_updates,
    by_leaf,
    chain,
    train_only,
)

__all__ = [
    "Transformation",
    "adamw",
    "apply_updates",
    "by_leaf",
    "chain",
    "clip_by_global_norm",
    "leafwise",
    "muon",
    "schedule",
    "sgd",
    "train_only",
    "with_loss_scale",
]
