"""The stock recurrent cells, as steps made of `K` ops, and a loop to run them.

`x` is `(batch, in)` and a state `(batch, units)`. `W` is `(in, gates * units)`, `U` is
`(units, gates * units)`, and a bias `(gates * units,)` or None. `order` names the gates in turn.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from odin import backend as K
from odin.graph.loops.tracing import State, trace
from odin.graph.tensor import Tensor

Activation = Callable[[Tensor], Tensor]


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def rnn_step(
    x: Tensor, h: Tensor, W: Tensor, U: Tensor, b: Tensor | None, activation: Activation = K.tanh
) -> Tensor:
    """The next `h` of a plain recurrent layer."""
    return activation(_plus(x @ W + h @ U, b))


def gru_step(
    x: Tensor,
    h: Tensor,
    W: Tensor,
    U: Tensor,
    b: Tensor | None,
    b_hidden: Tensor | None,
    *,
    order: str = "ruc",
    reset_after: bool = True,
    gate: Activation = K.sigmoid,
    candidate: Activation = K.tanh,
) -> Tensor:
    """The next `h` of a GRU. The blocks are reset, update and, always last, the candidate.

    `b_hidden` is added to `h @ U`. With `reset_after`, the reset gate multiplies that sum.
    """
    n = 2 * (h.shape[-1] or 0)
    z = _plus(x @ W, b)
    if reset_after:
        hidden = _plus(h @ U, b_hidden)
    else:
        z = _plus(z, b_hidden)
        hidden = h @ U[:, :n]
    gates = dict(zip(order, K.split(gate(z[..., :n] + hidden[..., :n]), 2, -1), strict=False))
    recalled = gates["r"] * hidden[..., n:] if reset_after else (gates["r"] * h) @ U[:, n:]
    return gates["u"] * h + (1 - gates["u"]) * candidate(z[..., n:] + recalled)


def lstm_step(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    W: Tensor,
    U: Tensor,
    b: Tensor | None,
    *,
    order: str = "ifgo",
    peepholes: Mapping[str, Tensor] | None = None,
    gate: Activation = K.sigmoid,
    candidate: Activation = K.tanh,
    output: Activation = K.tanh,
) -> tuple[Tensor, Tensor]:
    """The next `h` and `c` of an LSTM. The blocks are input, forget, candidate (g) and output.

    `peepholes` has a vector for each of "i", "f" and "o", through which that gate sees `c`.
    """
    blocks = dict(zip(order, K.split(_plus(x @ W + h @ U, b), 4, -1), strict=True))

    def opened(name: str, seen: Tensor) -> Tensor:
        return gate(blocks[name] + peepholes[name] * seen if peepholes else blocks[name])

    c = opened("f", c) * c + opened("i", c) * candidate(blocks["g"])
    return opened("o", c) * output(c), c


def run_cell(
    step: Callable[..., Any],
    xs: Tensor,
    states: Sequence[Tensor],
    *,
    name: str,
    reverse: bool = False,
    mask: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Run `step(x, *states)`, which gives the new states, along axis 0 of `xs`.

    Returns the first state after every step, in the order of `xs`, and the last states. Where
    `mask`, `(time, batch)`, is false, a row keeps its states and gives zeros.
    """

    def once(olds: list[Tensor], elements: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        result = step(*elements, *olds)
        news = [result] if isinstance(result, Tensor) else list(result)
        return news, news[:1]

    labelled = [State(x, "state") for x in states]
    traced = trace(once, labelled, [xs], xs.dims[0], name=name, reverse=reverse, mask=mask)
    return traced.histories[-1], traced.last[: len(states)]
