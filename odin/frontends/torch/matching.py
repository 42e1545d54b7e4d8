"""Tell at each call whether a cell still does what was traced, by running one step of it.

No list of what Python code may read is complete, but all that it reads can reach a result only
through what it asks of PyTorch. So the step's calls, with their constants and the way their tensors
are wired, are compared with those of earlier steps. That costs a small part of a trace.
"""

import contextlib
import itertools
import random
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from odin.frontends.torch.effects import CellSnapshot, numpy_draws
from odin.frontends.torch.recording import Cotangents, argument_key, cotangents_key, zeros_for
from odin.frontends.torch.tracer import Sample, Trace

T = TypeVar("T")

_KEPT = 256  # different steps
_EDGES = 200_000
_NODES = itertools.count(1)  # no number comes twice, whichever thread asks


class MismatchError(BaseException):
    """Ends a step before its first unknown call. A cell's `except Exception` lets it pass."""


class Matcher(Generic[T]):
    """The steps that a cell is known to take, each with a value that was kept for it.

    They form a tree, whose edges are calls.
    """

    def __init__(self) -> None:
        self.edges: dict[tuple[int, Hashable], int] = {}
        self.cotangents: dict[Any, Cotangents] = {}
        self.sees_ops = False  # whether ATen ops are compared too, as the calls do not tell all
        self.sees_draws = False  # whether it looks for draws from `random` and `np.random`
        self.kept: dict[Hashable, T] = {}  # by the node at which the step ends
        self._outside: dict[int, list[int]] = {}
        self._tracked: dict[Hashable, list[bool]] = {}

    def make_room(self) -> None:
        """Forget all steps, if there are too many."""
        if len(self.kept) >= _KEPT or len(self.edges) >= _EDGES:
            for held in (self.edges, self.cotangents, self.kept, self._outside, self._tracked):
                held.clear()

    def only_cotangent(self, key: Any) -> Cotangents | None:
        """That for a new shape, if the `autograd.Function` is known to have a single result."""
        known = list(self.cotangents.items())
        return (key[2:],) if any(x[0] is key[0] and len(kinds) == 1 for x, kinds in known) else None

    def find(self, context: Hashable, sample: Sample) -> tuple[T, list[torch.Tensor]] | None:
        """The value for a known step, and the tensors that stand where its trace had `outside`."""
        if context not in self._tracked:
            return None
        run = MatchedStep(self, learns=False)
        if not run.step(context, sample, self._tracked[context]) or run.node not in self.kept:
            return None
        return self.kept[run.node], [run.tensors[i] for i in self._outside[run.node]]

    def learn(self, context: Hashable, sample: Sample, trace: Trace, value: T) -> None:
        """Keep `value` for the step that has just been traced, if it can be known again."""
        self.make_room()
        self.cotangents |= trace.recorder.cotangents
        self.sees_ops |= trace.recorder.hides_calls
        self.sees_draws |= trace.recorder.names_random
        outside = [id(x) for x in trace.recorder.outside.values()]
        earlier = self._tracked.get(context, trace.tracked)
        self._tracked[context] = [a or b for a, b in zip(earlier, trace.tracked, strict=True)]
        for _ in range(2):  # the first run may find that it has to see ops
            run = MatchedStep(self, learns=True)
            if run.step(context, sample, self._tracked[context]):
                if all(key in run.numbers for key in outside):
                    self.kept[run.node] = value
                    self._outside[run.node] = [run.numbers[key] for key in outside]
                return


