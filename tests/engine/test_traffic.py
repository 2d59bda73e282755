"""The collectives of a step, counted as they are made, against the textbook's."""

import math
from collections import Counter
from unittest import mock

import pytest

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.models.layers import Attention
from fn_parallel.ops.moe import dispatch, experts
from tests import jobs, oracle

pytestmark = pytest.mark.slow
RANKS, LAYERS, HIDDEN, ROWS, LENGTH, MICRO = 4, 4, 512, 8, 32, 2
DENSE = oracle.TINY | {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 32,
}
MOE = DENSE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 4}
OTHERS = (RANKS - 1) / RANKS  # the share of a gather or a scatter that crosses a link


class Recorder:
    """Stands in for a process group, and logs each collective's start, bytes sent, and wait."""

    def __init__(self, group, lane, log):
        self.group, self.lane, self.log = group, lane, log

    def __getattr__(self, name):
        def start(*args):
            share = 1 - 1 / self.group.size()
            if name == "alltoall_base":
                _, rows, _, send = args
                sent = (sum(send) - send[self.group.rank()]) * rows[:1].nbytes
            elif name in ("send", "recv"):
                sent = args[0][0].nbytes
            elif name == "allreduce":
                sent = 2 * share * args[0].nbytes
            else:
                sent = share * max(args[0].nbytes, args[1].nbytes)
            work, number = getattr(self.group, name)(*args), len(self.log)
            self.log.append((name, self.lane, sent))
            return mock.Mock(wait=lambda: (self.log.append(("wait", number)), work.wait()))

        return start


def logged_step(spec, mesh, config, length=LENGTH, jit=False):
    model, log = models.from_config(config), []
    tx = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-9))  # the routing stays
    state = jobs.start(model.load(spec, mesh, "fp32"), tx)
    batch = fp.data.batch(oracle.rows(ROWS, length, 0, config["vocab_size"])[0], spec, mesh)
    step = jobs.make_step(model, tx, MICRO)

    def logging(name, fn):
        def run(*args):
            log.append((name, "forward"))
            out = fn(*args)
            out.register_hook(lambda _: log.append((name, "backward")))
            return out

        return run

    groups = {key: Recorder(group, key[0], log) for key, group in mesh._groups.items()}
    with (
        mock.patch.object(mesh, "_groups", groups),
        mock.patch.object(Attention, "output", logging("block", Attention.output)),
        mock.patch.object(experts, "plain", logging("experts", experts.plain)),
    ):
        if jit:
            step = fp.jit(step)
            state, _ = step(state, batch)
            log[:] = [("room", step.expert_room)]
        step(state, batch)
    return log


def traffic(ranks, config, **spec):
    log = ranks({"mesh": {"a": RANKS}} | spec, logged_step, config)[0]
    started = [entry for entry in log if len(entry) == 3]
    return Counter(name for name, _, _ in started), sum(sent for _, _, sent in started), log


def size(config, pattern):
    named = fp.leaves(models.from_config(config).params).items()
    return 4 * sum(
        math.prod(d.size * d.unit for d in p.dims) for path, p in named if pattern in path
    )


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_data_parallelism_and_zero_send_the_textbook_bytes(ranks, stage):
    counts, sent, _ = traffic(ranks, DENSE, batch="a", zero={"stage": stage})
    model, block, units = size(DENSE, ""), size(DENSE, "layers.0."), LAYERS + 2
    gathers, scatters = units * (stage > 0), units * [0, 1, MICRO, MICRO][stage]
    expected = OTHERS * model * [2, 2, 1 + MICRO, 1 + MICRO][stage]
    if stage == 3:  # each pass gathers every block again, but for the one where it turns round
        again = (2 * MICRO - 1) * (LAYERS - 1)
        gathers, expected = gathers + again, expected + OTHERS * again * block
        assert expected < OTHERS * model * 3 * MICRO
    assert sent == pytest.approx(expected, rel=0.02)
    assert (counts["_allgather_base"], counts["_reduce_scatter_base"]) == (gathers, scatters)
    assert counts["allreduce"] == 2 + units * (stage == 0)  # the loss, the norm, the gradients


