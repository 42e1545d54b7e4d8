"""Record the ATen ops of a loop's next step in a trial, which leaves nothing changed."""

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from odin.frontends.torch.effects import isolated
from odin.frontends.torch.loops.following import AbandonedError
from odin.frontends.torch.loops.observing import GIVE_TENSORS, Observation
from odin.frontends.torch.loops.refusals import RefusalError, UnforeseenError
from odin.frontends.torch.loops.watcher import PRINTS, READS_LIST, WRITERS
from odin.frontends.torch.names import Names, is_users
from odin.frontends.torch.places import is_cells, place
from odin.frontends.torch.program import Recording
from odin.frontends.torch.recording import TO_PYTHON, Recorder
from odin.frontends.torch.tracer import plain_ops

_MARK_DIRTY = torch.autograd.function.FunctionCtx.mark_dirty.__code__
_ATEN = torch.ops.aten
# What autograd does by itself, and what `torch.FloatTensor(3, 4)` does.
_HARMLESS = (
    _ATEN.detach.default,
    _ATEN.alias.default,
    _ATEN.view.default,
    _ATEN.empty.memory_format,
)
_HIDDEN = "it runs TorchScript, whose ops cannot be checked at each call. Use plain functions"
UNKNOWN = "it reads a tensor whose origin it cannot tell, such as an older item of a list"
_READ = "PyTorch reads a tensor's value as a size or an index. Pass a Python number"


class StepRecorder(Recorder):
    """Records a step whose states and elements are all tensors from outside.

    Each of those is swapped for a stand-in with the same memory, so that neither a write, which is
    recorded but not made, nor its gradient reaches the real one. The first problem ends the step.
    """

    def __init__(self, names: Names) -> None:
        super().__init__([])
        self._names = names
        self.reads: list[
            tuple[list[int], str]
        ] = []  # the slots whose values Python gets, and where
        self.is_unforeseen = False  # whether it has met code that the snapshot did not cover
        self.measured: set[Any] = set()  # names and ids, at each `len` in code that is not followed
        self._forward_slots = 0
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._originals: dict[int, torch.Tensor] = {}

    def refuse(self, what: str, where: str | None = None) -> None:
        self.problems[what, where or place()] = None  # should the step catch even this error
        raise AbandonedError(what, where or place())

    def _profile(self, frame: types.FrameType, event: str, value: Any) -> None:
        """Stop before anything runs whose effect could not be undone."""
        code = frame.f_code
        if event == "c_call" and value.__name__ in WRITERS:
            self.refuse(PRINTS, place(frame))
        elif event == "c_call" and isinstance(value.__self__, torch.Generator):
            self.refuse(
                "it seeds a generator, or reads its state. Do that before the loop", place(frame)
            )
        elif event == "c_call" and value is len and is_cells(code.co_filename):
            self.measured |= {*code.co_names, *map(id, frame.f_locals.values())}
        elif event == "call" and code is _MARK_DIRTY:
            self.refuse("an autograd.Function changes its input in place. Return a new tensor")
        elif event == "call" and self._is_new(code, frame.f_globals):
            self.is_unforeseen = True
            self.refuse("each step runs other code")
        super()._profile(frame, event, value)

    def _is_new(self, code: types.CodeType, scope: dict[str, Any]) -> bool:
        is_own = is_cells(code.co_filename) and is_users(scope.get("__name__"))
        return is_own and self._names.add_code(code, scope)

    def slot(self, x: torch.Tensor) -> int:
        """The slot of a tensor. One that the step has not used gets a new one."""
        with self._paused():
            return self._slot(x)

    def memory(self, slot: int) -> int:
        """The first slot that has the same memory."""
        return self._memory[slot]

    def is_written(self, slot: int) -> bool:
        """Whether the step writes into the memory of `slot`."""
        return self._memory[slot] in self._written

    def shape(self, slot: int) -> torch.Size:
        """That of the tensor in a slot."""
        return self._tensors[slot].shape

    def is_picked(self, x: torch.Tensor) -> bool:
        """Whether the size of `x` depends on the values of a mask."""
        return self._slots.get(id(x)) in self._picked

    def ranks(self) -> tuple[int, ...]:
        """The number of axes of each slot."""
        return tuple(x.ndim for x in self._tensors)

    def _write(self, x: torch.Tensor, varies: bool) -> int:
        if self._in_backward and self._memory[self._slot(x)] < self._forward_slots:
            self.refuse("a backward changes a saved tensor in place. Clone it")
        return super()._write(x, varies)

    def finish(self, result: Any) -> Recording:
        self._forward_slots = len(self._tensors)
        return super().finish(result)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_property = function.__name__ == "__get__"
        if self._is_paused or (is_property and function.__self__.__name__ not in GIVE_TENSORS):
            return super().call(function, args, kwargs)
        with self._paused():
            args = self._swapped(args)
            kwargs = {name: self._swapped(x) for name, x in kwargs.items()}
        result = super().call(function, args, kwargs)
        if isinstance(result, tuple | list) and any(id(x) in self._originals for x in result):
            return type(result)([self._originals.get(id(x), x) for x in result])
        return self._originals.get(id(result), result)

    def _swapped(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self._swapped, x))
        if not isinstance(x, torch.Tensor) or self.has_made(x):
            return x
        if id(x) not in self._stand_ins:
            with torch.enable_grad():
                link = torch.zeros((), requires_grad=x.requires_grad)
                stand_in = self._stand_ins[id(x)] = _StandIn.apply(link, [x])
            self._slots[id(stand_in)] = self._slot(x)
            self._originals[id(stand_in)] = x
        return self._stand_ins[id(x)]

    def _op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._in_call is None and op not in _HARMLESS:
            self.refuse(_HIDDEN)
        if torch.Tag.inplace_view in op.tags and self._slot(args[0]) in self.outside:
            self.refuse("it changes the shape of a state in place. Compute a new tensor")
        return super()._op(op, args, kwargs)

    def _constant(self, x: torch.Tensor) -> None:
        if self._in_call is None:
            self.refuse(_HIDDEN)
        super()._constant(x)

    def _read(self, tensors: Sequence[torch.Tensor]) -> None:
        if tensors and self._in_call not in TO_PYTHON:
            self.refuse(_READ)
        self.reads.append(([self.slot(x) for x in tensors], place()))

    def _may_write(self, x: torch.Tensor) -> bool:
        return not self._in_backward and (torch.is_grad_enabled() or not x.requires_grad)


