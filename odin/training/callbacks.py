"""Code that runs during `fit`: the base class, early stopping and the CSV log."""

import csv
import io
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from odin.nnet import Layer
from odin.training.checks import count, number
from odin.training.history import History
from odin.training.optimizer import Optimizer
from odin.utils.files import atomic_write


@dataclass
class Run:
    """What a callback sees of `fit`. `epoch` and `step` count those finished, over all resumes."""

    model: Layer
    optimizer: Optimizer
    history: History
    rank: int
    epoch: int = 0
    step: int = 0
    stopping: bool = False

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

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        """Called after each epoch and its validation, with what has just joined the history."""

    def on_fit_end(self, run: Run) -> None:
        """Called last, after the final checkpoint, unless an error or a signal ended `fit`."""

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint should keep: by name, arrays and anything that JSON can hold."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave."""


class EarlyStopping(Callback):
    """Stop when `monitor` has not improved, by more than `min_delta`, for `patience` epochs.

    With `restore_best`, the model ends with the weights of the best epoch. `mode` is "min" or
    "max"; by default "max" for a name that has "accuracy" in it.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        patience: int = 5,
        min_delta: float = 0,
        mode: str | None = None,
        restore_best: bool = True,
    ) -> None:
        if mode not in (None, "min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}")
        self.monitor, self.restore_best = monitor, restore_best
        self.patience, self.min_delta = count("patience", patience), number("min_delta", min_delta)
        self.mode = mode or ("max" if "accuracy" in monitor else "min")
        self._forget()

    def _forget(self) -> None:
        self.best = math.inf if self.mode == "min" else -math.inf
        self.best_epoch = 0
        self._weights: dict[str, np.ndarray] = {}

    def on_fit_begin(self, run: Run) -> None:
        if self.monitor not in run.history:
            raise ValueError(
                f"EarlyStopping monitors {self.monitor!r}, but fit reports only "
                f"{', '.join(map(repr, run.history))}. Choose one of those, or pass `validation`."
            )
        self._forget()
        self.best_epoch = run.epoch

    def on_epoch_begin(self, run: Run) -> None:
        # Here, and not at the end of the epoch before, so that a resumed run stays stopped.
        if run.epoch - self.best_epoch >= self.patience:
            run.stop()

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        value = logs[self.monitor]
        if (self.best - value if self.mode == "min" else value - self.best) > self.min_delta:
            self.best, self.best_epoch = value, run.epoch
            if self.restore_best:
                self._weights = {k: v.get_value() for k, v in run.model.named_variables().items()}

    def on_fit_end(self, run: Run) -> None:
        if self.restore_best and self._weights:
            run.model.set_named_weights(self._weights)

    def get_state(self) -> dict[str, Any]:
        state = {"monitor": [self.monitor, self.mode], "best": self.best, "epoch": self.best_epoch}
        return state | {f"weights/{path}": value for path, value in self._weights.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        if state["monitor"] == [self.monitor, self.mode]:
            self.best, self.best_epoch = state["best"], state["epoch"]
            kept = (key for key in state if key.startswith("weights/"))
            self._weights = {key.removeprefix("weights/"): state[key] for key in kept}


class CSVLogger(Callback):
    """Keep the history in a CSV file, one row per epoch. An existing file is replaced."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.expanduser(path)

    def on_fit_begin(self, run: Run) -> None:
        if run.rank == 0:
            os.makedirs(os.path.dirname(self.path) or ".", exist_ok=True)
        self.on_epoch_end(run, {})

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        # Written whole, so that an epoch which is repeated after a crash is never there twice.
        if run.rank == 0:
            text = io.StringIO()
            rows = zip(range(1, run.epoch + 1), *run.history.values(), strict=True)
            csv.writer(text, lineterminator="\n").writerows([["epoch", *run.history], *rows])
            with atomic_write(self.path) as file:
                file.write(text.getvalue().encode())
