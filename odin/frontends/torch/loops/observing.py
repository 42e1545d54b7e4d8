"""Run one step of a loop as Python would, and see all that it does.

Its torch calls go down a `Matcher`'s tree. Their numbers and the sizes of their inputs, which are
its **figures**, are kept apart. Two steps with one node and equal figures are the same. Besides,
it tells which tensors are elements of sequences, and what has become of Python's objects.
"""

import contextlib
import itertools
import math
import random
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from odin.frontends.torch.dtypes import DTYPE_NAMES
from odin.frontends.torch.effects import numpy_draws
from odin.frontends.torch.holders import ABSENT, write
from odin.frontends.torch.loops.changes import CHANGING_NUMBER, Changes, rebuilt
from odin.frontends.torch.loops.elements import NOT_PLAIN, Elements, has_list, is_plain
from odin.frontends.torch.loops.following import Loop, watching
from odin.frontends.torch.loops.refusals import RefusalError, UnsteadyError, refusing_errors
from odin.frontends.torch.loops.varying import (
    NUMBERS,
    Horizon,
    Varying,
    fixed,
    holds_varying,
)
from odin.frontends.torch.loops.watcher import PythonWatcher
from odin.frontends.torch.matching import MatchedStep, Matcher, MismatchError
from odin.frontends.torch.names import Names
from odin.frontends.torch.places import OUTERMOST, place
from odin.frontends.torch.recording import argument_key
from odin.frontends.torch.snapshot import Snapshot

