"""Code that runs during `fit`: the base class, early stopping and the CSV log."""

import csv
import io
import itertools
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from odin.nnet import Layer
from odin.training.checks import count, number
from odin.training.optimizers.base import Optimizer
from odin.training.run.history import History
from odin.utils.files import atomic_write

# Words in the name of a figure that say which way is better.
_HIGHER = re.compile(
    r".*accuracy.*|.*acc|auc(pr|roc)?|au(roc|prc?)|(roc|pr)auc|precision|recall|sensitivity"
    r"|specificity|f\d+|fbeta|fscore|r2|m?iou|dice|jaccard|m?ap|mrr|ndcg|mcc"
    r"|matthews|kappa|pearsonr?|spearmanr?|corr(elation)?|bleu|rouge|psnr|ssim|reward|likelihood"
)
_LOWER = re.compile(
    r".*(loss|error|entropy)|err|r?msl?e|mae|s?mape|mase|nll|ppl|perplexity|bpc|[wce]er|kld?"
    r"|divergence|distance|cost|hinge|huber|brier|ctc|b?ce"
)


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
    callbacks: Sequence["Callback"] = ()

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


class EarlyStopping(Callback):
    """Stop when `monitor` has not improved, by more than `min_delta`, for `patience` epochs.

    With `restore_best`, the model ends with the weights of the best epoch. `mode` is "min" or
    "max"; by default the name decides, as "val_f1" or "val_mse" does. An unknown name warns.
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
        self.mode = mode or _mode_of(monitor)
        self._forget()

    def _forget(self) -> None:
        self.best = math.inf if self.mode == "min" else -math.inf
        self.best_epoch = 0
        self._weights: dict[str, np.ndarray] = {}

    def _require(self, reported: Mapping[str, Any]) -> None:
        if self.monitor not in reported:
            raise ValueError(
                f"EarlyStopping monitors {self.monitor!r}, but fit reports only "
                f"{', '.join(map(repr, reported))}. Choose one of those, pass `validation`, or "
                "list it after a callback that sets that figure in `logs` at every epoch."
            )

    def on_fit_begin(self, run: Run) -> None:
        earlier = itertools.takewhile(lambda callback: callback is not self, run.callbacks)
        if all(type(callback) in (EarlyStopping, CSVLogger) for callback in earlier):
            self._require(run.history)  # Nothing can add the figure, so do not wait for an epoch.
        self._forget()
        self.best_epoch = run.epoch

    def on_epoch_begin(self, run: Run) -> None:
        # Here, and not at the end of the epoch before, so that a resumed run stays stopped.
        if run.epoch - self.best_epoch >= self.patience:
            run.stop()

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        self._require(logs)
        value = logs[self.monitor]
        if (self.best - value if self.mode == "min" else value - self.best) > self.min_delta:
            self.best, self.best_epoch = float(value), run.epoch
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


def _mode_of(monitor: str) -> str:
    """The last known word decides, as in "dice_loss", unless the name says that it is negated."""
    words = re.findall(r"f\d+|r2|[a-z]+", monitor.lower())
    known = [word for word in words if _LOWER.fullmatch(word) or _HIGHER.fullmatch(word)]
    if known and not {"neg", "negative"}.intersection(words):
        return "min" if _LOWER.fullmatch(known[-1]) else "max"
    warnings.warn(
        f"EarlyStopping cannot tell whether a higher or a lower {monitor!r} is better, and keeps "
        "the lowest. Give mode='max' or mode='min'.",
        stacklevel=3,
    )
    return "min"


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
