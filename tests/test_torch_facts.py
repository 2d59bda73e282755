"""What the design assumes of torch. If one of these fails, the code that cites it can change."""

from functools import partial

import torch
import torch.distributed as dist
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def test_autograd_on_one_thread_runs_the_latest_node_first():
    """`engine/workspace.py` takes a gradient for complete once an earlier block is reached."""
    order, leaves = [], [torch.ones((), requires_grad=True) for _ in range(5)]
    terms = []
    for i, leaf in enumerate(leaves):
        leaf.register_post_accumulate_grad_hook(lambda _, i=i: order.append(i))
        terms.append(leaf.sin().cos())
    with torch.autograd.set_multithreading_enabled(False):
        torch.stack([terms[i] for i in (2, 4, 0, 3, 1)]).sum().backward()
    assert order == [4, 3, 2, 1, 0]


def test_a_compiled_function_is_not_compiled_under_func_grad():
    """So `value_and_grad` uses plain autograd unless a transform is already running."""
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    torch._dynamo.reset()
    torch.func.grad(torch.compile(lambda x: x.sin().sum(), backend=backend))(torch.ones(2))
    assert not runs
    torch._dynamo.reset()
    torch.compile(lambda x: x.sin().sum(), backend=backend)(torch.ones(2))
    assert runs


def test_a_compiled_function_stays_eager_after_one_call_under_a_dispatch_mode():
    """So `fast.compiled` keeps such calls from the compiler."""
    runs = []
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, _: runs.append(1) or graph)
    with FlopCounterMode(display=False):
        compiled(torch.ones(2))
    compiled(torch.ones(2))
    assert not runs


def test_autograd_reads_a_saved_weight_whose_storage_was_freed_and_refilled():
    """ZeRO-3 frees a block's weights this way, with nothing recomputed."""
    x, weight = torch.ones(1, 2, requires_grad=True), torch.tensor([[2.0, 3.0]])
    y = x @ weight.mT
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(weight.nbytes)
    weight.data.copy_(torch.tensor([[5.0, 7.0]]))
    y.backward()
    assert x.grad.tolist() == [[5, 7]]


def test_torchs_selective_checkpoint_cannot_keep_a_bare_groups_collective():
    """Its policy sees operators alone, so `core/tape.py` keeps collectives' results itself."""
    group, seen, runs = dist.ProcessGroupGloo(dist.HashStore(), 0, 1), [], []

    def keep_all(_, op, *args, **kwargs):
        seen.append(op.namespace)
        return checkpoint.CheckpointPolicy.MUST_SAVE

    def block(x):
        runs.append(group.allreduce(torch.ones(1)).wait())
        return x.sin()

    contexts = partial(checkpoint.create_selective_checkpoint_contexts, keep_all)
    x = torch.ones((), requires_grad=True)
    checkpoint.checkpoint(block, x, use_reentrant=False, context_fn=contexts).backward()
    assert len(runs) == 2 and set(seen) == {"aten"}
