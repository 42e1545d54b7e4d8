"""Run a float64 graph node by node, with no engine, and see how rounding would move it."""

import numpy as np

from odin.graph import walk
from odin.graph.passes.normal_form import only_primitives
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.variable import Variable

SAMPLES = 6
EXACT = {"identity", "stop_gradient", "check", "where", "negative", "abs", "sign", "maximum"}
EXACT |= {"minimum", "max", "gather", "pad", "concatenate"}
SUMS = {"sum", "cumsum", "scatter_add", "dot", "contract", "matmul"}


def run(outputs, feed, rounded):
    """The values of `outputs`, with `rounded` applied to each result that is not exact."""
    values = dict(feed)
    for node in walk.toposort(outputs, feed):
        operands = [values[x] for x in node.inputs]
        if node in feed:
            continue
        if isinstance(node, Variable):
            value = node.get_value()
        elif node.op is SCAN:
            value = _loop(node.attrs["loop"], node.attrs["length"], operands, rounded)
        elif node.op is RESULT:
            value = operands[0][node.attrs["index"]]
        else:
            if node.op.name in SUMS:  # a sum errs in proportion to its terms, not to its result
                operands[0] = rounded(operands[0]) if node.dtype == "float64" else operands[0]
            value = np.asarray(node.op.compute(*operands, **node.attrs))
            if node.dtype == "float64" and not (node.op.view or node.op.name in EXACT):
                value = rounded(value)
        values[node] = value
    return [values[y] for y in outputs]


def _loop(loop, length, operands, rounded):
    given, steps = dict(zip(loop.arguments, operands, strict=True)), {}
    for t in range(length)[:: -1 if loop.reverse else 1]:
        feed = given | {x: given[x][t] for x in loop.sequences}
        steps[t] = dict(zip(loop.results, run(loop.results, feed, rounded), strict=True))
        given |= {x: steps[t][y] for x, y in zip(loop.carries, loop.nexts, strict=True)}
    stacks = [np.stack([steps[t][y] for t in range(length)]) for y in loop.outputs]
    totals = [sum(step[y] for step in steps.values()) for y in loop.totals]
    return [*(given[x] for x in loop.carries), *stacks, *totals]


def with_spread(outputs, feed, ulp):
    """Each output, and the typical error of each entry if every op is off by about `ulp`."""
    outputs = only_primitives(outputs)  # a step may hold a loop, whose gradient is a request
    rng = np.random.default_rng(0)
    size = max(ulp, 2.0**-44)  # anything smaller would drown in float64's own rounding

    def rounded(value):
        return value * (1 + size * rng.uniform(-1, 1, value.shape))

    with np.errstate(all="ignore"):
        exact = run(outputs, feed, lambda value: value)
        samples = zip(*(run(outputs, feed, rounded) for _ in range(SAMPLES)), strict=True)
        return [
            (wanted, np.sqrt(np.mean((np.array(moved) - wanted) ** 2, axis=0)) * (ulp / size))
            for wanted, moved in zip(exact, samples, strict=True)
        ]
