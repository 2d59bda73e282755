"""Pipeline schedules: pure functions from stages and micro-batches to lists of actions."""

from functools import lru_cache
from typing import Literal, NamedTuple


class Action(NamedTuple):
    """A forward pass, a backward pass, or the weights' half of a backward pass that is split."""

    kind: Literal["forward", "backward", "weights"]
    micro_batch: int
    chunk: int


def actions(schedule: str, stages: int, chunks: int, micro_batches: int) -> list[list[Action]]:
    """What each stage does, in order. Chunk c of the model is on stage c % stages."""
    lists = [_alternate(stage, stages, chunks, micro_batches) for stage in range(stages)]
    if schedule == "zero_bubble":
        return [_put_off_weights(own, by=stage) for stage, own in enumerate(lists)]
    return lists


def _alternate(stage: int, stages: int, chunks: int, micro_batches: int) -> list[Action]:
    """Some forward passes to fill the pipe, then one of each in turn."""
    mine = range(stage, chunks, stages)
    rounds = [range(first, first + stages) for first in range(0, micro_batches, stages)]
    forward = [Action("forward", i, c) for some in rounds for c in mine for i in some]
    backward = [Action("backward", i, c) for some in rounds for c in mine[::-1] for i in some]
    later = stages - stage - 1
    ahead = later if len(mine) == 1 else 2 * later + (len(mine) - 1) * stages
    order = forward[:ahead]
    for i, action in enumerate(backward):
        order += [*forward[ahead + i : ahead + i + 1], action]
    # The last round was filled up. Taking actions out of a schedule cannot make it stall.
    return [action for action in order if action.micro_batch < micro_batches]


def _put_off_weights(own: list[Action], by: int) -> list[Action]:
    """ZB-H1: a later stage owes more weights' halves, and does them while the pipe drains."""
    order, owed = [], []
    for action in own:
        order.append(action)
        if action.kind == "backward":
            owed.append(action._replace(kind="weights"))
            if len(owed) > by:
                order.append(owed.pop(0))
    return order + owed


def receiver(action: Action, chunks: int) -> Action | None:
    """The action in the next chunk along that waits for this one's result."""
    chunk = action.chunk + (1 if action.kind == "forward" else -1)
    return (
        action._replace(chunk=chunk) if action.kind != "weights" and 0 <= chunk < chunks else None
    )


@lru_cache(maxsize=4)
def program(
    schedule: str, stages: int, chunks: int, micro_batches: int, stage: int
) -> list[tuple[Literal["run", "send", "receive"], Action]]:
    """A stage's actions, with its transfers of their results between them.

    All stages follow one imagined clock. The earliest thing undone can therefore always be done,
    even if a transfer holds up both its ends until it is over, as NCCL's may.
    """
    lists = actions(schedule, stages, chunks, micro_batches)
    cost = {"forward": 1, "backward": 1 if schedule == "zero_bubble" else 2, "weights": 1}
    senders = {receiver(action, chunks): action for own in lists for action in own}
    ends: dict[Action, int] = {}
    clocks, left = [0] * stages, [own[::-1] for own in lists]
    while any(left):
        done = len(ends)
        for i, own in enumerate(left):
            while own and ((sender := senders.get(own[-1])) is None or sender in ends):
                action, ready = own.pop(), ends[sender] if sender else 0
                ends[action] = clocks[i] = max(clocks[i], ready) + cost[action.kind]
        assert len(ends) > done, "the schedule stalls"
    events: list[tuple[int, int, Action, Literal["run", "send", "receive"]]] = []
    for action, end in ends.items():
        mine, target = action.chunk % stages == stage, receiver(action, chunks)
        if mine:
            events.append((end - cost[action.kind], 1, action, "run"))
        if target and (mine or target.chunk % stages == stage):
            events.append((end, 0, action, "send" if mine else "receive"))
    return [(verb, action) for _, _, action, verb in sorted(events)]
