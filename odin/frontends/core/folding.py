"""What a tensor is known to hold while a model is imported: constants, or sizes that may be free.

Other libraries compute shapes, axes and conditions with ordinary ops. An importer translates those
like any others, and asks here where a rule needs the value. Only that much is computed.
"""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from odin.frontends.core.report import refuse_unless
from odin.frontends.core.size_arithmetic import SizeArithmetic, factors, nesting, whole_roots
from odin.graph import sizes, walk
from odin.graph.context import holding
from odin.graph.dtypes import FLOATS, INTEGERS
from odin.graph.ops.coerce import as_tensor, stacked
from odin.graph.primitives.convolution import CONVOLUTIONS
from odin.graph.primitives.elementwise import CAST, SQRT, cast, require
from odin.graph.primitives.leaves import ARGUMENT, CONSTANT, SIZE, argument, size_tensor
from odin.graph.primitives.linalg import CHOLESKY, LU, SOLVE
from odin.graph.primitives.movement import reshape
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.sizes import Dim, Dims, Symbol
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable
from odin.utils.tensorfile import FormatError

MOST_ELEMENTS = 2**26
"""The limit on one value that a model makes from constants alone, and on all that is computed."""
_MOST_SIZES = 64  # in one array of sizes
_MOST_FACTORS = 2048  # in the size of an axis, written out. A slice may multiply them.
_MOST_NESTED = 100  # functions in the size of an axis. Each stride adds one, and walks recurse.
_MOST_READ = 2**14  # numbers that a rule reads from one tensor: sizes, axes or scales
_COSTLY = (*CONVOLUTIONS, CHOLESKY, LU, SOLVE)  # as products do, they outgrow their elements


class UnknownValueError(NotImplementedError):
    """A rule needs a value that only a call can tell."""


class _Source(enum.IntEnum):
    """The least known thing that a value depends on."""

    CONSTANTS = 0  # sizes too
    WEIGHTS = 1
    LOOPS = 2  # which are not run
    INPUTS = 3


class _Folding:
    """What has been found out in one import."""

    def __init__(self) -> None:
        self.sources: dict[Tensor, _Source] = {}
        self.values: dict[Tensor, np.ndarray | None] = {}
        self.arithmetic = SizeArithmetic()
        self.computed = 0
        self.measured: dict[Tensor, None] = {}  # the nodes behind each shape or value that was read

    def source(self, x: Tensor) -> _Source:
        for node in walk.toposort([x], self.sources):
            if node not in self.sources:
                own = _Source.INPUTS if node.op.compute is None else _Source.CONSTANTS
                own = _Source.WEIGHTS if isinstance(node, Variable) else own
                own = _Source.LOOPS if node.op in (SCAN, RESULT) else own
                self.sources[node] = max([own, *(self.sources[y] for y in node.inputs)])
        return self.sources[x]

    def value(self, x: Tensor) -> np.ndarray | None:
        if self.source(x) >= _Source.LOOPS:
            return None
        for node in walk.toposort([x], self.values):
            if node not in self.values:
                self.values[node] = self._compute(node)
        return self.values[x]

    def _compute(self, node: Tensor) -> np.ndarray | None:
        if isinstance(node, Variable):
            return np.asarray(node.storage)
        if node.op is CONSTANT:
            return np.asarray(node.attrs["value"])
        if node.op is SIZE:
            return np.array(node.attrs["size"], object)
        if node.requirements:
            self.measured[node] = None
        operands: list[Any] = [self.values[x] for x in node.inputs]
        if node.op is CAST and node.dtype in INTEGERS and node.inputs[0].op is SQRT:
            squares = self.values[node.inputs[0].inputs[0]]
            if squares is not None and squares.dtype == object:
                return whole_roots(squares)
        count = _elements(node)
        if count is None or walk.free_sizes(node) or any(x is None for x in operands):
            return None
        if node.op.product or node.op in _COSTLY:
            return None
        if any(x.dtype == object for x in operands):
            return self.arithmetic.compute(node, operands) if count <= _MOST_SIZES else None
        self.computed += max([count, *(x.size for x in operands)])
        if self.computed > MOST_ELEMENTS:
            raise _beyond_limit(f"its shapes and conditions need {self.computed:,} elements")
        assert node.op.compute is not None
        with np.errstate(all="ignore"):
            return np.asarray(node.op.compute(*operands, **node.attrs))


_current: ContextVar[_Folding] = ContextVar("folding")


@contextmanager
def folding() -> Iterator[None]:
    """The block in which one model is translated. The functions below work only inside it."""
    with holding(_current, _Folding()):
        yield


def _elements(x: Tensor) -> int | None:
    count = sizes.product(x.dims)
    return count if isinstance(count, int) and None not in x.shape else None


def _beyond_limit(what: str) -> FormatError:
    return FormatError(
        f"the model is beyond the limit of {MOST_ELEMENTS:,} elements computed from constants: "
        f"{what}. Store such an array in the model, or make it an input"
    )


def arithmetic() -> SizeArithmetic:
    """The functions of sizes, with all that the import has learnt about them."""
    return _current.get().arithmetic


def step_counter() -> tuple[Tensor, Symbol]:
    """An argument that counts the steps of a loop, and the symbol that stands for its value."""
    counter = argument((), "int64")
    symbol = Symbol(counter)
    _current.get().sources[counter] = _Source.CONSTANTS
    _current.get().values[counter] = np.array(sizes.of_atom(symbol), object)
    return counter, symbol


