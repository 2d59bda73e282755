"""Compiled blocks, kernels and the fused optimizer, held to their plain twins.

On a GPU this is the real thing. Without one, the same graphs are traced and run as they are, and
the kernels run in Triton's interpreter (in fp16, as it has no bf16).
"""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
import triton.language as tl
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

import fn_parallel as fp
from benchmarks import families, tiny_configs
from fn_parallel import models, optim
from fn_parallel.core import fast
from fn_parallel.ops.kernels import experts, rows, swiglu
from tests import jobs, oracle
from tests.pool import wholes

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
GPU = torch.cuda.is_available()
HALF = "bf16" if GPU else "fp16"
ALIGNED = {"hidden_size": 48, "head_dim": 16, "intermediate_size": 32, "num_hidden_layers": 3}
# Every token takes every expert, so that rounding cannot change a choice.
MOE = ALIGNED | {"moe_intermediate_size": 32, "num_experts": 3, "num_experts_per_tok": 3}
LENGTH = 128 if GPU else 9


@contextmanager
def fast_path():
    """Yields a function that counts the graphs compiled, and the breaks between them, so far."""
    torch._dynamo.reset()
    counters.clear()
    with ExitStack() as stack:
        if not GPU:
            stack.enter_context(mock.patch.object(fast, "on_gpu", lambda x: True))
            stack.enter_context(torch.compiler.set_stance(force_backend="aot_eager"))
            # The interpreter pays by the program. The kernel's own test has its true block size.
            stack.enter_context(mock.patch.object(swiglu, "ROWS", tl.constexpr(rows.TILE)))
        yield lambda: (counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))


def fast_gradients(spec, mesh, folder, arrays, precision):
    micro_batches = min(2, mesh.size)  # alone with one, a rank keeps its gradients in 16 bits
    with fast_path() as compiled:
        return jobs.gradients(spec, mesh, folder, arrays, micro_batches, precision), compiled()


SPECS = {
    "1-single": {"mesh": {"a": 1}},
    "2-gathered-keys": {"mesh": {"a": 2}, "sequence": {"a": "gather"}, "offload": "optimizer"},
    "4-experts-zero3": {
        "mesh": {"a": 2, "b": 2},
        "batch": ["a", "b"],
        "split": {"experts": "b"},
        "zero": {"stage": 3},
    },
    "4-tensor-zero3": {
        "mesh": {"a": 2, "b": 2},
        "batch": "a",
        "split": dict.fromkeys(["heads", "mlp", "vocab", "experts"], "b"),
        "zero": {"stage": 3},
    },
    "4-ring-zero_bubble-streamed": {
        "mesh": {"a": 2, "b": 2},
        "sequence": {"a": "ring"},
        "pipeline": {"axis": "b", "schedule": "zero_bubble"},
        "offload": "all",
    },
}


EVERY_EXPERT = {"num_experts_per_tok": 3, "n_routed_experts": 3, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 20, "v_head_dim": 16}
CONFIGS = {
    "llama": ALIGNED | {"tie_word_embeddings": True},
    "qwen3_moe": MOE,
    "gpt2": {"hidden_size": 48, "n_positions": LENGTH},
    "qwen2": ALIGNED | {"sliding_window": LENGTH // 3},
    "deepseek_v3": ALIGNED | EVERY_EXPERT | LATENT | {"moe_intermediate_size": 32},
    "gpt_oss": ALIGNED | {"num_local_experts": 3, "num_experts_per_tok": 3, "num_hidden_layers": 2},
    "qwen3_next": MOE | {"num_hidden_layers": 2, "rms_norm_eps": 0.1},
    "gemma4_text": MOE
    | {"num_hidden_layers": 2, "enable_moe_block": True, "top_k_experts": 3, "global_head_dim": 32},
}
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
OTHERS = [("1-single", "gpt2"), ("1-single", "deepseek_v3"), ("2-gathered-keys", "qwen2")]


@pytest.mark.parametrize(
    ("spec", "family"),
    [
        ("1-single", "llama"),
        *((spec, "qwen3_moe") for spec in SPECS if spec != "2-gathered-keys"),
        *(pytest.param(*case, marks=needs_gpu) for case in OTHERS),
    ],
)
def test_compiled_gradients_match_transformers(ranks, reference, spec, family):
    config = CONFIGS[family]
    # Six rows in two micro-batches leave one of four ranks without any, and so uncompiled.
    count = 6 if "experts" in spec else 4
    model, arrays = reference(family, **config), oracle.rows(count, LENGTH, packed=True)
    loss, grads = model.gradients(arrays)
    # The rounding of bf16 alone is near its bound, so the longest path is held to fp16's.
    precision = "fp16" if "ring" in spec else HALF
    results = ranks(SPECS[spec], fast_gradients, model.folder, arrays, precision)
    assert results[0][1][0] > 0
    for got, _ in results:
        assert oracle.relative_error(got["loss"], loss) < 5e-3
        # A selection bias has no gradient, and neither has a bias on keys that are not rotated.
        real = {path: x for path, x in grads.items() if x.norm() > 1e-12}
        errors = {path: oracle.relative_error(got["grads"][path], x) for path, x in real.items()}
        assert all(x.dtype == torch.float32 for x in got["grads"].values())
        assert oracle.relative_error(got["norms"][2], oracle.norm(got["grads"])) < 1e-5
        assert max(errors.values()) < {"bf16": 5e-2, "fp16": 1e-2}[precision], errors


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "gemma4_text"])
def test_sensitive_families_compile_whole_and_round_as_transformers_does(ranks, reference, family):
    """In fp16 transformers' own gradients are off by 1% to 3%, so it sets the bound."""
    model, arrays = reference(family, **CONFIGS[family]), oracle.rows(4, LENGTH, packed=True)
    exact, theirs = (model.gradients(arrays, x)[1] for x in (torch.float64, torch.float16))
    ((got, (graphs, breaks)),) = ranks(
        SPECS["1-single"], fast_gradients, model.folder, arrays, "fp16"
    )
    ours, bound = (
        max(oracle.relative_error(grads[p], x) for p, x in exact.items() if x.norm() > 1e-12)
        for grads in (got["grads"], theirs)
    )
    assert ours < 2 * bound < 0.1 and graphs and not breaks


