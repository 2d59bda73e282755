"""Ring attention's work and transfers. Its numbers are held to transformers' elsewhere."""

from unittest import mock

import torch
import torch.nn.functional as F

from fn_parallel.core.reverse import pulling
from fn_parallel.ops.attention import masked, ring
from fn_parallel.ops.attention.causal import Mask
from fn_parallel.ops.attention.sequence import split_attention
from tests import oracle
from tests.engine.test_traffic import Recorder

RANKS, LENGTH = 4, 48


def logged(spec, mesh):
    sequence, log, partial = spec._sequence(mesh), [], masked.partial
    whole = torch.randn(3, 1, LENGTH, 2, 4, generator=torch.manual_seed(0)).double()
    columns = sequence.columns(LENGTH)
    own = whole[:, :, columns].to(mesh.device).requires_grad_()

    def work(q, k, v, sight):
        log.append(("work", q.shape[1] * k.shape[1]))
        return partial(q, k, v, sight)

    groups = {key: Recorder(group, key[0], log) for key, group in mesh._groups.items()}
    with (
        mock.patch.object(mesh, "_groups", groups),
        mock.patch.object(masked, "partial", work),
        mock.patch.object(ring, "TILE", 4),
        pulling(),
    ):
        positions = torch.arange(LENGTH)[None]
        out = split_attention(tuple(own), Mask(positions), sequence, mesh.axes())
        out.square().sum().backward()
    expected = F.scaled_dot_product_attention(
        *whole.requires_grad_().transpose(2, 3), is_causal=True
    )
    expected.square().sum().backward()
    oracle.assert_same({"grad": own.grad.cpu()}, {"grad": whole.grad[:, :, columns]})
    return log


def test_ranks_share_the_causal_work_equally_and_transfers_run_under_it(ranks):
    logs = ranks({"mesh": {"a": RANKS}, "sequence": {"a": "ring"}}, logged)
    scores = {sum(entry[1] for entry in log if entry[0] == "work") for log in logs}
    assert len(scores) == 1  # forward and backward: half the square, and a little at the diagonal
    assert 1 <= scores.pop() / (2 * LENGTH**2 / 2 / RANKS) < 1.1
    for log in logs:
        waits = {entry[1]: i for i, entry in enumerate(log) if entry[0] == "wait"}
        hidden = [
            any(entry[0] == "work" for entry in log[start:end]) for start, end in waits.items()
        ]
        assert hidden == [True] * (3 * (RANKS - 1)) + [
            False
        ]  # but for the gradient's last hop home
