"""Layers made of layers: one after another, or side by side."""

import functools
from collections.abc import Callable, Sequence as Several
from typing import Any

from odin import backend as K
from odin.graph.tensor import Tensor
from odin.nnet.arguments import one_of
from odin.nnet.layer import Layer
from odin.nnet.masks import accepts_mask, clear

Part = Callable[..., Any]
_PAIRWISE: dict[str, Part] = {
    "sum": K.add,
    "mean": K.add,
    "product": K.multiply,
    "max": K.maximum,
    "min": K.minimum,
}


class Sequence(Layer):
    """Layers and plain functions, applied in order.

    Each gets zeros for padding, and `mask` too if it takes one. The mask changes with each
    layer's `output_mask`, and ends where a part removes the time axis, as `x[:, -1]` does.
    """

    def __init__(self, layers: Several[Part], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.layers = _checked_parts("Sequence", layers)
        self._timeless: set[int] = set()  # the positions of the parts that removed the time axis

    def call(self, x: Any, mask: Any = None) -> Any:
        self._timeless = set()
        for position, part in enumerate(self.layers):
            y = _apply(part, x, mask)
            if _loses_time(x, y):
                self._timeless.add(position)
            x, mask = y, self._mask_after(position, mask)
        return x

    def output_mask(self, mask: Any) -> Any:
        for position in range(len(self.layers)):
            mask = self._mask_after(position, mask)
        return mask

    def _mask_after(self, position: int, mask: Any) -> Any:
        return None if position in self._timeless else _output_mask(self.layers[position], mask)

    def __getitem__(self, index: int) -> Part:
        return self.layers[index]


class Merge(Layer):
    """Combine a list of tensors by "concat" (along `axis`), "sum", "mean", "product", "max", "min".

    With `branches`, combine their results instead: on one input, or on one input each. A position
    of the result is valid if it is valid in every branch.
    """

    def __init__(
        self,
        mode: str = "concat",
        branches: Several[Part] = (),
        *,
        axis: int = -1,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.mode = one_of(mode, ["concat", *_PAIRWISE], "Merge: mode")
        self.branches, self.axis = _checked_parts("Merge", branches), axis

    def call(self, x: Any, mask: Any = None) -> Tensor:
        if isinstance(x, Tensor) and self.branches:
            x = [x] * len(self.branches)
        if not isinstance(x, list | tuple) or not x or len(self.branches) not in (0, len(x)):
            wanted = f"one input or {len(self.branches)}" if self.branches else "a list of tensors"
            raise ValueError(f"{self!r} takes {wanted}, got {x!r}")
        if self.branches:
            x = [_apply(part, item, mask) for part, item in zip(self.branches, x, strict=True)]
        if self.mode == "concat":
            return K.concatenate(x, self.axis)
        total: Tensor = functools.reduce(_PAIRWISE[self.mode], x)
        return total / len(x) if self.mode == "mean" else total

    def output_mask(self, mask: Any) -> Any:
        masks = [_output_mask(part, mask) for part in self.branches] or [mask]
        distinct = list({id(m): m for m in masks if m is not None}.values())
        return functools.reduce(K.logical_and, distinct) if distinct else None


def _checked_parts(place: str, parts: Any) -> list[Part]:
    if not isinstance(parts, list | tuple):
        raise TypeError(f"{place} takes a list of layers and functions, got {parts!r}")
    for part in parts:
        if isinstance(part, type) or not callable(part):
            hint = f". Make one: {part.__name__}(...)" if isinstance(part, type) else ""
            raise TypeError(f"{place} takes layers and functions, got {part!r}{hint}")
    return list(parts)


def _apply(part: Part, x: Any, mask: Any) -> Any:
    if mask is None:
        return part(x)
    if isinstance(x, Tensor):
        x = clear(x, mask, f"the input of {part!r}")
    return part(x, mask=mask) if accepts_mask(part) else part(x)


def _output_mask(part: Part, mask: Any) -> Any:
    return part.output_mask(mask) if isinstance(part, Layer) and mask is not None else mask


def _loses_time(x: Any, y: Any) -> bool:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return False
    return y.ndim < x.ndim and y.shape[1:2] != x.shape[1:2]
