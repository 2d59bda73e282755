"""Reverse mode for functions of a whole mesh: the rule, for any tree in and any tree out.

A rank's cotangent for a value is its share of the whole one. So a result that has copies gives
each an equal share, and an argument's copies add theirs up. Forward mode and `vmap` need no such
thing, and `torch.func` has them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fn_parallel.core.collectives import psum
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Sharded, as_sharded, mesh_of
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.nodes import map_trees
from fn_parallel.core.reverse import following_the_rule, in_order, pulling
from fn_parallel.core.trees import Tree, leaves, map_leaves
from fn_parallel.engine.written_out import written_out

NO_PIPELINE = "a pipeline has a first derivative only, from value_and_grad. Use a spec without one."


@torch.compiler.disable
def vjp(fn: Callable[..., Any], *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """`torch.func.vjp` of a function that all ranks run together, such as a step.

    It returns `fn(*primals)`, the pull-back, and with `has_aux` the aux.

    Its arguments and results are trees of `Sharded` leaves, and of tensors that are the same on
    every rank. All ranks must call the pull-back together too.

    >>> mean, pull_back = fp.vjp(lambda p: fp.evaluate(model.loss)(p, batch)[0], params)
    >>> (grads,) = pull_back(torch.ones_like(mean))
    >>> grads["embed"].local.shape
    torch.Size([16, 8])
    """
    meshes: set[Mesh] = set()

    def run(*args: Tree) -> Any:
        with following_the_rule(meshes), in_order(), written_out():
            return fn(*args)

    if any(isinstance(x, Sharded) and x.layout.pipeline for x in leaves(primals).values()):
        raise InputError(NO_PIPELINE)
    result, pull_back, *aux = torch.func.vjp(run, *primals, has_aux=has_aux)
    named = leaves((primals, result))
    meshes |= {x.layout.mesh for x in named.values() if isinstance(x, Sharded)}
    if len(meshes) > 1:
        raise InputError("a function that is differentiated must keep to one mesh.")
    mesh = next(iter(meshes), None) or mesh_of(named)

    def share(leaf: Any) -> Any:
        return map_trees(lambda x: x / as_sharded(leaf, mesh).layout.copies.size, leaf)

    def add_up(leaf: Any) -> Any:
        copies = as_sharded(leaf, mesh).layout.copies
        return map_trees(lambda x: psum(x.to(mesh.device), copies).to(x.device), leaf)

    @torch.compiler.disable
    def transpose(cotangents: Tree) -> tuple[Tree, ...]:
        with in_order(), pulling():
            return map_leaves(add_up, pull_back(map_leaves(share, cotangents)))

    return result, transpose, *aux


def grad(fn: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """The gradient, for its first argument, of a function that gives all ranks the same number.

    With `has_aux`, `fn` returns (number, aux), and the result is (gradient, aux).

    That number may come from `value_and_grad`, `evaluate` or `global_norm`. See `vjp`.

    >>> fp.grad(lambda p: fp.global_norm(p["norm"]) ** 2)(params)["norm"].local
    tensor([2., 2., 2., 2., 2., 2., 2., 2.])
    """

    @torch.compiler.disable
    def run(first: Tree, *args: Any, **kwargs: Any) -> Any:
        value, pull_back, *aux = vjp(lambda x: fn(x, *args, **kwargs), first, has_aux=has_aux)
        if not isinstance(value, Tensor) or value.ndim:
            raise TypeError("grad needs a function that returns one number, as a tensor.")
        (gradient,) = pull_back(torch.ones_like(value))
        return (gradient, *aux) if has_aux else gradient

    return run
