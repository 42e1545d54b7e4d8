"""Lists of a kernel's outputs, which `torch.stack` and `torch.cat` put together again at once."""

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

_PROBED = (
    "a tensor that a compiled loop has appended to a list has a hook or retain_grad(), but the "
    "gradient from later steps does not pass through it. Call the plain model for that."
)


class Stacks:
    """The lists of one call."""

    def __init__(self) -> None:
        self._known: dict[
            int, tuple[torch.Tensor, Sequence[torch.Tensor]]
        ] = {}  # by the first item

    def unstack(self, stack: torch.Tensor) -> Sequence[torch.Tensor]:
        """The items along axis 0. Unlike those of `unbind`, each may be changed in place."""
        if stack.ndim < 2 or not stack.numel():
            return [x.clone() for x in stack.unbind()]
        stack = stack.contiguous()
        items: Sequence[torch.Tensor] = stack.flatten(0, 1).unsafe_split(stack.shape[1])
        self._known[id(items[0])] = stack, items
        if stack.requires_grad:
            stack.register_hook(functools.partial(_refuse_probes, list(map(weakref.ref, items))))
        return items

    def joined(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """`function(*args, **kwargs)`, which is `torch.stack` or `torch.cat`."""
        if not self._known:
            return function(*args, **kwargs)
        options = [*args[1:], *kwargs.values()] or [0]
        is_plain = args and type(args[0]) in (list, tuple) and kwargs.keys() <= {"dim", "axis"}
        if not (is_plain and len(options) == 1 and type(options[0]) is int):
            return function(*args, **kwargs)
        tensors, (dim,) = args[0], options
        pieces, done = [], 0
        for at in [i for i, x in enumerate(tensors) if id(x) in self._known]:
            stack, items = self._known[id(tensors[at])]
            rank = stack.ndim if function is torch.stack else stack.ndim - 1
            if -rank <= dim < rank and _are_intact(tensors[at : at + len(items)], items, stack):
                axis = dim % rank
                moved = stack.movedim(0, axis)
                pieces += [function(tensors[done:at], dim)] if at > done else []
                pieces.append(moved if function is torch.stack else moved.flatten(axis, axis + 1))
                done = at + len(items)
        if not pieces:
            return function(*args, **kwargs)
        pieces += [function(tensors[done:], dim)] if done < len(tensors) else []
        return torch.cat(pieces, dim)


def _are_intact(given: Sequence[Any], items: Sequence[torch.Tensor], stack: torch.Tensor) -> bool:
    if len(given) != len(items) or not all(map(operator.is_, given, items)):
        return False
    needed = stack.requires_grad
    return stack.is_inference() or all(not x._version and x.requires_grad == needed for x in items)


def _refuse_probes(items: list[weakref.ref[torch.Tensor]], gradient: torch.Tensor) -> None:
    for x in map(operator.call, items):
        if x is not None and (x.retains_grad or x._backward_hooks):
            raise NotImplementedError(_PROBED)
