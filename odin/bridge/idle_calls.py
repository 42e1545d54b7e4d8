"""Tell in a microsecond whether a call is like earlier ones, in which no kernel ran.

Such a call goes to the plain model, so a wrong guess costs time and changes no result.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from odin.bridge.costs import Rest

_KEPT = 1024  # kinds
_TENSOR = torch.Tensor
_ITEMS = 16  # of a dict, at the most


@dataclasses.dataclass(slots=True)
class CallKind:
    """The calls that agree in their shapes, their mode, and roughly in their whole numbers."""

    rest: Rest = dataclasses.field(default_factory=Rest)
    has_gained: bool = False  # whether a kernel has run in any
    verdicts: Any = None


class IdleCalls:
    """The kinds of the calls of `model`. A length may be an attribute of one of its modules."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._kinds: dict[Hashable, CallKind] = {}

    @functools.cached_property
    def _settings(self) -> list[tuple[dict[str, Any], str]]:
        """The mode, and the whole numbers and flags that the model has at its first call."""
        modules = list(self._model.modules()) if isinstance(self._model, torch.nn.Module) else []
        own = [vars(x) for x in modules if not type(x).__module__.startswith("torch.")]
        numbers = [(held, name) for held in own for name in held if type(held[name]) in (int, bool)]
        modes = [(vars(x), "training") for x in modules[:1]]
        return modes + [(held, name) for held, name in numbers if name != "training"]

    def kind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallKind:
        """That of a call."""
        outline: list[Any] = [torch.is_grad_enabled()]
        for x in (*args, *kwargs.values()) if kwargs else args:
            outline.append(x.shape if type(x) is _TENSOR and not x.is_nested else _outline(x))
        for held, name in self._settings:
            x = held.get(name)
            outline.append(x.bit_length() if type(x) is int else x is True)
        key = tuple(outline)
        kind = self._kinds.get(key)
        if kind is None:
            if len(self._kinds) >= _KEPT:
                self._kinds.clear()
            kind = self._kinds[key] = CallKind()
        return kind


def _outline(x: Any, depth: int = 3) -> Any:
    if (type(x) is _TENSOR and not x.is_nested) or type(x) is np.ndarray:
        return x.shape
    if isinstance(x, int):
        return x.bit_length()  # so a count of the calls is seldom new
    if isinstance(x, list | tuple) and x and depth:
        return len(x), _outline(x[0], depth - 1)
    if isinstance(x, dict) and depth:
        return tuple([_outline(item, depth - 1) for item in itertools.islice(x.values(), _ITEMS)])
    return type(x)