def with_drawn_adapters(base, targets=None):
    """Both factors are random, so that both have a gradient."""
    model = models.lora(base, 5, 7.0, targets)
    drawn = {
        path: replace(x, init=lambda key, at: fp.normal(key, at) / 9)
        for path, x in model.params.items()
        if path.endswith("_lora_b")
    }
    return replace(model, params=model.params | drawn)


def adapters_gradients(spec, mesh, folder, targets, precision):
    model = with_drawn_adapters(models.from_pretrained(folder), targets)
    params = model.load(spec, mesh, precision)
    ids, *rest = oracle.rows(4, LENGTH, packed=True)
    with fast_path() if precision != "fp64" else nullcontext(lambda: None) as compiled:
        _, grads = fp.value_and_grad(model.loss, 2)(params, fp.data.batch(ids, spec, mesh, *rest))
        return {path: x for path, x in wholes(grads).items() if "_lora_" in path}, compiled()


@pytest.mark.parametrize(
    ("spec", "family", "targets"),
    [
        ("1-single", "qwen3_moe", None),
        ("1-single", "llama", None),
        ("4-experts-zero3", "qwen3_moe", "*.experts.up"),
        pytest.param("4-tensor-zero3", "qwen3_moe", "*.experts.*", marks=needs_gpu),
        pytest.param("4-tensor-zero3", "llama", None, marks=needs_gpu),
    ],
)
def test_compiled_adapters_have_the_plain_paths_gradients(ranks, reference, spec, family, targets):
    folder = reference(family, **CONFIGS[family] | {"num_hidden_layers": 1}).folder
    exact, _ = ranks(SPECS["1-single"], adapters_gradients, folder, targets, "fp64")[0]
    got, (graphs, breaks) = ranks(SPECS[spec], adapters_gradients, folder, targets, "fp16")[0]
    assert max(oracle.relative_error(got[path], x) for path, x in exact.items()) < 1e-2
    assert graphs and not (breaks and spec == "1-single")


def gradients_through_transformers(spec, mesh, folder, lora, precision):
    """The gradients, the graphs and their breaks, and whether the experts' kernels ran."""
    model = models.from_pretrained(folder)
    model = with_drawn_adapters(model) if lora else model
    params, (ids, *rest) = model.load(spec, mesh, precision), oracle.rows(4, LENGTH, packed=True)
    batch = fp.data.batch(ids % tiny_configs.VOCAB, spec, mesh, None, *rest[1:])
    model._route()  # its trial is on the CPU
    with (
        fast_path() if precision != "fp64" else nullcontext(lambda: None) as compiled,
        mock.patch.object(experts, "backward", wraps=experts.backward) as kernels,
    ):
        _, grads = fp.value_and_grad(model.loss, 2)(params, batch)
        found = {path: x for path, x in wholes(grads).items() if not lora or "_lora_" in path}
        return found, compiled(), kernels.called


