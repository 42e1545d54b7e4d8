"""Plain loops for the ops that NumPy lacks."""

import math

import numpy as np

__all__ = ["conv", "conv_transpose", "pool", "scatter_add", "top_k"]


def _windows(space, size, strides, pad, dilation):
    """The output's shape, and for each output the `(cell of the window, real input)` pairs."""
    size, strides, dilation = (np.broadcast_to(v, len(space)) for v in (size, strides, dilation))
    span = (size - 1) * dilation + 1
    counts = -(-(space - (span - 1) * (pad == "valid")) // strides)
    same = np.maximum((counts - 1) * strides + span - space, 0) // 2
    before = {"valid": 0, "same": same, "causal": span - 1}[pad]
    found = {}
    for out in np.ndindex(*counts):
        cells = ((cell, out * strides + cell * dilation - before) for cell in np.ndindex(*size))
        found[out] = [(cell, at) for cell, at in cells if ((at >= 0) & (at < space)).all()]
    return counts, found


def conv(x, filters, strides=1, pad="valid", dilation=1):
    counts, windows = _windows(x.shape[1:-1], filters.shape[:-2], strides, pad, dilation)
    y = np.zeros((len(x), *counts, filters.shape[-1]), x.dtype)
    for out, cells in windows.items():
        y[:, *out] = sum(x[:, *at] @ filters[cell] for cell, at in cells)
    return y


def conv_transpose(x, filters, strides=1, pad="valid", dilation=1):
    size, space = np.array(filters.shape[:-2]), np.array(x.shape[1:-1])
    overhang = (size - 1) * dilation + 1 - strides
    counts = space * strides + overhang * (pad == "valid")
    before = np.maximum(overhang, 0) // 2 * (pad == "same")
    y = np.zeros((len(x), *counts, filters.shape[-1]), x.dtype)
    for at in np.ndindex(*space):
        for cell in np.ndindex(*size):
            out = np.multiply(at, strides) + np.multiply(cell, dilation) - before
            if ((out >= 0) & (out < counts)).all():
                y[:, *out] += x[:, *at] @ filters[cell]
    return y


def pool(x, size, mode="max", strides=None, pad="valid"):
    counts, windows = _windows(x.shape[1:-1], size, strides or size, pad, 1)
    y = np.zeros((len(x), *counts, x.shape[-1]), x.dtype)
    for out, cells in windows.items():
        y[:, *out] = (np.max if mode == "max" else np.mean)([x[:, *at] for _, at in cells], 0)
    return y


def scatter_add(x, indices, updates, axis=0):
    result = x.copy()
    if isinstance(indices, tuple):
        key = indices
    elif x.ndim == indices.ndim == np.ndim(updates):
        key = list(np.indices(indices.shape))
        key[axis] = indices
    else:
        key = [slice(None)] * axis + [indices]
    np.add.at(result, tuple(key), updates)
    return result


def top_k(x, k, axis=-1):
    def best(row):
        keys = [(0, 0) if math.isnan(v) else (1, -v) for v in row.tolist()]
        return sorted(range(len(row)), key=keys.__getitem__)[:k]

    indices = np.apply_along_axis(best, axis, x)
    return np.take_along_axis(x, indices, axis), indices
