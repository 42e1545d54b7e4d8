"""`TorchRNN`: run a PyTorch cell over time, in ODIN's kernels."""

import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from odin.bridge.autograd import refuse_tracing
from odin.bridge.cell_loop import CellLoop
from odin.bridge.rnn_calls import RNNCall, checked_call, packed_like, unpacked
from odin.bridge.rnn_steps import run_steps
from odin.frontends.torch.dtypes import dtype_name
from odin.frontends.torch.effects import isolated
from odin.frontends.torch.importing import is_importing
from odin.frontends.torch.matching import Matcher
from odin.frontends.torch.program import changed_numbers, for_batch, without_numbers
from odin.frontends.torch.recording import QUANTIZED
from odin.frontends.torch.tracer import Sample, Trace, Tracer
from odin.utils import nest

_KEPT = 256  # compiled loops
_MANY = 16


class _KnownStep(NamedTuple):
    """How to run calls whose step is one and the same."""

    loop: CellLoop
    numbers: list[torch.Tensor]  # for the constants that are inputs of the loop
    structure: Any  # of the output
    draws: bool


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

        For a `PackedSequence` the outputs are packed too, and the states are in the batch's order.
        `mask` and `reset` are `(batch, time)`. A masked step keeps the state and gives zeros.
        At a `reset` a row starts again from `reset_to`, by default from `state`. `options` go to
        the cell at every step. Only PyTorch's own cells, which start from zeros, need no `state`.
        """
        refuse_tracing("TorchRNN")
        packed = x if isinstance(x, PackedSequence) else None
        if packed is not None:
            x, mask = unpacked(packed, mask)
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            x, state, reset_to, options = nest.map_leaves(_widened, [x, state, reset_to, options])
        call = checked_call(x, self._zeros(x) if state is None else state, mask, reset, reset_to)
        if is_importing():
            return run_steps(self.cell, call, bool(backwards), options)
        entry, outside = self._cache.find(self.cell, call, bool(backwards), options)
        results = entry.loop(call, outside + entry.numbers)
        self._cache.latest = entry.loop
        outputs, final = nest.unflatten([entry.structure, call.state], results)
        if packed is not None:
            outputs = nest.map_leaves(lambda y: packed_like(packed, y), outputs)
        return outputs, final

    def _zeros(self, x: Any) -> Any:
        cell = self.cell
        if type(cell).__module__.startswith("torch.ao.nn.quantized"):
            raise NotImplementedError(f"TorchRNN cannot run {type(cell).__name__}: {QUANTIZED}.")
        if not isinstance(cell, torch.nn.RNNCellBase):
            raise TypeError(
                f"TorchRNN needs the first state of {type(cell).__name__}, as in "
                "rnn(x, torch.zeros(batch, units))"
            )
        if not isinstance(x, torch.Tensor):
            raise TypeError(
                f"TorchRNN: for {type(cell).__name__} x must be a tensor, got {x!r:.60}"
            )
        zeros = x.new_zeros(*x.shape[:1], cell.hidden_size)
        return (zeros, zeros) if isinstance(cell, torch.nn.LSTMCell) else zeros

    def explain(self) -> str:
        """Say how the loops of the latest call run."""
        if (loop := self._cache.latest) is None:
            return "nothing is compiled yet: the first call traces the cell"
        return loop.explain()


def _widened(x: Any) -> Any:
    """What a layer under autocast has given, as float32."""
    is_narrow = isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    return x.float() if is_narrow else x


class _Cache:
    """The known steps of a cell, and their loops. A copy starts empty."""

    def __init__(self) -> None:
        self.latest: CellLoop | None = None
        self._matcher: Matcher[_KnownStep] = Matcher()
        self._loops: dict[Hashable, CellLoop] = {}  # by their programs, without the numbers
        self._compilations = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()

    def find(
        self, cell: torch.nn.Module, call: RNNCall, backwards: bool, options: dict[str, Any]
    ) -> tuple[_KnownStep, list[torch.Tensor]]:
        """The entry for a call, and the tensors that the cell reads besides its arguments."""
        form = call.form(), backwards
        leaves = nest.flatten(call)
        modes = torch.is_grad_enabled(), torch.get_default_dtype()
        context = form, len(leaves[0]), *modes, *[(x.requires_grad, x.is_cpu) for x in leaves]
        _compute_cached_weights(cell)
        with isolated():
            sample = Sample(cell, *call.first_step(backwards), options)
            random_state = torch.get_rng_state()
            found = self._matcher.find(context, sample)
            if found and not found[0].draws:
                return found
            try:
                return found or self._traced(context, sample, call, backwards)
            finally:  # a seed must give the same noise, however often the cell has run
                torch.set_rng_state(random_state)

    def _traced(
        self, context: Hashable, sample: Sample, call: RNNCall, backwards: bool
    ) -> tuple[_KnownStep, list[torch.Tensor]]:
        trace = Tracer(sample).trace()
        loop = self._loop(type(sample.cell).__name__, trace, call, backwards)
        numbers = loop.number_inputs(for_batch(trace.program, sample.batch))
        inputs = [torch.from_numpy(x.array()) for x in numbers]
        entry = _KnownStep(loop, inputs, trace.structure, trace.recorder.draws)
        self._matcher.learn(context, sample, trace, entry)
        return entry, list(trace.recorder.outside.values())

    def _loop(self, name: str, trace: Trace, call: RNNCall, backwards: bool) -> CellLoop:
        """A loop for the trace. A number that has changed once is an input from then on."""
        bare = without_numbers(trace.program)
        kinds = [(x.shape, dtype_name(x)) for x in trace.recorder.outside.values()]
        key = bare, call.form(), backwards, trace.batch, *kinds
        known = self._loops.get(key)
        changing = (
            changed_numbers(known.program, trace.program) | known.changing if known else set()
        )
        if known and changing == known.changing:
            return known
        loop = self._loops[key] = CellLoop(name, trace, call, backwards, changing)
        if len(self._loops) > _KEPT:
            del self._loops[next(iter(self._loops))]
        self._compilations += 1
        if self._compilations == _MANY:
            warnings.warn(
                f"TorchRNN has compiled {name} {_MANY} times, as sizes or the options of "
                "its ops keep changing. explain() says if the batch size is the cause.",
                stacklevel=2,
            )
        return loop


def _compute_cached_weights(cell: torch.nn.Module) -> None:
    """Inside `parametrize.cached()` these are computed once, here, and the cell only reads them."""
    if parametrize._cache_enabled:  # nothing public tells
        for module in filter(parametrize.is_parametrized, cell.modules()):
            for name in module.parametrizations:
                getattr(module, name)
