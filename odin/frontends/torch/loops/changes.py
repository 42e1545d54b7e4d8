"""Tell from what one step has changed whether later steps change the same, and do that for them.

They do if Python is left as it was but for its tensors, each replaced by one of the same kind, and
for lists that have grown. The next step then starts from just such a state as this one did.
"""

import collections
import copy
import types
from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

import torch

from odin.frontends.torch.holders import ABSENT, PLAIN, parts, write
from odin.frontends.torch.loops.refusals import RefusalError, UnsteadyError
from odin.frontends.torch.loops.varying import Varying
from odin.frontends.torch.snapshot import Change, Snapshot

CHANGING_NUMBER = (
    "the Python value {} changes from step to step. Keep it in a tensor, or compute it from t"
)
_FORM = "{} does not keep its form from step to step. Give it one shape, dtype and structure"
_SHARED = "{} shares its value with another name, which the step does not update"
_ITERATOR = "it may take items from the iterator {}. Put that in the loop's header, with zip"
_COLLECTS = "it collects Python values in a list. Collect tensors, and convert them afterwards"


class Pair(NamedTuple):
    """A tensor that has taken the place of another one."""

    old: torch.Tensor
    new: torch.Tensor
    name: str


class Growth(NamedTuple):
    """A list, with the items that the step has appended."""

    holder: list[Any]
    items: list[Any]


class Changes:
    """The effect of a step on Python's objects. Raises UnsteadyError unless it can be repeated.

    `used` has the ids of the tensors that the step has given to PyTorch.
    """

    def __init__(self, snapshot: Snapshot, changes: list[Change], used: Set[int]) -> None:
        self._snapshot = snapshot
        self._same: set[int] = set()  # the ids of what two steps in a row have appended
        self.pairs: list[Pair] = []
        self.appended: list[torch.Tensor] = []
        self.replaced: list[Change] = []
        grown: dict[int, Growth] = {}
        for change in changes:
            if type(change.holder) is list and change.old is ABSENT:
                grown.setdefault(id(change.holder), Growth(change.holder, [])).items.append(
                    change.new
                )
            else:
                self.replaced.append(change)
        self.grown = list(grown.values())
        overwritten = {(id(x.holder), x.key) for x in self.replaced}
        self._gone = overwritten | {(key, None) for key in grown}
        # A dict that the step changes and then drops, as for a copy, matters for what it held.
        self._dropped = [x for x in self.replaced if self._is_dropped(x, overwritten)]
        self.replaced = [x for x in self.replaced if not any(x is y for y in self._dropped)]
        for holder, key, old, new in self.replaced:
            name = f"`{snapshot.name(holder, key) or type(holder).__name__}`"
            if key is None and isinstance(holder, Iterator):
                raise RefusalError(_ITERATOR.format(name))
            if key is None and not isinstance(holder, dict):
                raise UnsteadyError(CHANGING_NUMBER.format(name))
            if key is None or id(holder) in grown or not snapshot.is_held(holder, self._gone):
                raise UnsteadyError(_FORM.format(name))
            self._compare(old, new, name, self.pairs)
        tails = [pair for growth in self.grown for pair in self._tail(growth)]
        needed = {*used, *map(id, self.appended), *(id(pair.new) for pair in self.pairs)}
        self.pairs += [pair for pair in tails if id(pair.old) in needed]
        self.states = [pair for pair in self.pairs if id(pair.old) in needed]
        self._refuse_shared()
        for old, new, name in self.states:
            if old.requires_grad != new.requires_grad:
                raise UnsteadyError(f"{name} needs a gradient at some steps only")

    def _is_dropped(self, change: Change, overwritten: set[tuple[int, Any]]) -> bool:
        is_replaced = change.key is not None and ABSENT is not change.old
        is_dict = type(change.holder) is dict and is_replaced and change.new is not ABSENT
        return is_dict and not self._snapshot.is_held(change.holder, overwritten)

    def _parts_before(self, x: Any) -> dict[Any, Any] | None:
        held = parts(x)
        holders = (x, getattr(x, "__dict__", None))
        olds = {y.key: y.old for y in self._dropped if any(y.holder is z for z in holders)}
        return None if held is None else held | olds

    def _refuse_dropped(self, x: Any, name: str) -> None:
        """What was changed and is now kept in another place has not been dropped."""
        if any(y.holder is x or y.holder is getattr(x, "__dict__", None) for y in self._dropped):
            raise UnsteadyError(_FORM.format(name))

    def _tail(self, growth: Growth) -> list[Pair]:
        """What `outputs[-1]` gives, before and after."""
        count, name = len(growth.items), "a list that it appends to"
        tail = growth.holder[-2 * count : -count]
        if len(tail) < count or not self._snapshot.is_held(growth.holder, self._gone):
            raise UnsteadyError(_FORM.format(name))
        for x in self.leaves(growth.items):
            if isinstance(x, torch.Tensor):
                self.appended.append(x)
            elif type(x) is Varying:
                raise UnsteadyError(_COLLECTS)
        pairs: list[Pair] = []
        self._compare(tail, growth.items, name, pairs)
        return pairs

    def _compare(self, old: Any, new: Any, name: str, pairs: list[Pair]) -> None:
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
                raise UnsteadyError(_FORM.format(name))
            if old is not new and vars(new):
                raise UnsteadyError(f"{name} is a tensor with attributes. Keep those beside it")
            pairs += [] if old is new else [Pair(old, new, name)]
        elif old is new or _is_same_function(old, new):
            self._same.add(id(new))
            if any(self._snapshot.leads(new, x.holder) for x in self._dropped):
                raise UnsteadyError(_FORM.format(name))
        elif type(old) in PLAIN or type(old) is slice:
            if type(old) is not type(new) or repr(old) != repr(new):
                is_number = isinstance(new, int | float | str)
                raise UnsteadyError((CHANGING_NUMBER if is_number else _FORM).format(name))
        else:
            self._refuse_dropped(new, name)
            before, after = self._parts_before(old), parts(new)
            is_alike = type(old) is type(new) and before is not None and after is not None
            if not is_alike or list(before or ()) != list(after or ()) or self._lasts(new):
                raise UnsteadyError(_FORM.format(name))
            for key in before or ():
                self._compare(before[key], after[key], name, pairs)  # type: ignore[index]

    def _lasts(self, x: Any) -> bool:
        """Whether `x` is an object from before the step, which its name of then still leads to."""
        return not isinstance(x, tuple) and self._snapshot.is_held(x, self._gone)

    def _refuse_shared(self) -> None:
        """With one tensor in two places, nothing tells which of them the step has read."""
        successors: dict[int, torch.Tensor] = {}
        for old, new, name in self.pairs:
            is_split = successors.setdefault(id(old), new) is not new
            if is_split or self._snapshot.is_held(old, self._gone):
                raise UnsteadyError(_SHARED.format(name))

    def leaves(self, value: Any) -> Iterator[Any]:
        """The tensors and plain values in something that the step has made."""
        inner = parts(value)
        if inner is None or self._lasts(value):
            yield value
        else:
            for x in inner.values():
                yield from self.leaves(x)

    def rebuilt(self, value: Any, leaf: Callable[[Any], Any], memo: dict[int, Any]) -> Any:
        """`value` with `leaf` applied to each of those, in containers of its own."""
        return rebuilt(value, leaf, lambda x: id(x) in self._same or self._lasts(x), memo, True)

    def repeat(self, leaf: Callable[[Any], Any]) -> None:
        """Replace again what the step has replaced, with `leaf` applied to its parts."""
        memo: dict[int, Any] = {}
        for holder, key, _, new in self.replaced:
            write(holder, key, self.rebuilt(new, leaf, memo))


