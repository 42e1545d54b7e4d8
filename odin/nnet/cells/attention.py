"""A cell that looks at a memory at every step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from odin import backend as K
from odin.graph import roles
from odin.graph.ops.coerce import as_float, as_size
from odin.graph.tensor import Tensor
from odin.nnet import init
from odin.nnet.cells.base import Cell
from odin.nnet.cells.wrappers import Wrapper
from odin.nnet.core.arguments import Initializer, Shape, as_column, positive, with_dims
from odin.nnet.core.masks import clear, unmasked
from odin.nnet.layers.basic import Dense
from odin.utils import nest


class AttentionState(NamedTuple):
    """The state of an `AttentionWrapper`. The last three parts never change."""

    cell: Any
    output: Any  # (batch, units), which is fed back with the next input
    weights: Any  # (batch, positions): where the last step looked
    memory: Any  # (batch, positions, features)
    keys: Any  # (batch, positions, units)
    memory_mask: Any  # (batch, positions)


class AttentionWrapper(Wrapper):
    """Additive attention over a memory `(batch, positions, features)`. The output has `units`.

        h = cell([x, the last output])
        weights = softmax(tanh(keys(memory) + query(h)) @ v), over the unmasked positions
        output = tanh(combine([h, weights @ memory]))

    `keys`, `query` and `combine` are dense layers. `state.weights` holds the last weights.
    """

    def __init__(
        self,
        cell: Cell,
        units: int,
        *,
        W_init: Initializer = init.glorot_uniform,
        name: str | None = None,
    ) -> None:
        super().__init__(cell, name=name)
        self.output_size = self.units = positive(units, "AttentionWrapper: units")
        self.W_init = W_init
        self.keys = Dense(units, W_init=W_init)
        self.query = Dense(units, W_init=W_init, b_init=None)
        self.combine = Dense(units, "tanh", W_init=W_init)

    def build(self, shape: Shape) -> None:
        self.v = self.parameter("v", (self.units,), as_column(self.W_init), roles.WEIGHT)

    def initial_state(self, batch: Any, memory: Any = None, memory_mask: Any = None) -> Any:
        """The state that attends to `memory`, whose padding `memory_mask` marks with zeros."""
        if memory is None:
            raise ValueError(
                "AttentionWrapper has no initial state without a memory. Pass state="
                "cell.initial_state(batch, memory, memory_mask), and no reset, which would lose it."
            )
        memory, batch = as_float(memory), as_size(batch)
        message = (
            "AttentionWrapper: the memory must be (batch, positions, features), with {} rows; "
            "got shape {}"
        )
        memory = with_dims(memory, (batch, None, None), message, batch, memory.dims)
        weights = K.zeros((batch, memory.dims[1]))
        memory = clear(memory, memory_mask, "AttentionWrapper")
        return AttentionState(
            self.cell.initial_state(batch),
            K.zeros((batch, self.units)),
            weights,
            memory,
            self.keys(memory),
            unmasked(memory_mask, weights, "AttentionWrapper"),
        )

    def call(self, x: Tensor, state: Any) -> tuple[Tensor, AttentionState]:
        if not isinstance(state, AttentionState):
            raise ValueError(
                f"the state of {self!r} comes from initial_state(batch, memory, memory_mask); "
                f"got {nest.describe(state)}"
            )
        h, inner = self.cell(K.concatenate([x, state.output], -1), state.cell)
        scores = K.sum(K.tanh(state.keys + self.query(h)[:, None]) * self.v, -1)
        weights = K.softmax(K.where(state.memory_mask, scores, float("-inf")))
        context = K.sum(weights[:, :, None] * state.memory, 1)
        output = self.combine(K.concatenate([h, context], -1))
        return output, state._replace(cell=inner, output=output, weights=weights)

    def _map_hidden(self, function: Callable[[Tensor], Tensor], state: Any) -> Any:
        return state._replace(cell=self.cell._map_hidden(function, state.cell))
