"""Record a whole module once, for all values of its free sizes.

Each op is replayed as soon as it has run. So the graph's own shape rules give the sizes of its
results, and PyTorch hands those on to later ops and to the module's Python.
"""

import contextlib
import dis
import functools
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from odin import backend as K
from odin.frontends.core.folding import counts_steps, step_counter
from odin.frontends.pairs import Complex
from odin.frontends.torch.aten import recurrent
from odin.frontends.torch.dtypes import DTYPE_NAMES, placeholder
from odin.frontends.torch.importing.passes import PASSES, PythonLoop, made_by, repeated
from odin.frontends.torch.importing.sizes import (
    Claim,
    FreeTensor,
    TooSmallError,
    concrete,
    is_free,
    size_of,
    symbolic,
)
from odin.frontends.torch.importing.stepwise import ASSERTED, ModuleReplay, stepwise
from odin.frontends.torch.importing.weights import Weights
from odin.frontends.torch.loops.source import is_in_a_check
from odin.frontends.torch.places import is_cells, place
from odin.frontends.torch.program import Ref, Step, refs
from odin.frontends.torch.recording import Recorder, profiling
from odin.graph import sizes, walk
from odin.graph.primitives.leaves import NOISE, PLACEHOLDER
from odin.graph.sizes import Dim, Size, Symbol
from odin.graph.tensor import Tensor
from odin.utils import nest

aten = torch.ops.aten
# These ask for plain sizes, but only to check them.
_ONLY_CHECK = ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "max_pool1d")
_PLAIN = (
    "it needs a free size as a plain number. Compute with that size in tensors, or fix the axis "
    "in `shapes`"
)
_TEXT = "it computes with a free size as text. Compare numbers, and only print or raise a text"
_SPELLING = ("_uses_a_text", "spelled", "_text", "__repr__", "__str__", "__format__")
# The instructions that use up a value.
_FATES = re.compile("POP_|RAISE_|STORE_|RETURN_|YIELD_|COMPARE_|CONTAINS_")
_BY_STEP = "it branches on the number of a step that is not near either end. Use torch.where"
_EARLIER = "it reads a tensor of a step that is not the last. Stack the list, and index that"
_PACKED = "a PackedSequence has sizes that depend on values. Use a mask, as TorchRNN does"


class _OnHints:
    """An op that runs on the plain tensors and the hints behind its arguments."""

    def __init__(self, op: Any) -> None:
        self._op = op

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def __str__(self) -> str:
        return str(self._op)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            if self._op is aten.view_as_real.default:  # a `FreeTensor` hides that it is a conjugate
                return self._op(concrete(args[0]).resolve_conj())
            return self._op(*concrete(args), **concrete(kwargs))


