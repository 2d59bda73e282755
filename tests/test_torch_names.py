"""What each of torch's private names does. If one of these fails, torch has changed it."""

import ast
import inspect
import re
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode

from fn_parallel import _torch
from tests.commands import ROOT

X = torch.ones(2)


def test_transforms_show_their_levels_and_wrappers():
    def inside(x):
        kinds = [(t.key().name, t.level()) for t in _torch.running_transforms()]
        assert _torch.transforms_active() and kinds == [("Vmap", 1), ("Grad", 2)]
        assert _torch.is_wrapped(x) and _torch.level_of(x) == 2
        assert _torch.is_batched(_torch.unwrap(x)) and not _torch.is_batched(x)
        with _torch.without_transforms():
            assert not _torch.is_wrapped(torch.ones(1))
        return x * 3

    assert torch.vmap(torch.func.grad(inside))(X).tolist() == [3, 3]
    assert not _torch.transforms_active()


def test_autograd_tells_which_mode_is_running():
    seen, x = [], X.clone().requires_grad_()
    assert not _torch.weight_hooks(x)
    x.register_hook(lambda _: seen.append(_torch.in_backward_pass()))
    x.sum().backward()
    assert seen == [True] and _torch.weight_hooks(x) and not _torch.in_backward_pass()
    with forward_ad.dual_level(), _torch.set_forward_mode(False):
        assert _torch.in_dual_level() and not _torch.forward_mode_enabled()
    assert _torch.forward_mode_enabled() and not _torch.in_dual_level()
    assert _torch.is_zero_tensor(torch._efficientzerotensor(2)) and not _torch.is_zero_tensor(X)


def test_views_share_a_version_and_a_storage_that_keeps_its_attributes():
    x = torch.ones(4)
    x[:2].add_(1)
    x[2:].untyped_storage().note = 1
    assert _torch.version(x) == 1 and x.detach().untyped_storage().note == 1
    empty = torch.empty(0), torch.empty(0)
    assert _torch.storage_id(x[1:]) == _torch.storage_id(x)
    assert _torch.storage_id(empty[0]) != _torch.storage_id(empty[1])


class Log(_torch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        self.seen.append(op.overloadpacket)
        return op(*args, **kwargs or {})


def test_modes_can_be_listed_and_set_aside():
    with Log() as log:
        assert _torch.dispatch_modes() == [log]
        X.double()[0].item(), torch.ones(2, 3).mT.reshape(6)
        with _torch.without_dispatch_modes():
            X.sin()
    assert {_torch.CAST, _torch.ITEM, _torch.UNSAFE_VIEW} <= set(log.seen)
    assert torch.ops.aten.sin not in log.seen
    with BaseTorchFunctionMode() as mode:
        with _torch.without_function_mode():
            assert _torch.function_mode() is None
        assert _torch.function_mode() is mode
    own = X.as_subclass(type("Own", (torch.Tensor,), {}))
    with _torch.without_subclasses():
        assert type(own + 1) is torch.Tensor


def arguments(op):
    return " ".join(x.name for x in _torch.schema(op.default).arguments)


def test_operators_take_what_we_pass_by_position():
    forward = "query key value attn_bias compute_log_sumexp"
    assert arguments(_torch.cudnn_attention).startswith(f"{forward} dropout_p is_causal")
    assert arguments(_torch.efficient_attention).startswith(forward)
    assert arguments(_torch.cudnn_attention_backward).startswith(
        "grad_out query key value out logsumexp philox_seed philox_offset attn_bias cum_seq_q "
        "cum_seq_k max_q max_k dropout_p is_causal"
    )
    assert arguments(_torch.efficient_attention_backward).startswith("grad_out_ query key")
    assert "dropout train" in arguments(_torch.CUDNN_RNN)
    assert _torch.python_body(torch.ops.fn_parallel.wide_product.default)(X[None], X[:, None]) == 2
    weight, moments = torch.zeros(2), [[torch.zeros(2)], [torch.zeros(2)]]
    options = {"weight_decay": 0.0, "eps": 0.0, "amsgrad": False, "maximize": False}
    late = [torch.tensor(1e30)]  # which turns the bias correction off
    _torch.fused_adamw([weight], [X], *moments, [], late, lr=1.0, beta1=0.5, beta2=0.0, **options)
    assert weight.tolist() == [-0.5, -0.5]


def test_a_kernel_at_the_transforms_key_serves_under_transforms_alone():
    with _torch.scoped_library("aten", "IMPL") as library:
        library.impl("sinc", torch.neg, _torch.TRANSFORMS_KEY)
        assert torch.vmap(torch.sinc)(X).equal(-X) and not X.sinc().equal(-X)


def test_a_scoped_library_serves_one_device_for_a_while():
    meta = torch.ones(1, 2, 3, device="meta")
    with _torch.scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", lambda q, *_, **__: q[0], "AutogradMeta")
        assert F.scaled_dot_product_attention(meta, meta, meta).ndim == 2
        assert F.scaled_dot_product_attention(*[torch.ones(1, 2, 3)] * 3).ndim == 3
    assert F.scaled_dot_product_attention(meta, meta, meta).ndim == 3


@pytest.mark.slow
def test_the_compiler_takes_a_limit_and_a_dynamic_size():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)
    for x in map(torch.ones, (2, 3, 4)):
        _torch.prefer_dynamic(x, 0)
        compiled(x)
    _torch.recompile_limit(1)(compiled)(X.double())
    assert len(graphs) == 1


