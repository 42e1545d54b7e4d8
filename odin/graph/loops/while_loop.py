"""`while_loop`: a scan that stops itself."""

import math
from collections.abc import Callable
from typing import Any

from odin.graph.loops.tracing import State, as_tensors, float_dtype, trace
from odin.graph.ops.coerce import as_size, as_tensor
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import filled
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.utils import nest

# A gradient keeps room for each step that a loop might take. So more steps than these are taken by
# loops inside loops, each of which runs again for its gradient.
_STEPS_A_LEVEL = 128


def while_loop(
    cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: Any
) -> Any:
    """Repeat `carry = body(carry)` while `cond(carry)`, at most `max_steps` times; give the carry.

    `cond` gives one bool, or one for each row: axis 0 of every tensor in the carry. A finished row
    keeps its value and stays out of the gradient. Time and memory follow the steps taken.
    """
    name, most = getattr(body, "__name__", "while_loop"), as_size(max_steps)
    place, floats = f"while_loop of {name!r}", float_dtype(init)
    if isinstance(most, int) and most < 0:
        raise ValueError(f"{place}: max_steps cannot be negative, got {most}")
    init = as_tensors(init, floats)

    def goes_on(carry: Any, count: Tensor | int) -> Tensor:
        flags = as_tensor(cond(carry))
        if flags.dtype != "bool" or flags.ndim > 1:
            raise TypeError(f"{place}: cond must give one bool, or one for each row; got {flags!r}")
        return flags & (size_tensor(most) > count)

    running = goes_on(init, 0)
    message = place + ": cond gave {} flags, but a carry of shape {} has not that many rows"
    for x in nest.flatten(init) if running.ndim else ():
        a, b = (running.dims[0], x.dims[0]) if x.ndim else (0, 1)
        running = require(running, Requirement(a, b, True, message, (running.dims[0], x.dims)))

    def once(values: list[Tensor]) -> list[Tensor]:
        *leaves, count, _ = values
        carry = as_tensors(body(nest.unflatten(init, leaves)), floats)
        try:
            leaves = nest.flatten_like(init, carry)
        except ValueError as error:
            raise ValueError(f"{place} changed the structure of its carry: {error}") from None
        return [*leaves, count + 1, goes_on(nest.unflatten(init, leaves), count + 1)]

    def repeated(values: list[Tensor], lengths: list[Dim]) -> list[Tensor]:
        def step(states: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            new = repeated(states, lengths[1:]) if lengths[1:] else once(states)
            return new, [~new[-1]]

        states = [State(x, "carry") for x in values]
        return trace(
            step, states, [], lengths[0], name=name, reverse=False, running=values[-1]
        ).last

    lengths = [most]
    if isinstance(most, int) and most > _STEPS_A_LEVEL:
        depth = math.ceil(math.log(min(most, 2**40), _STEPS_A_LEVEL))
        lengths = [int(min(most, 2**40) ** (1 / depth)) + 1] * depth
    start = [*nest.flatten(init), filled(0, running.dims, "int64"), running]
    return nest.unflatten(init, repeated(start, lengths))