class ModuleRecorder(Recorder):
    """One run on `examples`, which have the shapes of `inputs` at the `hints`.

    Attributes:
        arguments: what to call the module with.
        claims: all that its Python took for granted about the free sizes, each with its place.
        inner_claims: the same of torch functions. Most only choose how a result is computed.
        squeezed: the free sizes of axes that PyTorch would drop if they were 1, with their places.
        loops: those that have begun.
        peel: steps to run outside a loop next time, if it branched on their numbers.
        raised_at: the place of an op that has raised.
        prepares: a place at which it changes a weight, whatever the inputs are.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        examples: Sequence[torch.Tensor],
        hints: Mapping[Symbol, int],
        weights: Weights,
    ) -> None:
        self.hints, self._weights = dict(hints), weights
        self.claims: dict[Claim, str] = {}
        self.inner_claims: dict[Claim, str] = {}
        self.squeezed: dict[Dim, str] = {}
        self.loops: list[PythonLoop] = []
        self.peel: tuple[int, int, int] | None = None
        self.raised_at: str | None = None
        self.prepares: str | None = None
        self._passes: dict[int, tuple[PythonLoop, int]] = {}  # which has made a slot
        self._replay = ModuleReplay(dict(enumerate(inputs)))
        super().__init__([])
        with self._paused():
            self.arguments = [self._freed(self._new(x, True, True)) for x in examples]
        for x in self.arguments:
            x.requires_grad_(x.is_floating_point() or x.is_complex())

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Autograd would run views again, in some passes only, so it gets to see none."""
        views = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
        with torch._C._ExcludeDispatchKeyGuard(views), super().recording():
            yield

    @property
    def loop(self) -> PythonLoop | None:
        """The one that is running."""
        return next((x for x in self.loops[-1:] if x.running < PASSES), None)

    def number(self, size: Dim) -> Any:
        """`size`, for the module's Python."""
        return symbolic(self, sizes.evaluate(size, self.hints), size)

    def pinned(self) -> None:
        """Code gets a hint as a plain number."""
        if not self._is_paused and self._in_call not in _ONLY_CHECK:
            self.refuse(_PLAIN)

    def spelled(self) -> None:
        """Code gets a text for a free number. It may only show that."""
        if not self._is_paused and self._in_call is None and _uses_a_text():
            self.refuse(_TEXT)

    def branched(self, claims: Sequence[Claim] | None) -> None:
        """Note the module's own branches, and apart from them those inside a torch function."""
        if self._is_paused:
            return
        if self._in_call is not None:
            for claim in claims or ():
                if claim not in self.inner_claims and not counts_steps(claim.size):
                    self.inner_claims[claim] = place()
            return
        if claims is None:
            self.refuse(_PLAIN)
        for claim in claims or ():
            wider = functools.reduce(self._for_all_steps, self.loops, claim)
            if not wider.substitute(self.hints).holds():
                self.refuse(_BY_STEP)
                self.peel = self.peel or self._steps_apart(claim)
            elif not wider.holds():
                self.claims.setdefault(wider, place())

    def _steps_apart(self, claim: Claim) -> tuple[int, int, int] | None:
        """The number of the loop, and how many steps at its start or its end `claim` sets apart."""
        loop = self.loop
        if loop is None:
            return None
        count = sizes.evaluate(loop.count, self.hints)
        at_steps = (claim.substitute(self.hints | {loop.index: i}) for i in range(count))
        turn = next((i for i, x in enumerate(at_steps) if i and not x.holds()), 0)
        number = len(self.loops) - 1
        return (number, 0, count - turn) if 2 * turn > count else (number, turn, 0)

    def _for_all_steps(self, claim: Claim, loop: PythonLoop) -> Claim:
        """A claim without the loop's index, that is as good for the steps that this pass means."""
        if loop.index not in sizes.symbols(claim.size):
            return claim
        if loop.running in (0, PASSES):
            return claim.substitute({loop.index: 0 if loop.running == 0 else loop.count - 1})
        size = claim.size
        if claim.kind == "nonzero":
            size = (size if sizes.evaluate(size, self.hints) > 0 else -size) - 1
        rate = sizes.substitute(size, {loop.index: sizes.of_atom(loop.index) + 1}) - size
        if claim.kind == "zero" or not isinstance(rate, int):
            return Claim(0, "nonzero")
        worst = 1 if rate > 0 else loop.count - 1
        return Claim(size, "nonnegative").substitute({loop.index: worst})

    def begin_loop(self, count: Dim) -> PythonLoop:
        """The first pass through a loop of `count` steps starts."""
        if sizes.evaluate(count, self.hints) < PASSES:
            raise TooSmallError
        counter, index = step_counter()
        self.hints[index] = 0
        self._replay.put(index, counter)
        self.loops.append(PythonLoop(index, count, place(), [len(self.steps)]))
        return self.loops[-1]

    def end_pass(self, loop: PythonLoop) -> None:
        """The next pass starts, or else the loop is over."""
        number = loop.running
        loop.starts.append(len(self.steps))
        made = made_by(loop.steps(self.steps, number))
        self._passes |= dict.fromkeys(made, (loop, number))
        self._varying.update(slot for slot in made if self._memory[slot] == slot)
        if loop.running < PASSES:
            self.hints[loop.index] += 1
            return
        try:
            loop.later = repeated(loop.steps(self.steps, 1), loop.steps(self.steps, 2))
        except NotImplementedError as error:
            if not self.problems:
                self.refuse(str(error), loop.place)

    def slot_of(self, x: Any) -> int | None:
        """That of a tensor which the run has met."""
        return self._slots.get(id(x))

    def loop_of(self, items: Sequence[Any]) -> PythonLoop | None:
        """The loop that has left these three tensors, one from each pass."""
        first, second, third = map(self.slot_of, items)
        if first is None or third not in self._passes or second == third:
            return None
        loop, _ = self._passes[third]
        return loop if loop.later.get(second) == third else None  # type: ignore[arg-type]

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Python calls a torch function. PyTorch's own loops are single steps."""
        name = function.__name__
        if self._is_paused:
            return function(*args, **kwargs)
        if name == "_pack_padded_sequence":
            raise NotImplementedError(_PACKED)
        if name in ("__bool__", "equal", "allclose") and self._is_foregone(args):
            return self._asserted(name, args, kwargs)
        if name not in recurrent.RULES or function is not getattr(torch, name):
            try:
                return super().call(function, args, kwargs)
            except (IndexError, RuntimeError, ValueError):
                self.raised_at = place()
                raise
        with self._paused():
            results = self._op(getattr(aten, name).input, args, kwargs)
        return tuple(y.requires_grad_().clone() for y in results)  # so autograd goes on from there

    def _is_foregone(self, args: tuple[Any, ...]) -> bool:
        """Whether a test of these tensors is an `assert`, or else hangs on sizes alone."""
        tensors = [x for x in args if torch.is_tensor(x)]
        with self._paused():
            if not self._varies(tensors):
                return False
        values = nest.flatten([self._replay.get(Ref(self._slot(x), True)) for x in tensors])
        nodes = walk.toposort(x for x in values if isinstance(x, Tensor))
        reads_inputs = any(x.op in (PLACEHOLDER, NOISE) for x in nodes)
        return is_in_a_check() or not (reads_inputs or self.loop)

    def _asserted(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """The truth of a tensor. A call of the graph fails if it is another there."""
        flag = args[0]
        if name != "__bool__":
            compared = self.call(torch.eq if name == "equal" else torch.isclose, args, kwargs)
            flag = self.call(torch.all, (compared,), {})
        with self._paused():
            outcome = bool(concrete(flag))
            self._add(ASSERTED, "new", (self._argument(flag), outcome), (), [])
        return outcome

    def _slot(self, x: torch.Tensor) -> int:
        """A weight never changes, so Python may read its value."""
        is_new = id(x) not in self._slots
        slot = super()._slot(x)
        if is_new:
            self._varying.discard(slot)
            if x.dtype in DTYPE_NAMES:
                self._replay.put(slot, self._weights(x))
        return slot

    def _new(self, x: torch.Tensor, varies: bool, tracked: bool, like: int | None = None) -> int:
        old = self.slot_of(x)
        slot = super()._new(x, varies, tracked, like)
        if old is not None:  # the argument of a backward
            self._replay.put(slot, self._replay.value(old))
        return slot

    def _constant(self, x: torch.Tensor) -> None:
        super()._constant(x)
        self._follow(self.steps[-1], is_refused=False)

    def _note_cotangents(self, results: Any, kinds: Any) -> None:
        """No call is matched with this run, and a free size has no hash."""

    def _write(self, x: torch.Tensor, varies: bool) -> int:
        """A module may prepare a weight. The graph does that to its own, and `x` stays as it is."""
        slot = self._slot(x)
        if self._memory[slot] not in self.outside or varies or self.loop is not None:
            return super()._write(x, varies or self.loop is not None)
        self._varying.add(self._memory[slot])
        self.prepares = place()
        return slot

    def _argument(self, x: Any) -> Any:
        if isinstance(x, torch.SymBool):
            self.refuse(_PLAIN)
        if is_free(x):
            if not self._is_current(x):
                self.refuse(_PLAIN)
                return concrete(x)
            return size_of(x)
        found = super()._argument(x)
        if not isinstance(x, torch.Tensor):
            return found
        loop, number = self._passes.get(found.slot, (self.loop, 0))
        if loop is not None and loop is not self.loop and number and not self._in_backward:
            if loop.later and found.slot not in loop.later.values():
                self.refuse(_EARLIER)
            loop.lasts.add(found.slot)
        # Whether a state has a gradient may change from step to step, so go by the mode alone.
        return Ref(found.slot, torch.is_grad_enabled())

    def _is_current(self, x: Any) -> bool:
        """Whether the graph holds the number `x`, which is not left from an earlier pass."""
        size = size_of(x)
        if not isinstance(size, Size) or self._in_backward:
            return size is not None
        return bool(sizes.evaluate(size, self.hints) == concrete(x))

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        with profiling(None):  # which would slow the building of the graph
            return super().__torch_dispatch__(op, kinds, args, kwargs)

    def _op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op in (aten.stack.default, aten.cat.default) and (parts := self._parts(op, *args)):
            op, args = aten.cat.default, (parts, *args[1:])
        if op is aten.as_strided_.default and "adaptive_avg_pool" in (self._in_call or ""):
            return args[0]  # it only chooses the strides of axes of size 1
        known, count = len(self.problems), len(self.steps)
        result = super()._op(_OnHints(op), args, kwargs)
        if len(self.steps) == count:
            return result
        step = self.steps[-1]
        if step.name == "squeeze":
            self._note_squeezed(*args)
        if step.kind == "view":
            step = self.steps[-1] = stepwise(step, tuple(map(size_of, args[0].shape)))
        slots = [slot for slot, _ in step.results]
        if any(map(is_free, nest.flatten([args, kwargs]))):
            self._varying.update(self._memory[slot] for slot in slots)
        self._follow(step, is_refused=len(self.problems) > known)
        if step.kind in ("write", "overwrite"):
            return self._tensors[slots[0]]
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], FreeTensor):
            args[0].reshaped(self, self._replay.get(Ref(slots[0], True)).dims)
            self._stand_for(args[0], slots[0])
            return args[0]
        made = iter(slots)
        return nest.map_leaves(
            lambda y: self._freed(next(made)) if torch.is_tensor(y) else y, result
        )

    def _note_squeezed(self, x: torch.Tensor, axes: Any = None) -> None:
        shape = x.shape if axes is None or not x.ndim else [x.shape[i] for i in nest.flatten(axes)]
        for size in filter(is_free, shape):
            self.squeezed.setdefault(size_of(size), place())

    def _follow(self, step: Step, is_refused: bool) -> None:
        """Replay `step`. If that fails, its results get fixed shapes, and the run goes on."""
        try:
            self._replay.run([step])
        except (NotImplementedError, LookupError) as error:
            if not is_refused and not (self.problems and isinstance(error, LookupError)):
                self.refuse(_reason(step, error))
            for slot, dtype in step.results:
                shape = concrete(tuple(self._tensors[slot].shape))
                self._replay.put(slot, placeholder(shape, dtype or "float32"))

    def _freed(self, slot: int) -> torch.Tensor:
        """The tensor of `slot`, with the sizes that it has in the graph."""
        x, value = self._tensors[slot], self._replay.get(Ref(slot, True))
        if not isinstance(value, Tensor | Complex):
            return x
        hinted = tuple(sizes.evaluate(size, self.hints) for size in value.dims)
        free = [n for n, size in zip(hinted, value.dims, strict=True) if isinstance(size, Size)]
        if min(free, default=2) < 2 and not self.problems:  # PyTorch would broadcast or drop it
            raise TooSmallError
        if hinted != x.shape:
            if not self.problems:
                self.refuse(f"its result has the shape {tuple(x.shape)}, and not {hinted}")
            return x
        return self._stand_for(FreeTensor(self, x, value.dims), slot) if free else x

    def _stand_for(self, x: FreeTensor, slot: int) -> FreeTensor:
        self._aliases.append(x.plain)
        self._slots[id(x)], self._tensors[slot] = slot, x
        return x

    def _parts(self, op: Any, items: Sequence[torch.Tensor], dim: int = 0) -> list[Any] | None:
        """What to `cat` in place of this `stack` or `cat`, if a loop has left some of `items`."""
        stacks = op is aten.stack.default
        dim %= max(x.ndim for x in items) + stacks
        found: list[Any] = []  # from the end: single items, and lists of three
        rest = list(items)
        while rest:
            three = rest[-PASSES:]
            is_run = len(three) == PASSES and (self.loop_of(three) or self.loop_of(three[::-1]))
            found.append(three if is_run else rest[-1])
            del rest[-PASSES if is_run else -1 :]
        if len(found) == len(items):
            return None
        parts = []
        for x in reversed(found):
            if isinstance(x, list):
                parts.append(self._along(x, dim, stacks))
            else:
                parts.append(self._op(aten.unsqueeze.default, (x, dim), {}) if stacks else x)
        return parts

    def _along(self, run: list[torch.Tensor], dim: int, stacks: bool) -> Any:
        """All the items that `run` stands for, stacked or else joined along `dim`."""
        if self.loop_of(run):
            x = self._history(run)
        else:
            x = self._op(aten.flip.default, (self._history(run[::-1]), [0]), {})
        order = [*range(1, dim + 1), 0, *range(dim + 1, x.ndim)]
        x = self._op(aten.permute.default, (x, order), {})
        if stacks:
            return x
        shape = [*x.shape]
        shape[dim : dim + 2] = [shape[dim] * shape[dim + 1]]
        x = self._op(aten.clone.default, (x,), {"memory_format": torch.contiguous_format})
        return self._op(aten.view.default, (x, shape), {})

    def _history(self, run: Sequence[torch.Tensor]) -> torch.Tensor:
        """What a loop gives at all of its steps, along a new first axis."""
        loop, key = self.loop_of(run), (self._slot(run[0]), self._slot(run[1]))
        assert loop is not None
        for slot, known in loop.histories.items():
            if known == key:
                return self._tensors[slot]
        rest = [run[-1]] * (sizes.evaluate(loop.count, self.hints) - PASSES)
        slot = self._new(torch.stack(concrete([*run, *rest])), varies=True, tracked=True)
        loop.histories[slot] = key
        one = self._replay.tensor(Ref(key[1], True))
        self._replay.put(
            slot, nest.map_leaves(lambda y: K.broadcast_to(y, (loop.count, *y.dims)), one)
        )
        return self._freed(slot)


def _uses_a_text() -> bool:
    """Whether the module's own line keeps or tests the text that it is asking for."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next(x for x in frames if x.f_code.co_name not in _SPELLING)
    if not is_cells(frame.f_code.co_filename):
        return False
    later = (x.opname for x in dis.get_instructions(frame.f_code) if x.offset > frame.f_lasti)
    return next(filter(_FATES.match, later)) not in ("POP_TOP", "RAISE_VARARGS")


def _reason(step: Step, error: Exception) -> str:
    if any(map(counts_steps, refs((step.args, step.options), Size))):
        return f"a size in aten.{step.name} changes from step to step. Keep it fixed, and mask"
    return f"aten.{step.name} cannot be translated: {error.__cause__ or error}"
