"""`Trainer`: fit, evaluate and predict."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

from odin import nnet as N
from odin.config.state import sources_held
from odin.training import argument_checks
from odin.training.data.batches import Dataset, Source, Table, UserBatches, is_stream
from odin.training.graphs.objective import Metrics, Objective, Score, Transform
from odin.training.optimizers.base import Optimizer, Parameters
from odin.training.parallel import Group, current_group
from odin.training.run.callbacks import Callback, Run
from odin.training.run.checksums import compare_with_other_ranks
from odin.training.run.fitting import Fitting
from odin.training.run.history import History
from odin.training.run.programs import Programs
from odin.training.run.progress import wanted


class Trainer:
    """Trains `model` to lower `loss(output, target, mask)`. MPI ranks share each batch.

    Args:
        metrics: functions like the loss, or `EpochMetric`s: a list, or a dict that names them.
        parameters: the variables and layers to train; by default every `PARAMETER` under the loss.
        transform: maps the training `ComputationGraph`, whose one output is the loss, to another.

    `x` is an array, in memory or on disk, a DataFrame, a list of sequences of unequal length, or a
    tuple or dict of those, and `y` likewise. Without `y`, `x` gives `(x, y)` or `(x, y, mask)`.
    A loss or metric with a parameter `target_mask` takes targets of their own length.

    It builds its graphs again when a sublayer, an option of a layer or of the optimizer, or a value
    that one of these functions closes over has changed. The optimizer keeps its state.
    """

    _compile_step = _compile_evaluation = None  # A released pickle asks for these.

    def __init__(
        self,
        model: N.Layer,
        loss: Score,
        optimizer: Optimizer,
        metrics: Metrics = (),
        parameters: Parameters = None,
        transform: Transform | None = None,
    ) -> None:
        if not isinstance(model, N.Layer):
            raise TypeError(f"model must be an N.Layer, such as N.Sequence([...]); got {model!r}")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an optimizer, such as T.Adam(); got {optimizer!r}")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of a graph, got {transform!r}")
        self._objective = Objective(model, loss, metrics, parameters, transform)
        self._optimizer, self._group = optimizer, current_group()
        self._labels: dict[str, Sequence[Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_programs"}

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs(self._objective, self._optimizer, self._group)

    @functools.cached_property
    def _records(self) -> dict[str, dict[str, Any]]:
        """By path, what callbacks have noted of their files, for a further `fit` to go on with."""
        return {}

    @property
    def model(self) -> N.Layer:
        """The model."""
        return self._objective.model

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer."""
        return self._optimizer

    @property
    def rank(self) -> int:
        """This process's rank under MPI, and else 0. Print and save where it is 0."""
        return self._group.rank

    def fit(
        self,
        x: Any,
        y: Any = None,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        validation: Any = None,
        callbacks: Iterable[Callback] = (),
        checkpoint: str | os.PathLike[str] | None = None,
        *,
        checkpoint_seconds: float = 60,
        truncate: int | None = None,
        progress: bool | None = None,
        weights: Any = None,
        accumulate: int = 1,
    ) -> History:
        """Train, and return the figures of each epoch.

        Args:
            validation: `(x, y)`, `(x, y, weights)` or batches, evaluated after each epoch.
            checkpoint: a folder, saved to after each epoch, every `checkpoint_seconds`, and on
                Ctrl-C or SIGTERM. If it holds a checkpoint the run goes on from there, and
                `epochs` is the total.
            truncate: update after every so many time steps, carrying the model's states on.
            progress: whether to show a bar; by default, on a terminal.
            weights: one for each row or for each target. They multiply the mask of the loss and
                the metrics, and hide nothing from the model.
            accumulate: make one update from so many batches, as if they were one.

        Raises:
            ValueError: if the checkpoint is another run's, or MPI ranks have different data.
            FloatingPointError: before an update whose loss or gradient is not finite.
            RuntimeError: if another run is using the `checkpoint` folder.
        """
        epochs = argument_checks.count("epochs", epochs, 0)
        truncate = None if truncate is None else argument_checks.count("truncate", truncate)
        callbacks = _as_callbacks(callbacks)
        accumulate = argument_checks.count("accumulate", accumulate)
        if checkpoint is not None:
            argument_checks.number("checkpoint_seconds", checkpoint_seconds)
        if truncate and self._objective.own_lengths:
            raise ValueError(
                "truncate needs a target for each step, but the loss or a metric takes targets of "
                "their own length, as its parameter target_mask shows. Train on whole sequences."
            )
        source = self._source("x", x, y, batch_size, truncate, remember=True, weights=weights)
        held_out = None if validation is None else self._held_out(validation, batch_size)
        for data in filter(None, [source, held_out]):
            if epochs > 1 and isinstance(data, UserBatches):
                data.require_repeatable()
            if self._group.size > 1:
                compare_with_other_ranks(data, self._group)
        run = self._new_run(callbacks, validates=held_out is not None)
        with sources_held():
            Fitting(
                programs=self._programs,
                run=run,
                source=source,
                held_out=held_out,
                epochs=epochs,
                shuffle=bool(shuffle),
                accumulate=accumulate,
                folder=None if checkpoint is None else os.fspath(checkpoint),
                save_seconds=checkpoint_seconds,
                progress=self.rank == 0 and wanted(progress),
            ).fit()
        return run.history

    def evaluate(
        self, x: Any, y: Any = None, *, batch_size: int = 32, weights: Any = None
    ) -> dict[str, float]:
        """The loss and each metric by name, outside training, as means over unmasked targets."""
        source = self._source("x", x, y, batch_size, weights=weights)
        return self._programs.evaluate(source, Group())

    def predict(self, x: Any, *, batch_size: int = 32) -> Any:
        """The model's output for each row of `x`, in order, outside training.

        It is an array or, for sequences of unequal length, a list of arrays without padding.
        `x` may also be an iterator of batches of inputs, or a PyTorch `DataLoader`.
        """
        return self._programs.predict(self._source("x", x, None, batch_size, targets=False))

    def _new_run(self, callbacks: Sequence[Callback], validates: bool) -> Run:
        names, metrics = list(self._objective.scores), self._objective.epoch_metrics
        if validates:
            names += [f"val_{name}" for name in [*names, *metrics]]
        history = History({name: [] for name in names})
        modes = {f"val_{name}": metric.mode for name, metric in metrics.items() if metric.mode}
        run = Run(self.model, self.optimizer, history, self.rank, callbacks=callbacks, modes=modes)
        run._records = self._records
        return run

    def _source(
        self,
        name: str,
        x: Any,
        y: Any,
        batch_size: int,
        truncate: int | None = None,
        targets: bool = True,
        remember: bool = False,
        weights: Any = None,
    ) -> Source:
        batch_size = argument_checks.count("batch_size", batch_size)
        own_lengths = self._objective.own_lengths
        if y is None and weights is not None:
            raise TypeError(
                "weights needs y. Give a batch of a stream its weights as (x, y, mask)."
            )
        if y is None and (targets or is_stream(x)):
            return UserBatches(name, x, truncate, targets, own_lengths)
        if is_stream(x):
            raise TypeError(
                f"with y, x must hold rows, but it is a {type(x).__name__}. Make it a list or an "
                "array, or leave y out and let x give (x, y) batches."
            )
        data = Dataset(x, y, truncate=truncate, weights=weights, own_lengths=own_lengths)
        labels = {c.name: c.labels for c in data.columns if c.labels is not None}
        self._labels = labels if remember else self._labels
        for key, given in labels.items():
            if (known := self._labels.get(key, given)) != given and set(known) & set(given):
                raise ValueError(
                    f"{key} has the columns {given}, but the model was fitted on {known}. "
                    "Select those, in that order."
                )
        return Table(data, batch_size, name)

    def _held_out(self, validation: Any, batch_size: int) -> Source:
        if isinstance(validation, tuple) and len(validation) in (2, 3):
            x, y, weights = (*validation, None)[:3]
            try:
                return self._source("validation", x, y, batch_size, weights=weights)
            except (TypeError, ValueError) as error:
                raise type(error)(f"validation: {error}") from None
        if isinstance(validation, list) or is_stream(validation):
            return self._source("validation", validation, None, batch_size)
        raise TypeError(
            "validation must be a tuple (x, y) or (x, y, weights), or an iterable of batches; "
            f"got {validation!r:.60}"
        )


def _as_callbacks(callbacks: Any) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"a callback must be an instance of a subclass of T.Callback, got {callback!r}"
            )
    return listed
