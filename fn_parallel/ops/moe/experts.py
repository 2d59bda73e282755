"""The experts that are on this rank, applied to the tokens that chose them."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast, tape
from fn_parallel.core.layout import Sharded
from fn_parallel.core.sums import GradientSum, Write, by_halves, overwriting, sink_of, token, writer
from fn_parallel.ops import mlp_fp8
from fn_parallel.ops.adapters import RANK_STEP, side_by_side
from fn_parallel.ops.weights import Adapted, linear

Activation = Literal["swiglu", "geglu", "clamped"] | Callable[..., Tensor]


def _clamped(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "clamped": _clamped,
}


class Experts(NamedTuple):
    """Stacks of matrices, of which the last takes the `activation` of the others' products.

    If that is given by name, gate and up may be the two halves of one stack, with no biases.
    """

    matrices: tuple[Sharded, ...]
    biases: tuple[Sharded, ...] = ()  # one for each, or none
    activation: Activation = "swiglu"


def local_experts(
    x_TD: Tensor,
    chosen_TK: Tensor,
    weights_TK: Tensor,
    experts: Experts,
    pairs: int,
    ends_block: bool = False,
) -> Tensor:
    """Each token's weighted sum over its chosen experts.

    A choice of E, one past the last expert here, adds nothing. At most `pairs` choices are here.
    """
    matrices, biases, kind = experts
    bases = [w.base if isinstance(w, Adapted) else w for w in matrices]
    adapted = any(isinstance(w, Adapted) for w in matrices)
    if pairs and isinstance(kind, str) and _fuses(x_TD, bases, adapted):
        tensors, sinks = [w.local for w in bases], [sink_of(w) for w in bases]
        if len(bases) == 2:
            tensors, sinks = [*tensors[0].chunk(2, 1), tensors[1]], [sinks[0], *sinks]
        bias_2EF = torch.stack([biases[0].local, biases[1].local]) if biases else None
        adapters = _adapters(*matrices) if adapted else []
        options = bias_2EF, kind, bases[0].layout.fp8, ends_block, *adapters
        y_TD = _Fused.apply(x_TD, chosen_TK, weights_TK, pairs, *tensors, *sinks, *options)
    else:
        y_TD = plain(x_TD, chosen_TK, weights_TK, experts, pairs)
    if not biases:
        return y_TD
    shares_TE = (_among(chosen_TK, len(biases[-1].local)) * weights_TK[..., None]).sum(1)
    is_first = matrices[-1].layout.split[2].index == 0  # of the ranks whose results are summed
    return y_TD + shares_TE.to(y_TD.dtype) @ (biases[-1].local * is_first)


def _among(chosen: Tensor, count: int) -> Tensor:
    return chosen[..., None] == torch.arange(count, device=chosen.device)


def _fuses(x_TD: Tensor, matrices: list[Sharded], adapted: bool) -> bool:
    """The kernels lean on Hopper's copy engine. Without it, the plain twin's are sounder."""
    fp8 = [w.layout.fp8 for w in matrices]
    if any(fp8) and (adapted or not all(fp8) or not fast.beats_cublas(x_TD.device)):
        return False
    (experts, size, width), unit = matrices[-1].local.shape, 16 if any(fp8) else 8
    aligned = width % unit == 0 and size % unit == 0 and experts * width > 0
    aligned &= not any(fp8) or mlp_fp8.suits(width)
    return aligned and fast.applies(x_TD) and not fast.before_hopper(x_TD.device)


def _adapters(*matrices: Sharded) -> list[Tensor]:
    """LoRA's factors as the kernels take them: gate and up share a pair. Zeros fill the gaps."""
    *firsts, last = map(_factors, matrices)
    if len(firsts) == 1:
        a_EAD, b_2EFA = firsts[0][0], torch.stack(firsts[0][1].chunk(2, 1))
    else:
        (gate_a, gate_b), (up_a, up_b) = firsts
        a_EAD, b_2EFA = torch.cat([gate_a, up_a], 1), side_by_side(gate_b, up_b)
    found = []
    for a, b in (a_EAD, b_2EFA), last:
        more = -a.shape[1] % RANK_STEP if a.shape[1] else RANK_STEP
        found += [F.pad(a, (0, 0, 0, more)), F.pad(b, (0, more))]
    return found


