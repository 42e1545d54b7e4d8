"""What a primitive is: all that passes, engines and kernels need to know about one kind of node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from odin.graph.origins import here
from odin.graph.requirements import ShapeRule
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

Type: TypeAlias = tuple[Dims, str]
Ties: TypeAlias = Sequence[Sequence[int | None]]
PRIMITIVES: dict[str, "Primitive"] = {}


class Product(NamedTuple):
    """A product as `einsum` spells it: a letter for each axis. Those not in `result` contract."""

    left: str
    right: str
    result: str

    @property
    def inner(self) -> str:
        """The letters that contract."""
        return "".join(letter for letter in self.left if letter not in self.result)

    @property
    def is_against_matrix(self) -> bool:
        """Whether it is `...k,kn->...n`, so that the right operand can be packed."""
        return self.right == self.left[-1] + self.result[-1] and self.left[:-1] == self.result[:-1]

    @property
    def is_sum_of_outer(self) -> bool:
        """Whether it is `...k,...n->kn`, so that the rows and steps of a loop can join the sum."""
        return self.result == self.left[-1] + self.right[-1] and self.left[:-1] == self.right[:-1]


def with_time_axis(node: Tensor, operands: Sequence[Tensor], length: Dim) -> Tensor:
    """The usual `over_time`: each attribute that counts axes moves up by one."""
    attrs = dict(node.attrs)
    for key, value in node.attrs.items():
        if key in ("axis", "batch"):
            attrs[key] = value + 1
        elif key == "axes":
            attrs[key] = tuple(axis + 1 for axis in value)
        elif key == "order":
            attrs[key] = (0, *(axis + 1 for axis in value))
        elif key == "dims":
            attrs[key] = (length, *value)
    return node.op(*operands, **attrs)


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
        product: `(node)` tells which axes contract, if it is a product.
        over_time: `(node, operands, length)` is the node for all steps of a loop at once, from
            operands that have time on a new axis 0. None if there is no such form.
        weights: `(node)` is the input, if any, that needs no time axis when the other has one.
        adds_steps: `(node)` is whether it gives the sum over time when its inputs have that axis.
        listed: false for one that only kernels and NumPy run, which no other engine or file sees.
    """

    name: str
    infer: Callable[..., Type]
    compute: Callable[..., Any] | None = None
    gradient: Callable[[Tensor, Tensor, int], Tensor | None] | None = None
    ties: Callable[[Tensor], Ties] | None = None
    elementwise: bool = False
    view: bool = False
    product: Callable[[Tensor], Product] | None = None
    over_time: Callable[[Tensor, Sequence[Tensor], Dim], Tensor] | None = with_time_axis
    weights: Callable[[Tensor], Tensor | None] = lambda node: None
    adds_steps: Callable[[Tensor], bool] = lambda node: False
    listed: bool = True

    def __post_init__(self) -> None:
        if self.listed:
            PRIMITIVES[self.name] = self

    def __call__(self, *inputs: Tensor, **attributes: Any) -> Tensor:
        rule = ShapeRule(self.name, inputs)
        dims, dtype = self.infer(rule, *inputs, **attributes)
        node = Tensor(self, inputs, attributes, dims, dtype, tuple(rule.requirements))
        node.origin = here()
        return node

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> Primitive:
    return PRIMITIVES[name]


def along_other_axes(node: Tensor) -> Ties:
    """The ties of a primitive that works along its `axis` or `axes` and keeps the others."""
    used = node.attrs["axes"] if "axes" in node.attrs else (node.attrs["axis"],)
    return [[None if axis in used else axis for axis in range(x.ndim)] for x in node.inputs]


def resized(dims: Dims, axis: int, size: Dim) -> Dims:
    """`dims` with `size` on `axis`."""
    return (*dims[:axis], size, *dims[axis + 1 :])