class MatchedStep(TorchFunctionMode):
    """One step, which goes down the tree. Its tensors are numbered as they turn up."""

    def __init__(self, matcher: Matcher[Any], learns: bool) -> None:
        super().__init__()
        self.node = 0
        self.tensors: list[torch.Tensor] = []
        self.numbers: dict[int, int] = {}  # by the tensor's id
        self._matcher, self._learns = matcher, learns
        self._outside: set[int] = set()
        self._functions: dict[Any, Hashable] = {}  # each autograd.Function's key, by its context

    def step(self, context: Hashable, sample: Sample, tracked: Sequence[bool]) -> bool:
        """Run the step, and the backward of its `autograd.Function`s. False if it did not end."""
        matcher, inputs = self._matcher, sample.inputs(tracked)
        self._add(inputs)
        draws = self._draws()
        try:
            with CellSnapshot(sample.cell) as before:
                self._follow((context, matcher.sees_ops, before.settings))
                with _AtenOps(self) if matcher.sees_ops else contextlib.nullcontext():
                    with self:
                        result = sample.run(inputs)
                    self._follow(self._key(result))
                    self._run_backwards()
            self._follow((len(before.changed), self._draws() != draws))
        except (MismatchError, Exception):  # a trace will tell what is wrong, if anything is
            return False
        return True

    def _draws(self) -> Any:
        return (random.getstate(), numpy_draws()) if self._matcher.sees_draws else None

    def _run_backwards(self) -> None:
        for ctx, key in list(self._functions.items()):
            kinds = self._matcher.cotangents.get(key) or self._matcher.only_cotangent(key)
            if kinds is None:  # the trace had no need of it
                continue
            given = zeros_for(kinds)
            self._add(given)
            with torch.no_grad(), self:
                gradients = ctx.apply(*given)
            self._follow((ctx.needs_input_grad, self._key(gradients)))

    def __torch_function__(
        self, function: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        options = self._key(kwargs) if kwargs else None
        self._follow((function, torch.is_grad_enabled(), options, *map(self._key, args)))
        result = function(*args, **kwargs) if kwargs else function(*args)
        self._add(result)
        return result

    def constant(self, x: torch.Tensor) -> None:
        """A tensor has been made from numbers."""
        self._follow((x.shape, x.dtype, x.numpy(force=True).tobytes()))
        self._add(x)

    def _follow(self, call: Hashable) -> None:
        edges = self._matcher.edges
        if self._learns:
            self.node = edges.setdefault((self.node, call), next(_NODES))
        else:
            self.node = edges.get((self.node, call), -1)
            if self.node < 0:
                raise MismatchError

    def _add(self, result: Any) -> None:
        if isinstance(result, torch.Tensor):
            if id(result) not in self.numbers:
                self.numbers[id(result)] = len(self.tensors)
                self.tensors.append(result)
        elif isinstance(result, tuple | list):
            for x in result:
                self._add(x)

    def _key(self, x: Any) -> Any:
        """An argument in a form that compares, without the values of its tensors."""
        number = self.numbers.get(id(x))
        if number is None:
            return self._key_of_new(x)
        if not x.requires_grad or number in self._outside:
            return number, x.dtype
        ctx = x.grad_fn
        if not isinstance(ctx, BackwardCFunction):
            return number, x.dtype, True
        self._functions.setdefault(ctx, cotangents_key(x))
        return number, type(ctx), x.output_nr, x.dtype

    def _key_of_new(self, x: Any) -> Any:
        """For anything but a tensor that has turned up before."""
        if isinstance(x, torch.Tensor):
            self._outside.add(len(self.tensors))
            self._add(x)
            return x.shape, x.dtype, x.requires_grad, x.is_cpu
        key = argument_key(x, self._key)
        if key is None and not self._matcher.sees_ops:  # only those tell what PyTorch makes of it
            self._matcher.sees_ops = True
            raise MismatchError
        return type(x) if key is None else key


class _AtenOps(TorchDispatchMode):
    """Shows a run the ATen ops too, for code that goes round PyTorch's Python functions."""

    def __init__(self, run: MatchedStep) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(
        self, op: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if op is torch.ops.aten.lift_fresh.default:
            self._run.constant(args[0])
        return self._run.__torch_function__(op, kinds, args, kwargs)
