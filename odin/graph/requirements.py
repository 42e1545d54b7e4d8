"""What a shape rule requires of sizes. Whatever it cannot settle is checked at the call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from odin.graph import sizes
from odin.graph.sizes import Dim, Dims, Symbol

if TYPE_CHECKING:
    from odin.graph.origins import Origin
    from odin.graph.tensor import Tensor


@dataclass(frozen=True)
class Requirement:
    """`left == right`, or `left <= right` if not `exact`.

    Each `{}` in `message` is filled from `shown`, which holds sizes and shapes. `origin` is
    that of the node which stated it, once it has been taken from that node.
    """

    left: Dim
    right: Dim
    exact: bool
    message: str
    shown: tuple[Dim | Dims, ...] = ()
    is_index: bool = False
    origin: Origin | None = field(default=None, compare=False, repr=False)

    def settled(self) -> bool:
        """True if it holds for all sizes, False if that depends on the call. Else it raises."""
        slack = self.right - self.left
        if slack == 0 or (not self.exact and sizes.is_nonnegative(slack)):
            return True
        if isinstance(slack, int):
            text = self.message
            for item in self.shown:
                text = text.replace("{}", str(item), 1)
            if self.origin is not None and self.origin.code is not None:
                step = "" if self.origin.step is None else f" in step {self.origin.step!r},"
                text = f"{text.rstrip('.')}. It was written{step} at {self.origin.line()}."
            raise (IndexError if self.is_index else ValueError)(text)
        return False

    def substitute(self, values: Mapping[Symbol, Dim]) -> Requirement:
        """The same requirement, with `values` in place of symbols."""

        def put(item: Any) -> Any:
            if isinstance(item, tuple):
                return tuple(map(put, item))
            return sizes.substitute(item, values)

        left, right, shown = put((self.left, self.right, self.shown))
        return replace(self, left=left, right=right, shown=shown)


class ShapeRule:
    """Collects what a shape rule requires. What cannot be settled now is checked at the call."""

    def __init__(self, name: str, inputs: Sequence[Tensor]) -> None:
        self.name = name
        self.inputs = inputs
        self.requirements: list[Requirement] = []

    def add(self, requirement: Requirement) -> None:
        """Raise now if `requirement` cannot hold, and keep it if it might not."""
        if not requirement.settled() and requirement not in self.requirements:
            self.requirements.append(requirement)

    def _compare(self, left: Dim, right: Dim, exact: bool, problem: str, *shown: Any) -> None:
        shapes = [x.dims for x in self.inputs]
        given = f" (shapes: {', '.join(['{}'] * len(shapes))})" if shapes else ""
        self.add(
            Requirement(left, right, exact, f"{self.name}: {problem}{given}", (*shown, *shapes))
        )

    def same(self, a: Dim, b: Dim, problem: str = "sizes {} and {} do not match") -> Dim:
        """Require two sizes to be equal, and return the better known of them."""
        if a != b:
            self._compare(a, b, True, problem, a, b)
        return b if isinstance(b, int) else a

    def same_dims(self, a: Dims, b: Dims, problem: str = "sizes {} and {} do not match") -> Dims:
        """Require two shapes to be equal, and return the better known size of each axis."""
        self.check(len(a) == len(b), f"shapes {a} and {b} differ in their number of axes")
        return tuple(self.same(m, n, problem) for m, n in zip(a, b, strict=True))

    def at_most(self, a: Dim, b: Dim, problem: str) -> None:
        """Require `a <= b`."""
        if not sizes.is_nonnegative(b - a):
            self._compare(a, b, False, problem)

    def valid(self, dims: Dims) -> Dims:
        """Require that no size is negative."""
        for size in dims:
            if not sizes.is_nonnegative(size):
                self._compare(0, size, False, "a size cannot be negative, got {}", dims)
        return dims

    def check(self, condition: bool, problem: str) -> None:
        """Raise ValueError unless `condition` holds."""
        if not condition:
            raise ValueError(f"{self.name}: {problem}")

    def axes(self, x: Tensor, *axes: int) -> None:
        """Require distinct axes of `x`, counted from zero."""
        if len(set(axes)) < len(axes) or not all(0 <= axis < x.ndim for axis in axes):
            raise ValueError(f"{self.name}: {axes} are not distinct axes of shape {x.shape}")

    def dtype(self, allowed: Sequence[str], *inputs: Tensor) -> str:
        """Require one dtype, among `allowed`, and return it."""
        dtype = inputs[0].dtype
        if dtype not in allowed or any(x.dtype != dtype for x in inputs):
            given = ", ".join(x.dtype for x in inputs)
            raise TypeError(f"{self.name} takes one of {', '.join(allowed)}; got {given}")
        return dtype