GIVE_TENSORS = ("T", "mT", "H", "mH", "data", "real", "imag", "grad")  # among the properties
_METADATA = {"size", "dim", "ndimension", "numel", "__len__", "is_floating_point", "is_complex"}
_ARITHMETIC = "add sub rsub mul div true_divide floor_divide remainder pow eq ne lt le gt ge"
_OPERATORS = {*_ARITHMETIC.split(), "rdiv", "rpow", "floordiv", "rfloordiv", "rmod", "ipow"}
_FILLS = {"fill", "masked_fill", "setitem"}
_MAKERS = {"full": 1, "full_like": 1, "new_full": 2, "new_tensor": 1, "tensor": 0, "as_tensor": 0}
_ESCAPES = {"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "apply_"}
_WHOLE = frozenset({int, np.int32, np.int64, type(None)})
_MOST_CALLS = 4000
MOST_VALUES = 50_000


class Observation(MatchedStep):
    """One step. `items` are those of the header from this step on.

    `earlier` has the numbers that the body's variables held one step before, and `roots` what else
    the body must leave alone.
    """

    def __init__(
        self,
        loop: Loop,
        matcher: Matcher[Any],
        names: Names,
        items: list[Any],
        earlier: dict[str, Any],
        roots: list[Any],
    ) -> None:
        super().__init__(matcher, learns=True)
        self.loop, self.names, self.items, self.roots = loop, names, items, roots
        self.horizon = Horizon(len(items))
        self.elements = Elements(self.horizon)
        self.checks: list[tuple[torch.Tensor, bool]] = []  # what Python has branched on, and how
        self.counters: list[tuple[types.CellType, Varying]] = []  # with their new values
        self.calls = 0
        self.extended: dict[int, list[Any]] = {}  # the lists that it appends to, by their ids
        self.figures: list[float] = []
        self.python = PythonWatcher(weakref.proxy(self))  # a cycle would keep tensors alive
        self._earlier = earlier
        self._has_gradients = torch.is_grad_enabled()
        self._refusal: tuple[str, str] | None = None  # what, where
        self._first_seen: list[tuple[torch.Tensor, int, bool]] = []  # version, requires_grad
        self._guesses: dict[str, Varying] = {}

    def step_once(self, header: Iterator[Any]) -> Iterator[Any]:
        """Takes an item from `header`, and gives it for the step, which runs while this waits."""
        with refusing_errors():
            self.snapshot = Snapshot({**self.loop.cells, "": self.roots}, self.names, MOST_VALUES)
            item = self._observed(self.items)
        self._draws_before = self._draws()
        self._follow((self._has_gradients, torch.get_default_dtype()))
        self._guess_counters()
        next(header, None)
        token = OUTERMOST.set(self.loop.frame)
        try:
            with self._looking(), watching(self.python), self:
                yield item
        finally:
            OUTERMOST.reset(token)
            self.differences = self.snapshot.changes()
            self._end()

    def _draws(self) -> Any:
        return "random" in self.names.attributes and (random.getstate(), numpy_draws())

    def _looking(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _unseen(self) -> contextlib.AbstractContextManager[Any]:
        """A block whose torch calls are no part of the step."""
        return contextlib.nullcontext()

    def _end(self) -> None:
        """Leave plain numbers behind."""
        memo: dict[int, Any] = {}
        for holder, key, _, new in self.differences:
            plain = rebuilt(new, _present, self.snapshot.__contains__, memo)
            if key is not None and plain is not new:
                write(holder, key, plain)
            if isinstance(holder, dict | set) and any(map(holds_varying, holder)):
                keys = map(fixed, holder)
                items = list(
                    zip(keys, holder.values(), strict=True) if isinstance(holder, dict) else keys
                )
                holder.clear()
                holder.update(items)

    def refuse(self, what: str, where: str | None = None) -> None:
        """Note why the loop cannot be a kernel. The step goes on."""
        self._refusal = self._refusal or (what, where or place())

    def appends_to(self, items: list[Any]) -> None:
        """The step is about to."""
        self.extended[id(items)] = items

    # The header and the counters

    def _observed(self, column: list[Any]) -> Any:
        """The first of a column of items, with its tensors and numbers made elements."""
        first = column[0]
        if isinstance(first, torch.Tensor):
            return self.listed(column)
        unlike = "the items of its header are not alike. Use tensors, numbers or tuples of them"
        self.horizon.keep_equal(list(map(type, column)), unlike)
        column = column[: self.horizon.steps]
        if isinstance(first, NUMBERS) and type(first) is not bool:
            return Varying(column, self.horizon)
        if type(first) is tuple or hasattr(first, "_make"):  # the body cannot change these
            self.horizon.keep_equal(list(map(len, column)), unlike)
            columns = zip(*column[: self.horizon.steps], strict=True)
            return getattr(first, "_make", tuple)([self._observed(list(x)) for x in columns])
        self.horizon.keep_equal(list(map(id, column)), unlike)
        return first

    def listed(self, column: list[Any]) -> torch.Tensor:
        """An element that is each tensor of `column` in turn."""
        if self.loop.site.compares:
            self.refuse("it compares its tensors with `is`. Compare their positions")
            return column[0]
        with self._unseen(), torch._C.DisableTorchFunction(), self._loop_gradients():
            return self.elements.listed(column)

    def _guess_counters(self) -> None:
        """A number that the body sets is taken to go on as it did. `conclude` checks that."""
        for name, now in numbers_of(self.loop).items():
            gain = now - self._earlier.get(name, now)
            gains = itertools.repeat(gain, self.horizon.steps)
            guess = Varying(list(itertools.accumulate(gains, initial=now)), self.horizon)
            self._guesses[name] = self.loop.cells[name].cell_contents = guess

    # What Python asks of PyTorch

    def __torch_function__(
        self, function: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        if name == "__get__" and function.__self__.__name__ not in GIVE_TENSORS:
            return function(*args)
        if holds_varying(args) or (kwargs and holds_varying(kwargs)):
            return self._call_with_time(function, list(args), kwargs or {})
        if name in _METADATA:
            return function(*args, **kwargs) if kwargs else function(*args)
        if name == "__bool__":
            return self._branch(args[0])
        if name in ("equal", "allclose") and args[0].shape == args[-1].shape and args[0].numel():
            close = self._call(
                torch.eq if name == "equal" else torch.isclose, *args, **kwargs or {}
            )
            return self._branch(self._call(torch.all, close))
        if name in _ESCAPES:
            self.refuse("it hands a tensor's memory to other code. Compute with torch")
        if torch.is_grad_enabled() and not self._has_gradients:
            self.refuse("it turns gradients on in a loop that runs without. Do that outside it")
        self.calls += 1
        return super().__torch_function__(function, kinds, args, kwargs)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(function, (), args, kwargs)

    def _loop_gradients(self) -> contextlib.AbstractContextManager[Any]:
        mode: contextlib.AbstractContextManager[Any] = torch.set_grad_enabled(self._has_gradients)
        return mode

    def _branch(self, x: torch.Tensor) -> bool:
        """A kernel takes the branch of this step, and tells whether that was right at each."""
        outcome = self._outcome(x)
        self.checks.append((self._call(torch.ne, x, False), outcome))
        self._follow(outcome)
        return outcome

    def _outcome(self, x: torch.Tensor) -> bool:
        return bool(x)

    def _call_with_time(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A call that has a `Varying` among its arguments."""
        name = function.__name__.strip("_")
        if name in ("getitem", "setitem") and holds_varying(args[1]):
            with self._unseen(), self._loop_gradients():
                found = self.elements.indexed(args[0], args[1])
            result = self._call(function, *(found or fixed(args[:2])), *args[2:])
            is_copy = found and name == "getitem" and has_list(args[1])
            return self._call(torch.clone, result) if is_copy else result
        at = [i for i, x in enumerate(args) if type(x) is Varying]
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        is_covered = bool(tensors) and is_plain(tensors[0]) and tensors[0].dtype in DTYPE_NAMES
        if len(at) == 1 and is_covered and (name in _OPERATORS or name in _FILLS):
            number = args[at[0]]
            with self._unseen():
                common = torch.result_type(tensors[0], number.values[0])
                dtype = tensors[0].dtype if name in _FILLS else common
                args[at[0]] = self.elements.number(number, dtype)
        elif _MAKERS.get(name, len(args)) < len(args) and not kwargs.get("requires_grad"):
            number, zero = _single_number(args[_MAKERS[name]])
            if number is not None and kwargs.get("dtype") in (None, *DTYPE_NAMES):
                args[_MAKERS[name]] = zero
                zeros = self._call(function, *fixed(args), **fixed(kwargs))
                with self._unseen():
                    value = self.elements.number(number, zeros.dtype)
                return self._call(torch.add, zeros, value)
        return self._call(function, *fixed(args), **fixed(kwargs))

    def _key_of_new(self, x: Any) -> Any:
        kind = type(x)
        if kind is int or (kind is float and x and math.isfinite(x)):
            self.figures.append(x)
            return kind
        if kind is slice and _WHOLE.issuperset(map(type, bounds := (x.start, x.stop, x.step))):
            return kind, *bounds  # no figures, as a bound past the end leaves no trace in the ops
        if isinstance(x, torch.Tensor):
            if not is_plain(x):
                self.refuse(NOT_PLAIN)
                return None
            with self._unseen():
                self._first_seen.append((x, _version(x), x.requires_grad))
            shape, *rest = super()._key_of_new(x)
            self.figures += shape
            return len(shape), *rest
        key = argument_key(x, self._key)
        if key is None:
            self.refuse(f"it passes a {type(x).__name__} to PyTorch. Pass tensors and numbers")
        return key

    # After the step

    def conclude(self) -> None:
        """Find what the step has changed. Raises RefusalError unless that can be repeated."""
        if self._draws_before != self._draws():
            raise RefusalError("it draws from `random` or np.random. Use torch.rand")
        if self.calls > _MOST_CALLS:
            raise RefusalError(f"a step makes more than {_MOST_CALLS} calls of PyTorch")
        if self._refusal:
            raise RefusalError(*self._refusal)
        if any(x.requires_grad != needed for x, _, needed in self._first_seen):
            raise UnsteadyError("it changes in place whether a tensor needs a gradient")
        counted = self._check_counters()
        others = [x for x in self.differences if id(x.holder) not in counted]
        self.changes = Changes(self.snapshot, others, self.numbers.keys())
        if any(x.holder is root for x in self.differences for root in self.roots):
            raise RefusalError("it changes the list that it runs over. Run over a copy")
        self.python.check_lists(self.changes.grown, self.differences)
        self._follow(self._roles())
        self._concluded = self.node, len(self.tensors), len(self.figures)
        if self._refusal:
            raise RefusalError(*self._refusal)

    def _check_counters(self) -> set[int]:
        """Limit the horizon to the steps at which the guesses hold. Gives the ids of the cells."""
        held = {id(x.holder): x.new for x in self.differences}
        counted = set()
        for name, guess in self._guesses.items():
            cell = self.loop.cells[name]
            new: Any = held.get(id(cell), ABSENT)
            if not isinstance(new, (*NUMBERS, Varying)):
                continue
            counted.add(id(cell))
            new = new if type(new) is Varying else Varying([new] * len(self.items), self.horizon)
            self.counters.append((cell, new))
            if guess.is_read:
                pairs = zip(guess.values[1:], new.values, strict=False)
                agree = [a == b and type(a) is type(b) for a, b in pairs]
                steps = agree.index(False) + 1 if False in agree else len(self.items)
                self.horizon.limit(steps, CHANGING_NUMBER.format(f"`{name}`"), self.loop.site.place)
        return counted

    def _roles(self) -> Any:
        """What each tensor is to the loop, in a form that compares."""
        changes, parts = self.changes, self.elements.parts
        olds = {id(pair.old) for pair in changes.pairs} | {id(x.tensor) for x in self.elements.all}
        if any(id(part.source) in olds for part in parts):
            raise RefusalError("it indexes a state by the step's number. Write into one tensor")
        sources = [id(part.source) for part in parts]
        places = [
            (sources.index(id(x.source)), x.axis, x.width, self.made_at(x.source), self.leader(x))
            for x in parts
        ]
        tensors = [[x.tensor for x in self.elements.all], [x.tensor for x in parts]]
        pairs = [[pair[:2] for pair in kind] for kind in (changes.pairs, changes.states)]
        return self._key([tensors, pairs, changes.appended]), *places

    def leader(self, part: Any) -> int | None:
        """The position of the part that `part` follows, if there is one."""
        for i, x in enumerate(self.elements.parts):
            if x.source is part.source and x is not part and part.follows(x):
                return i
        return None

    def made_at(self, x: torch.Tensor) -> int | None:
        """The number of a tensor that the step has made. None for one from outside."""
        number = self.numbers.get(id(x))
        return None if number in self._outside else number

    def key(self) -> tuple[tuple[int, tuple[bool, ...]], tuple[float, ...]]:
        """Its node, with whether it has written into each tensor from outside; and its figures."""
        written = tuple([_version(x) != before for x, before, _ in self._first_seen])
        return (self.node, written), tuple(self.figures)

    def follow_backwards(self, learns: bool) -> bool:
        """Run the backward of each `autograd.Function`. False unless those are known ones."""
        self._learns = learns
        self.node, count, figures = self._concluded
        del self.figures[figures:]
        while len(self.tensors) > count:  # those of an earlier attempt
            self._outside.discard(self.numbers.pop(id(self.tensors.pop())))
        before = self.horizon.steps, len(self.elements.all)
        try:
            self._run_backwards()
        except (MismatchError, Exception):
            return False
        return before == (self.horizon.steps, len(self.elements.all))  # or it has used `t`


def numbers_of(loop: Loop) -> dict[str, Any]:
    """The numbers in the variables that the body sets."""
    assigned = {name: x for name, x in loop.values().items() if name in loop.site.assigned}
    numbers = {name: x for name, x in assigned.items() if isinstance(x, NUMBERS)}
    return {name: x for name, x in numbers.items() if not isinstance(x, bool | np.bool_)}


def _version(x: torch.Tensor) -> int:
    """A number that changes with each write. Under `inference_mode` PyTorch keeps none."""
    return 0 if x.is_inference() else int(x._version)


def _present(x: Any) -> Any:
    return x.values[0] if type(x) is Varying else x


def _single_number(x: Any) -> tuple[Varying | None, Any]:
    """The number in `t`, `[t]` or `[[t]]`, and the same with a zero."""
    if type(x) in (list, tuple) and len(x) == 1:
        number, zero = _single_number(x[0])
        return number, [zero]
    return (x, type(x.values[0])(0)) if type(x) is Varying else (None, x)