class _StandIn(torch.autograd.Function):
    """A tensor on the memory of another, of which autograd knows nothing."""

    @staticmethod
    def forward(ctx: Any, link: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        x = held[0].resolve_conj().resolve_neg()
        empty = torch.empty(0, dtype=x.dtype)
        return empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


class Trial(Observation):
    """The step after `real`. It takes the same branches, is recorded, and is then undone."""

    def __init__(self, real: Observation, earlier: dict[str, Any]) -> None:
        items = real.items[1 : real.horizon.steps]
        super().__init__(real.loop, real._matcher, real.names, items, earlier, real.roots)
        self.recorder = StepRecorder(real.names)
        self._outcomes = iter([outcome for _, outcome in real.checks])
        self._extended_before = real.extended
        self._made_before = {id(x) for x in real.tensors if real.made_at(x) is not None}

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """The block in which to run the step and to look at it."""
        loop, random_state = self.loop, torch.get_rng_state()
        loop.is_trial, loop.error = True, None
        try:
            with isolated(), plain_ops():
                yield
            self._raise_problem()
        except AbandonedError as error:
            kind = UnforeseenError if self.recorder.is_unforeseen else RefusalError
            raise kind(*error.args) from None
        finally:
            loop.is_trial, loop.error = False, None
            if hasattr(self, "snapshot"):
                self.snapshot.restore()
            if self.recorder.draws:
                torch.set_rng_state(random_state)

    def conclude(self) -> None:
        self._raise_problem()
        error = self.loop.error
        if isinstance(error, AbandonedError):
            raise error
        if error is not None:
            raise RefusalError(f"its step cannot be recorded: {error!r}")
        super().conclude()
        for holder, _ in self.changes.grown:
            if not self.recorder.measured.isdisjoint({id(holder), *self.snapshot.keys_to(holder)}):
                raise RefusalError(READS_LIST)

    def appends_to(self, items: list[Any]) -> None:
        if id(items) in self._extended_before and items not in self.snapshot:
            self.recorder.refuse(
                "it appends to a list that a library holds. Keep that in the model"
            )

    def _key_of_new(self, x: Any) -> Any:
        # Where no snapshot sees a state, its next value could not be taken back.
        if id(x) in self._made_before and x not in self.snapshot:
            self.recorder.refuse(UNKNOWN)
        return super()._key_of_new(x)

    def __torch_function__(
        self, function: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self.recorder._is_paused:  # the call is the recorder's own
            return function(*args, **kwargs or {})
        return super().__torch_function__(function, kinds, args, kwargs)

    def _raise_problem(self) -> None:
        for problem in self.recorder.problems:
            raise AbandonedError(*problem)

    def _looking(self) -> contextlib.AbstractContextManager[Any]:
        return self.recorder.recording()

    def _unseen(self) -> contextlib.AbstractContextManager[Any]:
        return self.recorder._paused()

    def _end(self) -> None:
        """All is put back later."""

    def _outcome(self, x: torch.Tensor) -> bool:
        return next(self._outcomes, False)
