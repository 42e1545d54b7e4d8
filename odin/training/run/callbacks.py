"""Code that runs during `fit`: the base class, and the CSV log."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from odin.nnet import Layer
from odin.training.optimizers.base import Optimizer
from odin.training.run.history import History
from odin.utils.files import atomic_write


@dataclass
class Run:
    """What a callback sees of `fit`. `epoch` and `step` count those finished, over all resumes.

    `modes` says for the figure of each `EpochMetric` whether its "max" or its "min" is best.
    """

    model: Layer
    optimizer: Optimizer
    history: History
    rank: int
    epoch: int = 0
    step: int = 0
    stopping: bool = False
    callbacks: Sequence["Callback"] = ()
    modes: Mapping[str, str] | None = None

    def stop(self) -> None:
        """End `fit` before the next step."""
        self.stopping = True


class Callback:
    """Subclass it and override any method. Under MPI it runs on every rank: see `run.rank`."""

    def on_fit_begin(self, run: Run) -> None:
        """Called first. After a resume, `set_state` follows."""

    def on_epoch_begin(self, run: Run) -> None:
        """Called before an epoch's first step; not again if the epoch is resumed in the middle."""

    def on_step_end(self, run: Run, logs: Mapping[str, float]) -> None:
        """Called after each update, with the loss and metrics of its batch."""

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        """Called after each epoch and its validation, with what has just joined the history.

        A number that is set in `logs` joins the history too, and later callbacks see it.
        """

    def on_fit_end(self, run: Run) -> None:
        """Called last, after the final checkpoint, unless an error or a signal ended `fit`."""

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint should keep: by name, arrays and anything that JSON can hold."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave."""


class CSVLogger(Callback):
    """Keep the history in a CSV file, one row per epoch. An existing file is replaced."""

    _written = ""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.expanduser(path)

    def on_fit_begin(self, run: Run) -> None:
        if run.rank == 0:
            os.makedirs(os.path.dirname(self.path) or ".", exist_ok=True)
        self._written = ""
        self._write(run)

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        self._write(run)

    def on_epoch_begin(self, run: Run) -> None:
        self._write(run)  # A later callback may have added a figure to the epoch before.

    def on_fit_end(self, run: Run) -> None:
        self._write(run)

    def _write(self, run: Run) -> None:
        # Written whole, so that an epoch which is repeated after a crash is never there twice.
        text = io.StringIO()
        rows = zip(range(1, run.epoch + 1), *run.history.values(), strict=True)
        csv.writer(text, lineterminator="\n").writerows([["epoch", *run.history], *rows])
        if run.rank == 0 and text.getvalue() != self._written:
            with atomic_write(self.path) as file:
                file.write(text.getvalue().encode())
            self._written = text.getvalue()
