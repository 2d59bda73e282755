"""Objectives that compare the model with weights that stand still: DPO and distillation.

Those weights run first, over all the micro-batches and with no gradient. So they need no place in a
pipeline's schedule, and the step keeps only what they gave for this rank's rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

import fn_parallel as fp
from fn_parallel import Batch, InputError, Sharded, models
from fn_parallel.core import numbers, recording
from fn_parallel.core.batch import IGNORE
from fn_parallel.core.params import empty
from fn_parallel.core.trees import Tree, with_leaves
from fn_parallel.data.pairs import MOST_IN_A_ROW
from fn_parallel.data.rows import sequence_of
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.engine.micro_batches import MicroBatches
from fn_parallel.models.low_rank import ENDS, Lora
from fn_parallel.models.objective import Objective
from fn_parallel.models.transformer import Transformer
from fn_parallel.ops.distill import Readout, divergence


@dataclass(frozen=True)
class Dpo:
    """Rows come in groups of two. Their n-th documents are a chosen and a rejected answer.

    They are the other way round where a batch's array "swapped" says so.
    """

    beta: float = 0.1
    adapters_off: bool = False  # whether that gives the starting model, as when they are new
    group: ClassVar[int] = 2

    def start(self, params: Tree, *_: Any) -> Tree:
        """A copy of all that will change, in the type that it is computed in."""
        found = {}
        for path, leaf in fp.leaves(params).items():
            at = leaf.layout
            if (at.trainable or at.buffer) and not (self.adapters_off and path.endswith(ENDS)):
                found[path] = empty(replace(at, trainable=False, kept_as=at.dtype))
                found[path].local.copy_(leaf.local)
        return found

    def blank(self, params: Tree, *_: Any) -> Tree:
        return self.start(params)

    @staticmethod
    def count(batch: Batch) -> Tensor:
        """The pairs of a step, on all ranks."""
        return ((batch.arrays["positions"] == 0) & batch.arrays["real"])[0::2].sum()

    def objectives(
        self, model: models.Model, params: Tree, reference: Tree, parts: MicroBatches
    ) -> tuple[Callable[[Batch], Objective], Batch]:
        """The objective for each micro-batch, and the step's batch with what those read."""
        params = with_leaves(params, reference)
        if self.adapters_off and isinstance(model, Lora):
            params = with_leaves(model._base.params, params)
            model = model._base
        pairs = self.count(parts.batch)

        @torch.no_grad()
        def sums(rows: Batch) -> Tensor:
            own_BA = _by_answer(model.log_probs(params, rows), rows)
            own_G2A = own_BA.unflatten(0, (len(rows.own()) // 2, 2))
            return fp.all_gather(own_G2A, rows.axes, size=len(rows) // 2).flatten(0, 1)

        def loss(log_probs_BS: Tensor, rows: Batch) -> Any:
            gain_BA = _by_answer(log_probs_BS, rows) - rows["at_the_start"]
            margin_GA = gain_BA[0::2] - gain_BA[1::2]  # 0 in a slot with no pair
            if "swapped" in rows.arrays:
                margin_GA = torch.where(rows["swapped"][0::2], -margin_GA, margin_GA)
            filled_GA = _by_answer(rows["real"], rows)[0::2] > 0
            aux = {
                "accuracy": (margin_GA > 0).double().sum() / pairs,
                "margin": margin_GA.sum() / pairs,
            }
            return -(F.logsigmoid(self.beta * margin_GA) * filled_GA).sum(), filled_GA.sum(), aux

        # As an array of the batch, since a module may run other rows than its rank's own.
        arrays = {**parts.batch.arrays, "at_the_start": torch.cat([*map(sums, parts.all())])}
        return lambda _: Objective(loss, count=lambda _: pairs), replace(parts.batch, arrays=arrays)


def _by_answer(x_BS: Tensor, rows: Batch) -> Tensor:
    """[B, A]: the sum over each of a row's documents. A scatter would add in no fixed order."""
    answer_BS = (rows["positions"] == 0).cumsum(1)
    slots_A1 = torch.arange(1, MOST_IN_A_ROW + 1, device=x_BS.device)[:, None]
    return (x_BS[:, None] * (answer_BS[:, None] == slots_A1)).sum(2)


@dataclass(frozen=True)
class Distill:
    teacher: models.Model
    temperature: float = 1.0
    weight: float = 1.0
    group: ClassVar[int] = 1

    def check(self, student: models.Model, tokenizer: Tokenizer, new_tokens: list[str]) -> None:
        if not (student._is_built_in() and self.teacher._is_built_in()):
            raise InputError("distillation needs a student and a teacher of built-in families.")
        if self.teacher.vocab != student.vocab:
            raise InputError(
                f"the teacher has {self.teacher.vocab:,} rows of tokens, and the student "
                f"{student.vocab:,}. They need the same vocabulary."
            )
        theirs = Tokenizer(self.teacher._folder)
        if difference := tokenizer.first_difference(theirs):
            raise InputError(f"the teacher has another tokenizer than the student: {difference}.")
        for token in new_tokens if "tokenizer.json" in self.teacher._files else ():
            if theirs.backend.token_to_id(token) != tokenizer.backend.token_to_id(token):
                raise InputError(
                    f'the teacher has not learnt "{token}" of new_tokens, and would teach the '
                    "student never to give it. Fine-tune the teacher with the same new_tokens."
                )

    def start(self, params: Tree, spec: fp.Spec, precision: str | None) -> Tree:
        if not self.teacher._read:  # only now, since a resume needs none
            raise InputError("objective: the teacher has no weights.")
        return self._frozen().load(*self._place(params, spec), precision)

    def blank(self, params: Tree, spec: fp.Spec, precision: str | None, dtypes: Any) -> Tree:
        return self._frozen()._blank(*self._place(params, spec), precision, dtypes)

    def objectives(
        self, model: models.Model, params: Tree, reference: Tree, parts: MicroBatches
    ) -> tuple[Callable[[Batch], Objective], Batch]:
        given = _ahead(partial(self.teacher.hidden, reference), parts)
        base, tree = self.teacher, reference
        if isinstance(base, Lora):
            tree = base._tree(reference)
            base = base._base
        assert isinstance(base, Transformer)
        decoder = base._decoder

        def of_tokens(
            rows: Batch, x_TD: Tensor, head: Sharded, targets_T: Tensor, axes: fp.Axes, cap: Any
        ) -> Tensor:
            sequence, theirs_BSD = sequence_of(rows), given(rows)
            columns_S = sequence.local_positions(torch.arange(theirs_BSD.shape[1])[None], 0)[0]
            theirs_TD = theirs_BSD[:, recording.to_device(columns_S, x_TD.device)].flatten(0, 1)
            teacher = Readout(theirs_TD, decoder.head(tree), decoder.logit_cap)
            if teacher.head_VD.axes("vocab") != head.axes("vocab"):
                raise InputError("the student's head must be split as the spec's `split` says.")
            return divergence(
                Readout(x_TD, head, cap), teacher, targets_T, axes, self.temperature, self.weight
            )

        def loss(values_BS: Tensor, rows: Batch) -> Any:
            return values_BS.sum(), (rows["targets"] != IGNORE).sum(), None

        def objective(rows: Batch) -> Objective:
            return Objective(loss, partial(of_tokens, rows), lambda step: step.targets)

        return objective, parts.batch

    def _frozen(self) -> models.Model:
        frozen = {
            path: replace(x, frozen=True) for path, x in fp.leaves(self.teacher.params).items()
        }
        return replace(self.teacher, params=with_leaves(self.teacher.params, frozen), _carried=None)

    def _place(self, params: Tree, spec: fp.Spec) -> tuple[fp.Spec, fp.Mesh]:
        """The spec's rules for single leaves, and its count of layers, are the student's."""
        pipeline = spec.pipeline and msgspec.structs.replace(spec.pipeline, layers=None)
        mesh = next(iter(fp.leaves(params).values())).layout.mesh
        return msgspec.structs.replace(spec, leaves={}, pipeline=pipeline), mesh


def _ahead(run: Callable[[Batch], Tensor], parts: MicroBatches) -> Callable[[Batch], Tensor]:
    """`run` on each micro-batch now, and a function that gives the result for one of them."""
    most, first = len(parts.at(0).own()), parts.batch.first_row
    with torch.no_grad():
        found = [run(rows) for rows in parts.all()]
    stack = torch.stack([F.pad(x, (0, 0) * (x.ndim - 1) + (0, most - len(x))) for x in found])

    def given(rows: Batch) -> Tensor:
        # Under `jit`, one recording serves all the micro-batches, so its number is on the device.
        number = numbers.plain(rows.first_row - first) // (parts.size or len(parts.batch))
        own = (
            stack.index_select(0, number.view(1))[0]
            if isinstance(number, Tensor)
            else stack[number]
        )
        return own[: len(rows.own())]

    return given
