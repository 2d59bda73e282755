"""Each fast op's error against float64 is at most twice its plain twin's in the same dtype."""

import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fn_parallel as fp
from fn_parallel import models, ops
from fn_parallel.core import fast, reverse
from fn_parallel.core.sums import GradientSum, WithSink
from fn_parallel.ops import convolution, mlp, norm, rotary
from fn_parallel.ops import head as head_op
from fn_parallel.ops.attention import causal, masked
from fn_parallel.ops.attention.cache import Cache
from fn_parallel.ops.attention.causal import Mask
from fn_parallel.ops.fused_head import FusedHead
from fn_parallel.ops.weights import Adapted, linears

pytestmark = pytest.mark.gpu
GPU = torch.cuda.is_available()
DEVICE, HALF = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float16)
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def kernels_on():
    torch.manual_seed(0)
    with mock.patch.object(fast, "on_gpu", lambda x: True):
        yield


def draw(*shape):
    return torch.randn(shape, device=DEVICE).to(HALF)


def results(fn, inputs, dtype):
    """The output, then each input's gradient for a fixed cotangent."""
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    out = fn(*inputs)
    cotangent = torch.arange(out.numel(), device=DEVICE).view(out.shape).cos().to(HALF)
    return [out, *torch.autograd.grad(out, inputs, cotangent.to(out.dtype))]


