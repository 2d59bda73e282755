"""The experts' kernels, each at most twice as far from float64 as plain torch in the same dtype."""

import pytest
import torch
from torch.nn.functional import silu

triton = pytest.importorskip("triton")

from fn_parallel.ops.kernels import experts, grouped, rows, swiglu  # noqa: E402
from fn_parallel.ops.moe.experts import ACTIVATIONS  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
DTYPE = torch.bfloat16 if GPU else torch.float16  # the interpreter has no bfloat16
NAMES = "y", "dx", "dweights", "dgate", "dup", "ddown"
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """Fresh buffers hold NaN, so that reading what no kernel wrote spoils the result."""
    torch.manual_seed(0)
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        x = new_empty(self, *args, **kwargs)
        return x.fill_(torch.nan) if x.is_floating_point() else x

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def route(T, K, among):
    among = torch.tensor(among, device=DEVICE)
    return among[torch.randint(len(among), (T, K), device=DEVICE)]


def draw(experts_TK, E=3, D=72, F=40, dtype=DTYPE):
    """dy, x, the router's weights, gate, up and down."""
    T, K = experts_TK.shape
    shapes = (E, F, D), (E, F, D), (E, D, F)
    matrices = [normal(*shape, dtype=dtype).mul_(shape[2] ** -0.5) for shape in shapes]
    weights_TK = torch.rand(T, K, device=DEVICE)
    return [normal(T, D, dtype=dtype), normal(T, D, dtype=dtype), weights_TK, *matrices]


def plain(experts_TK, inputs, dtype):
    """The layer and its gradients by autograd, one expert at a time."""
    dy_TD, *leaves = (x.detach().to(dtype) for x in inputs)
    x_TD, weights_TK, gate_EFD, up_EFD, down_EDF = (x.requires_grad_() for x in leaves)
    y_TD = torch.zeros_like(x_TD)
    for e, (gate, up, down) in enumerate(zip(gate_EFD, up_EFD, down_EDF, strict=True)):
        t, k = torch.where(experts_TK == e)
        hidden = silu(x_TD[t] @ gate.T) * (x_TD[t] @ up.T)
        y_TD = y_TD.index_add(0, t, hidden @ down.T * weights_TK[t, k, None])
    return [y_TD.detach(), *torch.autograd.grad(y_TD, leaves, dy_TD)]


def writing(buffer, add):
    return lambda product, *factors: product(buffer, *factors, add)


def fused(experts_TK, inputs, pairs=None, into=None):
    dy_TD, x_TD, weights_TK, *matrices = inputs
    into = into or [(w.new_empty(w.shape, dtype=torch.float32), False) for w in matrices]
    pairs = pairs or experts_TK.numel()
    y_TD, saved = experts.forward(x_TD, experts_TK, weights_TK, *matrices, pairs)
    writes = [target and writing(*target) for target in into]
    gradients = experts.backward(dy_TD, x_TD, weights_TK, *matrices, saved, writes)
    return [y_TD, *gradients, *(target and target[0] for target in into)]


def assert_accurate(ours, twin, exact, name=""):
    assert ours.shape == exact.shape, name
    assert (ours.double() - exact).norm() <= 2 * (twin.double() - exact).norm(), name


def assert_layer_accurate(results, experts_TK, inputs):
    twins = plain(experts_TK, inputs, inputs[0].dtype)
    exact = plain(experts_TK, inputs, torch.float64)
    for case in zip(results, twins, exact, NAMES, strict=True):
        assert_accurate(*case)


def layout_of(experts_TK, E):
    layout = rows.empty_layout(experts_TK, E, experts_TK.numel())
    rows.lay_out(experts_TK, layout)
    return layout


@pytest.mark.parametrize(
    ("T", "K", "among"),
    [
        pytest.param(1, 1, [2], id="one token"),
        pytest.param(131, 3, [0, 1, 2], id="odd counts"),
        pytest.param(37, 3, [0, 2], id="an empty expert"),
        pytest.param(384, 3, [1], id="all on one expert"),
        pytest.param(37, 3, [0, 1, 2, 3], id="some elsewhere"),
        pytest.param(37, 3, [3], id="all elsewhere"),
    ],
)
def test_layer_is_accurate_for_any_routing(T, K, among):
    experts_TK = route(T, K, among)
    inputs = draw(experts_TK)
    assert_layer_accurate(fused(experts_TK, inputs), experts_TK, inputs)