@pytest.mark.parametrize(
    ("spec", "lora"),
    [
        (SPECS["1-single"], False),
        (SPECS["1-single"], True),
        (SPECS["4-experts-zero3"] | {"mesh": {"a": 1, "b": 2}, "remat": "full"}, False),
    ],
    ids=["whole", "lora", "split and recomputed"],
)
def test_a_model_through_transformers_compiles_its_parts(ranks, tmp_path, monkeypatch, spec, lora):
    own = {"num_hidden_layers": 2, "moe_num_experts": 4, "moe_k": 4, "moe_layer_end_index": 1}
    monkeypatch.setitem(tiny_configs.OWN, "ernie4_5_moe", own)
    families.save_random("ernie4_5_moe", tmp_path)
    exact, *_ = ranks(SPECS["1-single"], gradients_through_transformers, tmp_path, lora, "fp64")[0]
    got, (graphs, breaks), fused = ranks(
        spec, gradients_through_transformers, tmp_path, lora, "fp16"
    )[0]
    assert (
        max(oracle.relative_error(got[p], x) for p, x in exact.items() if x.norm() > 1e-12) < 1e-2
    )
    assert fused and graphs >= 2 and not breaks


def logits_with_a_hook(spec, mesh, folder):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    module.model.layers[1].mlp.down_proj.register_forward_hook(lambda _, __, y: -y)
    model, batch = models.from_module(module), fp.data.batch(oracle.rows(2, 9)[0], spec, mesh)
    exact = model.logits(model.load(spec, mesh, "fp64"), batch)
    with fast_path() as compiled:
        found = model.logits(model.load(spec, mesh, "fp16"), batch)
        return oracle.relative_error(found, exact), compiled()[0]


def test_a_hook_on_one_layer_runs_though_the_others_are_compiled(ranks, reference):
    ((error, graphs),) = ranks(
        SPECS["1-single"], logits_with_a_hook, reference("llama", **ALIGNED).folder
    )
    assert error < 1e-2 and graphs


@contextmanager
def host_waits():
    """Yields a list that gets an entry each time the host waits for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        if GPU:
            torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            if GPU:
                torch.cuda.set_sync_debug_mode("default")


def three_steps(spec, mesh, folder):
    """The graphs compiled after each step, as routing and documents change; the last's waits."""
    seen = []
    with fast_path() as compiled:
        model = models.from_pretrained(folder)
        tx = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(lambda step: 0.01 / step))
        step = fp.jit(jobs.make_step(model, tx, micro_batches=2))
        step._room.experts = 8  # a step that overflowed would be run again, unrecorded
        state = jobs.start(model.load(spec, mesh, HALF), tx)
        for seed in range(3):
            ids, *rest = oracle.rows(2 * mesh.size, LENGTH, seed, packed=True)
            with host_waits() as waits:
                state, _ = step(state, fp.data.batch(ids, spec, mesh, *rest))
            seen.append(compiled())
    return seen, [f"{wait.filename}:{wait.lineno}" for wait in waits]


SPARSE = MOE | {"num_experts": 4, "num_experts_per_tok": 2}


def dropped(spec, mesh, folder, precision):
    with fast_path():
        return jobs.gradients(spec, mesh, folder, oracle.rows(4, LENGTH), 1, precision)["grads"]


@needs_gpu
def test_compiled_dropout_draws_the_plain_paths_masks(ranks, reference):
    rates = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], 0.2)
    folder = reference("gpt2", **CONFIGS["gpt2"], **rates).folder
    (got,), (exact,) = (ranks(SPECS["1-single"], dropped, folder, x) for x in (HALF, "fp64"))
    assert (
        max(oracle.relative_error(got[p], x) for p, x in exact.items() if x.norm() > 1e-12) < 5e-2
    )


def test_one_graph_serves_all_layers_and_steps(ranks, reference):
    ((seen, _),) = ranks(SPECS["1-single"], three_steps, reference("qwen3_moe", **SPARSE).folder)
    assert seen == [(2, 0)] * 3  # the block and the optimizer, with no break in either


def test_a_block_with_a_graph_break_is_compiled_once_too(ranks, reference):
    spec = {"mesh": {"a": 2}, "sequence": {"a": "ring"}}
    folder = reference("llama", **ALIGNED | {"num_hidden_layers": 1}).folder
    for seen, _ in ranks(spec, three_steps, folder):
        assert seen == [seen[0]] * 3 and seen[0][1]


@needs_gpu
@pytest.mark.parametrize("size", [1, 2])
def test_a_step_never_recompiles_and_waits_only_at_its_end(ranks, reference, size):
    spec = {"mesh": {"a": size}, "batch": "a", "split": {"experts": "a"}, "zero": {"stage": 3}}
    for seen, waits in ranks(spec, three_steps, reference("qwen3_moe", **SPARSE).folder):
        assert seen == [seen[0]] * 3
        assert all("jit/call.py" in wait for wait in waits), waits


