"""Every private name of torch that we use. `tests/test_torch_names.py` pins what each one does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, overrides
from torch._C import _functorch
from torch._library import custom_ops
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

# Transforms and autograd

transforms_active = torch._C._are_functorch_transforms_active
without_transforms = torch._C._DisableFuncTorch
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"  # the dispatcher's, ahead of every transform
running_transforms = _functorch.get_interpreter_stack
is_wrapped = _functorch.is_functorch_wrapped_tensor
is_batched = _functorch.is_batchedtensor
level_of = _functorch.maybe_get_level
unwrap = _functorch.get_unwrapped
forward_mode_enabled = torch._C._is_fwd_grad_enabled
set_forward_mode = forward_ad._set_fwd_grad_enabled


def in_dual_level() -> bool:
    """Whether plain autograd's forward mode is running."""
    return forward_ad._current_level >= 0


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


# Tensors


def version(x: Tensor) -> int:
    """How often `x` or a view of it has been written to in place."""
    return x._version


def storage_id(x: Tensor) -> int:
    """The same for all views of one memory. Unlike an address, it also tells empty ones apart."""
    return x.untyped_storage()._cdata


norm_of_each = torch._foreach_norm


def storage_without_memory(size: int) -> Any:
    """A host's storage of so many bytes, at address 0."""
    return torch._C._construct_storage_from_data_pointer(0, torch.device("cpu"), size)


def is_zero_tensor(x: Tensor) -> bool:
    """Forward mode's zeros, which have no memory."""
    return x._is_zerotensor()


def weight_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


# Modes

DispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
function_mode = overrides._get_current_function_mode
without_function_mode = overrides._pop_mode_temporarily
without_subclasses = torch._C.DisableTorchFunctionSubclass


class BareDispatchMode(DispatchMode):
    """Without torch's guard against the compiler, which is a fifth of an operator's time."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Operators

_aten = torch.ops.aten
ITEM, CAST, UNSAFE_VIEW = _aten._local_scalar_dense, _aten._to_copy, _aten._unsafe_view
CUDNN_RNN = _aten._cudnn_rnn
cudnn_attention = _aten._scaled_dot_product_cudnn_attention
cudnn_attention_backward = _aten._scaled_dot_product_cudnn_attention_backward
efficient_attention = _aten._scaled_dot_product_efficient_attention
efficient_attention_backward = _aten._scaled_dot_product_efficient_attention_backward
scaled_mm = _aten._scaled_mm
fused_adamw = torch._fused_adamw_
scoped_library = torch.library._scoped_library


def schema(op: Any) -> Any:
    return op._schema


def python_body(op: Any) -> Callable[..., Any]:
    """The function that `custom_op` made this operator of."""
    return custom_ops.OPDEFS[op._schema.name]._init_fn


# The compiler


def recompile_limit(graphs: int) -> Any:
    """A decorator."""
    return torch._dynamo.config.patch(recompile_limit=graphs)


def prefer_dynamic(x: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(x, dim)


# Trees, as `torch.func` takes them

PYTREE_NODES = _pytree.SUPPORTED_NODES
register_pytree_node = _pytree.register_pytree_node
AttributeKey = _pytree.GetAttrKey
tree_map = _pytree.tree_map

# Process groups


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


@contextmanager
def nccl_calls_together(group: Any) -> Iterator[None]:
    """ncclGroupStart and ncclGroupEnd, which hold for every group of this thread."""
    group._group_start()
    try:
        yield
    finally:
        group._group_end()


def all_gather_into(group: Any, out: Tensor, x: Tensor) -> Any:
    return group._allgather_base(out, x)


def reduce_scatter_into(group: Any, out: Tensor, x: Tensor) -> Any:
    return group._reduce_scatter_base(out, x)


# Modules

BatchNorm, Dropout = nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd
MODULE_CALL = "_call_impl"  # the method that calling a module goes through, hooks and all
# Where `functional_call` puts other weights, or where an RNN then looks again by itself.
MODULE_WEIGHTS = "_parameters", "_buffers", "_modules", "_flat_weights"


def hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    forward = module._forward_hooks, module._forward_pre_hooks
    return *forward, module._backward_hooks, module._backward_pre_hooks


def calls_hooks(module: nn.Module) -> bool:
    """Its own, or those of all modules."""
    return any(hooks(module)) or bool(nn.modules.module._has_any_global_hook())