@pytest.mark.parametrize("tiling", ["HOPPER", "PORTABLE"])
@pytest.mark.parametrize(("D", "F"), [(8, 8), (280, 264), (256, 256)])
def test_layer_is_accurate_whether_or_not_tiles_divide_it(D, F, tiling, monkeypatch):
    if GPU and tiling == "HOPPER" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper's shared memory")
    monkeypatch.setattr(grouped, "_tiling", lambda device: getattr(grouped, tiling))
    experts_TK = route(45, 3, [0, 1]).int()
    inputs = draw(experts_TK, 2, D, F, torch.float16)
    assert_layer_accurate(fused(experts_TK, inputs), experts_TK, inputs)


@pytest.mark.parametrize("places", [(0, 2), (2, 0), (1, 1)])
def test_gate_and_up_may_lie_anywhere_in_memory(places):
    experts_TK = route(37, 3, [0, 1, 2])
    inputs = draw(experts_TK)
    pool = normal(3, inputs[3].numel() + 8) / 8
    inputs[3:5] = [pool[i, 8:].view_as(inputs[3]) for i in places]
    assert_layer_accurate(fused(experts_TK, inputs), experts_TK, inputs)


def test_room_for_exactly_the_pairs_that_are_here_is_enough():
    # One pair past a whole tile wastes the most padding.
    experts_TK = torch.tensor([0] * 129 + [1, 2] + [3] * 301, device=DEVICE).view(-1, 3)
    inputs = draw(experts_TK)
    results = fused(experts_TK, inputs, pairs=131)
    assert_layer_accurate(results, experts_TK, inputs)
    assert not results[2][experts_TK == 3].any()


def test_each_weight_gradient_is_added_overwritten_or_skipped():
    experts_TK = route(37, 3, [0, 2])
    inputs = draw(experts_TK)
    fresh = fused(experts_TK, inputs)[3:]
    for modes in [(True, None, False), (None, True, True)]:
        before = [torch.randn_like(x) for x in fresh]
        into = [None if m is None else (x.clone(), m) for x, m in zip(before, modes, strict=True)]
        after = fused(experts_TK, inputs, into=into)[3:]
        for add, old, new, gradient in zip(modes, before, after, fresh, strict=True):
            assert add is None or torch.equal(new, old + gradient if add else gradient)