def rebuilt(
    value: Any,
    leaf: Callable[[Any], Any],
    lasts: Callable[[Any], bool],
    memo: dict[int, Any],
    copies: bool = False,
) -> Any:
    """`value` with `leaf` applied to its leaves. Only with `copies` is all the rest made anew."""
    if isinstance(value, torch.Tensor) or type(value) is Varying:
        return leaf(value)
    if type(value) is slice:
        return slice(*rebuilt((value.start, value.stop, value.step), leaf, lasts, {}))
    if id(value) in memo:
        return memo[id(value)]
    memo[id(value)] = value
    old = parts(value)
    old = None if old is None or lasts(value) else old
    new = {key: rebuilt(x, leaf, lasts, memo, copies) for key, x in (old or {}).items()}
    is_copied = copies and not isinstance(value, tuple)
    if old is None or (not is_copied and all(new[key] is old[key] for key in old)):
        return value
    result: Any
    if isinstance(value, tuple):
        is_named = hasattr(value, "_fields")
        result = type(value)._make(new.values()) if is_named else type(value)(new.values())  # type: ignore[attr-defined]
    else:
        result = copy.copy(value)
        is_container = isinstance(value, list | dict | collections.deque)
        for key, x in new.items():
            result.__setitem__(key, x) if is_container else object.__setattr__(result, key, x)
    memo[id(value)] = result
    return result


def _is_same_function(old: Any, new: Any) -> bool:
    """Whether the two are one function, made or bound twice."""
    if type(old) is not type(new):
        return False
    if isinstance(old, types.MethodType | types.BuiltinMethodType):
        return bool(old == new)
    if not isinstance(old, types.FunctionType) or old.__defaults__ or old.__kwdefaults__:
        return False
    cells = [list(map(id, f.__closure__ or ())) for f in (old, new)]
    return old.__code__ is new.__code__ and cells[0] == cells[1]
