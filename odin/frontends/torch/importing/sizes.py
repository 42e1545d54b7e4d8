"""Free sizes as PyTorch sees them: `SymInt`s that hold a size of the graph, and tensors of those.

Each also has a **hint**, which is its value in the run at hand. So the model really runs, and its
owner hears whenever Python branches on such a number or asks for its plain value.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils._mode_utils import no_dispatch

from odin.frontends.torch.program import Formula
from odin.graph import sizes
from odin.graph.sizes import Dim, Size
from odin.utils import nest

_FINEST = 1024  # the largest denominator of a float whose products with sizes are exact
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class TooSmallError(BaseException):
    """The hints are too small, or no multiple of a stride. An `except Exception` lets it pass."""


class Claim(NamedTuple):
    """That `size` is "zero", "nonzero" or "nonnegative". It is true at the hints."""

    size: Dim
    kind: str

    def holds(self) -> bool:
        """Whether it is true whatever the free sizes are."""
        if self.kind == "nonzero":
            return sizes.is_nonnegative(self.size - 1) or sizes.is_nonnegative(-self.size - 1)
        return self.size == 0 if self.kind == "zero" else sizes.is_nonnegative(self.size)

    def substitute(self, values: Any) -> "Claim":
        """The same claim, with `values` in place of symbols."""
        return self._replace(size=sizes.substitute(self.size, values))


class Owner(Protocol):
    """Hears what is done with free numbers."""

    def branched(self, claims: Sequence[Claim] | None) -> None:
        """Code goes one way because these are true, or for a reason that is not known."""

    def pinned(self) -> None:
        """Code gets a hint as a plain number."""

    def spelled(self) -> None:
        """Code gets a text in place of the number."""


def _ratio(x: Any) -> tuple[Dim, Dim] | None:
    """A number as an exact quotient of sizes, whose denominator is positive, if it is one."""
    if isinstance(x, int | Size):
        return x, 1
    if isinstance(x, float):
        is_exact = math.isfinite(x) and x.as_integer_ratio()[1] <= _FINEST
        return x.as_integer_ratio() if is_exact else None
    parts: list[Any] = [] if x is None else list(map(_ratio, x.operands))
    if len(parts) != 2 or None in parts:
        return parts[0] if x is not None and x.name == "float" else None
    (a, b), (c, d) = parts
    if x.name == "divide" and sizes.is_nonnegative(c):
        return a * d, b * c
    tops = {"add": a * d + c * b, "subtract": a * d - c * b, "multiply": a * c}
    return (tops[x.name], b * d) if x.name in tops else None


def _arithmetic(on_hints: Callable[..., Any], name: str, on_sizes: Any = None) -> Any:
    """A method of `Number`. For floats, it gives a `Formula` with the op `name` of `K`."""

    def method(*operands: "Number") -> "Number":
        hint, values = on_hints(*(x.hint for x in operands)), tuple(x.value for x in operands)
        if all(x._is_fixed for x in operands):
            return operands[0].like(hint, hint)
        if any(value is None for value in values):
            return operands[0].like(hint, None)
        is_float = isinstance(hint, float)
        return operands[0].like(hint, Formula(name, values) if is_float else on_sizes(*values))

    return method


def _comparison(on_hints: Callable[[Any, Any], bool]) -> Any:
    def method(a: "Number", b: "Number") -> "Number":
        hint, difference = on_hints(a.hint, b.hint), _ratio(a.sub(b).value)
        if difference is None:
            return a.like(hint, () if a._is_fixed and b._is_fixed else None)
        size = difference[0]
        if on_hints in (operator.eq, operator.ne):
            return a.like(hint, (Claim(size, "zero" if a.hint == b.hint else "nonzero"),))
        is_above = on_hints(1, 0) == hint
        gap = 0 if on_hints(0, 0) == hint else 1
        return a.like(hint, (Claim((size if is_above else -size) - gap, "nonnegative"),))

    return method


def _logic(on_hints: Callable[..., bool]) -> Any:
    def method(*operands: "Number") -> "Number":
        claims = [x.value for x in operands]
        hint = on_hints(*(x.hint for x in operands))
        return operands[0].like(hint, None if None in claims else sum(claims, ()))

    return method


def _rounding(on_hints: Callable[[Any], int], on_sizes: Callable[[Dim, Dim], Any]) -> Any:
    def method(x: "Number") -> "Number":
        ratio = _ratio(x.value)
        return x.like(on_hints(x.hint), ratio and on_sizes(*ratio))

    return method


def _ceiling(a: Dim, b: Dim) -> Dim:
    return sizes.floordiv(a + b - 1, b)


def _truncated(a: Dim, b: Dim) -> Dim:
    return sizes.floordiv(sizes.maximum(a, 0), b) - sizes.floordiv(sizes.maximum(-a, 0), b)


def _power(a: Dim, b: Dim) -> Dim | None:
    return sizes.product([a] * b) if isinstance(b, int) else None


class Number:
    """The node inside a `SymInt`, `SymFloat` or `SymBool`, with the methods that PyTorch calls.

    `value` is a size, a `Formula` or the claims that decide a truth value. It is None if the graph
    cannot hold the number, as with a stride.
    """

    def __init__(self, owner: Owner, hint: Any, value: Any) -> None:
        self.owner, self.hint, self.value = owner, hint, value

    def like(self, hint: Any, value: Any) -> "Number":
        """Another number of the same owner."""
        return Number(self.owner, hint, value)

    add = _arithmetic(operator.add, "add", operator.add)
    sub = _arithmetic(operator.sub, "subtract", operator.sub)
    mul = _arithmetic(operator.mul, "multiply", operator.mul)
    neg = _arithmetic(operator.neg, "negative", operator.neg)
    abs = _arithmetic(abs, "abs", lambda a: sizes.maximum(a, -a))
    mod = _arithmetic(operator.mod, "mod", lambda a, b: a - sizes.floordiv(a, b) * b)
    floordiv = int_floordiv = _arithmetic(operator.floordiv, "floor_divide", sizes.floordiv)
    truediv = int_truediv = float_truediv = _arithmetic(operator.truediv, "divide")
    pow = float_pow = pow_by_natural = _arithmetic(operator.pow, "power", _power)
    sym_max = _arithmetic(max, "maximum", sizes.maximum)
    sym_min = _arithmetic(min, "minimum", sizes.minimum)
    sym_float = _arithmetic(float, "float")
    floor = _rounding(math.floor, sizes.floordiv)
    ceil = _rounding(math.ceil, _ceiling)
    trunc = _rounding(math.trunc, _truncated)
    eq, ne = _comparison(operator.eq), _comparison(operator.ne)
    lt, le = _comparison(operator.lt), _comparison(operator.le)
    gt, ge = _comparison(operator.gt), _comparison(operator.ge)
    sym_and = _logic(operator.and_)
    sym_or = _logic(operator.or_)
    sym_not = _logic(operator.not_)

    def _truth(self, *place: Any) -> Any:
        self.owner.branched(self.value)
        return self.hint

    def _plain(self, *place: Any) -> Any:
        if not self._is_fixed:
            self.owner.pinned()
        return self.hint

    def _constant(self, x: Any) -> "Number":
        return self.like(x, () if isinstance(x, bool) else x)

    bool_ = guard_bool = expect_true = _truth
    guard_size_oblivious = guard_or_true = guard_or_false = _truth
    int_ = guard_int = guard_float = _plain
    wrap_int = wrap_float = wrap_bool = _constant

    def is_constant(self) -> bool:
        """Whether it is a plain integer in disguise."""
        return isinstance(self.value, int)

    @property
    def _is_fixed(self) -> bool:
        return isinstance(self.value, int | float)

    def statically_known_true(self, *place: Any) -> bool:
        """Whether it is true for all sizes."""
        return self.hint and self.value is not None and all(x.holds() for x in self.value)

    def maybe_as_int(self) -> int | None:
        """Its value, if that is the same for all sizes."""
        return self.value if isinstance(self.value, int) else None

    def is_int(self) -> bool:
        """Whether it belongs in a `SymInt`."""
        return type(self.hint) is int

    def is_float(self) -> bool:
        """Whether it belongs in a `SymFloat`."""
        return type(self.hint) is float

    def is_bool(self) -> bool:
        """Whether it belongs in a `SymBool`."""
        return type(self.hint) is bool

    def is_nested_int(self) -> bool:
        """Whether it is the size of a ragged axis."""
        return False

    def has_hint(self) -> bool:
        """Whether code may branch on it."""
        return True

    def _itself(self) -> "Number":
        return self

    def _text(self) -> Any:
        if self._is_fixed:
            return repr(self.hint)
        self.owner.spelled()
        return "None"  # as a free axis reads in a shape

    clone = pos = _itself
    str = _graph_repr = _text


def is_free(x: Any) -> bool:
    """Whether `x` is a number that follows from free sizes."""
    return isinstance(x, _SYMBOLIC)


def symbolic(owner: Owner, hint: int, size: Dim | None) -> Any:
    """`size` as PyTorch takes it."""
    return size if isinstance(size, int) else torch.SymInt(Number(owner, hint, size))


def size_of(x: Any) -> Any:
    """The reverse of `symbolic`."""
    return x.node.value if is_free(x) else x


def applied(name: str, function: Callable[..., float], x: Any) -> Any:
    """`function(x)` for a free number. `name` is that of the same op in `K`."""
    return torch.SymFloat(_arithmetic(function, name)(x.node))


def concrete(values: Any) -> Any:
    """A nest with hints for its free numbers, and plain tensors for its `FreeTensor`s."""

    def plain(x: Any) -> Any:
        return x.plain if isinstance(x, FreeTensor) else x.node.hint if is_free(x) else x

    return nest.map_leaves(plain, values)


class FreeTensor(torch.Tensor):
    """Stands for the tensor `plain`, whose shape is one of those that `dims` allow."""

    plain: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, owner: Owner, plain: torch.Tensor, dims: Sequence[Dim]) -> Any:
        x = cls._make_wrapper_subclass(
            cls, *_layout(owner, plain, dims), dtype=plain.dtype, device=plain.device
        )
        x.plain = plain
        return x

    def reshaped(self, owner: Owner, dims: Sequence[Dim]) -> None:
        """Follow `plain`, whose shape an op has changed in place."""
        with no_dispatch(), torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):
            self.as_strided_(*_layout(owner, self.plain, dims))

    @classmethod
    def __torch_dispatch__(cls, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*concrete(args), **concrete(kwargs or {}))


def _layout(owner: Owner, x: torch.Tensor, dims: Sequence[Dim]) -> tuple[list[Any], list[Any]]:
    number = functools.partial(symbolic, owner)
    shape = [number(hint, size) for hint, size in zip(x.shape, dims, strict=True)]
    return shape, [number(hint, hint if hint < 2 else None) for hint in x.stride()]