def _factors(w: Sharded | Adapted) -> tuple[Tensor, Tensor]:
    if isinstance(w, Adapted):
        return w.a.local, w.b.local * w.scale
    experts, outputs, inputs = w.local.shape
    return w.local.new_zeros(experts, 0, inputs), w.local.new_zeros(experts, outputs, 0)


@torch.compiler.disable
def plain(
    x_TD: Tensor, chosen_TK: Tensor, weights_TK: Tensor, experts: Experts, pairs: int
) -> Tensor:
    """Any dtype and any derivative. It leaves out the last bias."""
    (*firsts, down), biases, kind = experts
    picks_P, order_P = (x[:pairs] for x in chosen_TK.flatten().sort(stable=True))
    count, tokens_P = down.layout.local_shape[0], order_P // chosen_TK.shape[1]
    bounds = torch.searchsorted(picks_P, torch.arange(count + 1, device=picks_P.device))
    x_PD, weights_P1 = x_TD.index_select(0, tokens_P), weights_TK.flatten()[order_P, None]
    products = [linear(x_PD, w, bounds=bounds) for w in firsts]
    for i, bias in enumerate(biases[:-1]):  # a matmul, whose gradient is summed in float32
        products[i] = products[i] + _among(picks_P, count).to(x_TD.dtype) @ bias.local
    if isinstance(kind, str) and len(products) == 1:
        products = [*products[0].tensor_split(2, 1)]
    hidden_PF = (ACTIVATIONS[kind] if isinstance(kind, str) else kind)(*products)
    y_PD = linear((hidden_PF * weights_P1).to(x_TD.dtype), down, bounds=bounds)
    y_TD = weights_TK.new_zeros(x_TD.shape).index_add(0, tokens_P, y_PD.to(weights_TK.dtype))
    return y_TD.to(x_TD.dtype)


def _laid_out(matrices: list[Tensor]) -> list[Tensor]:
    """The 16-bit kernels take the halves of a stack where they lie."""
    gate, up, down = matrices
    in_place = gate.stride() == up.stride() and gate[0].is_contiguous()
    return [*(x if in_place else x.contiguous() for x in (gate, up)), down.contiguous()]


@torch.library.custom_op("fn_parallel::experts", mutates_args=())
def _forward(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    matrices: list[Tensor],
    bias: Tensor | None,
    kind: str,
    fp8: bool,
    pairs: int,
    last: bool,
    adapters: list[Tensor],
    sinks: list[Tensor | None],
) -> list[Tensor]:
    from fn_parallel.ops.kernels import experts, experts_fp8

    gate, up, down = matrices if fp8 else _laid_out(matrices)
    x, chosen, weights = x.contiguous(), chosen.contiguous(), weights.contiguous()
    wanted = not (last and tape.recomputing())
    given = x, chosen, weights, gate, up, down, pairs, wanted, bias, kind
    adapters = [factor.contiguous() for factor in adapters]
    y, saved = experts_fp8.forward(*given, sinks) if fp8 else experts.forward(*given, adapters)
    return [y, *saved]


@_forward.register_fake
def _(
    x: Tensor,
    chosen: Tensor,
    _: Tensor,
    matrices: list[Tensor],
    bias: Tensor | None,
    kind: str,
    fp8: bool,
    pairs: int,
    last: bool,
    adapters: list[Tensor],
    sinks: list[Tensor | None],
) -> Any:
    from fn_parallel.ops.kernels import experts

    # A block is being traced, so its first run is some seconds away. These are its usual kernels.
    if x.is_cuda and not (adapters or fp8):
        sizes = *matrices[0].shape[1:], chosen.shape[1]
        experts.compile_ahead(*sizes, x.dtype, x.device, bias is not None, kind)
    return [x.new_empty(x.shape), *experts.saved_like(x, chosen, matrices[0], pairs, adapters)]