def optimizer_steps(spec, mesh, sizes, fused):
    torch.manual_seed(0)
    described = {f"w{i}": fp.Param((size, 32), fp.normal) for i, size in enumerate(sizes)}
    params = fp.initialize(described, spec.resolve(described, mesh, torch.bfloat16), fp.key(0))
    tx = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.1))

    def loss(params, x):
        return sum(fp.ops.linear(x, fp.gather(w)).sum() for w in params.values()), 1, None

    def step(state, x):
        _, grads = fp.value_and_grad(loss)(state.params, x)
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        return state._replace(
            params=optim.apply_updates(state.params, updates), opt_state=opt_state
        )

    def addresses(state):
        return [x.local.data_ptr() for x in fp.leaves(state).values() if isinstance(x, fp.Sharded)]

    state = jobs.start(params, tx)
    before = addresses(state)
    with fast_path() as compiled, mock.patch.object(fast, "on_gpu", lambda x: fused):
        for _ in range(3):
            state = fp.donate(step)(state, torch.randn(1, 32, device=mesh.device).bfloat16())
        return wholes(state), addresses(state) == before, compiled()


def test_a_donated_chain_is_one_graph_that_works_in_place_on_all_leaves(ranks):
    sizes = range(2, 22)
    ((got, in_place, compiled),) = ranks(SPECS["1-single"], optimizer_steps, sizes, True)
    ((expected, _, _),) = ranks(SPECS["1-single"], optimizer_steps, sizes, False)
    assert in_place and compiled == (1, 0)
    oracle.assert_same(got, expected, 1e-5)


def counting_flops(work):
    with FlopCounterMode(display=False):
        work()


def under_vmap(work):
    torch.vmap(lambda x: (work(), x)[1])(torch.ones(2))


def graphs_after(spec, mesh, surround):
    described = {"w": fp.Param((4, 32), fp.normal)}
    params = fp.initialize(described, spec.resolve(described, mesh, torch.float32), fp.key(0))
    tx = optim.sgd(0.1)
    with fast_path() as compiled:
        first, second = (tx.update(params, tx.init(params), params)[0]["w"] for _ in range(2))
        surround(lambda: first.local)
        torch.testing.assert_close(first.local, second.local)
        return compiled()


@pytest.mark.parametrize("surround", [counting_flops, under_vmap])
def test_one_call_that_cannot_be_compiled_leaves_the_next_compiled(ranks, surround):
    assert ranks(SPECS["1-single"], graphs_after, surround) == [(1, 0)]


def counted_forward(spec, mesh):
    described = [{"w": fp.Param((16, 16), fp.normal)}]
    layers = fp.initialize(described, spec.resolve(described, mesh, torch.float16), fp.key(0))
    weights = fp.tree_map(lambda x: x.detach().half().requires_grad_(), layers)
    x = torch.ones(4, 16, dtype=torch.float16, device=mesh.device, requires_grad=True)

    def block(layer, x):
        return fp.ops.linear(x, fp.gather(layer["w"])).sin().tanh(), None

    with fast_path():
        with FlopCounterMode(display=False):
            y = fp.scan(block, weights, x)[0]
        return torch.autograd.grad(y.sum(), x)[0]


def test_a_block_that_ran_eagerly_is_recomputed_eagerly(ranks):
    (got,) = ranks(SPECS["1-single"] | {"remat": "full"}, counted_forward)
    assert got.any() and got.equal(*ranks(SPECS["1-single"], counted_forward))


WRITES = {
    "none": lambda leaf: None,
    "in place": lambda leaf: leaf.local.add_(1),
    "through data": lambda leaf: leaf.local.data.add_(1),
    "through numpy": lambda leaf: leaf.local.numpy().fill(1),
}


def after_a_write(spec, mesh, write):
    """What the next step computes with, what it should, and if it took the optimizer's copy."""
    described = {"w": fp.Param((4, 32), fp.normal)}
    params = fp.initialize(described, spec.resolve(described, mesh, torch.bfloat16), fp.key(0))

    @fp.jit
    def step(params):
        loss = fp.value_and_grad(lambda p, _: (p["w"].local.double().sum(), 1, None))
        (seen, _), grads = loss(params, {})
        return optim.apply_updates(params, grads), seen

    with fast_path():
        params, _ = step(params)
        master, copy = params["w"].value.state, params["w"].value.working
        copy.add_(100)  # so that its use shows
        WRITES[write](params["w"])
        expected = (copy if write == "none" else master.bfloat16()).double().sum().item()
        return step(params)[1].item(), expected


@pytest.mark.parametrize("write", WRITES)
def test_the_optimizers_copy_of_a_weight_serves_unless_the_master_may_have_changed(ranks, write):
    ((seen, expected),) = ranks(SPECS["1-single"] | {"offload": "optimizer"}, after_a_write, write)
    assert seen == pytest.approx(expected, abs=1e-9)
