"""Convolution, and its two adjoints. The gradients of each are the other two.

The input is `(*rows, *space, in)`, the filters `(*size, in // groups, out)` and the output
`(*rows, *counts, out)`. All three primitives have the same attributes:

- `strides` and `dilation`, for each spatial axis, and `groups`;
- `before` and `after`, the zeros around each spatial axis of the input;
- `dims`, the spatial sizes of their own result: `counts`, `space` or `size`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from odin.graph import long_sums, sizes
from odin.graph.dtypes import FLOATS
from odin.graph.primitives.definition import Primitive, Ties, Type
from odin.graph.requirements import ShapeRule
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor

INPUT, FILTERS, OUTPUT = range(3)  # each primitive gives one of these from the other two, in order
_PATCH_ELEMENTS = 2**22  # copied at a time, so that a large batch needs little extra memory


def _shapes(gives: int, a: Dims, b: Dims, dims: Dims, groups: int) -> list[Any]:
    """The shapes of the input, the filters and the output, from those of two of them."""
    rows = a[: -len(dims) - 1] if gives != INPUT else b[: -len(dims) - 1]
    if gives == INPUT:
        return [(*rows, *dims, a[-2] * groups), a, b]
    if gives == FILTERS:
        return [a, (*dims, sizes.floordiv(a[-1], groups), b[-1]), b]
    return [a, b, (*rows, *dims, b[-1])]


def _define(name: str, gives: int, compute: Callable[..., None]) -> Primitive:
    def infer(
        rule: ShapeRule,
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
        before, after = attrs["before"], attrs["after"]
        # An input is made together with its padding, which is cut off in the end.
        made = tuple(np.add(before, after) + dims) if gives == INPUT else dims
        arrays, shape = [a, b], _shapes(gives, a.shape, b.shape, made, groups)[gives]
        arrays.insert(gives, np.zeros(shape, a.dtype))
        x, w, y = arrays
        if w.size and y.size:
            whole = x if gives == INPUT else padded(x, before, after)
            seen = windows(whole, w.shape[:-2], attrs["strides"], attrs["dilation"])
            compute(seen, w, y, groups)
        if gives != INPUT:
            return arrays[gives]
        inside: Any = (slice(start, start + n) for start, n in zip(before, dims, strict=True))
        return np.asarray(x[..., *inside, :])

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


def is_padded(node: Tensor) -> bool:
    """Whether a convolution may put zeros around its input."""
    return {*node.attrs["before"], *node.attrs["after"]} != {0}


def _gradient(node: Tensor, g: Tensor, i: int) -> Tensor:
    gives, rank = CONVOLUTIONS.index(node.op), len(node.attrs["dims"])
    wanted, tensors = i + (i >= gives), parts(node)
    tensors[gives] = g
    dims = tensors.pop(wanted).dims
    space = dims[:rank] if wanted == FILTERS else dims[-rank - 1 : -1]
    return CONVOLUTIONS[wanted](*tensors, **node.attrs | {"dims": space})


def padded(x: np.ndarray, before: Any, after: Any, fill: Any = 0) -> np.ndarray:
    """An input with `fill` around each spatial axis; `x` itself if there is none to add."""
    rows = [(0, 0)] * (x.ndim - len(before) - 1)
    widths = [*rows, *zip(before, after, strict=True), (0, 0)]
    return np.pad(x, widths, constant_values=fill) if any(before) or any(after) else x


def windows(x: np.ndarray, size: Sequence[int], strides: Any, dilation: Any) -> np.ndarray:
    """Each window of a padded input, as a view `(*rows, *counts, in, *size)`."""
    spans = [(n - 1) * gap + 1 for n, gap in zip(size, dilation, strict=True)]
    axes: Any = tuple(range(-len(size) - 1, -1))
    view = sliding_window_view(x, spans, axes, writeable=x.flags.writeable)
    steps: Any = (slice(None, None, step) for step in (*strides, 1, *dilation))
    return view[..., *steps]


def _by_group(x: np.ndarray, groups: int) -> np.ndarray:
    """`(..., channels)` as `(groups, positions, channels of a group)`."""
    return x.reshape(np.prod(x.shape[:-1]), groups, x.shape[-1] // groups).swapaxes(0, 1)


def fill_output(seen: np.ndarray, w: np.ndarray, y: np.ndarray, groups: int) -> None:
    """Put the output into the zeros `y`, given the `windows` of the input."""
    if groups > 1 and w.shape[-2] == 1:  # depthwise: a product would have nothing to add up
        total = y.reshape(*y.shape[:-1], groups, y.shape[-1] // groups)
        for cell in np.ndindex(w.shape[:-2]):
            total += seen[..., *cell, None] * w[cell].reshape(groups, -1)
        return
    grouped = seen.reshape(*y.shape[:-1], groups, w.shape[-2], *w.shape[:-2])
    grouped = np.moveaxis(grouped, (y.ndim - 1, y.ndim), (0, -1))
    weights = _by_group(w, groups)
    rows = max(1, _PATCH_ELEMENTS * len(y) // max(seen.size, 1))
    for start in range(0, len(y), rows):
        patches = grouped[:, start : start + rows].reshape(groups, -1, weights.shape[1])
        _by_group(y[start : start + rows], groups)[:] = long_sums.matmul(patches, weights)


def _fill_filters(seen: np.ndarray, w: np.ndarray, y: np.ndarray, groups: int) -> None:
    for cell in np.ndindex(w.shape[:-2]):
        tap = _by_group(seen[..., *cell], groups)
        _by_group(w[cell], groups)[:] = long_sums.matmul(tap.mT, _by_group(y, groups))


def _fill_input(seen: np.ndarray, w: np.ndarray, y: np.ndarray, groups: int) -> None:
    for cell in np.ndindex(w.shape[:-2]):
        term = long_sums.matmul(_by_group(y, groups), _by_group(w[cell], groups).mT)
        tap = seen[..., *cell]
        tap += term.swapaxes(0, 1).reshape(tap.shape)


CONV_INPUT = _define("conv_input", INPUT, _fill_input)
CONV_FILTERS = _define("conv_filters", FILTERS, _fill_filters)
CONV = _define("conv", OUTPUT, fill_output)
CONVOLUTIONS = (CONV_INPUT, CONV_FILTERS, CONV)