def assert_as_accurate(fused, plain, inputs, truth=None):
    exact = results(truth or plain, inputs, torch.float64)
    ours, twin = results(fused, inputs, HALF), results(plain, inputs, HALF)
    for got, same_dtype, expected in zip(ours, twin, exact, strict=True):
        assert (got - expected).norm() <= 2 * (same_dtype - expected).norm()


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 6), (3, 7, 5, 20), (2, 67, 3, 128)])
def test_rotary_kernel(shape, normed):
    angles = 9 * torch.rand(*shape[:2], shape[3] // 2, device=DEVICE)

    def through(fn):
        def run(x, weight=None):
            wide = angles.to(fast.accumulation_dtype(x.dtype))
            return fn(x, wide.cos(), wide.sin(), weight, 1e-6)

        return run

    inputs = [draw(*shape), draw(shape[3])][: 1 + normed]
    assert_as_accurate(through(ops.rotate), through(rotary.plain), inputs)


@pytest.mark.parametrize(
    ("heads", "groups", "key", "value", "window", "sinks"),
    [(3, 3, 20, 12, None, False), (6, 2, 64, 64, 70, True), (72, 1, 192, 128, 1, False)],
)
@pytest.mark.slow
def test_the_kernel_for_new_tokens(heads, groups, key, value, window, sinks):
    """Rows of other lengths, so that it must overwrite padding and read none."""
    qkv = draw(3, 150, heads, key), draw(3, 150, groups, key), draw(3, 150, groups, value)
    positions, rows = torch.arange(150, device=DEVICE).repeat(3, 1), torch.arange(3)[:, None]
    sinks_H, at = draw(heads) if sinks else None, torch.tensor([[1, 2], [64, 65], [148, 149]])
    cache, is_prompt = Cache(153), positions < at[:, :1].to(DEVICE)
    cache.attend(*(x.where(is_prompt[..., None, None], 9) for x in qkv), positions, window, sinks_H)
    ours = [cache.attend(*(x[rows, i] for x in qkv), i, window, sinks_H) for i in at.split(1, 1)]
    twin, exact = (
        causal.plain(*(x.to(dtype) for x in qkv), Mask(positions, window), sinks_H)[rows, at]
        for dtype in (HALF, torch.float64)
    )
    assert (torch.cat(ours, 1) - exact).norm() <= 2 * (twin - exact).norm()


@pytest.mark.parametrize(("shape", "width"), [((1, 1, 3), 4), ((2, 270, 136), 4), ((3, 9, 8), 1)])
def test_convolution_kernel(shape, width):
    positions = torch.randint(5, shape[:2], device=DEVICE)  # a 0 starts a document

    def through(fn):
        return lambda x, weight: fn(x, weight, positions).to(x.dtype)

    inputs = [draw(*shape), draw(shape[2], width)]
    assert_as_accurate(through(convolution.convolve), through(convolution.plain), inputs)


@pytest.mark.parametrize("shape", [(1, 6), (29, 200), *[(1031, 2048), (700, 7168)] * GPU])
def test_norm_kernel(shape):
    def through(fn):
        return lambda x, weight: torch.cat(fn(x, weight, 1e-6))

    assert_as_accurate(
        through(norm.norm_with_residual), through(norm.plain), [draw(*shape), draw(shape[1])]
    )


class Drain(torch.autograd.Function):
    """The sink of a weight's sum, which hands that sum to autograd as the weight's gradient."""

    @staticmethod
    def forward(ctx, w, total):
        ctx.total = total
        return total.sink.detach()

    @staticmethod
    def backward(ctx, _):
        return ctx.total.take(), None


def as_leaf(w, name="vocab"):
    described = fp.Param((fp.Dim(name, len(w)), *w.shape[1:]), 0.0)
    mesh = fp.Mesh({"a": 1}, 0, w.device)
    return fp.Sharded(w, fp.Spec(mesh=mesh.shape).resolve(described, mesh, w.dtype))


@pytest.mark.parametrize(("tokens", "vocab"), [(5, 3), (37, 1001), (9, 40_003)])
def test_loss_kernel(tokens, vocab, monkeypatch):
    monkeypatch.setattr(fast, "beats_cublas", lambda device: False)
    targets = torch.randint(vocab, (tokens,), device=DEVICE)
    targets[1::3], targets[0] = -100, vocab - 1
    with mock.patch.object(head_op, "CHUNK", 8 * vocab):
        assert_as_accurate(
            lambda x, w: ops.cross_entropy(x, as_leaf(w), targets),
            lambda x, w: -head_op.plain(x, as_leaf(w), targets).sum(),
            [draw(tokens, 24), draw(vocab, 24)],
            truth=lambda x, w: F.cross_entropy(x @ w.mT, targets, reduction="sum"),
        )


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("gain", [1, 16], ids=["usual", "logits that overflow"])
@pytest.mark.parametrize(("tokens", "vocab", "size"), [(5, 3, 8), (133, 515, 72), (37, 512, 64)])
def test_the_heads_matmul_gives_the_loss(tokens, vocab, size, gain, monkeypatch):
    """It needs bf16's range. The interpreter lacks that type, and has float32 stand in."""
    targets = torch.randint(vocab, (tokens,), device=DEVICE)
    targets[1::3], targets[0] = -100, vocab - 1
    inputs = [draw(tokens, size) * gain, draw(vocab, size) / 2]
    monkeypatch.setattr(fast, "applies", lambda x: True)

    entropy = torch.compile(ops.cross_entropy, backend="aot_eager", disable=tokens > 5)

    def fused(x, w):
        return entropy(x, as_leaf(w), targets)

    def truth(x, w):
        return F.cross_entropy(x @ w.mT, targets, reduction="sum")

    if GPU:
        assert_as_accurate(
            fused, lambda x, w: -head_op.plain(x, as_leaf(w), targets).sum(), inputs, truth
        )
    else:
        exact = results(truth, inputs, torch.float64)
        for got, expected in zip(results(fused, inputs, torch.float32), exact, strict=True):
            assert (got - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("fused", [False, True])
def test_each_token_may_have_a_weight_of_its_own(fused, monkeypatch):
    """Over several chunks. With the head's matmul, float32 stands in for bf16 on a CPU."""
    targets, weights = torch.randint(515, (37,), device=DEVICE), draw(37).float()
    targets[1::3], inputs = -100, [draw(37, 24), draw(515, 24) / 2]
    monkeypatch.setattr(fast, "beats_cublas", lambda device: fused)
    monkeypatch.setattr(head_op, "CHUNK", 8 * 515)

    def ours(x, w):
        return ops.log_probs(x, as_leaf(w), targets) * weights

    def truth(x, w):
        return -F.cross_entropy(x @ w.mT, targets, reduction="none") * weights

    if GPU or not fused:
        assert_as_accurate(
            ours, lambda x, w: head_op.plain(x, as_leaf(w), targets) * weights, inputs, truth
        )
    else:
        monkeypatch.setattr(fast, "applies", lambda x: True)
        exact = results(truth, inputs, torch.float64)
        for got, expected in zip(results(ours, inputs, torch.float32), exact, strict=True):
            assert (got - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("count", [0, 1, 128, 129, 300, 600])
def test_the_heads_matmuls_pass_over_rows_without_targets(count, monkeypatch):
    """In chunks of 256 rows. Fresh memory holds NaN, which no result may take up."""
    targets, weights = torch.randint(515, (600,), device=DEVICE), draw(600).float()
    targets[torch.randperm(600)[count:]], inputs = -100, [draw(600, 24), draw(515, 24) / 2]
    monkeypatch.setattr(fast, "applies", lambda x: True)
    monkeypatch.setattr(head_op, "CHUNK", 256 * 515)
    empty, of, used = torch.Tensor.new_empty, FusedHead.of, []

    def spoilt(*args, **kwargs):
        x = empty(*args, **kwargs)
        return x.fill_(torch.nan) if x.is_floating_point() else x

    monkeypatch.setattr(torch.Tensor, "new_empty", spoilt)
    monkeypatch.setattr(FusedHead, "of", lambda *x: used.append(of(*x).used) or of(*x))

    def truth(x, w):
        return -F.cross_entropy(x @ w.mT, targets, reduction="none") * weights

    def ours(x, w):
        return ops.log_probs(x, as_leaf(w), targets) * weights

    exact = results(truth, inputs, torch.float64)
    found = results(ours, inputs, HALF if GPU else torch.float32)
    for got, expected in zip(found, exact, strict=True):
        assert (got - expected).norm() <= (1e-2 if GPU else 1e-5) * expected.norm()
    assert count <= sum(used[:3]) < count + 128


@pytest.mark.parametrize(("summed", "size"), [(False, 8), (True, 8), (True, 24)])
def test_a_recorded_step_adds_the_heads_gradient_to_its_sum(summed, size, monkeypatch):
    """At the larger size, each micro-batch keeps its logits for the backward pass."""
    monkeypatch.setattr(fast, "applies", lambda x: True)
    monkeypatch.setattr(head_op, "CHUNK", 16 * 515)
    head = as_leaf((draw(515, size) / 2).to(HALF if GPU else torch.float32))
    master = fp.Sharded(head.local.float(), head.layout)

    def loss(w, batch):
        x, targets = batch
        given = x, fp.gather(w), targets
        return ops.cross_entropy(*given) if summed else -ops.log_probs(*given).sum(), 1, None

    step = fp.jit(lambda w, batch: fp.value_and_grad(loss, 2)(w, batch)[1], donate=None)
    for count in 74, 5, 40:
        x, targets = draw(74, size).to(head.local), torch.randint(515, (74,), device=DEVICE)
        targets[torch.randperm(74)[count:]] = -100
        w = master.local.double().requires_grad_()
        (exact,) = torch.autograd.grad(F.cross_entropy(x.double() @ w.mT, targets), w)
        got = step(master, (x, targets)).local * 2 / count
        assert (got - exact).norm() < (1e-2 if GPU else 1e-5) * exact.norm()
    assert step.recordings == 1


def test_recomputed_blocks_may_each_have_a_loss_on_the_head(monkeypatch):
    """Whether the logits are kept must not change between a block's two runs."""
    monkeypatch.setattr(fast, "applies", lambda x: True)
    monkeypatch.setattr(fp.Mesh, "_compiled", lambda mesh, fn, dynamic: fn)
    x, targets = draw(20, 24), torch.randint(515, (20,), device=DEVICE)
    described = {
        "head": fp.Param((fp.Dim("vocab", 515), 24), fp.normal),
        "layers": [{"gain": fp.Param((24,), 0.3)}] * 2,
    }

    def loss(p, batch, key=None):
        head = fp.gather(p["head"])

        def block(p, x):
            x = x * p["gain"].local
            return x, ops.cross_entropy(x, head, batch["y"])

        return sum(fp.scan(block, p["layers"], batch["x"].to(head.local))[1]), 1, None

    def gradient(remat):
        spec, mesh = fp.Spec(mesh={"a": 1}, remat=remat), fp.Mesh({"a": 1}, device=x.device)
        params = models.from_function(described, loss).load(spec, mesh, "bf16" if GPU else "fp32")
        batch = fp.Batch({"x": x, "y": targets}, mesh.axes())
        return fp.value_and_grad(loss, 2)(params, batch)[1]["head"].local

    torch.testing.assert_close(gradient("full"), gradient("none"))


def split_head(spec, mesh, x, w, targets):
    """As above, float32 stands in for bf16 on a CPU."""
    described = fp.Param((fp.Dim("vocab", len(w)), w.shape[1]), 0.0)
    layout = spec.resolve(described, mesh, HALF if GPU else torch.float32)
    x, w = (y.to(mesh.device, layout.dtype).requires_grad_() for y in (x, w[layout.box]))
    with (
        mock.patch.object(fast, "applies", lambda x: True),
        warnings.catch_warnings(action="ignore"),
    ):
        total = ops.cross_entropy(x, fp.Sharded(w, layout), targets.to(mesh.device))
    with reverse.pulling(), reverse.in_order():  # the sums over ranks are taken by hand here
        dx, dw = torch.autograd.grad(total / mesh.size, (x, w))
    return total.detach(), fp.psum(dx.float(), mesh.all), fp.Sharded(dw, layout).whole()


@pytest.mark.parametrize(("gain", "vocab", "size"), [(1, 301, 2), (64, 301, 2), (1, 5, 4)])
def test_so_it_does_with_the_vocabulary_split(ranks, gain, vocab, size):
    """Of 5 tokens on 4 ranks, the last has none."""
    x, w = draw(37, 24).cpu() * gain, draw(vocab, 24).cpu() / 2
    targets = torch.randint(vocab, (37,))
    targets[1::3] = -100
    inputs = [y.double().requires_grad_() for y in (x, w)]
    total = F.cross_entropy(inputs[0] @ inputs[1].mT, targets, reduction="sum")
    exact = total.detach(), *torch.autograd.grad(total, inputs)
    for found in ranks({"mesh": {"a": size}, "split": {"vocab": "a"}}, split_head, x, w, targets):
        for got, expected in zip(found, exact, strict=True):
            assert (got - expected).norm() < (1e-2 if GPU else 1e-5) * expected.norm()


@pytest.mark.parametrize("few", [0, 1000], ids=["kept", "made again"])
@pytest.mark.parametrize(("tokens", "size", "width"), [(3, 8, 8), (131, 72, 264), (9, 64, 256)])
def test_swiglu_kernels(tokens, size, width, few, monkeypatch):
    monkeypatch.setattr(mlp, "FEW_TOKENS", few)

    def fused(x, *matrices):
        sums = [GradientSum(w.shape, w.dtype, fp.Mesh(device=w.device)) for w in matrices]
        sinks = [Drain.apply(w, total) for w, total in zip(matrices, sums, strict=True)]
        layouts = [as_leaf(w).layout for w in matrices]
        return mlp.swiglu(x, *map(fp.Sharded, map(WithSink, matrices, sinks), layouts))

    def plain(x, gate, up, down):
        return (F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT

    shapes = (width, size), (width, size), (size, width)
    assert_as_accurate(fused, plain, [draw(tokens, size), *(draw(*shape) / 4 for shape in shapes)])


def test_with_no_gradient_the_swiglu_kernel_gives_the_same_bits_and_keeps_nothing():
    x, (gate, up), down = draw(131, 72), draw(2, 264, 72) / 4, draw(72, 264) / 4
    with torch.no_grad():
        found = mlp.swiglu(x, *map(as_leaf, (gate, up, down)))
    assert found.equal(mlp._forward(x, gate, up, [], True)[0] @ down.mT)
    assert not mlp._forward(x, gate, up, [], False)[1].numel()


def adapted(matrix, a, b):
    """A frozen matrix plus `b @ a / 2`, whose factors have sums."""

    def trained(w):
        total = GradientSum(w.shape, w.dtype, fp.Mesh(device=w.device))
        return fp.Sharded(WithSink(w, Drain.apply(w, total)), as_leaf(w).layout)

    frozen = fp.Sharded(matrix, replace(as_leaf(matrix).layout, trainable=False))
    return Adapted(frozen, trained(a), trained(b), 0.5)


@pytest.mark.parametrize(
    ("tokens", "size", "width", "rank"),
    [(9, 16, 24, 3), (131, 72, 264, 20), (300, 24, 40, 40)] + [(4100, 2056, 4104, 16)] * GPU,
)
def test_swiglu_kernels_with_adapters(tokens, size, width, rank):
    shapes = (width, size), (width, size), (size, width)
    matrices = [draw(*shape) / 4 for shape in shapes]

    def fused(x, *factors):
        y = mlp.swiglu(x, *map(adapted, matrices, factors[::2], factors[1::2]))
        assert y.grad_fn.name() == "_AdaptedBackward"
        return y

    def plain(x, *factors):
        def times(x, i):
            return (
                x @ matrices[i].mT.to(x.dtype) + x @ factors[2 * i].mT @ factors[2 * i + 1].mT / 2
            )

        return times(F.silu(times(x, 0)) * times(x, 1), 2)

    factors = [draw(*x) / 4 for o, i in shapes for x in ((rank, i), (o, rank))]
    assert_as_accurate(fused, plain, [draw(tokens, size), *factors])


@pytest.mark.parametrize(
    ("tokens", "size", "ranks"),
    [(1, 5, [1]), (200, 300, [16, 16, 16]), (70, 24, [3, 40, 65])] + [(4100, 2056, [32, 64])] * GPU,
)
def test_the_kernels_of_adapters_on_one_input(tokens, size, ranks):
    matrices = [draw(7 + 130 * i, size) / 4 for i in range(len(ranks))]

    def fused(x, *factors):
        given = zip(matrices, factors[::2], factors[1::2], strict=True)
        return torch.cat(linears(x, *(adapted(*each) for each in given)), 1)

    def plain(x, *factors):
        given = zip(matrices, factors[::2], factors[1::2], strict=True)
        return torch.cat([x @ w.mT.to(x.dtype) + x @ a.mT @ b.mT / 2 for w, a, b in given], 1)

    shapes = [x for w, r in zip(matrices, ranks, strict=True) for x in ((r, size), (len(w), r))]
    assert_as_accurate(fused, plain, [draw(tokens, size), *(draw(*x) / 4 for x in shapes)])


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    ("tokens", "outputs", "sizes"),
    [(3, 8, [8, 8]), (300, 264, [48, 136, 64, 8])] + [(4100, 2056, [16, 1024, 520])] * GPU,
)
def test_a_sum_of_products_is_rounded_once(tokens, outputs, sizes, transpose):
    from fn_parallel.ops.kernels import summed

    xs, ws = [draw(tokens, n) for n in sizes], [draw(n, outputs) for n in sizes]
    exact = sum(x.double() @ w.double() for x, w in zip(xs, ws, strict=True))
    found = summed.products(xs, [w.mT.contiguous() if transpose else w for w in ws], transpose)
    assert (found - exact).norm() < 1.01 * (exact.to(HALF) - exact).norm()


def test_adapters_gradients_are_the_same_bits_at_each_run_under_deterministic(monkeypatch):
    """The kernels that add in any order must stand aside."""
    x, w, a, b = draw(700, 264), draw(520, 264), draw(16, 264), draw(520, 16)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr("fn_parallel.ops.kernels.adapters._launch", None)
    first, second = (
        results(lambda x, a, b: linears(x, adapted(w, a, b))[0], [x, a, b], HALF) for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(("tokens", "experts", "k"), [(1, 1, 1), (37, 5, 5), (70, 130, 8)])
def test_top_k_kernel_chooses_as_torch_does(tokens, experts, k):
    logits = torch.randn(tokens, experts, device=DEVICE)
    assert ops.route(logits, k, False)[0].equal(logits.topk(k).indices)
    chosen = ops.route(logits * torch.nan, k, False)[0]
    assert chosen.equal(torch.arange(k, device=DEVICE).expand(tokens, k))


@pytest.mark.parametrize(
    "shape", [(2, 24, 40), (1, 392, 264), (1, 136, 200)] + [(3, 768, 2048)] * GPU
)
def test_symmetric_kernels(shape):
    from fn_parallel.ops.kernels import symmetric

    x, tall = draw(*shape) / 16, shape[1] > shape[2]
    wide = (x.mT if tall else x).double()
    gram = symmetric.gram(x, tall)
    torch.testing.assert_close(gram, (wide @ wide.mT).to(HALF), atol=1e-4, rtol=1e-2)
    eye, wide = torch.eye(min(shape[1:]), device=DEVICE), gram.double()
    expected = (3 * eye - 4 * wide + 2 * wide @ wide).to(HALF)
    torch.testing.assert_close(symmetric.quadratic(gram, 3, -4, 2), expected, atol=1e-4, rtol=1e-2)


def masks(length, heads):
    """Each kind, with the number of its queries and of its keys."""
    whole = torch.arange(length).repeat(2, 1)
    packed = torch.stack([whole[0] % (length - 4), whole[1] % 5])
    seeds = fp.fold_in(fp.key(0), torch.arange(2 * heads, device=DEVICE)).view(2, heads)
    some = torch.cat([whole[0, : length // 3], whole[0, -length // 4 :]])
    return {
        "whole": (Mask(whole), length, length),
        "packed": (Mask(packed), length, length),
        "one row for all": (Mask(packed[1:]), length, length),
        "window": (Mask(packed, length // 2), length, length),
        "dropout": (Mask(packed, None, 0.3, seeds), length, length),
        "gathered": (Mask(packed, length // 2, 0.1, seeds, some, whole[0]), len(some), length),
    }


SHAPES = [(9, 2, 2, 10, 7), (101, 2, 1, 24, 16)]  # positions, both kinds of head, both sizes
SHAPES += [(531, 6, 2, 64, 64), (512, 6, 2, 128, 128), (300, 2, 2, 192, 128)] * GPU
SHAPES += [(200, 4, 1, 256, 256)] * GPU


@pytest.mark.parametrize("kind", masks(9, 1))
@pytest.mark.parametrize("shape", SHAPES)
def test_fused_attention(shape, kind):
    length, heads, key_heads, size, value_size = shape
    mask, queries, keys = masks(length, heads)[kind]
    inputs = [draw(2, queries, heads, size), draw(2, keys, key_heads, size)]

    def twin(*qkv):
        with mock.patch.object(
            fast, "accumulation_dtype", lambda dtype: dtype
        ):  # or it would be in float32
            return masked.partial(*qkv, mask.sight(torch.device("cpu")))[0]

    assert_as_accurate(
        lambda *qkv: causal.attend(*qkv, mask),
        twin,
        [*inputs, draw(2, keys, key_heads, value_size)],
        truth=lambda *qkv: causal.plain(*qkv, mask),
    )


@needs_gpu
@pytest.mark.parametrize("kind", ["whole", "packed", "window"])
@pytest.mark.parametrize("shape", SHAPES[2:])
def test_cudnn_attends_unless_it_is_turned_off(shape, kind):
    from fn_parallel.ops.kernels import attention as ours

    with mock.patch.object(ours, "forward", wraps=ours.forward) as kernel:
        test_fused_attention(shape, kind)
        assert not kernel.called
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            test_fused_attention(shape, kind)
        assert kernel.called


@needs_gpu
def test_a_replay_with_more_documents_than_slots_is_done_again():
    def both(q, k, v, positions):
        return results(lambda *qkv: ops.causal_attention(*qkv, positions), (q, k, v), HALF)

    step, inputs = fp.jit(both, donate=None), [draw(4, 2048, 2, 64) for _ in "qkv"]
    for length, recordings in (2048, 1), (700, 2), (200, 2), (2048, 2), (20, 3), (1, 4), (700, 4):
        positions = torch.arange(2048, device=DEVICE).repeat(4, 1) % length
        exact = results(lambda *qkv: causal.plain(*qkv, Mask(positions)), inputs, torch.float32)  # noqa: B023
        for _ in range(3):
            torch.testing.assert_close(
                step(*inputs, positions), exact, rtol=0.05, atol=0.05, check_dtype=False
            )
        assert step.recordings == recordings


@pytest.mark.parametrize("dtype", [HALF, torch.float32, torch.float64])
@pytest.mark.parametrize("sizes", [[0, 3, 0], [130, 1, 0, 40]])
def test_ragged_kernels(sizes, dtype):
    bounds = torch.tensor([0, *sizes], device=DEVICE).cumsum(0)

    def plain(x, w):
        runs = x.split([*sizes, 5])
        return torch.cat(
            [*(a @ b.mT for a, b in zip(runs, w, strict=False)), runs[-1] @ w[0].mT * 0]
        )

    def fused(x, w):
        return ops.linear(x, as_leaf(w, None), bounds=bounds)

    inputs = [draw(sum(sizes) + 5, 37), draw(len(sizes), 70, 37)]
    if dtype == HALF:
        return assert_as_accurate(fused, plain, inputs)
    got, expected = results(fused, inputs, dtype), results(plain, inputs, dtype)
    torch.testing.assert_close(got, expected, rtol=0, atol=400 * torch.finfo(dtype).eps)


def test_plain_attention_with_narrow_values_keeps_no_scores():
    q, k, v = (torch.randn(1, 256, 2, size, requires_grad=True) for size in (24, 24, 16))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        out = ops.causal_attention(q, k, v, torch.arange(256)[None])
    assert out.shape == v.shape and max(saved) < 256**2


@needs_gpu
def test_kernels_reach_past_two_to_the_31_elements(half_the_card):
    from fn_parallel.ops.kernels import head
    from fn_parallel.ops.kernels import loss as loss_kernel
    from fn_parallel.ops.kernels import mlp as mlp_kernels
    from fn_parallel.ops.kernels import norm as norm_kernel
    from fn_parallel.ops.kernels import rotary as rotary_kernel
    from fn_parallel.ops.kernels.top_k import top_k

    x = torch.randn(1, 2**19 + 3, 32, 128, device=DEVICE, dtype=HALF)
    cos, sin = torch.randn(2, 1, x.shape[1], 64, device=DEVICE)
    weight, end = draw(128), (slice(None), slice(-3, None))
    tail = [cos[end], sin[end], weight, 1e-6]
    got = rotary_kernel.forward(x, cos, sin, weight, 1e-6)[end]
    assert got.equal(rotary_kernel.forward(x[end], *tail))
    got = rotary_kernel.backward(x, x, cos, sin, weight, 1e-6)[0][end]
    assert got.equal(rotary_kernel.backward(x[end], x[end], *tail)[0])

    positions = torch.arange(64).repeat(2**13 + 1, 1) % 41
    q = torch.randn(2**13 + 1, 64, 32, 128, device=DEVICE, dtype=HALF).requires_grad_()
    passes = []
    for rows in slice(None), slice(-1, None):
        out = causal.attend(*[q[rows]] * 3, Mask(positions[rows]))
        passes.append(torch.cat([out[-1], torch.autograd.grad(out, q, q[rows])[0][-1]]))
    assert torch.equal(*passes)

    del q, out, passes
    wide, gain = x.view(-1, 4096), draw(4096)
    ends = [norm_kernel.backward(y, y, y, gain, 1e-6)[0][-3:].clone() for y in (wide, wide[-3:])]
    assert torch.equal(*ends)

    few, w = draw(2**18 + 3, 64), draw(3, 8192, 64) / 8
    targets, down = torch.randint(8192, (len(few),), device=DEVICE), w[2].view(64, 8192)

    def dense(rows):
        hidden, both = mlp_kernels.forward(few[rows], w[0], w[1])
        grads, terms = mlp_kernels.backward(few[rows], down, both, True), hidden[-3:].clone()
        used = targets.new_full((), len(few[rows]), dtype=torch.int32)
        exponentials = head.forward(few[rows], w[0], targets[rows], used)[0]
        return (
            terms,
            grads[:, -3:].clone(),
            exponentials[-3:].clone(),
        )

    torch.testing.assert_close(dense(slice(None)), dense(slice(-3, None)))

    scores = x.view(-1, 128).float()
    chosen = top_k(scores, 8)[-3:]
    assert scores[-3:].gather(1, chosen).equal(scores[-3:].topk(8).values)

    logits = wide
    columns, small = torch.randint(4096, (len(logits),), device=DEVICE), logits[-3:].clone()
    stats = loss_kernel.statistics(logits, columns, columns >= 0, overwrite=True)
    last = columns[-3:].clone()
    assert stats[-3:].equal(loss_kernel.statistics(small, last, last >= 0, overwrite=True))
    assert logits[-3:].equal(small)
