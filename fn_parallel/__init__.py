"""JAX-style training of dense and mixture-of-experts language models on torch.func.

The public names are those listed here and in `models`, `optim`, `ops` and `data`.
"""

from fn_parallel import data, ops
from fn_parallel.core.batch import Batch
from fn_parallel.core.collectives import all_gather, all_to_all, permute, psum, reduce_scatter
from fn_parallel.core.errors import InputError
from fn_parallel.core.keys import fold_in, key, normal, uniform
from fn_parallel.core.layout import Dim, Layout, Sharded
from fn_parallel.core.mesh import Axes, Mesh
from fn_parallel.core.params import Param, initialize
from fn_parallel.core.spec import Spec
from fn_parallel.core.state import State
from fn_parallel.core.trees import leaves, node, tree_map
from fn_parallel.engine.blocks import gather, scan
from fn_parallel.engine.donation import donate
from fn_parallel.engine.grad import evaluate, value_and_grad
from fn_parallel.engine.jit import jit
from fn_parallel.engine.norm import global_norm
from fn_parallel.engine.transforms import grad, vjp
from fn_parallel.storage.checkpoint import load, save

__all__ = [
    "Axes",
    "Batch",
    "Dim",
    "InputError",
    "Layout",
    "Mesh",
    "Param",
    "Sharded",
    "Spec",
    "State",
    "all_gather",
    "all_to_all",
    "data",
    "donate",
    "evaluate",
    "fold_in",
    "gather",
    "global_norm",
    "grad",
    "initialize",
    "jit",
    "key",
    "leaves",
    "load",
    "node",
    "normal",
    "ops",
    "permute",
    "psum",
    "reduce_scatter",
    "save",
    "scan",
    "tree_map",
    "uniform",
    "value_and_grad",
    "vjp",
]