def test_backward_changes_none_of_its_inputs():
    experts_TK = route(37, 3, [0, 1, 2, 3])
    dy_TD, x_TD, weights_TK, *matrices = inputs = draw(experts_TK)
    _, saved = experts.forward(x_TD, experts_TK, weights_TK, *matrices, experts_TK.numel())
    before = [x.clone() for x in inputs + saved]
    into = [writing(w.float(), False) for w in matrices]
    experts.backward(dy_TD, x_TD, weights_TK, *matrices, saved, into)
    torch.testing.assert_close(inputs + saved, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("E", [255, 256])
def test_rows_are_in_order_of_expert_then_token_however_wide_the_keys(E):
    experts_TK = torch.tensor([[E - 1, 0], [E, 130], [0, E - 1]], device=DEVICE)
    layout = layout_of(experts_TK, E)
    assert layout.slots_TK.tolist() == [[256, 0], [len(layout.tokens_R), 128], [1, 257]]
    assert layout.owners[:4].tolist() == [0, 130, E - 1, -1]
    assert layout.tokens_R[:3].tolist() == [0, 2, -1]


def test_each_kernel_alone_is_accurate():
    experts_TK = route(50, 3, [0, 2])
    dy_TD, x_TD, weights_TK, gate_EFD, up_EFD, down_EDF = draw(experts_TK)
    layout = layout_of(experts_TK, 3)
    row, e = layout.slots_TK.flatten().long(), experts_TK.flatten()
    t, weight = torch.arange(150, device=DEVICE) // 3, weights_TK.view(-1, 1)

    def check(ours, formula, *operands):
        twin, exact = (formula(*(x.to(d) for x in operands)) for d in (DTYPE, torch.float64))
        assert_accurate(ours, twin, exact)

    def times(a, w):
        return (a[:, None] @ w[e])[:, 0]

    def act(gate, up, weight):
        return weight * silu(gate) * up

    both = x_TD.new_empty(2, len(layout.tokens_R), 40)
    hidden = grouped.gate_and_up(x_TD, weights_TK, gate_EFD, up_EFD, layout, both)
    operands = x_TD[t], gate_EFD.mT, up_EFD.mT, weight
    check(both[0, row], times, x_TD[t], gate_EFD.mT)
    check(both[1, row], times, x_TD[t], up_EFD.mT)
    check(hidden[row], lambda x, g, u, w: act(times(x, g), times(x, u), w), *operands)

    y = grouped.matmul(hidden[None], (down_EDF,), layout, transpose=True)
    check(y[row], times, hidden[row], down_EDF.mT)
    dx = grouped.matmul(both, (gate_EFD, up_EFD), layout)
    check(dx[row], times, torch.cat([*both[:, row]], 1), torch.cat([gate_EFD, up_EFD], 1))
    dhidden = grouped.matmul(dy_TD, (down_EDF,), layout, gather=True)
    check(dhidden[row], times, dy_TD[t], down_EDF)

    def outer(x, h):
        return torch.stack([x[e == i].T @ h[e == i] for i in range(3)])

    for transpose, matrix in [(False, down_EDF), (True, gate_EFD)]:
        out = matrix.float()
        grouped.weight_gradient(hidden, transpose, out, x_TD, layout.starts, layout.tokens_R, False)
        check(out.mT if transpose else out, outer, x_TD[t], hidden[row])

    operands = dhidden[row], *both[:, row], weight
    again, dboth, dweights = swiglu.backward(dhidden, both, weights_TK, layout)
    check(again[row], act, *operands[1:])
    for i, ours in enumerate([*dboth[:, row], dweights.view(-1, 1)]):
        check(ours, lambda d, *xs, i=i: torch.func.vjp(act, *xs)[1](d)[i], *operands)


@pytest.mark.parametrize("D", [5, 2056])
def test_sum_rows_is_accurate_and_skips_slots_past_the_end(D):
    x_PD, slots_TK = normal(11, D), route(7, 3, [*range(11), 11, 40])
    padded = torch.cat([x_PD, x_PD.new_zeros(30, D)])[slots_TK]
    assert_accurate(experts.sum_rows(x_PD, slots_TK), padded.sum(1), padded.double().sum(1))


def test_take_rows_is_exact():
    x_TD, index_P = normal(11, 72), route(19, 1, range(11))[:, 0]
    assert torch.equal(experts.take_rows(x_TD, index_P), x_TD[index_P])


@needs_gpu
def test_rows_past_element_two_to_the_31_are_accurate(half_the_card):
    # Tokens and hidden rows both pass 2**31 elements. The last expert has the last of each.
    T, tail = 2**21 + 300, 200
    experts_TK = (torch.arange(T, device=DEVICE) >= T - tail).long()[:, None]
    inputs = draw(experts_TK, 2, 1024, 1024)
    results = fused(experts_TK, inputs)
    results, inputs = (
        [x[-tail:].clone() for x in xs[:3]] + [x[1:] for x in xs[3:]] for xs in (results, inputs)
    )
    assert_layer_accurate(results, experts_TK[:tail], inputs)


@needs_gpu
def test_matrices_past_element_two_to_the_31_are_accurate(half_the_card):
    E = 2**11 + 2
    experts_TK = route(200, 1, [E - 2, E - 1])
    inputs = draw(experts_TK, E, 1024, 1024)
    results = fused(experts_TK, inputs)
    results, inputs = (xs[:3] + [x[-2:].clone() for x in xs[3:]] for xs in (results, inputs))
    assert_layer_accurate(results, experts_TK - (E - 2), inputs)


@needs_gpu
def test_a_full_card_gives_accurate_and_repeatable_results():
    experts_TK = route(8191, 3, [0, 0, 0, 1, 2, 4, 5])
    inputs = draw(experts_TK, 5, 1024, 1024)
    results = fused(experts_TK, inputs)
    assert_layer_accurate(results, experts_TK, inputs)
    assert all(map(torch.equal, results, fused(experts_TK, inputs)))


@needs_gpu
def test_new_token_counts_neither_compile_nor_wait_for_the_host(monkeypatch):
    cases = [route(T, 3, [0, 1, 2, 3]) for T in (37, 1, 16, 4096)]
    cases = [(experts_TK, draw(experts_TK)) for experts_TK in cases]
    fused(*cases[0])
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for case in cases[1:]:
            fused(*case)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled


@pytest.mark.parametrize("kind", ["swiglu", "geglu", "clamped"])
def test_each_activation_is_accurate_with_biases(kind):
    experts_TK = route(37, 3, [0, 2, 3])
    (dy_TD, *leaves), bias_2EF = draw(experts_TK), normal(2, 3, 40)
    leaves = [leaves[0] * 4, *leaves[1:], bias_2EF]  # so that some are clamped

    def by_autograd(dtype):
        x_TD, weights_TK, *matrices, bias = own = [x.to(dtype).requires_grad_() for x in leaves]
        y_TD = torch.zeros_like(x_TD)
        for e, (gate, up, down) in enumerate(zip(*matrices, strict=True)):
            t, k = torch.where(experts_TK == e)
            hidden = ACTIVATIONS[kind](x_TD[t] @ gate.T + bias[0, e], x_TD[t] @ up.T + bias[1, e])
            y_TD = y_TD.index_add(0, t, hidden @ down.T * weights_TK[t, k, None])
        return [y_TD.detach(), *torch.autograd.grad(y_TD, own, dy_TD.to(dtype))]

    x_TD, weights_TK, *matrices, _ = leaves
    y_TD, saved = experts.forward(
        x_TD, experts_TK, weights_TK, *matrices, 111, True, bias_2EF, kind
    )
    sums = [w.new_empty(w.shape, dtype=torch.float32) for w in matrices]
    writes = [writing(x, False) for x in sums]
    *found, dbias = experts.backward(dy_TD, x_TD, weights_TK, *matrices, saved, writes, kind, True)
    ours, exact = [y_TD, *found, *sums, dbias], by_autograd(torch.float64)
    for case in zip(ours, by_autograd(DTYPE), exact, [*NAMES, "dbias"], strict=True):
        assert_accurate(*case)


@pytest.mark.parametrize(("rank", "size", "D"), [(16, 1e-4, 72), (48, 0.3, 264)])
def test_adapters_and_their_gradients_are_accurate_however_small(rank, size, D):
    experts_TK = route(137, 2, [0, 0, 2, 3])
    dy_TD, *leaves = draw(experts_TK, 3, D, 136)
    shapes = (3, rank, D), (2, 3, 136, rank), (3, rank, 136), (3, D, rank)
    gains = (1, size) * 2
    adapters = [normal(*x) * gain * x[-1] ** -0.5 for x, gain in zip(shapes, gains, strict=True)]

    def by_autograd(dtype):
        own = [x.detach().to(dtype).requires_grad_() for x in (*leaves[:2], *adapters)]
        (x_TD, weights_TK, a, b, down_a, down_b), y_TD = own, torch.zeros_like(own[0])
        for e, (gate, up, down) in enumerate(zip(*(w.to(dtype) for w in leaves[2:]), strict=True)):
            t, k = torch.where(experts_TK == e)
            first = x_TD[t] @ a[e].T
            gated = silu(x_TD[t] @ gate.T + first @ b[0, e].T)
            hidden = gated * (x_TD[t] @ up.T + first @ b[1, e].T) * weights_TK[t, k, None]
            y_TD = y_TD.index_add(0, t, hidden @ down.T + hidden @ down_a[e].T @ down_b[e].T)
        return [y_TD.detach(), *torch.autograd.grad(y_TD, own, dy_TD.to(dtype))]

    x_TD, weights_TK, *matrices = leaves
    y_TD, saved = experts.forward(x_TD, experts_TK, weights_TK, *matrices, 274, adapters=adapters)
    found = experts.backward(dy_TD, *leaves, saved, [None] * 3, adapters=adapters)
    names = *NAMES[:3], "da", "db", "ddown_a", "ddown_b"
    for case in zip(
        [y_TD, *found], by_autograd(DTYPE), by_autograd(torch.float64), names, strict=True
    ):
        assert_accurate(*case)
