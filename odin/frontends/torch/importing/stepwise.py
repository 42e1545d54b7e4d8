"""Replay steps whose arguments depend on the index of a loop, as `x[:, t]` does."""

import functools
from collections.abc import Callable
from typing import Any

from odin import backend as K
from odin.frontends.core import loops
from odin.frontends.core.folding import counts_steps, known
from odin.frontends.torch.importing import buffers
from odin.frontends.torch.program import Ref, Step
from odin.frontends.torch.replay import Failure, Replay
from odin.graph import sizes
from odin.graph.ops.coerce import as_tensor
from odin.graph.ops.tiling import extend
from odin.graph.primitives.leaves import size_tensor
from odin.graph.sizes import Dims, Size
from odin.graph.tensor import Tensor
from odin.utils import nest

ASSERTED = "asserted"  # the name of a step that says what the truth of a tensor must be
_SIZE_FUNCTIONS = {"floordiv": K.floor_divide, "max": K.maximum, "min": K.minimum}


def _by_step(x: Any) -> bool:
    return isinstance(x, Size) and counts_steps(x)


def stepwise(step: Step, dims: Dims) -> Step:
    """`step`, with an op of its own if it picks elements by the number of a loop's step.

    So too if it slices one element out of a free axis. Its first argument has these `dims`.
    """
    if step.name == "select" and _by_step(step.args[2]):
        return step._replace(name="at_step")
    if step.name != "slice" or len(step.args) < 4 or step.args[4:] not in ((), (1,)):
        return step
    x, dim, start, end = step.args[:4]
    start = start or 0
    length = (dims[dim] if buffers.is_endless(end) else end) - start
    is_single = length == 1 and isinstance(dims[dim], Size) and end != 0
    if is_single or (_by_step(start) and isinstance(length, int)):
        return step._replace(name="window", args=(x, dim, start, length))
    return step


def element(x: Any, dim: int, position: Any) -> Any:
    """That of an axis of a tensor or a complex pair. In a loop it may become a sequence."""
    return nest.map_leaves(lambda y: loops.take(y, as_tensor(position), dim % y.ndim), x)


class ModuleReplay(Replay):
    """A replay that knows the ops of `stepwise`. The index of a loop has a value, as a slot has."""

    later_step: Tensor | None = None  # the index, if the results for the first step are not used

    def get(self, x: Any) -> Any:
        """An argument of a step."""
        if not _by_step(x):
            return super().get(x)
        terms = []
        for monomial, coefficient in x.terms.items():
            factors = [self._atom(atom) for atom, power in monomial for _ in range(power)]
            terms.append(functools.reduce(K.multiply, factors, size_tensor(coefficient)))
        return functools.reduce(K.add, terms)

    def _atom(self, atom: sizes.Atom) -> Any:
        if isinstance(atom, sizes.SizeFunction):
            operands = [as_tensor(self.get(size)) for size in (atom.left, atom.right)]
            return _SIZE_FUNCTIONS[atom.function](*operands)
        return self._values[atom] if atom in self._values else size_tensor(sizes.of_atom(atom))

    def _step(self, step: Step) -> None:
        if step.name == ASSERTED:
            flag, outcome = self.get(step.args)
            failed = K.not_equal(K.cast(flag, "bool"), outcome)
            self.failures.append(Failure(failed, ValueError, f"a check fails, at {step.place}"))
        super()._step(step)

    def _rule(self, name: str, is_complex: bool) -> Callable[..., Any]:
        own: dict[str, Callable[..., Any]] = {"at_step": self._element, "window": self._window}
        return own.get(name) or super()._rule(name, is_complex)

    def _element(self, x: Any, dim: int, position: Tensor) -> Any:
        """`x[t - 1]` gets zeros for the step that does not count, so that a stream can follow."""
        if self.later_step is not None and known(position - self.later_step) == -1:
            x = nest.map_leaves(lambda y: extend(y, dim % y.ndim, 1, 0, (0, 0)), x)
            position = position + 1
        return element(x, dim, position)

    def _window(self, x: Any, dim: int, start: Any, length: int) -> Any:
        """Where a slice would be cut short, the indices are out of range."""
        if length == 1:
            return self._element(x, dim, as_tensor(start)[None])
        start = K.where(start < 0, size_tensor(x.dims[dim]), start)
        return element(x, dim, start + K.arange(length))

    def has(self, slot: int) -> bool:
        """Whether `slot` has been made."""
        return slot in self._values or slot in self._views

    def base(self, slot: int) -> int:
        """The slot that `slot` is a view of, or itself."""
        return self.base(self._views[slot][0]) if slot in self._views else slot

    def value(self, slot: Any) -> Any:
        """What `slot` holds now."""
        return self.tensor(Ref(slot, True))
