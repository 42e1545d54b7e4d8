"""`Cell`: one step of a recurrence, `cell(x, state) -> (output, state)`, on `(batch, features)`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from odin import backend as K
from odin.graph.dtypes import FLOATS
from odin.graph.loops.tracing import as_tensors
from odin.graph.tensor import Tensor
from odin.nnet.core.arguments import positive
from odin.nnet.core.layer import Layer
from odin.utils import nest


class Cell(Layer):
    """Subclass it with `build(self, shape)` and `call(self, x, state) -> (output, state)`.

    By default the state and the output are `(batch, units)`; else override `initial_state` and
    `output_size`. A state may be a nested structure, with the batch on axis 0 of each tensor.
    """

    units: int

    def __init__(self, units: int | None = None, *, name: str | None = None) -> None:
        super().__init__(name=name)
        if units is not None:
            self.units = positive(units, f"{type(self).__name__}: units")

    @functools.cached_property
    def output_size(self) -> int:
        """The size of the output's last axis. A subclass may assign to it."""
        if not hasattr(self, "units"):
            raise TypeError(f"{type(self).__name__} must have `units` or `output_size`")
        return self.units

    def initial_state(self, batch: Any) -> Any:
        """The state before the first step. `batch` is an integer, or an entry of `K.shape(x)`."""
        return K.zeros((batch, self.units if hasattr(self, "units") else self.output_size))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # These go by position, since `call` may name them otherwise.
        args += tuple(kwargs.pop(key) for key in ("x", "state")[len(args) :] if key in kwargs)
        if len(args) == 1 and not kwargs and self._needs_state():
            raise TypeError(
                f"{self!r} is one step, called as cell(x, state), with cell.initial_state(batch) "
                "for the first state. To run it over a sequence, use N.RNN(cell)."
            )
        return super().__call__(*map(as_tensors, args[:2]), *args[2:], **kwargs)

    def _needs_state(self) -> bool:
        second = list(inspect.signature(self.call).parameters.values())[1:2]
        return any(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in second)

    def _map_hidden(self, function: Callable[[Tensor], Tensor], state: Any) -> Any:
        """`state`, with `function` applied to the parts of it that dropout may touch."""
        return nest.map_leaves(lambda x: function(x) if x.dtype in FLOATS else x, state)


def checked_cell(cell: Any, place: object) -> Cell:
    """`cell`, which must be a `Cell`."""
    if not isinstance(cell, Cell):
        raise TypeError(f"{type(place).__name__} takes a cell, such as N.GRUCell(32); got {cell!r}")
    return cell
