"""The loop over time of a traced step, as an operation on torch tensors."""

from collections.abc import Sequence, Set
from typing import Any

import torch

from odin import backend as K
from odin.bridge.autograd import Operation
from odin.bridge.rnn_calls import RNNCall
from odin.frontends.torch.dtypes import dtype_name, placeholder
from odin.frontends.torch.program import Custom, PlainNumber, Recording, Ref, for_batch, refs
from odin.frontends.torch.replay import Failure, Replay
from odin.frontends.torch.tracer import Trace
from odin.graph import sizes
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.nnet.loops.decorator import rnn_decorator
from odin.utils import nest


class CellLoop:
    """Runs the program of a trace on calls that have the form of `call`.

    The program's numbers at the positions `changing` are inputs. All others are compiled in.
    """

    def __init__(
        self, name: str, trace: Trace, call: RNNCall, backwards: bool, changing: Set[int]
    ) -> None:
        self._name, self._batch, self._backwards = name, trace.batch, backwards
        self.program, self.changing = trace.program, changing
        self._failures: list[Failure] = []
        labels = [key for key, value in call._asdict().items() for _ in nest.flatten(value)]
        kinds = zip(call.shapes(trace.batch), nest.flatten(call), labels, strict=True)
        inputs = [placeholder(shape, dtype_name(x), label) for shape, x, label in kinds]
        batch = inputs[0].dims[0]
        program: Recording = for_batch(trace.program, batch)
        others: dict[Any, Tensor] = {
            slot: placeholder(tuple(x.shape), dtype_name(x))
            for slot, x in trace.recorder.outside.items()
        }
        others |= {x: placeholder(x.shape, x.dtype) for x in self.number_inputs(program)}
        count = len(nest.flatten(trace.structure))

        @rnn_decorator(sequences="x", states=["output", "state"])
        def step(x: Sequence[Tensor], state: Sequence[Tensor], output: Any = None) -> Any:
            leaves = nest.map_leaves(lambda y: K.reshape(y, (batch, *y.dims[1:])), (*x, *state))
            replay = Replay(dict(enumerate(leaves)) | others)
            replay.run(program.steps)
            self._failures = replay.failures
            failed = [_per_row(failure.where, batch) for failure in replay.failures]
            results = tuple(map(replay.tensor, program.results))
            return [(*failed, *results[:count]), results[count:]]

        def inputs_at(positions: Any) -> tuple[Any, ...]:
            return tuple(inputs[i] for i in nest.flatten(positions))

        given = nest.unflatten(call, inputs)
        at = nest.unflatten(call, range(len(inputs)))  # a complex input is a nest itself
        starts = at.reset_to is not None and inputs_at(nest.flatten_like(at.state, at.reset_to))
        histories = step(
            inputs_at(at.x),
            inputs_at(at.state),
            mask=given.mask,
            reset=given.reset,
            reset_to=[None, starts] if starts else None,
            backwards=backwards,
            name=name,
        )
        custom = next((step.place for step in program.steps if isinstance(step, Custom)), None)
        only_once = custom and f"a TorchRNN whose cell has the autograd.Function {custom}"
        results = [*histories[0], *histories.final[1]]
        self._operation = Operation([*inputs, *others.values()], results, only_once)
        # A first state that the cell only detaches gets no gradient, unless a mask passes it on.
        first, used = len(nest.flatten(call.x)), set(refs(program))
        states = range(first, first + len(nest.flatten(call.state))) if call.mask is None else ()
        self._detached = [slot for slot in states if Ref(slot, True) not in used]

    def number_inputs(self, program: Recording) -> list[PlainNumber]:
        """The numbers of a program that are inputs of this loop."""
        return [x for x in refs(program, PlainNumber) if x.position in self.changing]

    def __call__(self, call: RNNCall, others: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The outputs and the last states. `others` are the trace's outside tensors and numbers."""
        tensors = nest.flatten(call)
        for slot in self._detached if tensors[0].shape[1] else ():
            tensors[slot] = tensors[slot].detach()
        results = self._operation([*tensors, *others])
        count = len(self._failures)
        if count and any(failed.any() for failed in results[:count]):
            raise self._first_failure(torch.stack(results[:count], 2))
        return results[count:]

    def _first_failure(self, failed: torch.Tensor) -> Exception:
        """`failed` is `(batch, time, failures)`."""
        time = int(failed.any(0).any(1).nonzero()[-1 if self._backwards else 0])
        index, row = failed[:, time].T.nonzero()[0].tolist()
        _, error, message = self._failures[index]
        return error(f"TorchRNN: in step {time} of row {row} of {self._name}, {message}")

    def explain(self) -> str:
        """Say how the loops of the latest call run."""
        note = "\nthe cell depends on its batch size, so each size is compiled by itself"
        return self._operation.explain() + ("" if self._batch is None else note)


def _per_row(flags: Tensor, batch: Dim) -> Tensor:
    """For each row, whether one of its `flags` is true. Flags without a batch axis are of all."""
    for axis, size in enumerate(flags.dims):
        share = sizes.floordiv(size, batch) if batch != 0 else 0
        if share * batch == size:
            others = [other for other in range(flags.ndim) if other != axis]
            count = share * sizes.product(flags.dims[other] for other in others)
            return K.any(K.reshape(K.transpose(flags, [axis, *others]), (batch, count)), 1)
    return K.broadcast_to(K.any(flags), (batch,))
