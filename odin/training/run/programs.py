"""The compiled graphs of a `Trainer`: built when they are needed, and again after a change."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from odin import config
from odin.graph.primitives.elementwise import SEE_ROW, OutOfRangeError
from odin.training.data.batches import Piece, Signature, Source, UserBatches, pieces_of
from odin.training.graphs.compiled import Evaluation, Training
from odin.training.graphs.metrics import compute
from odin.training.graphs.objective import Objective
from odin.training.graphs.one_hot import Review
from odin.training.graphs.pooling import pooled_means
from odin.training.graphs.prediction import Predictor, join
from odin.training.graphs.shared import SharedTraining
from odin.training.optimizers.base import Optimizer
from odin.training.parallel import Group
from odin.training.run.options import Script
from odin.utils.watch import Watch

Step: TypeAlias = Training | SharedTraining


class Programs:
    """Programs for each signature. An axis that is seen with two sizes becomes a free axis."""

    def __init__(self, objective: Objective, optimizer: Optimizer, group: Group) -> None:
        self.objective, self.optimizer, self.group = objective, optimizer, group
        self.script = Script(objective.model, optimizer)
        self._watch = Watch(*objective.traced(), optimizer)
        self.drop()

    def drop(self) -> None:
        """Forget all programs."""
        self._programs: dict[Hashable, Any] = {}
        self._widest: dict[Hashable, Signature] = {}

    def refresh(self) -> None:
        """Drop the programs if anything that they were made from has changed."""
        if self._watch.changed():
            self.drop()

    def step(self, signature: Signature, settings: Hashable, start: int, accumulate: int) -> Step:
        """The update from `accumulate` batches, which begin at the time step `start`."""
        step: Step = self._get(self._step, signature, settings, start > 0, accumulate > 1)
        return step

    def evaluation(self, signature: Signature, settings: Hashable) -> Evaluation:
        """The figures of a batch outside training."""
        evaluation: Evaluation = self._get(self._evaluation, signature, settings)
        return evaluation

    def predict(self, source: Source) -> Any:
        """The model's output for every row."""
        settings = config.current()
        self.refresh()
        return join(
            (piece, self._get(self._predictor, piece.data.signature, settings))
            for piece in pieces_of(source)
        )

    def evaluate(self, source: Source, group: Group) -> dict[str, float]:
        """Each figure of all rows, which the processes of `group` share."""
        settings = config.current()
        review = Review(self.objective.several_labels)
        self.refresh()
        evaluations: dict[Evaluation, None] = {}
        own = []
        for batch in pieces_of(source):
            evaluation = self.evaluation(batch.data.signature, settings)
            evaluations[evaluation] = None
            review.add(evaluation.scores.one_hot, batch)
            for piece in batch.by_length() if evaluation.scores.by_length else [batch]:
                if len((share := piece.share(group.rank, group.size)).indices()):
                    try:
                        own.append(evaluation(share))
                    except OutOfRangeError as error:
                        self.name_row(source, error, [batch])
                        raise
        review.finish()
        shares, kept = zip(*itertools.chain(*group.each("validation", own)), strict=True)
        means = pooled_means([evaluation.poolings for evaluation in evaluations], shares)
        if not means.weight:
            raise ValueError("there is nothing to evaluate: every target is masked")
        return means.result() | {
            name: compute(name, metric, [batch[name] for batch in kept])
            for name, metric in self.objective.epoch_metrics.items()
        }

    def name_row(self, source: Source, error: Exception, pieces: Sequence[Piece]) -> None:
        """If a check on values failed, add to its message the first row that fails it alone."""
        reason = str(error).partition(SEE_ROW)[0]  # a row of the batch means nothing to the user
        place = f"a batch of {source.name}" if isinstance(source, UserBatches) else source.name
        for piece in pieces if isinstance(error, OutOfRangeError) else ():
            evaluation = self.evaluation(piece.data.signature, config.current())
            for row in np.sort(piece.indices())[:, None]:
                try:
                    evaluation(piece._replace(rows=row, unpadded=evaluation.scores.by_length))
                except OutOfRangeError as again:
                    if str(again).partition(SEE_ROW)[0] == reason:
                        error.args = (f"{reason.rstrip('.')}.{SEE_ROW}{row[0]} of {place}.",)
                        return

    def _step(self, signature: Signature, continued: bool, accumulating: bool) -> Step:
        descent = self.objective.descent(signature, self.optimizer, continued)
        self.optimizer._separate(descent.parameters)
        if self.group.size == 1 and not accumulating and not descent.scores.by_length:
            return Training(descent, self.optimizer)
        return SharedTraining(descent, self.optimizer, self.group)

    def _evaluation(self, signature: Signature) -> Evaluation:
        return Evaluation(*self.objective.evaluation(signature))

    def _predictor(self, signature: Signature) -> Predictor:
        return Predictor(self.objective.model, signature)

    def _get(
        self, build: Callable[..., Any], signature: Signature, settings: Hashable, *options: bool
    ) -> Any:
        """The result of `build(signature, *options)` under these `settings`, or one as good."""
        job = build.__name__, settings, options
        if (known := self._programs.get((job, signature))) is not None:
            return known
        ranks = tuple(field._replace(shape=(len(field.shape),)) for field in signature.fields)
        kind = job, signature._replace(fields=ranks)
        wide = _widened(signature, self._widest.get(kind, signature))
        if (job, wide) not in self._programs:
            # What the model's own code changes is no change of the user's.
            with self._watch.tracing(), self.script.calling():
                try:
                    program = build(wide, *options)
                except (TypeError, ValueError):
                    if wide == signature:
                        raise
                    wide, program = signature, build(signature, *options)
            self._programs[job, wide], self._widest[kind] = program, wide
        self._programs[job, signature] = self._programs[job, wide]
        return self._programs[job, signature]


def _widened(a: Signature, b: Signature) -> Signature:
    fields = (
        x._replace(
            shape=tuple(m if m == n else None for m, n in zip(x.shape, y.shape, strict=True))
        )
        for x, y in zip(a.fields, b.fields, strict=True)
    )
    return a._replace(fields=tuple(fields))
