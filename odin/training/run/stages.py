"""What each `fit` of a checkpoint's run was given, so that a resume can tell what has changed."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from odin.training.data.batches import Dataset, Source, UserBatches
from odin.training.run import checksums
from odin.training.run.checkpoint import Snapshot, Stage
from odin.training.run.options import RATE, Script


class FitStages:
    """A `fit` with a checkpoint, as the next `Stage` after those that are `saved`.

    An option that changed during a `fit` is restored, unless the script now gives another value
    than it gave then. The model must have been built. The methods are called in their order.
    """

    def __init__(self, folder: str, saved: Snapshot | None, epochs: int, script: Script) -> None:
        self._folder, self._epochs = folder, epochs
        self._options, self._script = script.options, script
        self._earlier = saved.stages if saved else []
        self._epoch = saved.epoch if saved else 0
        # A script of several fits, when it is run again, finds each one's own stage.
        reached = [stage for stage in self._earlier if stage.epoch < epochs or not epochs]
        self._last = reached[-1] if reached else Stage()
        self._is_behind = len(reached) < len(self._earlier)

        self._found = self._options.read()
        edited = script.begin(self._found, epochs)
        self._restored: dict[str, list[Any]] = {
            name: values
            for name, values in self._last.changes.items()
            if name in script.given and script.given[name] == values[0] and name not in edited
        }

    def check_data(self, source: Source, first: Dataset, held_out: Source | None) -> None:
        """Raise if the data are another run's. `first` is the sample that `source` has given."""
        self._source, self._rows = source, checksums.checksum(source, first)
        self._validation: Sequence[int] | None = None
        if self._earlier:
            self._validation = self._earlier[-1].validation
        if held_out is not None and self._epochs and not _are_one_object(source, held_out):
            if self._validation is None:
                self._validation = checksums.checksum(held_out, held_out.sample(0))
            elif checksums.has_changed(held_out, self._validation):
                raise ValueError(
                    f"cannot resume from {self._folder}: the validation rows are not those of the "
                    "run that it holds, which may have trained on them. Nothing was changed. Give "
                    "each run a folder of its own. If the script splits at random, seed that."
                )
        if self._epochs <= self._epoch:
            self.require_same_work()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Set the options as they were at the checkpoint, and keep them unless the block fails."""
        restored = {name: last for name, (_, _, last) in self._restored.items()}
        self._options.write(self._given() | restored)
        try:
            yield
        except BaseException:
            self._options.write(self._found)
            raise

    def callbacks_have_begun(self) -> None:
        """What `on_fit_begin` has set just as it did before gives way to the later value."""
        self._begun = begun = self._options.read()
        restored = self._restored.items()
        again = {name: last for name, (_, first, last) in restored if begun.get(name) == first}
        self._options.write(again)

    def require_schedule(self) -> None:
        """Raise if the rate should be a schedule that a callback assigned, but is the script's."""
        given, _, last = self._restored.pop(RATE, [None] * 3)
        if isinstance(last, str) and last != given and self._options.read()[RATE] == given:
            raise ValueError(
                f"cannot resume from {self._folder}: a callback had assigned a schedule to lr, and "
                "a checkpoint cannot hold a function. Assign it again in the callback's set_state, "
                "or give it to the optimizer."
            )

    def require_same_work(self) -> None:
        """Raise if this `fit`, which has nothing to train, was asked for something new."""
        if not self._epochs:
            return
        stage = self._last
        rates = [stage.rate, *stage.changes.get(RATE, [])]
        if stage.rate is not None and self._script.given.get(RATE) not in rates:
            change = "the learning rate has"
        elif checksums.has_changed(self._source, stage.rows, stage.epoch):
            change = "the training rows have"
        else:
            return
        raise ValueError(
            f"the run in {self._folder} has ended, after {self._epoch} epochs, so fit would train "
            f"nothing, although {change} changed. Give each run a folder of its own. To go on with "
            "this one, let it run for more epochs; to restore it only, pass epochs=0."
        )

    def so_far(self) -> list[Stage]:
        """The stages for a checkpoint that is saved now."""
        given, changes = self._given(), {}
        for name, last in self._options.read().items():
            first = self._begun.get(name, last)
            if name in given and not given[name] == first == last:
                changes[name] = [given[name], first, last]
        stage = Stage(self._epoch, self._rows, self._validation, given.get(RATE), changes)
        return [*self._earlier, stage]

    def end(self) -> None:
        """Note how `fit` leaves the options, however it ends."""
        self._script.end(self._options.read(), None if self._is_behind else self._epochs)

    def _given(self) -> dict[str, Any]:
        script = self._script
        return {name: value for name, value in script.given.items() if name not in script.own}


def _are_one_object(source: Source, held_out: Source) -> bool:
    """Whether one stream serves as both. It may be unable to make two passes at a time."""
    if not isinstance(source, UserBatches) or not isinstance(held_out, UserBatches):
        return False
    return source.batches is held_out.batches
