"""The torch functions that would make a free size plain before any op is recorded."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

from odin.frontends.torch.importing.sizes import TooSmallError, concrete, is_free, size_of

# The elements of an axis of a tensor, with or without that axis. None if PyTorch's own will do.
Splitter = Callable[[torch.Tensor, int, bool], Any]
_POOL = re.compile(r"(?P<kind>max|avg)_pool(?P<rank>\d)d")
_UPSAMPLING = {
    "nearest": "upsample_nearest",
    "nearest-exact": "_upsample_nearest_exact",
    **{mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear", "bicubic")},
}


class FreeCalls(torch.overrides.TorchFunctionMode):
    """Writes those calls with others."""

    def __init__(self, splitter: Splitter) -> None:
        super().__init__()
        self._splitter = splitter

    def __torch_function__(
        self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs, result = function.__name__, kwargs or {}, None
        if name in ("__getitem__", "__setitem__"):
            args = (*_selected(*args[:2]), *args[2:])
        elif name in ("unbind", "split", "chunk") and args:
            result = self._split(name, *args, **kwargs)
        elif function is torch.nn.functional.interpolate:
            result = _interpolated(*args, **kwargs)
        elif function is torch.linspace:
            result = _spaced(*args, **kwargs)
        elif pool := _POOL.fullmatch(name):
            result = _pooled_whole(pool["kind"], int(pool["rank"]), *args, **kwargs)
        return function(*args, **kwargs) if result is None else result

    def _split(self, name: str, x: torch.Tensor, *args: Any, dim: int = 0, **options: Any) -> Any:
        size, *rest = [1, *args] if name == "unbind" else [*args, *options.values()]
        dim = rest[0] if rest else dim
        length = x.shape[dim]
        if name == "split" and type(size) is int and size > 1 and is_free(length):
            if concrete(length) % size:
                raise TooSmallError
            return self._splitter(x.unflatten(dim, (length // size, size)), dim % x.ndim, False)
        if size_of(size) != (size_of(length) if name == "chunk" else 1):
            return None
        return self._splitter(x, dim, name != "unbind")


def _selected(x: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
    """`x` at the free integers in `key`, and the rest of `key`."""
    items = key if isinstance(key, tuple) else (key,)
    if not any(map(is_free, items)):
        return x, key
    axis = 0
    for i, item in enumerate(items):
        if is_free(item):
            x = x.select(axis, item)
        else:
            axis = x.ndim - sum(map(_axes, items[i:])) if item is ... else axis + _axes(item)
    return x, tuple(item for item in items if not is_free(item))


def _axes(item: Any) -> int:
    """How many axes an item of a key indexes."""
    if isinstance(item, torch.Tensor) and item.dtype is torch.bool:
        return item.ndim
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def _interpolated(
    x: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    rank = x.ndim - 2
    if mode not in _UPSAMPLING or antialias or (size is None) == (scale_factor is None):
        return None
    given = scale_factor if size is None else size
    shape = list(given) if isinstance(given, list | tuple) else [given] * rank
    scales: list[float] = []
    if size is None:
        scales = [] if recompute_scale_factor else list(map(float, shape))
        shape = [math.floor(n * factor) for n, factor in zip(x.shape[2:], shape, strict=True)]
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    op = getattr(torch.ops.aten, f"{_UPSAMPLING[mode]}{rank}d").default
    return op(x, shape, *corners, *scales)


def _spaced(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    if not is_free(steps) or not options.get("dtype", torch.float32).is_floating_point:
        return None
    places = torch.arange(steps, dtype=torch.float64) / torch.sym_max(steps - 1, 1)
    return (start + (end - start) * places).to(torch.empty((), **options))


def _pooled_whole(
    kind: str, rank: int, x: torch.Tensor, kernel_size: Any, *args: Any, **options: Any
) -> Any:
    """For a window of a free size, which must be that of its axis."""
    sizes = list(kernel_size) if isinstance(kernel_size, list | tuple) else [kernel_size] * rank
    others = [*args[1:], *(x for key, x in options.items() if key not in ("stride", "dilation"))]
    if not any(map(is_free, sizes)) or any(others) or options.get("dilation", 1) != 1:
        return None
    if sizes != list(x.shape[-rank:]):
        return None
    return getattr(torch.nn.functional, f"adaptive_{kind}_pool{rank}d")(x, 1)
