"""Convolution, and its two adjoints. The gradients of each are the other two.

The input is `(*rows, *space, in)`, the filters `(*size, in // groups, out)` and the output
`(*rows, *counts, out)`. All three primitives have the same attributes:

- `strides` and `dilation`, for each spatial axis, and `groups`;
- `before` and `after`, the zeros around each spatial axis of the input;
- `dims`, the spatial sizes of their own result: `counts`, `space` or `size`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.primitives.definition import Primitive, Ties, Type
from odin.graph.requirements import Rule
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor

INPUT, FILTERS, OUTPUT = range(3)  # each primitive gives one of these from the other two, in order


def _shapes(gives: int, a: Dims, b: Dims, dims: Dims, groups: int) -> list[Any]:
    """The shapes of the input, the filters and the output, from those of two of them."""
    rows = a[: -len(dims) - 1] if gives != INPUT else b[: -len(dims) - 1]
    if gives == INPUT:
        return [(*rows, *dims, a[-2] * groups), a, b]
    if gives == FILTERS:
        return [a, (*dims, sizes.floordiv(a[-1], groups), b[-1]), b]
    return [a, b, (*rows, *dims, b[-1])]


def _define(name: str, gives: int, compute: Callable[..., np.ndarray]) -> Primitive:
    def infer(
        rule: Rule,
        a: Tensor,
        b: Tensor,
        *,
        strides: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        before: Dims,
        after: Dims,
        dims: Dims,
    ) -> Type:
        rank = len(dims)
        rule.check(0 < rank <= min(a.ndim, b.ndim) - 2, f"bad shapes {a.shape} and {b.shape}")
        rule.check({*map(len, (strides, dilation, before, after))} == {rank}, "bad attributes")
        rule.check(min(*strides, *dilation, groups) > 0, "bad attributes")
        x, w, y = shapes = _shapes(gives, a.dims, b.dims, rule.valid(dims), groups)
        size = w[:-2]
        rule.check(len(size) == rank and all(isinstance(n, int) and n for n in size), "bad filters")
        rule.same_dims((*x[: -rank - 1], x[-1], w[-1]), (*y[: -rank - 1], w[-2] * groups, y[-1]))
        rule.same(sizes.floordiv(w[-1], groups) * groups, w[-1], "the groups are not of one size")
        for i, stride in enumerate(strides):
            length = sum(rule.valid((before[i], after[i])), x[i - rank - 1])
            reach = (y[i - rank - 1] - 1) * stride + (size[i] - 1) * dilation[i] + 1
            rule.at_most(reach, length, "a window reaches past the input")
            rule.at_most(length + 1, reach + stride, "a window is left out")
        return shapes[gives], rule.dtype(FLOATS, a, b)

    def run(a: np.ndarray, b: np.ndarray, *, dims: Dims, groups: int, **attrs: Any) -> np.ndarray:
        arrays, shape = [a, b], _shapes(gives, a.shape, b.shape, dims, groups)[gives]
        arrays.insert(gives, np.zeros(shape, a.dtype))
        return compute(*arrays, groups, **attrs)

    def ties(node: Tensor) -> Ties:
        rows = 0 if gives == FILTERS else node.ndim - len(node.attrs["dims"]) - 1
        return [
            [
                axis if axis < rows and i + (i >= gives) != FILTERS else None
                for axis in range(x.ndim)
            ]
            for i, x in enumerate(node.inputs)
        ]

    return Primitive(
        *(name, infer, run, _gradient, ties),
        over_time=None,
        weights=lambda node: None if gives == FILTERS else parts(node)[FILTERS],
        adds_steps=lambda node: gives == FILTERS,
    )


def parts(node: Tensor) -> list[Tensor]:
    """The input, the filters and the output, of which one is `node` itself."""
    tensors = list(node.inputs)
    tensors.insert(CONVOLUTIONS.index(node.op), node)
    return tensors


def _gradient(node: Tensor, g: Tensor, i: int) -> Tensor:
    gives, rank = CONVOLUTIONS.index(node.op), len(node.attrs["dims"])
    wanted, tensors = i + (i >= gives), parts(node)
    tensors[gives] = g
    dims = tensors.pop(wanted).dims
    space = dims[:rank] if wanted == FILTERS else dims[-rank - 1 : -1]
    return CONVOLUTIONS[wanted](*tensors, **node.attrs | {"dims": space})


def _padded(x: np.ndarray, before: Any, after: Any, **_: Any) -> np.ndarray:
    rows = [(0, 0)] * (x.ndim - len(before) - 1)
    return np.pad(x, [*rows, *zip(before, after, strict=True), (0, 0)])


def _cells(
    w: np.ndarray, y: np.ndarray, strides: Any, dilation: Any, **_: Any
) -> Iterator[tuple[Any, Any]]:
    """Each cell of the filters, and the index of what it meets in the padded input."""
    for cell in np.ndindex(w.shape[:-2]):
        axes = zip(cell, dilation, y.shape[-len(cell) - 1 : -1], strides, strict=True)
        yield cell, (..., *(slice(i * d, i * d + n * s, s) for i, d, n, s in axes), slice(None))


def _by_group(x: np.ndarray, groups: int) -> np.ndarray:
    """`(..., channels)` as `(groups, positions, channels of a group)`."""
    return x.reshape(np.prod(x.shape[:-1]), groups, x.shape[-1] // groups).swapaxes(0, 1)


def _output(x: np.ndarray, w: np.ndarray, y: np.ndarray, groups: int, **attrs: Any) -> np.ndarray:
    x, total = _padded(x, **attrs), _by_group(y, groups)
    for cell, seen in _cells(w, y, **attrs):
        total += _by_group(x[seen], groups) @ _by_group(w[cell], groups)
    return y


def _filters(x: np.ndarray, w: np.ndarray, y: np.ndarray, groups: int, **attrs: Any) -> np.ndarray:
    x = _padded(x, **attrs)
    for cell, seen in _cells(w, y, **attrs):
        _by_group(w[cell], groups)[:] = _by_group(x[seen], groups).mT @ _by_group(y, groups)
    return w


def _input(x: np.ndarray, w: np.ndarray, y: np.ndarray, groups: int, **attrs: Any) -> np.ndarray:
    total, before = _padded(x, **attrs), attrs["before"]
    for cell, seen in _cells(w, y, **attrs):
        term = _by_group(y, groups) @ _by_group(w[cell], groups).mT
        total[seen] += term.swapaxes(0, 1).reshape(total[seen].shape)
    space = zip(before, x.shape[-len(before) - 1 : -1], strict=True)
    inside: Any = (..., *(slice(start, start + n) for start, n in space), slice(None))
    return np.asarray(total[inside])


CONV_INPUT = _define("conv_input", INPUT, _input)
CONV_FILTERS = _define("conv_filters", FILTERS, _filters)
CONV = _define("conv", OUTPUT, _output)
CONVOLUTIONS = (CONV_INPUT, CONV_FILTERS, CONV)
