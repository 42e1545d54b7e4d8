"""Lists of a kernel's outputs, which `torch.stack` and `torch.cat` put together again at once."""

import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

_PROBED = (
    "the gradient by a tensor that a compiled loop has appended to a list is asked for (by a hook, "
    "retain_grad() or torch.autograd.grad), but the gradient from later steps does not pass "
    "through it. Call the plain model for that."
)
_STATE = operator.attrgetter("_version", "requires_grad")
_UNUSED = (
    "the gradient of a compiled loop has NaN, which may come from steps whose items of a list are "
    "not used, and which PyTorch skips. Keep NaN and infinite slopes out of those steps, or call "
    "the plain model."
)


class _Collected(torch.Tensor):
    """An item of such a list. It acts as a plain tensor, but refuses to be differentiated by."""

    @classmethod
    def __torch_function__(
        cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.autograd.grad and any(type(x) is cls for x in args[1]):
            raise NotImplementedError(_PROBED)
        with torch._C.DisableTorchFunctionSubclass():
            if function in (torch.Tensor.__reduce_ex__, torch.Tensor.__repr__):
                args = (args[0].as_subclass(torch.Tensor), *args[1:])
            return function(*args, **kwargs or {})


class Stacks:
    """The lists of one call."""

    def __init__(self) -> None:
        # Each stack with its items, by the id of the first item.
        self._known: dict[int, tuple[torch.Tensor, Sequence[torch.Tensor]]] = {}
        self._with_gradient: list[weakref.ref[torch.Tensor]] = []

    def unstack(self, stack: torch.Tensor) -> Sequence[torch.Tensor]:
        """The items along axis 0. Unlike those of `unbind`, each may be changed in place."""
        items: Sequence[torch.Tensor]
        kernel = stack.grad_fn
        if stack.ndim < 2 or not stack.numel():
            parts = stack.unbind()
            items = [x.clone() for x in parts]
        else:
            stack = stack.contiguous()
            items = parts = stack.flatten(0, 1).unsafe_split(stack.shape[1])
            self._known[id(items[0])] = stack, items
        if stack.requires_grad:
            _refuse_nan_of_unused(kernel, parts[0].grad_fn)
            references = list(map(weakref.ref, items))
            stack.register_hook(functools.partial(_refuse_probes, references))
            self._with_gradient += references
        return items

    def mark_survivors(self) -> None:
        """Make the items that the model still holds refuse `torch.autograd.grad` by them."""
        self._known.clear()
        for x in map(operator.call, self._with_gradient):
            if x is not None and type(x) is torch.Tensor:
                x.__class__ = _Collected
        self._with_gradient.clear()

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
    # Setting `data` leaves the version as it is, and `inference_mode` keeps none.
    starts = itertools.count(stack.data_ptr(), items[0].nbytes)
    if any(map(operator.ne, map(torch.Tensor.data_ptr, items), starts)):
        return False
    if stack.is_inference():
        return all(x.shape == stack.shape[1:] and x.is_contiguous() for x in items)
    return {*map(_STATE, items)} == {(0, stack.requires_grad)}


def _refuse_nan_of_unused(kernel: Any, split: Any) -> None:
    """PyTorch skips the step of an unused item. A kernel multiplies it by 0, which may give NaN."""
    unused = [False]

    def note(gradients: Sequence[torch.Tensor | None]) -> None:
        unused[0] = any(x is None for x in gradients)

    def check(gradients: Sequence[torch.Tensor | None], _: Any) -> None:
        was_unused, unused[0] = unused[0], False
        if was_unused and any(x is not None and x.isnan().any() for x in gradients):
            raise NotImplementedError(_UNUSED)

    split.register_prehook(note)
    kernel.register_hook(check)


def _refuse_probes(items: list[weakref.ref[torch.Tensor]], gradient: torch.Tensor) -> None:
    for x in map(operator.call, items):
        if x is not None and (x.retains_grad or x._backward_hooks):
            raise NotImplementedError(_PROBED)