def test_split_heads_take_four_all_reduces_a_layer(ranks):
    _, sent, log = traffic(ranks, DENSE, split={"heads": "a", "mlp": "a", "vocab": "a"})
    activations = 2 * OTHERS * 4 * ROWS * LENGTH * HIDDEN / MICRO
    reductions = MICRO * (4 * LAYERS + 2)  # and one each for the embedding and the head
    assert log.count(("allreduce", "model", activations)) == reductions
    assert sent == pytest.approx(reductions * activations, rel=0.02)


@pytest.mark.parametrize("count", [4, 8])
def test_a_token_travels_to_a_rank_once(ranks, count):
    config = MOE | {"num_local_experts": count, "num_experts_per_tok": count}  # all go everywhere
    _, sent, log = traffic(ranks, config, batch="a", split={"experts": "a"})
    tokens = 4 * LAYERS * (RANKS - 1) * (ROWS * LENGTH / RANKS) * 4 * HIDDEN
    shared = 2 * OTHERS * (size(config, "") - size(config, ".experts."))
    assert sum(e[2] for e in log if e[0] == "alltoall_base") == pytest.approx(tokens, rel=0.02)
    assert sent == pytest.approx(tokens + shared, rel=0.02)


@pytest.mark.parametrize(("count", "k"), [(4, 1), (8, 2), (8, 8)])
def test_under_jit_tokens_take_at_most_the_room_times_an_even_routings_bytes(ranks, count, k):
    config, length = MOE | {"num_local_experts": count, "num_experts_per_tok": k}, 256
    config |= {"vocab_size": 4096, "hidden_size": 256, "initializer_range": 1e-3}
    spec = {"mesh": {"a": RANKS}, "batch": "a", "split": {"experts": "a"}}
    ((_, room), *log), *_ = ranks(spec, logged_step, config, length, True)
    sent = sum(entry[2] for entry in log if entry[0] == "alltoall_base")
    tokens = ROWS * length / RANKS / MICRO / dispatch.CHUNKS
    even = tokens * (1 - math.comb(count - count // RANKS, k) / math.comb(count, k))
    # A row goes out and back in each pass; its choices go out, and their gradients come back.
    a_row = 4 * (4 * 256 + 2 * 2 * k) * (RANKS - 1) * dispatch.CHUNKS * LAYERS * MICRO
    assert room <= 2 and even <= sent / a_row <= min(tokens, room * even + dispatch.SLACK + 1)


@pytest.mark.parametrize(
    ("config", "more"),
    [
        (MOE, {"num_local_experts": 32}),
        (DENSE, {"attention_bias": True, "mlp_bias": True}),
    ],
    ids=["experts", "small-leaves"],
)
def test_the_number_of_collectives_does_not_grow_with(ranks, config, more):
    spec = {"batch": "a", "split": {"experts": "a"}, "zero": {"stage": 3}}
    assert traffic(ranks, config | more, **spec)[0] == traffic(ranks, config, **spec)[0]


def test_transfers_are_in_flight_while_blocks_and_experts_run(ranks):
    *_, log = traffic(ranks, MOE, batch="a", split={"experts": "a"}, zero={"stage": 3})
    covered = Counter()
    for i, entry in enumerate(log):
        if len(entry) == 3:
            under = {e for e in log[i : log.index(("wait", i))] if e[0] in ("block", "experts")}
            covered.update((entry[0], *work) for work in under)
    for direction in ("forward", "backward"):
        assert covered["_allgather_base", "block", direction] >= MICRO * (LAYERS - 1)
        assert covered["alltoall_base", "experts", direction] >= MICRO * LAYERS * 2
    assert covered["_reduce_scatter_base", "block", "backward"] >= MICRO * LAYERS
