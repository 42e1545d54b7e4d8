"""What a primitive is, and the requirements that its shape rule may place on sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from odin.graph import sizes
from odin.graph.sizes import Dim, Dims, Symbol

if TYPE_CHECKING:
    from odin.graph.tensor import Tensor

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64")
NUMBERS = FLOATS + INTEGERS
DTYPES = (*NUMBERS, "bool")

Type: TypeAlias = tuple[Dims, str]
Ties: TypeAlias = Sequence[Sequence[int | None]]
PRIMITIVES: dict[str, Primitive] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """One kind of node. Calling it, as `primitive(*inputs, **attributes)`, makes a node.

    Attributes:
        infer: `(rule, *inputs, **attributes) -> (dims, dtype)`, the shape rule.
        compute: `(*arrays, **attributes) -> array`, with sizes given as ints. It may return a
            view, and never changes an input. None if the driver supplies the value.
        gradient: `(node, cotangent, i) -> cotangent of input i`. None stops gradients.
        ties: `(node)` gives, for each axis of each input, the axis of the result along which it
            runs element for element, or None if it is mixed, cut or consumed.
        elementwise: the inputs and the result have one shape, and elements do not interact.
        view: it only renumbers the elements of its one input.
    """

    name: str
    infer: Callable[..., Type]
    compute: Callable[..., Any] | None = None
    gradient: Callable[[Tensor, Tensor, int], Tensor | None] | None = None
    ties: Callable[[Tensor], Ties] | None = None
    elementwise: bool = False
    view: bool = False

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __call__(self, *inputs: Tensor, **attributes: Any) -> Tensor:
        from odin.graph.tensor import Tensor

        rule = Rule(self.name, inputs)
        dims, dtype = self.infer(rule, *inputs, **attributes)
        return Tensor(self, inputs, attributes, dims, dtype, tuple(rule.requirements))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> Primitive:
    return PRIMITIVES[name]


@dataclass(frozen=True)
class Requirement:
    """`left == right`, or `left <= right` if not `exact`.

    Each `{}` in `message` is filled from `shown`, which holds sizes and shapes.
    """

    left: Dim
    right: Dim
    exact: bool
    message: str
    shown: tuple[Dim | Dims, ...] = ()
    is_index: bool = False

    def settled(self) -> bool:
        """True if it holds for all sizes, False if that depends on the call. Else it raises."""
        slack = self.right - self.left
        if slack == 0 or (not self.exact and sizes.is_nonnegative(slack)):
            return True
        if isinstance(slack, int):
            text = self.message
            for item in self.shown:
                text = text.replace("{}", str(item), 1)
            raise (IndexError if self.is_index else ValueError)(text)
        return False

    def substitute(self, values: Mapping[Symbol, Dim]) -> Requirement:
        """The same requirement, with `values` in place of symbols."""

        def put(item: Any) -> Any:
            if isinstance(item, tuple):
                return tuple(map(put, item))
            return sizes.substitute(item, values)

        left, right, shown = put((self.left, self.right, self.shown))
        return Requirement(left, right, self.exact, self.message, shown, self.is_index)


class Rule:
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


def along_other_axes(node: Tensor) -> Ties:
    """The ties of a primitive that works along its `axis` or `axes` and keeps the others."""
    used = node.attrs["axes"] if "axes" in node.attrs else (node.attrs["axis"],)
    return [[None if axis in used else axis for axis in range(x.ndim)] for x in node.inputs]


def resized(dims: Dims, axis: int, size: Dim) -> Dims:
    """`dims` with `size` on `axis`."""
    return (*dims[:axis], size, *dims[axis + 1 :])
