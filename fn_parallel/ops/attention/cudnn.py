"""cuDNN's attention, for whole rows and for rows of packed documents. Tensors are contiguous."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast, recording

aten = torch.ops.aten
# For a micro-batch's documents. An empty slot takes time too, and with more, ours is the faster.
FEWEST_SLOTS, USUAL_SLOTS, MOST_SLOTS = 32, 128, 4096
SHORT_DOCUMENT = 128  # tokens; a small micro-batch starts with enough slots for such documents


class Documents(NamedTuple):
    """Where each document lies among a micro-batch's tokens. The slots left over are empty."""

    starts: Tensor  # and then the end of the last
    lengths: Tensor
    scaled: dict[int, Tensor]  # `starts` in elements, by the elements in a token


def serves(q_BSHK: Tensor, v_BSGK: Tensor) -> bool:
    """It is the faster from Hopper on. Its backward pass has atomics."""
    size, values = q_BSHK.shape[3], v_BSGK.shape[3]
    widest = 256 if fast.hopper(q_BSHK.device) else 128
    suits = (size == values and size % 8 == 0 and size <= widest) or (size, values) == (192, 128)
    suits = suits and q_BSHK.shape[1] >= 128 and q_BSHK.numel() < 2**31
    wanted = torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cudnn.enabled
    card = not (q_BSHK.is_cpu or fast.before_hopper(q_BSHK.device))
    return suits and wanted and card and not torch.are_deterministic_algorithms_enabled()


def forward(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, window: int | None) -> Any:
    """The output, and the scores' logsumexp as [B, H, S]; or None, if the rows do not suit it."""
    if (documents := _documents(positions, window, q.device)) is False:
        return None
    if documents is None:
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out, lse, *_ = _torch.cudnn_attention(*heads_first, None, True, 0.0, True)
        return out.transpose(1, 2).contiguous(), lse.view(out.shape[:3])
    out = q.new_empty(*q.shape[:3], v.shape[3])
    lse_BSH1 = q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
    _packed([q, k, v, out, lse_BSH1], documents, window)
    return out, lse_BSH1[..., 0].mT.contiguous()


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    positions: Tensor,
    window: int | None,
) -> list[Tensor] | None:
    if (documents := _documents(positions, window, q.device)) is False:
        return None
    if documents is None:
        seed = q.new_empty((), dtype=torch.int64)  # read only with dropout
        grads = _torch.cudnn_attention_backward(
            *(x.transpose(1, 2) for x in (dout, q, k, v, out)),
            *(lse[..., None], seed, seed),
            *(None, None, None, q.shape[1], q.shape[1], 0.0, True),
        )
        return [x.transpose(1, 2).contiguous() for x in grads]
    grads = [torch.empty_like(x) for x in (q, k, v)]
    _packed([q, k, v, out, lse.mT.contiguous()[..., None], dout, *grads], documents, window)
    return grads


def _documents(positions_BS: Tensor, window: int | None, device: torch.device) -> Any:
    """`Documents`; None if each row is one, all of which is seen; False if there are too many."""
    if device.type == "meta":
        return None
    return recording.derived(
        ("documents", bool(window)), positions_BS, lambda: _find(positions_BS, window, device)
    )


def _find(positions_BS: Tensor, window: int | None, device: torch.device) -> Any:
    first_BS, run = positions_BS == 0, recording.current()
    first_BS[:, 0].fill_(True)
    numbers_T = first_BS.flatten().cumsum(0)  # of each token's document, from 1
    slots = run.room.documents if run else 0
    if not recording.capturing():
        count = int(numbers_T[-1])
        if count > (slots or len(first_BS)) or (window and not slots):
            usual = min(USUAL_SLOTS, len(numbers_T) // SHORT_DOCUMENT)
            slots = max(FEWEST_SLOTS, usual, 1 << (count + count // 2).bit_length())
        if run:
            run.room.documents = slots
    if slots > MOST_SLOTS:
        return False
    recording.need("documents", numbers_T[-1] > (slots or len(first_BS)))
    if not slots:
        return None
    wanted = torch.arange(1, slots + 2, device=numbers_T.device)
    starts = recording.to_device(torch.searchsorted(numbers_T, wanted, out_int32=True), device)
    return Documents(starts, starts.diff(), {})


def _packed(tensors: list[Tensor], documents: Documents, window: int | None) -> None:
    """`tensors` are q, k, v, out and lse; for the backward pass, then dout, dq, dk and dv."""
    q, offsets = tensors[0], []
    for width in (x[0, 0].numel() for x in tensors):
        if width not in documents.scaled:
            documents.scaled[width] = documents.starts * width
        offsets.append(documents.scaled[width])
    kinds = tuple((tuple(x.shape), x.dtype) for x in tensors)
    run = _graph(kinds, len(documents.lengths), window, q.device)
    run([documents.lengths, documents.lengths, *tensors, *offsets])


@cache  # for good, since a recording goes on using a graph's kernels
def _graph(kinds: Any, slots: int, window: int | None, device: torch.device) -> Callable[..., None]:
    import cudnn

    types = cudnn.data_type
    named = {torch.bfloat16: types.BFLOAT16, torch.float16: types.HALF, torch.float32: types.FLOAT}
    ((rows, length, _, size), dtype), handle = kinds[0], _handle(device)
    graph = cudnn.pygraph(
        io_data_type=named[dtype],
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=handle,
    )

    def integers(count: int) -> Any:
        return graph.tensor(dim=[count, 1, 1, 1], stride=[1, 1, 1, 1], data_type=types.INT32)

    lengths, offsets = [integers(slots), integers(slots)], [integers(slots + 1) for _ in kinds]
    nodes: list[Any] = []

    def describe(node: Any = None) -> Any:
        """The next of the tensors, as if each document were a row."""
        (_, _, heads, width), dtype = kinds[len(nodes)]
        dim = [slots, heads, length, width]
        stride = [length * heads * width, width, heads * width, 1]
        node = graph.tensor(dim=dim, stride=stride) if node is None else node.set_output(True)
        node.set_dim(dim).set_stride(stride).set_data_type(named[dtype])
        node.set_ragged_offset(offsets[len(nodes)])
        nodes.append(node)
        return node

    options = {"attn_scale": size**-0.5, "use_causal_mask": True, "use_padding_mask": True}
    options |= {"seq_len_q": lengths[0], "seq_len_kv": lengths[1]}
    options |= {"sliding_window_length": window} if window else {}
    options |= {name: describe() for name in ("q", "k", "v")}
    if len(kinds) == 5:
        results = graph.sdpa(generate_stats=True, **options)
    else:
        options |= {name: describe() for name in ("o", "stats", "dO")}
        options |= dict.fromkeys(["max_total_seq_len_q", "max_total_seq_len_kv"], rows * length)
        results = graph.sdpa_backward(**options)
    for node in results:
        describe(node)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])

    def run(values: list[Tensor]) -> None:
        cudnn.set_stream(handle, torch.cuda.current_stream(device).cuda_stream)
        workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device=device)
        feed = dict(zip([*lengths, *nodes, *offsets], values, strict=True))
        graph.execute(feed, workspace, handle=handle)

    return run


@cache
def _handle(device: torch.device) -> Any:
    import cudnn

    with torch.cuda.device(device):
        return cudnn.create_handle()
