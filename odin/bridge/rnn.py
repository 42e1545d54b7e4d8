"""`TorchRNN`: run a PyTorch cell over time, in ODIN's kernels."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils import parametrize

from odin import backend as K
from odin.bridge.autograd import Operation, dtype_name
from odin.bridge.recording import Custom
from odin.bridge.replay import Replay
from odin.bridge.survey import Reads
from odin.bridge.tracing import Trace, Tracer, for_batch
from odin.graph.tensor import Tensor
from odin.nnet.loops.decorator import rnn_decorator
from odin.utils import nest

_KEPT = 256  # traces, and compiled loops
_MANY = 16  # compiled loops


class _Call(NamedTuple):
    """The tensors of a call."""

    x: Any
    state: Any
    mask: Any
    reset: Any
    reset_to: Any


class _Entry(NamedTuple):
    """How to run calls of one kind. Positions are among the tensors of the survey."""

    operation: Operation
    structure: Any  # of the output
    outside: list[int]
    watched: dict[int, torch.Tensor]
    one_batch: bool


class TorchRNN(torch.nn.Module):
    """Run the PyTorch module `cell` over time, as one compiled loop.

    `cell(x, state)` returns `(output, state)`, or only the state, whose first tensor is then the
    output. What the loop could not do as the cell does raises NotImplementedError at the call.
    """

    def __init__(self, cell: torch.nn.Module) -> None:
        super().__init__()
        if not isinstance(cell, torch.nn.Module):
            raise TypeError(
                f"TorchRNN takes a torch.nn.Module that computes one step, got {cell!r}. "
                "For a step or layer written with K, use odin.bridge.to_torch."
            )
        if isinstance(cell, torch.nn.RNNBase):
            raise TypeError(f"TorchRNN takes one step, such as nn.LSTMCell, but {cell} is a loop")
        if any(map(torch.nn.parameter.is_lazy, cell.parameters())):
            raise ValueError("TorchRNN: the cell has lazy parameters. Call it on one step first.")
        self.cell = cell
        self._cache = _Cache()

    @torch.compiler.disable
    def forward(
        self,
        x: Any,
        state: Any = None,
        mask: Any = None,
        reset: Any = None,
        backwards: bool = False,
        *,
        reset_to: Any = None,
        **options: Any,
    ) -> tuple[Any, Any]:
        """`(outputs, final state)` for `x`, which is `(batch, time, ...)` or a nest of such.

        `mask` and `reset` are `(batch, time)`. A masked step keeps the state and gives zeros.
        At a `reset` a row starts again from `reset_to`, by default from `state`. `options` go to
        the cell at every step. Only PyTorch's own cells, which start from zeros, need no `state`.
        """
        mask, reset = (None if x is None else torch.as_tensor(x).bool() for x in (mask, reset))
        _check("x", x, 2, "(batch, time, ...)")
        state = self._zeros(x) if state is None else state
        _check("state", state, 1, "(batch, ...)")
        call = _Call(x, state, mask, reset, reset_to)
        entry, outside = self._cache.find(self.cell, call, bool(backwards), options)
        results = entry.operation(nest.flatten(call) + outside)
        self._cache.latest = entry
        outputs, final = nest.unflatten([entry.structure, state], results)
        return outputs, final

    def _zeros(self, x: torch.Tensor) -> Any:
        if not isinstance(self.cell, torch.nn.RNNCellBase):
            raise TypeError(
                f"TorchRNN needs the first state of {type(self.cell).__name__}, as in "
                "rnn(x, torch.zeros(batch, units))"
            )
        zeros = x.new_zeros(len(x), self.cell.hidden_size)
        return (zeros, zeros) if isinstance(self.cell, torch.nn.LSTMCell) else zeros

    def explain(self) -> str:
        """Say how the loops of the latest call run."""
        if (entry := self._cache.latest) is None:
            return "nothing is compiled yet: the first call traces the cell"
        note = "\nthe cell depends on its batch size, so each size is compiled by itself"
        return entry.operation.explain() + note * entry.one_batch


def _check(name: str, value: Any, rank: int, shape: str) -> None:
    for x in nest.flatten(value) or [value]:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"TorchRNN: {name} must be a tensor or a nest of them, got {x!r:.60}")
        if x.ndim < rank:
            raise ValueError(f"TorchRNN: {name} must be {shape}, but has shape {tuple(x.shape)}")


class _Cache:
    """The traces of a cell, and their loops. A copy starts empty."""

    def __init__(self) -> None:
        self.reads = Reads()
        self.entries: dict[Hashable, _Entry] = {}
        self.operations: dict[Hashable, Operation] = {}
        self.latest: _Entry | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()

    def find(
        self, cell: torch.nn.Module, call: _Call, backwards: bool, options: dict[str, Any]
    ) -> tuple[_Entry, list[torch.Tensor]]:
        """The entry for a call, and the tensors that the cell reads besides its arguments."""
        form = nest.describe(call), backwards, _kinds(call)
        tracked = [x.requires_grad for x in nest.flatten(call)]
        modes = torch.is_grad_enabled(), torch.get_default_dtype()
        context = form, len(nest.flatten(call)[0]), *modes, *tracked
        roots = cell, options, _cached_weights(cell)
        survey = self.reads.survey(*roots)
        entry = self.entries.get((context, *survey.facts))
        if entry is None or not all(survey.tensors[i].equal(x) for i, x in entry.watched.items()):
            trace = Tracer(cell, _first_step(call), call.state, options, self.reads).trace()
            operation = self._operation(type(cell).__name__, trace, call, backwards, form)
            entry = _Entry(operation, trace.structure, [], {}, trace.batch is not None)
            survey = self.reads.survey(*roots)
            positions = {id(x): i for i, x in enumerate(survey.tensors)}
            # Only another trace could tell that a tensor which no survey finds was replaced.
            if all(id(x) in positions for x in trace.outside):
                entry.outside.extend(positions[id(x)] for x in trace.outside)
                entry.watched.update({positions[id(x)]: x.clone() for x in trace.watched})
                _keep(self.entries, (context, *survey.facts), entry)
            return entry, trace.outside
        return entry, [survey.tensors[i] for i in entry.outside]

    def _operation(
        self, name: str, trace: Trace, call: _Call, backwards: bool, form: Hashable
    ) -> Operation:
        key = form, trace.program, trace.batch, *[(x.shape, dtype_name(x)) for x in trace.outside]
        if (operation := self.operations.get(key)) is None:
            operation = _loop(name, trace, call, backwards)
            _keep(self.operations, key, operation)
            if len(self.operations) == _MANY:
                warnings.warn(
                    f"TorchRNN has compiled {name} {_MANY} times. If a number that it reads keeps "
                    "changing, hold it in a tensor. explain() says if the batch size is the cause.",
                    stacklevel=2,
                )
        return operation


def _cached_weights(cell: torch.nn.Module) -> list[torch.Tensor]:
    """Inside `parametrize.cached()` these are computed once, here, and the cell only reads them."""
    modules = filter(
        parametrize.is_parametrized, cell.modules() if parametrize._cache_enabled else ()
    )
    return [getattr(module, name) for module in modules for name in module.parametrizations]


def _keep(kept: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    kept[key] = value
    if len(kept) > _KEPT:
        del kept[next(iter(kept))]


def _shapes(call: _Call, batch: int | None = None) -> list[tuple[int | None, ...]]:
    """The shape of each tensor of a call, with None for a free size."""
    x, state, mask, reset, reset_to = map(nest.flatten, call)
    return [
        *[(batch, None, *leaf.shape[2:]) for leaf in x],
        *[(batch, *leaf.shape[1:]) for leaf in state],
        *[(batch, None, *leaf.shape[2:])[: leaf.ndim] for leaf in mask + reset],
        *[
            (batch, *leaf.shape[1:]) if leaf.shape == like.shape else tuple(leaf.shape)
            for leaf, like in zip(reset_to, state, strict=False)
        ],
    ]


def _kinds(call: _Call) -> Hashable:
    return tuple(zip(_shapes(call), map(dtype_name, nest.flatten(call)), strict=True))


def _first_step(call: _Call) -> Any:
    """One step of `x` to trace with. Padding may hold anything, so it comes from valid places."""
    batch, time = nest.flatten(call.x)[0].shape[:2]
    for name, value in call._asdict().items():
        wanted = {"state": (batch,), "reset_to": ()}.get(name, (batch, time))
        for x in nest.flatten(value):
            if x.shape[: len(wanted)] != wanted:
                raise ValueError(
                    f"TorchRNN: {name} has shape {tuple(x.shape)}, but must start with {wanted}, "
                    "since x is (batch, time, ...)"
                )
    valid = (torch.ones(batch, time) if call.mask is None else call.mask).nonzero()
    rows, steps = (valid[torch.arange(batch) % len(valid)] if len(valid) else valid).T[:2]

    def step(x: torch.Tensor) -> torch.Tensor:
        values = x.detach()[rows, steps] if len(valid) else x.new_zeros((batch, *x.shape[2:]))
        return values.requires_grad_(x.requires_grad)

    return nest.map_leaves(step, call.x)


def _loop(name: str, trace: Trace, call: _Call, backwards: bool) -> Operation:
    pairs = zip(_shapes(call, trace.batch), nest.flatten(call), strict=True)
    labels = [key for key, value in call._asdict().items() for _ in nest.flatten(value)]
    inputs = [
        K.placeholder(shape, dtype_name(x), key)
        for (shape, x), key in zip(pairs, labels, strict=True)
    ]
    outside = [K.placeholder(tuple(x.shape), dtype_name(x)) for x in trace.outside]
    given = nest.unflatten(call, inputs)
    batch = inputs[0].dims[0]
    program = for_batch(trace.program, batch)

    @rnn_decorator(sequences="x", states=["output", "state"])
    def step(x: Sequence[Tensor], state: Sequence[Tensor], output: Any = None) -> Any:
        leaves = [K.reshape(leaf, (batch, *leaf.dims[1:])) for leaf in (*x, *state)]
        replay = Replay(
            dict(enumerate(leaves)) | dict(zip(program.outside, outside, strict=True)), {}
        )
        replay.run(program.steps)
        return [tuple(map(replay.tensor, part)) for part in (program.outputs, program.states)]

    starts = given.reset_to is not None and nest.flatten_like(given.state, given.reset_to)
    histories = step(
        tuple(nest.flatten(given.x)),
        tuple(nest.flatten(given.state)),
        mask=given.mask,
        reset=given.reset,
        reset_to=[None, tuple(starts)] if starts else None,
        backwards=backwards,
        name=name,
    )
    custom = next((step.place for step in program.steps if isinstance(step, Custom)), None)
    only_once = custom and f"a TorchRNN whose cell has the autograd.Function {custom}"
    return Operation(inputs + outside, [*histories[0], *histories.final[1]], only_once)
