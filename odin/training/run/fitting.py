"""The loop of `fit`: epochs, steps, callbacks, checkpoints and stopping."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from odin import config
from odin.backend.debug.blame import NOT_FOUND
from odin.graph import randomness
from odin.training.data.batches import Dataset, Piece, Source, Table, UserBatches, pieces_of
from odin.training.graphs.compiled import Batch
from odin.training.graphs.means import Means
from odin.training.graphs.one_hot import Review
from odin.training.graphs.truncation import feed_states
from odin.training.run import checkpoint
from odin.training.run.callbacks import Callback, Run
from odin.training.run.programs import Programs, Step
from odin.training.run.progress import Bar
from odin.training.run.resuming import FitState
from odin.training.run.signals import Interrupts
from odin.training.run.stages import FitStages

# The uses of a run's key. Each draw is then fixed by the epoch or the step, so a resume repeats it.
_ORDER, _NOISE, _VALIDATION = range(3)


@dataclass
class Fitting:
    """One call of `fit`. Under MPI only rank 0 reads and writes in the checkpoint's `folder`."""

    programs: Programs
    run: Run
    source: Source
    held_out: Source | None
    epochs: int
    shuffle: bool
    accumulate: int
    folder: str | None
    save_seconds: float
    progress: bool

    def __post_init__(self) -> None:
        self._group, self._settings = self.programs.group, config.current()
        self._interrupts = Interrupts(active=self.folder is not None)
        self._tells_steps = any(map(_hears_steps, self.run.callbacks))
        # Only the user's code can change the model, so without any there is no need to look.
        self._may_change = self._tells_steps or isinstance(self.source, UserBatches)
        self._last_step: Step | None = None
        self._path: Path | None = None
        self._stages: FitStages | None = None

    def fit(self) -> None:
        """Start or resume, and train."""
        with contextlib.ExitStack() as ending:
            if self.folder is not None and self._group.rank == 0:
                self._path = ending.enter_context(checkpoint.claim(self.folder, self.epochs > 0))
            found = checkpoint.read(self._path) if self._path else None
            saved = self._group.first("the checkpoint", found)

            # The first graph builds the model and the optimizer's state, for a checkpoint to fill.
            first = self.source.sample(saved.epoch if saved else 0)
            self.programs.refresh()
            step = self._step_for(first)
            if self.folder is not None:
                self._stages = FitStages(self.folder, saved, self.epochs, self.programs.script)
                ending.callback(self._stages.end)
                self._stages.check_data(self.source, first, self.held_out)
            self._check_data(step)
            names = list(self.programs.objective.scores)
            self._state = FitState(self.run, self._group, names, self._plan(first))
            self._begin(saved, first)
            self._train()

    def _step_for(self, data: Dataset, start: int = 0) -> Step:
        return self.programs.step(data.signature, self._settings, start, self.accumulate)

    def _check_data(self, step: Step) -> None:
        """Raise now for faults that would else wait for the end of an epoch."""
        counter = step.descent.scores.one_hot
        if counter.uses and isinstance(self.source, Table):  # A stream is not read in advance.
            review = Review(self.programs.objective.several_labels)
            all(review.add(counter, piece) for piece in pieces_of(self.source))
            review.finish()
        held_out = self.held_out
        if isinstance(held_out, Table) or (held_out and isinstance(held_out.batches, list | tuple)):
            self.programs.evaluation(held_out.sample(0).signature, self._settings)

    def _plan(self, first: Dataset) -> dict[str, Any]:
        """The options that decide which rows each step of an epoch has."""
        source, truncate = self.source, first.truncate
        plan = {"truncate": truncate, "processes": self._group.size if truncate else None}
        if self.accumulate > 1:
            plan["accumulate"] = self.accumulate
        if isinstance(source, Table):
            plan |= {"rows": first.rows, "batch_size": source.batch_size, "shuffle": self.shuffle}
        plans = self._group.each("the options of fit", plan)
        if any(other != plan for other in plans):
            raise ValueError(
                "every MPI rank must give fit the same data and options, and takes its own share "
                f"of each batch; they gave {plans}"
            )
        return plan

    def _begin(self, saved: checkpoint.Snapshot | None, first: Dataset) -> None:
        """Bring every rank to the same state: the checkpoint's, or else that of rank 0."""
        state, stages, rearranged = self._state, self._stages, False
        if saved and stages:
            with stages.restoring():
                self.programs.refresh()
                parameters = self._step_for(first).descent.parameters
                rearranged = state.restore(saved, str(self._path or "the checkpoint"), parameters)
        elif self._group.size > 1:
            snapshot = self._group.first("the first weights", state.snapshot([], {}))
            rearranged = state.restore(snapshot, "MPI rank 0", [])
        if rearranged:
            self.programs.drop()
        for callback in self.run.callbacks:
            callback.on_fit_begin(self.run)
        if stages:
            stages.callbacks_have_begun()
        if saved:
            state.restore_callbacks(saved)
        if self._path:
            state.callback_states()  # If one cannot be saved, say so now, not an epoch later.

    def _train(self) -> None:
        """Train until `epochs` are finished, a callback stops it, or a signal arrives."""
        self._mark_saved()
        first_step = self.run.step
        with self._interrupts:
            try:
                while self.run.epoch < self.epochs and not self._halts() and self._epoch():
                    self._save()
            except BaseException as error:
                # Weights on the brink of overflow must not replace a good checkpoint, a forced
                # interrupt may have cut an update in two, and other ranks are not here to help.
                unsound = isinstance(error, FloatingPointError) or self._interrupts.forced
                if not unsound and self._group.size == 1:
                    self._save()
                raise
            self._save()
            self._halts()  # No rank may exit, and so end the job, while rank 0 is still saving.
        self._interrupts.deliver()
        if not self._interrupts.received:
            was_stopped = self.run.epoch < self.epochs
            if self._stages and was_stopped and self.run.step == first_step:
                self._stages.require_same_work()
            self._tell("on_fit_end")

    def _epoch(self) -> bool:
        """Run the rest of an epoch. False means that it was stopped."""
        state, run = self._state, self.run
        if state.batch == 0:
            self._tell("on_epoch_begin")
            if self._halts():
                return False
        if self._stages:
            self._stages.require_schedule()
        rng = randomness.generator((*state.key, _ORDER, run.epoch)) if self.shuffle else None
        steps, total = self.source.steps(run.epoch, rng, self.accumulate)
        review = Review(self.programs.objective.several_labels)
        is_whole = state.batch == 0
        with Bar(self.progress, f"epoch {run.epoch + 1}/{self.epochs}", state.batch, total) as bar:
            for number, pieces in enumerate(self._unfinished(steps)):
                if self._may_change or not number:
                    self._follow_changes(pieces[0])
                self._step(pieces, review)
                if self.progress:
                    bar.show(state.means.result(), 1)
                if self._halts():
                    return False
            if is_whole:
                review.finish()
            self._group.largest("the end of an epoch")
            logs = state.means.result()
            if self.held_out is not None:
                with randomness.using(self._random_source(_VALIDATION)):
                    figures = self.programs.evaluate(self.held_out, self._group)
                logs |= {f"val_{name}": value for name, value in figures.items()}
            bar.show(logs)
        run.history._extend({name: [value] for name, value in logs.items()})
        run.epoch += 1
        state.batch, state.means, state.carried = 0, Means(state.means.terms), []
        self._tell("on_epoch_end", logs)
        return True

    def _unfinished(self, steps: Iterable[list[Piece]]) -> Iterable[list[Piece]]:
        steps, done = iter(steps), self._state.batch
        if (found := sum(1 for _ in itertools.islice(steps, done))) < done:
            raise ValueError(
                f"the checkpoint was written after batch {done} of an epoch, but x now gives only "
                f"{found}. Resume with the data that it was written with."
            )
        return steps

    def _follow_changes(self, piece: Piece) -> None:
        self.programs.refresh()
        if self._group.size > 1:
            step = self._step_for(piece.data, piece.start)  # This builds any new layer.
            if step is not self._last_step:
                self._state.share_new_variables()
            self._last_step = step

    def _batches(self, pieces: list[Piece], review: Review) -> list[Batch]:
        """This process's share of each piece, or of its rows of each length."""
        work = []
        for piece in pieces:
            step = self._step_for(piece.data, piece.start)
            scores = step.descent.scores
            review.add(scores.one_hot, piece)
            work += [(step, part) for part in (piece.by_length() if scores.by_length else [piece])]
        if any(piece.unpadded for _, piece in work):
            # The longest come first, so each keeps its place among the states that are carried.
            work.sort(key=lambda pair: -pair[1].longest())
        batches = []
        for step, piece in work:
            own = piece.share(self._group.rank, self._group.size)
            batches.append(Batch(step, own.arrays(), own))
        if self._state.carried:
            feed_states(batches, self._state.carried)
        return batches

    def _step(self, pieces: list[Piece], review: Review) -> None:
        state, run = self._state, self.run
        batches = self._batches(pieces, review)
        step = batches[-1].step
        try:
            with randomness.using(self._random_source(_NOISE)):
                means, ends = step(batches)
        except FloatingPointError as error:
            what, _, place = str(error).partition(": ")  # check_nan has found its own place
            with randomness.using(self._random_source(_NOISE)):
                place = step.locate(batches) or place.removesuffix(".") or NOT_FOUND
            raise FloatingPointError(
                f"{what} at step {run.step + 1}, in epoch {run.epoch + 1}, so training stopped "
                f"before that update: {place}."
            ) from None
        except (ValueError, IndexError, TypeError) as error:
            self.programs.name_row(self.source, error, pieces)
            error.add_note(f"At step {run.step + 1}, in epoch {run.epoch + 1}; no update was made.")
            raise
        state.means.add(means)
        state.batch, state.carried, run.step = state.batch + 1, ends, run.step + 1
        if self._tells_steps:
            self._tell("on_step_end", means.result(empty=0.0))

    def _random_source(self, use: int) -> randomness.RandomSource:
        return randomness.RandomSource((*self._state.key, use, self._group.rank, self.run.step))

    def _tell(self, event: str, *logs: Any) -> None:
        """Every callback hears of an event even if one raises, so that their states agree."""
        errors = []
        for callback in self.run.callbacks:
            try:
                getattr(callback, event)(self.run, *logs)
            except BaseException as error:
                errors.append(error)
            if event == "on_epoch_end":
                self.run.history._amend(*logs)
        if errors:
            raise errors[0]

    def _halts(self) -> bool:
        """Agree with the other ranks on whether to stop, and save if it is time to."""
        asked = self._interrupts.received, self.run.stopping, time.monotonic() >= self._due
        number, stop, due = self._group.largest("the next step", *asked)
        if number:
            self._interrupts.received = number
        if due:
            self._save()
        return bool(number or stop)

    def _mark_saved(self) -> None:
        self._saved = self.run.epoch, self.run.step
        self._due = time.monotonic() + (math.inf if self.folder is None else self.save_seconds)

    def _save(self) -> None:
        if self._stages is None or self._saved == (self.run.epoch, self.run.step):
            return
        try:
            snapshot = self._state.snapshot(self._stages.so_far(), self._state.callback_states())
            if self._path:
                checkpoint.write(self._path, snapshot)
        finally:
            self._mark_saved()  # A save that failed is not tried again on the way out.


def _hears_steps(callback: Callback) -> bool:
    return getattr(callback.on_step_end, "__func__", None) is not Callback.on_step_end