@torch.library.custom_op("fn_parallel::experts_backward", mutates_args=())
def _backward(
    dy: Tensor,
    x: Tensor,
    weights: Tensor,
    matrices: list[Tensor],
    sinks: list[Tensor | None],
    wanted: list[bool],
    saved: list[Tensor],
    kind: str,
    fp8: bool,
    biased: bool,
    adapters: list[Tensor],
) -> list[Tensor]:
    """The kernels' results; then each wanted matrix's gradient, or a token if it has a sink."""
    from fn_parallel.ops.kernels import experts, experts_fp8

    into: list[Write | None] = []
    results = []
    for matrix, sink, want in zip(matrices, sinks, wanted, strict=True):
        if not want:
            into.append(None)
        elif sink is None:
            results.append(matrix.new_empty(matrix.shape, dtype=torch.float32))
            into.append(overwriting(results[-1]))
        else:
            results.append(token())
            into.append(writer(sink))
    if wanted[0] and sinks[0] is not None and GradientSum.of(sinks[0]).shape != matrices[0].shape:
        into[:2] = by_halves(writer(sinks[0]))
    gate, up, down = matrices if fp8 else _laid_out(matrices)
    x, *adapters = [t.contiguous() for t in (x, *adapters)]
    given = dy, x, weights, gate, up, down, saved, into, kind, biased
    found = experts_fp8.backward(*given, sinks) if fp8 else experts.backward(*given, adapters)
    return found + results


@_backward.register_fake
def _(
    dy: Tensor,
    x: Tensor,
    weights: Tensor,
    matrices: list[Tensor],
    sinks: list[Tensor | None],
    wanted: list[bool],
    saved: list[Tensor],
    kind: str,
    fp8: bool,
    biased: bool,
    adapters: list[Tensor],
) -> list[Tensor]:
    dbias = [x.new_empty(2, *matrices[0].shape[:2])] if biased else []
    results = [
        matrix.new_empty(matrix.shape, dtype=torch.float32) if sink is None else token()
        for matrix, sink, want in zip(matrices, sinks, wanted, strict=True)
        if want
    ]
    dx, dweights, *dadapters = [t.new_empty(t.shape) for t in (x, weights, *adapters)]
    return [dx, dweights, *dbias, *dadapters, *results]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        pairs: int,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        gate_sink: Tensor | None,
        up_sink: Tensor | None,
        down_sink: Tensor | None,
        bias: Tensor | None,
        kind: str,
        fp8: bool,
        last: bool,
        *adapters: Tensor,
    ) -> Tensor:
        matrices, sinks = [gate, up, down], (gate_sink, up_sink, down_sink)
        y, *saved = _forward(
            x, chosen, weights, matrices, bias, kind, fp8, pairs, last, [*adapters], [*sinks]
        )
        ctx.kind, ctx.fp8, ctx.factors = kind, fp8, len(adapters)
        ctx.save_for_backward(x, weights, *matrices, *sinks, *adapters, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        fast.refuse_second_order()
        x, weights, *rest = ctx.saved_tensors
        matrices, sinks, wanted = rest[:3], rest[3:6], ctx.needs_input_grad[4:7]
        adapters, saved = rest[6 : 6 + ctx.factors], rest[6 + ctx.factors :]
        biased = ctx.needs_input_grad[10]
        dx, dweights, *results = _backward(
            dy,
            x,
            weights,
            matrices,
            sinks,
            list(wanted),
            saved,
            ctx.kind,
            ctx.fp8,
            biased,
            adapters,
        )
        dbias, results = (results[0], results[1:]) if biased else (None, results)
        dadapters, results = results[: ctx.factors], results[ctx.factors :]
        grads: list[Tensor | None] = [None] * 6
        for i, result in zip([i for i in range(3) if wanted[i]], results, strict=True):
            if sinks[i] is None:
                grads[i] = result.to(x.dtype)
            else:
                grads[3 + i] = result
        return dx, None, dweights, None, *grads, dbias, None, None, None, *dadapters
