"""Code that runs during `fit`: the base class, and the CSV log."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from odin.nnet import Layer
from odin.training.optimizers.base import Optimizer
from odin.training.run.history import History
from odin.utils.files import Format, atomic_write, check_format, move_aside

_CSV_LOG = Format("a CSV log of training", rb"epoch,")
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass
class Run:
    """What a callback sees of `fit`. `epoch` and `step` count those finished, over all resumes.

    `modes` has "max" or "min" for the figure of each `EpochMetric` that says which is best.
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
    _records: dict[str, dict[str, Any]] = field(default_factory=dict, init=False, repr=False)

    def stop(self) -> None:
        """End `fit` before the next step."""
        self.stopping = True

    def _record(self, path: str) -> dict[str, Any]:
        """The notes of the callback that writes `path`, which each `fit` of a Trainer hands on.

        Call it in `on_fit_begin`. A resume starts with none, since its checkpoint has its own.
        """
        key = os.path.realpath(path)
        if self.step or key not in self._records:
            self._records[key] = {}
        return self._records[key]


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
    """Keep the history in a CSV file, one row per epoch.

    A resume, or a further `fit` of the same Trainer, adds to the file. Any other run moves it
    aside, from "log.csv" to "log.1.csv" and so on.
    """

    _earlier: Mapping[str, list[float]] = MappingProxyType({})  # the epochs of other fits

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.expanduser(path)

    def on_fit_begin(self, run: Run) -> None:
        if run.rank == 0:
            prepare_file(self, self.path, _CSV_LOG)
        self._record = run._record(self.path)
        self._earlier = self._record.get("log", {})
        self._resumed_at = run.epoch if run.step else None
        self._written = b""

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        self._write(run)

    def on_epoch_begin(self, run: Run) -> None:
        self._write(run)  # A later callback may have added a figure to the epoch before.

    def on_fit_end(self, run: Run) -> None:
        if run.step:
            self._write(run)

    def get_state(self) -> dict[str, Any]:
        return {"earlier": dict(self._earlier)}

    def set_state(self, state: dict[str, Any]) -> None:
        self._earlier = state.get("earlier", {})

    def _write(self, run: Run) -> None:
        # Written whole, so that an epoch which is repeated after a crash is never there twice.
        log = self._record["log"] = History()
        log._extend(self._earlier)
        log._extend(run.history)
        if run.rank != 0 or (content := _as_csv(log)) == self._written:
            return
        found = Path(self.path).read_bytes() if os.path.exists(self.path) else b""
        if found != self._written and not _begins(_losses(content), _losses(found)):
            if run.epoch == self._resumed_at:
                return  # The file has rows that this run lacks, and it has none to add yet.
            check_format(self.path, _CSV_LOG)
            if not self._is_ahead(found, content):
                move_aside(self.path)
        with atomic_write(self.path, _CSV_LOG) as file:
            file.write(content)
        self._written = content

    def _is_ahead(self, found: bytes, content: bytes) -> bool:
        """Whether the file is this run's own, from a time after the checkpoint that it resumed."""
        if self._resumed_at is None:
            return False
        restored = _losses(content)[: _epochs(self._earlier) + self._resumed_at]
        return bool(restored) and _begins(_losses(found), restored)


def prepare_file(callback: Callback, path: str, expected: Format) -> None:
    """Make the folder of a file that `callback` will write, or raise if the path is taken."""
    if os.path.isdir(path):
        name = type(callback).__name__
        raise IsADirectoryError(f"{name} needs a file's name, but {path} is a folder")
    check_format(path, expected)
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)


def _epochs(log: Mapping[str, list[float]]) -> int:
    return len(log.get("loss", ()))


def _as_csv(log: Mapping[str, list[float]]) -> bytes:
    # A spreadsheet takes what follows an apostrophe for text.
    names = [f"'{name}" if str(name).lstrip().startswith(_FORMULA_STARTS) else name for name in log]
    header, rows = io.StringIO(), io.StringIO()
    # The writer quotes a name for a line break only if its own line ending has that character.
    csv.writer(header, lineterminator="\r\n").writerow(["epoch", *names])
    epochs = range(1, _epochs(log) + 1)
    csv.writer(rows, lineterminator="\n").writerows(zip(epochs, *log.values(), strict=True))
    return (header.getvalue().removesuffix("\r\n") + "\n" + rows.getvalue()).encode()


def _losses(content: bytes) -> list[list[str]]:
    """The epoch and the loss of each row, which tell one run's log from another's."""
    rows = csv.reader(io.StringIO(content.decode(errors="replace"), newline=""))
    return [row[:2] for row in rows][1:]


def _begins(rows: list[list[str]], start: list[list[str]]) -> bool:
    return rows[: len(start)] == start
