"""The log that TensorBoard reads."""

import math
import os
import time
import weakref
from collections.abc import Mapping
from typing import Any

from odin.training.run.callbacks import Callback, Run


class TensorBoard(Callback):
    """Log the history in `folder` for TensorBoard, with the epoch, from 1, as the step.

    A run replaces what the folder holds of the epochs that it has yet to finish.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            import tensorboardX  # noqa: F401
        except ImportError as error:
            raise ImportError(
                "TensorBoard needs tensorboardX: pip install 'odin-nn[tensorboard]'"
            ) from error
        self.folder = os.path.abspath(os.path.expanduser(folder))

    def on_fit_begin(self, run: Run) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._written = set(run.history)  # the names that the last finished epoch has in the log
        if run.rank == 0:
            os.makedirs(self.folder, exist_ok=True)
            # Unlike SummaryWriter it has no thread, so an epoch is on disk before its checkpoint.
            self._writer = EventsWriter(os.path.join(self.folder, "events"), f".{time.time_ns()}")
            self._close = weakref.finalize(self, self._writer.close)  # should fit raise
            self._event(run.epoch + 1, session_log={"status": "START"})

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        self._written = set()
        self._write(run)

    def on_epoch_begin(self, run: Run) -> None:
        self._write(run)  # A later callback may have added a figure to the epoch before.

    def on_fit_end(self, run: Run) -> None:
        self._write(run)
        if run.rank == 0:
            self._close()
            del self._writer, self._close

    def _write(self, run: Run) -> None:
        for name, values in run.history.items():
            # A figure that a later callback has yet to set stands as NaN.
            if run.rank == 0 and name not in self._written and not math.isnan(values[-1]):
                self._event(
                    run.epoch, summary={"value": [{"tag": name, "simple_value": values[-1]}]}
                )
                self._written.add(name)

    def _event(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()