def test_torch_func_takes_a_registered_node():
    class Box:
        def __init__(self, x):
            self.x = x

    _torch.register_pytree_node(Box, lambda box: ([box.x], None), lambda xs, _: Box(*xs))
    assert torch.func.grad(lambda box: box.x.sum())(Box(X)).x.equal(X)
    assert _torch.tree_map(torch.neg, Box(X)).x.equal(-X)
    assert Box in _torch.PYTREE_NODES and _torch.AttributeKey("x").get(Box(1)) == 1


def test_a_bare_group_gathers_and_scatters_into_tensors():
    group, out = dist.ProcessGroupGloo(dist.HashStore(), 0, 1), torch.zeros(2, 2)
    _torch.all_gather_into(group, out[0], X).wait()
    _torch.reduce_scatter_into(group, out[1], 2 * X).wait()
    assert out.tolist() == [[1, 1], [2, 2]]
    _torch.set_timeout(options := dist.ProcessGroupGloo._Options(), timedelta(seconds=3))
    assert options._timeout.seconds == 3
    with pytest.raises(ValueError, match="not been initialized"):
        _torch.default_store()


def test_the_norm_of_each_tensor_may_be_in_a_wider_type():
    found = _torch.norm_of_each([torch.ones(257).bfloat16(), X.bfloat16()], 1, dtype=torch.float32)
    assert [(x.item(), x.dtype) for x in found] == [(257, torch.float32), (2, torch.float32)]


def test_a_storage_may_have_a_size_and_no_memory():
    x = torch.empty(0).set_(_torch.storage_without_memory(2**50), 0, (2**48,), (1,))
    assert x.is_cpu and x[3:].nbytes == 2**50 - 12
    with pytest.raises(RuntimeError, match="invalid python storage"):
        x.untyped_storage().data_ptr()


def test_a_bare_modes_method_is_not_wrapped():
    def method(self, func, types, args=(), kwargs=None):
        pass

    for base in (_torch.DispatchMode, _torch.BareDispatchMode):
        mode = type("Mode", (base,), {"__torch_dispatch__": method})
        assert (mode.__torch_dispatch__ is method) == (base is _torch.BareDispatchMode)


def test_nccls_calls_are_grouped_by_two_methods_of_any_group():
    group = mock.Mock(spec=dist.ProcessGroupNCCL if dist.is_nccl_available() else None)
    with _torch.nccl_calls_together(group):
        group.abort()
    assert [call[0] for call in group.method_calls] == ["_group_start", "abort", "_group_end"]


def test_modules_keep_their_weights_hooks_and_calls_where_we_look():
    assert isinstance(nn.SyncBatchNorm(2), _torch.BatchNorm)
    assert isinstance(nn.AlphaDropout(), _torch.Dropout)
    module = nn.LSTM(2, 2)
    assert set(_torch.MODULE_WEIGHTS) <= set(vars(module))
    module.register_full_backward_hook(print)
    assert [len(x) for x in _torch.hooks(module)] == [0, 0, 1, 0]
    vars(module)[_torch.MODULE_CALL] = lambda: "diverted"
    assert module() == "diverted"


def test_a_module_tells_whether_a_call_runs_hooks():
    module, every = nn.ReLU(), nn.modules.module.register_module_forward_hook
    for register in module.register_forward_hook, module.register_forward_pre_hook, every:
        with register(print):
            assert _torch.calls_hooks(module)
    assert not _torch.calls_hooks(module)


def test_scaled_mm_multiplies_by_its_scales():
    a, b = (torch.full((16, 16), x).to(torch.float8_e4m3fn) for x in (2.0, 3.0))
    product = _torch.scaled_mm(a, b.mT, X[0] / 4, X[0] * 8, out_dtype=torch.float32)
    assert product.unique().tolist() == [16 * 2 * 3 * 2]


def test_each_name_is_pinned_and_no_other_file_has_one():
    tests = (ROOT / "tests/test_torch_names.py").read_text()
    tree = ast.parse(inspect.getsource(_torch))
    own = {x.name for x in tree.body if isinstance(x, ast.FunctionDef)}
    assigned = (y for x in tree.body if isinstance(x, ast.Assign) for y in ast.walk(x.targets[0]))
    own |= {x.id for x in assigned if isinstance(x, ast.Name)} - {"_aten"}
    assert not {name for name in own if f"_torch.{name}" not in tests}

    files = {
        x.resolve()
        for top in ("fn_parallel", "models", "optim")
        for x in (ROOT / top).rglob("*.py")
    }
    source = "".join(x.read_text() for x in files if x.name != "_torch.py")
    private = (
        r"\b(?:torch|dist|nn|aten|forward_ad)(?:\.\w+)*\._[a-zA-Z]\w*|from torch\S* import _\w+"
    )
    private += r"|\._(?:version|cdata|schema|timeout|\w+_base|\w+_hooks)\b"
    assert not re.findall(private, source)
