"""The built-in cells: `RNNCell`, `GRUCell` and `LSTMCell`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from odin import backend as K
from odin.graph import roles
from odin.graph.tensor import Tensor
from odin.nnet import init
from odin.nnet.activations import Activation, as_activation
from odin.nnet.cells.base import Cell
from odin.nnet.core.arguments import (
    Initializer,
    Shape,
    as_column,
    initial_value,
    positive,
    with_dims,
    with_features,
)
from odin.nnet.layers.normalization import standardized
from odin.utils import nest


class _Gated(Cell):
    """What the built-in cells share: `W` for the input, `U` for the state, and `b`.

    Each has one block of `units` columns per gate. `W_init` sets every weight matrix; by default
    `W` is Glorot and each block of `U` orthogonal. `learn_state` trains the initial state.
    """

    def __init__(
        self,
        units: int,
        *,
        W_init: Initializer | None = None,
        b_init: Initializer = 0.0,
        learn_state: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(positive(units, f"{type(self).__name__}: units"), name=name)
        self.W_init, self.b_init = W_init, b_init
        # Made now, since `initial_state` may be asked for before the first call.
        self.initial = {
            key: self.parameter(f"initial_{key}", (size,), 0.0, roles.INITIAL_STATE)
            for key, size in self._state_sizes().items()
            if learn_state
        }

    def initial_state(self, batch: Any) -> Any:
        parts = tuple(
            K.full((batch, size), self.initial.get(key, 0.0))
            for key, size in self._state_sizes().items()
        )
        return parts if len(parts) > 1 else parts[0]

    def _state_sizes(self) -> dict[str, int]:
        return {"h": self.units}

    def _build_gates(self, shape: Shape, offsets: list[float]) -> None:
        """Make `W`, `U` and `b`, for one gate per offset, which is added to its bias."""

        def blocks(size: Shape) -> np.ndarray:
            return np.hstack([init.orthogonal((size[0], self.units)) for _ in offsets])

        if len(shape) < 2:
            raise ValueError(
                f"{type(self).__name__} takes (batch, features) at each step, got shape {shape}. "
                "A sequence is (batch, time, features): use x[..., None] for one feature, or an "
                "Embedding for ids."
            )
        width = len(offsets) * self.units
        self.W = self._weight("W", (shape[-1], width))
        self.U = self._weight("U", (self.output_size, width), blocks)
        bias = initial_value(self.b_init, (width,), f"the bias of {type(self).__name__}")
        self.b = self.parameter("b", (width,), bias + np.repeat(offsets, self.units), roles.BIAS)

    def _weight(self, name: str, shape: Shape, default: Any = init.glorot_uniform) -> Tensor:
        chosen = default if self.W_init is None else self.W_init
        chosen = as_column(chosen) if len(shape) == 1 else chosen
        return self.parameter(name, shape, chosen, roles.WEIGHT)

    def _checked(self, state: Any, key: str = "h") -> Tensor:
        """The part `key` of the state, which must be `(batch, its size)`."""
        size = self._state_sizes()[key]
        wanted = f"the state {key} of {self!r} is (batch, {size}), as from initial_state(batch)"
        if not isinstance(state, Tensor):
            raise ValueError(f"{wanted}; got {nest.describe(state)}")
        return with_dims(state, (*state.dims[:-1], size), wanted + "; got shape {}", state.dims)

    def _from_input(self, x: Tensor) -> Tensor:
        return with_features(self, x, self.W.shape[0]) @ self.W


class RNNCell(_Gated):
    """`h' = activation(x @ W + h @ U + b)`. The state and the output are `h`.

    Options: `W_init` (every weight matrix), `b_init`, `learn_state`, `name`.
    """

    def __init__(self, units: int, activation: Activation = "tanh", **options: Any) -> None:
        super().__init__(units, **options)
        self.activation = as_activation(activation)

    def build(self, shape: Shape) -> None:
        self._build_gates(shape, [0.0])

    def call(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = self.activation(self._from_input(x) + self._checked(h) @ self.U + self.b)
        return h, h


class GRUCell(_Gated):
    """A gated recurrent unit, with blocks r, u, candidate. The state and the output are `h`.

        r, u = sigmoid(x @ W + h @ U + b)
        candidate = tanh(x @ W + (r * h) @ U + b)
        candidate = tanh(x @ W + b + r * (h @ U + b_hidden))    with `reset_after`, as in cuDNN
        h' = u * h + (1 - u) * candidate

    `gate_bias` is added to the initial biases of r and u. Other options are those of `RNNCell`.
    """

    def __init__(
        self, units: int, reset_after: bool = False, gate_bias: float = 1.0, **options: Any
    ) -> None:
        super().__init__(units, **options)
        self.reset_after, self.gate_bias = reset_after, gate_bias

    def build(self, shape: Shape) -> None:
        self._build_gates(shape, [self.gate_bias, self.gate_bias, 0.0])
        if self.reset_after:
            self.b_hidden = self.parameter("b_hidden", (self.units,), 0.0, roles.BIAS)

    def call(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h, n = self._checked(h), 2 * self.units
        z = self._from_input(x) + self.b
        hidden = h @ (self.U if self.reset_after else self.U[:, :n])
        r, u = K.split(K.sigmoid(z[..., :n] + hidden[..., :n]), 2, -1)
        if self.reset_after:
            candidate = K.tanh(z[..., n:] + r * (hidden[..., n:] + self.b_hidden))
        else:
            candidate = K.tanh(z[..., n:] + (r * h) @ self.U[:, n:])
        h = u * h + (1 - u) * candidate
        return h, h


class LSTMCell(_Gated):
    """A long short-term memory, with blocks i, f, g, o. The state is `(h, c)`, the output `h`.

        i, f, g, o = x @ W + h @ U + b
        c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h' = sigmoid(o) * tanh(c')

    Args:
        forget_bias: added to the initial bias of f.
        peepholes: i and f also see `c`, and o sees `c'`, each through a vector of weights.
        cell_clip: keep `c'` within plus and minus this.
        projection: the size of `h'`, which is then multiplied by `P`.
        layer_norm: normalise each block before its bias, and `c'` before its `tanh`.
        options: those of `RNNCell`.
    """

    def __init__(
        self,
        units: int,
        forget_bias: float = 1.0,
        peepholes: bool = False,
        cell_clip: float | None = None,
        projection: int | None = None,
        layer_norm: bool = False,
        **options: Any,
    ) -> None:
        if cell_clip is not None and not cell_clip > 0:
            raise ValueError(f"LSTMCell: cell_clip must be positive or None, got {cell_clip!r}")
        if projection is not None:
            self.output_size = positive(projection, "LSTMCell: projection")
        super().__init__(units, **options)
        self.forget_bias, self.peepholes, self.cell_clip = forget_bias, peepholes, cell_clip
        self.projection, self.layer_norm = projection, layer_norm

    def build(self, shape: Shape) -> None:
        self._build_gates(shape, [0.0, self.forget_bias, 0.0, 0.0])
        size = (self.units,)
        if self.projection is not None:
            self.P = self._weight("P", (self.units, self.projection))
        if self.peepholes:
            self.peep = {gate: self._weight(f"peep_{gate}", size, init.uniform) for gate in "ifo"}
        if self.layer_norm:
            self.gain = {key: self.parameter(f"gain_{key}", size, 1.0) for key in "ifgoc"}
            self.b_cell = self.parameter("b_cell", size, 0.0, roles.BIAS)

    def call(self, x: Tensor, state: Any) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise ValueError(f"the state of {self!r} is a pair (h, c), got {nest.describe(state)}")
        h, c = self._checked(state[0]), self._checked(state[1], "c")
        z = self._from_input(x) + h @ self.U
        if self.layer_norm:
            blocks = zip("ifgo", K.split(z, 4, -1), K.split(self.b, 4), strict=True)
            i, f, g, o = (standardized(block) * self.gain[key] + b for key, block, b in blocks)
        else:
            i, f, g, o = K.split(z + self.b, 4, -1)
        if self.peepholes:
            i, f = i + self.peep["i"] * c, f + self.peep["f"] * c
        c = K.sigmoid(f) * c + K.sigmoid(i) * K.tanh(g)
        if self.cell_clip is not None:
            c = K.clip(c, -self.cell_clip, self.cell_clip)
        if self.peepholes:
            o = o + self.peep["o"] * c
        shown = standardized(c) * self.gain["c"] + self.b_cell if self.layer_norm else c
        h = K.sigmoid(o) * K.tanh(shown)
        if self.projection is not None:
            h = h @ self.P
        return h, (h, c)

    def _state_sizes(self) -> dict[str, int]:
        return {"h": self.output_size, "c": self.units}

    def _map_hidden(self, function: Callable[[Tensor], Tensor], state: Any) -> Any:
        return function(state[0]), state[1]  # dropping `c` would erase the memory
