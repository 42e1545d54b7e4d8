"""`custom_gradient`: a function whose gradient is a second traced graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from odin.graph import roles, walk
from odin.graph.autodiff import JOINT_GRADIENTS, carries_gradient
from odin.graph.dtypes import FLOATS
from odin.graph.loops.closure import MadeBefore
from odin.graph.ops.coerce import as_tensor, op
from odin.graph.primitives.custom import CUSTOM, CUSTOM_RESULT
from odin.graph.primitives.elementwise import CUSTOM_ARGUMENT, IDENTITY, require
from odin.graph.primitives.leaves import CONSTANT, VARIABLE, argument
from odin.graph.primitives.movement import filled
from odin.graph.primitives.scan import Loop
from odin.graph.requirements import Requirement
from odin.graph.tensor import Tensor, next_serial
from odin.utils import nest


def custom_gradient(fn: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Decorate `fn(*xs) -> (y, backward)`, so that it gives `y` and has `backward` for a gradient.

    `y` is a tensor or a nest of them. `backward(dy)` gets that structure, and returns one gradient
    per argument: a tuple if there are several, with None for none. Both are traced once.
    """
    name = getattr(fn, "__name__", "the function")

    @op
    @functools.wraps(fn)
    def call(*args: Any, **options: Any) -> Any:
        outer = MadeBefore(next_serial())
        # Copies, so that a use of the same tensor by another way is seen not to be the argument.
        xs = [nest.map_leaves(_own, x) for x in args]
        result = fn(*xs, **options)
        if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
            raise TypeError(
                f"custom_gradient: {name} must return (y, backward), got {nest.describe(result)}"
            )
        y = nest.map_leaves(as_tensor, result[0])
        ys, inputs = nest.flatten(y), [x for x in nest.flatten(xs) if isinstance(x, Tensor)]
        dys = [argument(part.dims, part.dtype) for part in ys]
        pairs = _paired(name, xs, result[1](nest.unflatten(y, dys)))
        if not any(part.dtype in FLOATS for part in ys):
            return y
        closed = [x for x in _reached(ys, inputs, outer) if x.op is not CONSTANT]
        for node in _reached(closed, (), ()):
            if roles.has_roles(node, roles.PARAMETER):
                raise _closes_over(name, node)
        return nest.unflatten(y, _tied(name, ys, dys, pairs, inputs, closed))

    return call


def _own(x: Any) -> Any:
    """An array or a tensor as a new node. Numbers and other options stay as they are."""
    return IDENTITY(as_tensor(x), kind=CUSTOM_ARGUMENT) if hasattr(x, "dtype") else x


def _reached(ys: Sequence[Tensor], inputs: Sequence[Tensor], outer: Any) -> list[Tensor]:
    """The leaves and `outer` nodes that a gradient of `ys` would reach, but not by `inputs`."""
    found, seen, pending = [], set(inputs), list(ys)
    while pending:
        node = pending.pop()
        if node not in seen and carries_gradient(node):
            seen.add(node)
            if node in outer or not node.inputs:
                if node in outer or node.op is VARIABLE:
                    found.append(node)
            else:
                pending += node.inputs
    return found


def _closes_over(name: str, x: Tensor) -> TypeError:
    return TypeError(
        f"custom_gradient: {name} closes over {x!r}, which would get no gradient from it. Pass it "
        "as an argument, or use K.stop_gradient."
    )


def _paired(name: str, xs: Sequence[Any], returned: Any) -> dict[Tensor, Tensor]:
    """The gradient of each float argument that `backward` gave one."""
    several = len(xs) != 1 or (isinstance(xs[0], Tensor) and isinstance(returned, tuple | list))
    given = returned if several else [returned]
    if not isinstance(given, tuple | list) or len(given) != len(xs):
        raise ValueError(
            f"custom_gradient: the backward of {name} must return one gradient for each of its "
            f"{len(xs)} argument(s), with None for none; got {nest.describe(returned)}"
        )
    found = {}
    for i, (value, gradient) in enumerate(zip(xs, given, strict=True)):
        leaves = nest.flatten(value)
        if gradient is None or not any(isinstance(x, Tensor) for x in leaves):
            continue
        for x, g in zip(leaves, nest.flatten_like(value, gradient), strict=True):
            if g is not None and isinstance(x, Tensor) and x.dtype in FLOATS:
                g = as_tensor(g, x.dtype)
                message = (
                    f"custom_gradient: the backward of {name} gave shape {{}} for argument {i}, "
                    "whose shape is {}. Sum over the axes that were broadcast."
                )
                sides = [(g.ndim, x.ndim), *zip(g.dims, x.dims, strict=False)]
                found[x] = require(
                    g, *(Requirement(a, b, True, message, (g.dims, x.dims)) for a, b in sides)
                )
    return found


def _tied(
    name: str,
    ys: list[Tensor],
    dys: list[Tensor],
    gradients: Mapping[Tensor, Tensor],
    inputs: list[Tensor],
    closed: list[Tensor],
) -> list[Tensor]:
    """`ys`, tied to the closed graph from `dys` to `gradients`."""
    order = walk.toposort(gradients.values())
    varying = walk.dependents(order, dys)
    read = [*(x for node in order if node in varying for x in node.inputs), *gradients.values()]
    captured = {x: argument(x.dims, x.dtype) for x in read + inputs if x not in varying}
    outputs = walk.transform(list(gradients.values()), known=dict(captured))
    rule = Loop((), tuple(dys), tuple(captured.values()), (), tuple(outputs), name=name)
    hub = CUSTOM(*ys, *captured, *gradients, *closed, loop=rule)
    return [CUSTOM_RESULT(y, hub, index=i) if y.dtype in FLOATS else y for i, y in enumerate(ys)]


def _gradient(
    hub: Tensor, cotangents: Mapping[int, Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    rule: Loop = hub.attrs["loop"]
    given = dict(zip(rule.arguments, hub.inputs, strict=False))
    given |= {
        dy: cotangents.get(i, filled(0, dy.dims, dy.dtype)) for i, dy in enumerate(rule.sequences)
    }
    gradients: list[Tensor | None] = [None] * len(rule.arguments)
    gradients += walk.transform(rule.outputs, known=given)
    for x, want in list(zip(hub.inputs, wanted, strict=True))[len(gradients) :]:
        if want:
            raise _closes_over(rule.name, x)
    return gradients


JOINT_GRADIENTS[CUSTOM] = _gradient
