"""The gated delta rule in chunks, and its kernel, against the rule a token at a time."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fn_parallel.core import fast
from fn_parallel.ops import delta
from tests import oracle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def token_by_token(q, k, v, g, beta, positions, state):
    outputs = []
    for i in range(q.shape[1]):
        state = state * (g[:, i].exp() * (positions[:, i, None] > 0))[..., None, None]
        error = v[:, i] - (k[:, i, :, None] @ state)[:, :, 0]
        state = state + k[:, i, ..., None] * (beta[:, i, :, None] * error)[:, :, None]
        outputs.append((q[:, i, :, None] @ state)[:, :, 0])
    return torch.stack(outputs, 1), state


def results(rule, seed, dtype):
    """The outputs, the last state, and every gradient."""
    rng, wide = random.Random(seed), fast.accumulation_dtype(dtype)
    length, keys, values = rng.randint(60, 200), rng.choice([5, 16, 24]), rng.choice([7, 40])
    torch.manual_seed(seed)
    q, k = F.normalize(torch.randn(2, 2, length, 2, keys), dim=-1).half()
    v, state = torch.randn(2, length, 2, values).half(), torch.randn(2, 2, keys, values)
    g, beta = -0.03 * torch.rand(2, length, 2), torch.rand(2, length, 2)
    positions = (torch.rand(2, length) > 0.02).long().to(DEVICE)
    leaves = [x.to(DEVICE, dtype) for x in (q, k, v)] + [
        x.to(DEVICE, wide) for x in (g, beta, state)
    ]
    found = rule(*(x.requires_grad_() for x in leaves[:5]), positions, leaves[5].requires_grad_())
    cotangents = [torch.randn(x.shape).half().to(x) for x in found]
    return [x.detach() for x in (*found, *torch.autograd.grad(found, leaves, cotangents))]


@pytest.mark.parametrize("seed", range(4))
def test_chunks_give_what_single_tokens_do(seed):
    got, exact = (results(x, seed, torch.float64) for x in (delta.gated_delta, token_by_token))
    oracle.assert_same(dict(enumerate(got)), dict(enumerate(exact)))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_is_off_by_rounding_alone(seed):
    exact = results(token_by_token, seed, torch.float64)
    with mock.patch.object(fast, "on_gpu", lambda x: True), mock.patch.object(delta, "plain_carry"):
        got = results(delta.gated_delta, seed, torch.float16)
    assert max(map(oracle.relative_error, got, exact)) < 3 * torch.finfo(torch.float16).eps