def counts_steps(size: Dim) -> bool:
    """Whether `size` depends on a `step_counter`, so that no axis can have it."""
    return any(symbol.source.op is ARGUMENT for symbol in sizes.symbols(size))


def known_by_step(x: Tensor) -> np.ndarray | None:
    """As `known`, but the sizes may depend on a `step_counter`."""
    value = _current.get().value(x)
    return None if value is not None and value.dtype == object and x.dtype in FLOATS else value


def known(x: Tensor) -> np.ndarray | None:
    """What `x` holds, unless that depends on the values of inputs. Do not change the array.

    If it holds a free size, its dtype is `object`, and a truth value is the size 0 or 1.
    """
    value = known_by_step(x)
    if value is not None and value.dtype == object and any(map(counts_steps, value.flat)):
        return None
    return value


def known_for_good(x: Tensor) -> np.ndarray | None:
    """As `known`, but None if training could change it."""
    return known(x) if _current.get().source(x) is _Source.CONSTANTS else None


def _read(x: Tensor, what: str) -> np.ndarray | None:
    if (_elements(x) or 0) > _MOST_READ:
        raise NotImplementedError(f"{what} may hold at most {_MOST_READ:,} numbers")
    return known(x)


def known_array(x: Tensor, what: str) -> np.ndarray:
    """The numbers in `x`, or else NotImplementedError, which says that `what` must be constant."""
    value = _read(x, what)
    if value is None or value.dtype == object:
        raise UnknownValueError(f"{what} must be constant")
    return value


def known_sizes(x: Tensor, what: str) -> Dims:
    """The integers or free sizes in `x`, in order, or else NotImplementedError about `what`."""
    value = _read(x, what)
    if value is None:
        raise UnknownValueError(f"{what} must follow from constants and shapes")
    return tuple(value.ravel().tolist())


def from_sizes(values: Sequence[Dim], dtype: str = "int64") -> Tensor:
    """The vector that holds `values`."""
    if all(isinstance(size, int) for size in values):
        return as_tensor(np.array(values, dtype), dtype)
    return cast(stacked([size_tensor(size) for size in values], 0), dtype)


def shape_of(x: Tensor, dtype: str = "int64") -> Tensor:
    """The vector of the sizes of `x`. They hold only `with_size_checks`."""
    keep_size_checks(x)
    return from_sizes(x.dims, dtype)


def keep_size_checks(x: Tensor) -> None:
    """Let `with_size_checks` require all that `x` does of sizes, though no output may read it."""
    measured = _current.get().measured
    nodes = [node for node in walk.toposort([x], measured) if node not in measured]
    measured.update(dict.fromkeys(nodes))
    bounds = [r.right - r.left for r in walk.requirements(nodes) if not r.exact]
    for size in (*x.dims, *bounds):
        arithmetic().note_nonnegative(size)


def with_size_checks(outputs: Sequence[Tensor]) -> list[Tensor]:
    """A model's `outputs`, with the requirements of the nodes that folding left out."""
    kept = set(walk.toposort(outputs))
    dropped = (node for node in _current.get().measured if node not in kept)
    stated = set(walk.requirements(kept))
    requirements = [r for r in walk.requirements(walk.with_bodies(dropped)) if r not in stated]
    return [require(y, *requirements) for y in outputs]


def checkpoint() -> Callable[[], None]:
    """A function that forgets the shapes read from now on, for a part that may be thrown away."""
    found = _current.get()
    count, least = len(found.measured), dict(found.arithmetic.least)

    def forget() -> None:
        found.arithmetic.least = dict(least)
        while len(found.measured) > count:
            found.measured.popitem()

    return forget


def folded(x: Tensor) -> Tensor:
    """The result `x` of an op, as plain constants and sizes if it is small and known.

    So one size of a shape does not depend on the others. What comes from weights stays as it is.

    Raises:
        FormatError: if `x` is made from constants, and has grown beyond `MOST_ELEMENTS`.
    """
    refuse_unless(
        all(factors(size) <= _MOST_FACTORS and nesting(size) <= _MOST_NESTED for size in x.dims),
        "its free sizes take too long a formula. Fix them with `shapes`",
    )
    source = _current.get().source(x)
    if source is _Source.INPUTS or x.op is CONSTANT or isinstance(x, Variable):
        return x
    count = math.prod(size for size in x.dims if isinstance(size, int))
    if count > MOST_ELEMENTS and count > _largest_stored(x):
        raise _beyond_limit(f"it makes one of shape {x.shape}")
    is_small = count <= (1 if x.dtype in FLOATS else _MOST_SIZES)
    value = known(x) if is_small and source is _Source.CONSTANTS else None
    if value is None:
        return x
    if value.dtype != object:
        return as_tensor(value, x.dtype)
    if x.dims:
        plain = reshape(from_sizes(value.ravel().tolist(), x.dtype), x.dims)
    else:
        plain = cast(size_tensor(value.item()), x.dtype)
    _current.get().values[plain] = value  # computed again, a flag would have a longer formula
    return plain


def _largest_stored(x: Tensor) -> int:
    stored = (y for y in walk.toposort([x]) if y.op is CONSTANT or isinstance(y, Variable))
    return max((sizes.estimate(y.dims) for y in stored), default=0)
