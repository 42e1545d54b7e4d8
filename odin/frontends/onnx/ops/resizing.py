"""`Resize`, one axis after another."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from odin import backend as K
from odin.frontends.core.folding import known_array, known_sizes
from odin.frontends.core.report import refuse_unless
from odin.frontends.onnx.ops.table import chosen, expect, rule
from odin.graph import sizes as size_functions
from odin.graph.ops.coerce import as_axes
from odin.graph.ops.gathering import gather
from odin.graph.primitives.leaves import size_tensor
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

# Where on the old axis, of size `old`, the positions `i` of the new one lie. Runtimes work in
# float32, and that decides which neighbour is the nearest.
_COORDINATES: dict[str, Callable[..., Any]] = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: K.where(new > 1, (i + 0.5) / scale - 0.5, 0),
    "half_pixel_symmetric": lambda i, scale, old, new: (
        old / 2 * (1 - new / (scale * old)) + (i + 0.5) / scale - 0.5
    ),
    "align_corners": lambda i, scale, old, new: i * (old - 1) / K.maximum(new - 1, 1),
}
_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "floor": K.floor,
    "ceil": K.ceil,
    "round_prefer_floor": lambda at: K.ceil(_tied(at) - 0.5),
    "round_prefer_ceil": lambda at: K.floor(_tied(at) + 0.5),
}
# With these, a whole scale repeats each element, which a stream can follow.
_REPEATS = {("asymmetric", "floor")} | {
    (mode, f"round_prefer_{side}")
    for mode in ("half_pixel", "pytorch_half_pixel")
    for side in ("floor", "ceil")
}


def _tied(at: Tensor) -> Any:
    """A position that only rounding keeps from the middle of two cells is in that middle."""
    middle = K.floor(at) + 0.5
    return K.where(abs(at - middle) <= 1e-6, middle, at)


def _cubic(distance: Tensor, a: float) -> Any:
    inner = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return K.where(distance <= 1, inner, a * (((distance - 5) * distance + 8) * distance - 4))


def _scaled_size(size: Dim, scale: float) -> Dim:
    expect(scale > 0, f"it has a scale of {scale}")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    exact = Fraction(scale)
    refuse_unless(
        exact.denominator <= 1024, f"a scale of {scale:.4g} needs an axis of a fixed size"
    )
    return size_functions.floordiv(size * exact.numerator, exact.denominator)


def _float(size: Dim) -> Any:
    return K.cast(size_tensor(size), "float32")


@rule("Resize")
def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Any = None,
    sizes: Tensor | None = None,
    *,
    version: int,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    if version < 11:
        return _upsample(x, roi, mode=mode)
    refuse_unless(not antialias, "antialias=1 is not supported")
    refuse_unless(mode == "nearest" or x.dtype.startswith("float"), "it interpolates integers")
    chosen({"stretch": None}, keep_aspect_ratio_policy, "keep_aspect_ratio_policy")
    locate = chosen(_COORDINATES, coordinate_transformation_mode, "coordinate_transformation_mode")
    offsets = chosen({"nearest": (), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}, mode, "mode")
    repeats = mode == "nearest" and (coordinate_transformation_mode, nearest_mode) in _REPEATS
    refuse_unless(
        (mode, coordinate_transformation_mode) != ("nearest", "half_pixel_symmetric"),
        "runtimes disagree on the nearest neighbour with half_pixel_symmetric",
    )
    targets = _targets(x, as_axes(axes, x.ndim), scales, sizes)
    # As in ONNX Runtime and PyTorch, scales that change no size change nothing.
    change = sum(abs(size_tensor(new - x.dims[axis])) for axis, new, _ in targets)

    for axis, new, scale in targets:
        old = x.dims[axis]
        if new == old and scale in (1, None):
            continue
        factor = size_functions.floordiv(new, old)
        if repeats and isinstance(factor, int) and new == old * factor and scale in (factor, None):
            x = K.repeat(x, factor, axis)
            continue
        if scale is None:
            ratio = _float(new) / _float(old)
        else:
            ratio = K.where(change > 0, K.constant(scale, "float32"), 1)
        at = locate(K.arange(new, dtype="float32"), ratio, _float(old), _float(new))
        if mode == "nearest":
            x = _at(x, axis, chosen(_ROUNDINGS, nearest_mode, "nearest_mode")(at))
            continue
        at = K.clip(at, 0, _float(old - 1)) if mode == "linear" else at
        cells = [K.floor(at) + offset for offset in offsets]
        distances = [K.cast(abs(at - cell), x.dtype) for cell in cells]
        weights = [1 - d if mode == "linear" else _cubic(d, cubic_coeff_a) for d in distances]
        if exclude_outside:
            inside = [(cell >= 0) & (cell < _float(old)) for cell in cells]
            weights = [K.where(flags, w, 0) for flags, w in zip(inside, weights, strict=True)]
            weights = [w / sum(weights) for w in weights]
        spread = [K.expand_dims(w, range(1, x.ndim - axis)) for w in weights]
        terms = [_at(x, axis, cell) * w for cell, w in zip(cells, spread, strict=True)]
        x = sum(terms[1:], terms[0])
    return x


def _targets(
    x: Tensor, axes: Sequence[int], scales: Any, sizes: Tensor | None
) -> list[tuple[int, Dim, float | None]]:
    """Each axis, its new size, and its scale if that is given."""
    if sizes is not None and sizes.shape != (0,):
        return [(a, n, None) for a, n in zip(axes, known_sizes(sizes, "its sizes"), strict=True)]
    factors = zip(axes, _numbers(scales), strict=True)
    return [(axis, _scaled_size(x.dims[axis], scale), scale) for axis, scale in factors]


def _numbers(scales: Any) -> Any:
    return known_array(scales, "its scales").tolist() if isinstance(scales, Tensor) else scales


def _at(x: Tensor, axis: int, cells: Tensor) -> Any:
    """The elements at `cells`, which are whole floats, or at the nearest end of the axis."""
    last = size_tensor(x.dims[axis] - 1)
    return gather(x, K.clip(K.cast(cells, "int64"), 0, last), axis)


@rule("Upsample")
def _upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Any:
    refuse_unless(min(_numbers(scales)) >= 1, "before opset 11, its scales must be 1 or more")
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return _resize(x, None, scales, version=11, mode=mode, **options)
