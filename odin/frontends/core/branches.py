"""A choice between two parts of a graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from odin.frontends.core.folding import checkpoint, known
from odin.frontends.core.lists import Value
from odin.frontends.core.report import refuse_unless
from odin.graph import walk
from odin.graph.dtypes import FLOATS
from odin.graph.loops.closure import MadeBefore
from odin.graph.primitives.elementwise import CHECK, STOP_GRADIENT, require, select
from odin.graph.primitives.leaves import CONSTANT, argument
from odin.graph.primitives.movement import broadcast, reshape
from odin.graph.primitives.scan import SCAN
from odin.graph.requirements import Requirement
from odin.graph.tensor import Tensor, next_serial

Side = Callable[[], Sequence[Value]]
_OTHER_SIDE = (
    "these sizes take the other side of a branch, whose results have other shapes. Import the "
    "model again, with `shapes` that fix these sizes"
)


def branch(condition: Tensor, then: Side, otherwise: Side) -> list[Value]:
    """The results of `then()` if the one flag in `condition` is true, else of `otherwise()`.

    If the flag is known, only that side is translated. Otherwise both run, and the one that is not
    taken fails no check on values, stops its open-ended loops, and reaches no gradient.
    If free sizes choose between results of different shapes, a call must take the first side.
    """
    flag = reshape(condition, ())
    value = known(flag)
    if value is not None and value.dtype != object:
        return list(then() if value else otherwise())
    outer = MadeBefore(next_serial())
    firsts = list(then())
    forget_second = checkpoint()
    seconds = list(otherwise())
    pairs = [
        (a, b) for a, b in zip(firsts, seconds, strict=True) if a is not b or _is_new(a, outer)
    ]
    is_alike = all(_are_alike(a, b) for a, b in pairs)
    if value is not None and not is_alike and all(isinstance(x, Tensor) for x in firsts):
        forget_second()
        taken = Requirement(value.item(), 1, True, _OTHER_SIDE)
        return [require(x, taken) for x in firsts if isinstance(x, Tensor)]
    refuse_unless(is_alike, "its sides give different shapes or lists, so it needs a constant flag")
    chosen = _only_if(flag, [a for a, _ in pairs if isinstance(a, Tensor)], outer)
    others = _only_if(~flag, [b for _, b in pairs if isinstance(b, Tensor)], outer)
    merged = {pair: _chosen(flag, a, b) for pair, a, b in zip(pairs, chosen, others, strict=True)}
    return [merged.get((a, b), a) for a, b in zip(firsts, seconds, strict=True)]


def _chosen(flag: Tensor, a: Tensor, b: Tensor) -> Tensor:
    message = (
        "both sides of a branch run, but they give the shapes {} and {}. Import the model again, "
        "with `shapes` or `constants` that decide the branch"
    )
    pairs = zip(a.dims, b.dims, strict=True)
    a = require(a, *(Requirement(m, n, True, message, (a.dims, b.dims)) for m, n in pairs))
    return select(broadcast(flag, a.dims), a, b)


def _is_new(x: Value, outer: MadeBefore) -> bool:
    return isinstance(x, Tensor) and x not in outer


def _are_alike(a: Value, b: Value) -> bool:
    """Whether two results may have one shape. Free sizes are compared at the call."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.ndim != b.ndim:
        return False
    return all(m == n or not isinstance(m - n, int) for m, n in zip(a.dims, b.dims, strict=True))


def _only_if(flag: Tensor, results: Sequence[Tensor], outer: MadeBefore) -> list[Tensor]:
    """`results`, whose nodes that are not `outer` leave no trace unless `flag` is true."""

    def guarded(x: Tensor) -> Tensor:
        """It selects the gradient, where a product with zero would keep a NaN."""
        if x.dtype not in FLOATS or x.op is CONSTANT:
            return x
        return select(broadcast(flag, x.dims), x, STOP_GRADIENT(x))

    read = (x for x in walk.toposort(results, outer) if x in outer or not x.inputs)
    return _without_failures(flag, results, {x: guarded(x) for x in read})


def _without_failures(
    flag: Tensor, results: Sequence[Tensor], replaced: dict[Tensor, Tensor]
) -> list[Tensor]:
    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is CHECK:
            inputs[1] = inputs[1] | ~flag
        if node.op is not SCAN:
            return walk.remake(node, inputs)
        loop, inner_flag = node.attrs["loop"], argument((), "bool")
        if loop.limit is not None:
            i = loop.carries.index(loop.limit)
            inputs[i] = select(broadcast(flag, inputs[i].dims), inputs[i], 0)
        loop = loop.with_results(_without_failures(inner_flag, loop.results, {}))
        loop = replace(loop, invariants=(*loop.invariants, inner_flag))
        return SCAN(*inputs, flag, **node.attrs | {"loop": loop})

    return walk.transform(results, visit, replaced)
