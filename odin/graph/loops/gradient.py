"""The gradient of a loop: an ordinary loop that runs the other way.

It is built only from a loop in its normal form, so that each rewrite of a step reaches the gradient
too. For a loop as it was written it is a request, which the pass `gradients` carries out.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from odin.graph import walk
from odin.graph.autodiff import JOINT_GRADIENTS, backpropagate, carries_gradient
from odin.graph.loops.closure import MadeBefore, close, without_invariant_work
from odin.graph.loops.residuals import choose_saved
from odin.graph.passes.products import split_products
from odin.graph.primitives.custom import CUSTOM, is_linear
from odin.graph.primitives.deferred import GRADIENT_RESULT, LOOP_GRADIENT
from odin.graph.primitives.elementwise import ADD
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.movement import RESHAPE, filled, reshape
from odin.graph.primitives.reductions import SUM
from odin.graph.primitives.scan import SCAN, Loop, results_of, run_loop, with_loop
from odin.graph.tensor import Tensor, next_serial

_FEW_TERMS = 8


def loop_gradient(
    scan: Tensor, cotangents: Mapping[int, Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The cotangents of the `wanted` inputs of `scan`, from those of its results (by index)."""
    loop: Loop = scan.attrs["loop"]
    if loop.nonlinear is not None:
        raise NotImplementedError(
            f"the {loop.name} has no gradient itself, because the `backward` of {loop.nonlinear} "
            "is not seen to be linear in dy. For a second derivative, let it only scale and add "
            "up dy, or write the steps out in a Python loop."
        )
    asked = [x for x, want in zip(loop.arguments, wanted, strict=True) if want]
    if loop.is_normal:
        answers = _backward(scan, cotangents, asked)
        return [answers.get(x) if x in asked else None for x in loop.arguments]
    reached = _reached(loop, cotangents, asked)
    return request(scan, cotangents, [x in reached for x in loop.arguments])


JOINT_GRADIENTS[SCAN] = loop_gradient


def request(
    subject: Tensor, cotangents: Mapping[int, Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The cotangents of the `wanted` operands of a loop or its gradient, for a pass to build."""
    gradient = LOOP_GRADIENT(subject, *cotangents.values(), given=tuple(cotangents))
    return [GRADIENT_RESULT(gradient, index=i) if want else None for i, want in enumerate(wanted)]


def _reached(loop: Loop, cotangents: Mapping[int, Tensor], asked: list[Tensor]) -> set[Tensor]:
    """Those of the arguments `asked` that get a cotangent. It raises if the step has none."""
    live = _live_states(loop, cotangents)
    results = [loop.results[i] for i in sorted({*live, *cotangents})]
    states = [loop.carries[i] for i in live]
    others = [x for x in asked if x not in loop.carries]
    found = backpropagate([(y, argument(y.dims, y.dtype)) for y in results], others + states)
    reached = {x for x, g in zip(others, found, strict=False) if g is not None}
    return reached.union(x for x in states if x in asked)


def _backward(
    scan: Tensor, cotangents: Mapping[int, Tensor], asked: list[Tensor]
) -> dict[Tensor, Tensor]:
    """Build the backward loop, and give the cotangent of each argument that it reaches."""
    loop: Loop = scan.attrs["loop"]
    length, outer = scan.attrs["length"], MadeBefore(next_serial())
    given = dict(zip(loop.arguments, scan.inputs, strict=True))
    live = _live_states(loop, cotangents)
    states = [loop.carries[i] for i in live]
    carries = tuple(argument(x.dims, x.dtype) for x in states)
    initial = [
        cotangents[i] if i in cotangents else filled(0, x.dims, x.dtype)
        for i, x in zip(live, states, strict=True)
    ]
    seeds = [(loop.nexts[i], carry) for i, carry in zip(live, carries, strict=True)]
    sequences: dict[Tensor, Tensor] = {}  # of the backward loop: argument -> input

    def element_of(sequence: Tensor) -> Tensor:
        element = argument(sequence.dims[1:], sequence.dtype)
        sequences[element] = sequence
        return element

    arrived = loop.named_results(map(cotangents.get, range(len(loop.results))))
    seeds += [
        (y, element_of(g))
        for y, g in zip(loop.outputs, arrived.stacks, strict=True)
        if g is not None
    ]
    seeds += [(y, g) for y, g in zip(loop.totals, arrived.totals, strict=True) if g is not None]

    targets = [*states, *(x for x in asked if x not in loop.carries)]
    pairs = zip(targets, backpropagate(seeds, targets), strict=True)
    found = {x: g for x, g in pairs if g is not None}
    nexts = tuple(found[x] if x in found else filled(0, x.dims, x.dtype) for x in states)
    stacked = {x: found[x] for x in loop.sequences if x in found}
    summed = {x: _summed_once(found[x], outer) for x in loop.invariants if x in found}
    terms = _terms(summed.values(), outer)
    results = [*nexts, *stacked.values(), *terms]

    # So far the results read values of the forward step. Save some, and recompute the others.
    forward = set(walk.body(loop))
    reached = walk.toposort(results, outer)
    saved = choose_saved(loop, [node for node in reached if node in forward])
    histories = run_loop(replace(loop, outputs=tuple(saved), totals=()), scan.inputs, length)
    known = {x: x for x in reached if x in outer and x not in forward}
    known |= {x: given[x] for x in loop.invariants}
    known |= {x: element_of(given[x]) for x in loop.sequences}
    known |= {x: element_of(h) for x, h in zip(saved, histories.stacks, strict=True)}

    def copy(node: Tensor, inputs: list[Tensor]) -> Tensor:
        return node.op(*inputs, **node.attrs) if node in forward else walk.remake(node, inputs)

    limit = None
    if loop.limit is not None:  # the steps that were skipped are skipped again
        limit = argument(loop.limit.dims, "int64")
        carries, nexts, results = (
            (*carries, limit),
            (*nexts, limit),
            [*nexts, limit, *results[len(nexts) :]],
        )
        initial.append(loop.limit_in(histories.finals))
    backward = Loop(
        carries,
        tuple(sequences),
        (),
        nexts,
        tuple(stacked.values()),
        tuple(terms),
        not loop.reverse,
        f"gradient of {loop.name}",
        limit=limit,
        recompute=False,
        nonlinear=_nonlinear_rule(y for y, _ in seeds),
    ).with_results(walk.transform(results, copy, known))
    backward, inputs = close(backward, [*initial, *sequences.values()], length, outer)
    backward = backward.with_results(split_products(backward))
    built = without_invariant_work(SCAN(*inputs, loop=backward, length=length))
    values = results_of(with_loop(built, replace(built.attrs["loop"], is_normal=True)))

    answers = dict(zip(states, values.finals, strict=False))
    answers |= zip(stacked, values.stacks, strict=True)
    sums = dict(zip(terms, values.totals, strict=True))
    answers |= zip(summed, walk.transform(list(summed.values()), known=sums), strict=True)
    return answers


def _nonlinear_rule(results: Iterable[Tensor]) -> str | None:
    hubs = (node for node in walk.with_bodies(walk.toposort(results)) if node.op is CUSTOM)
    return next((hub.attrs["loop"].name for hub in hubs if not is_linear(hub)), None)


def _live_states(loop: Loop, cotangents: Mapping[int, Tensor]) -> list[int]:
    """The states that a cotangent reaches. Others get none, not even a zero to turn into NaN."""
    position = {carry: i for i, carry in enumerate(loop.carries)}
    live = {index for index in cotangents if index < len(loop.carries)}
    pending, seen = [loop.results[index] for index in cotangents], set()
    while pending:
        node = pending.pop()
        if node not in seen and carries_gradient(node):
            seen.add(node)
            pending += node.inputs
            if node in position:
                live.add(position[node])
                pending.append(loop.nexts[position[node]])
    return sorted(live)


def _summed_once(total: Tensor, outer: MadeBefore) -> Tensor:
    """`total`, with many sums over the same axes as one. Each would be a total of its own."""
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)
    pending, seen = [total], set()
    while pending:
        node = pending.pop()
        if node.op is ADD and node not in outer and node not in seen:
            seen.add(node)
            pending += reversed(node.inputs)
            continue
        term = node.inputs[0] if node.op is RESHAPE else node
        is_sum = term.op is SUM and term not in outer
        groups[(term.inputs[0].dims, term.attrs["axes"]) if is_sum else None].append(node)
    parts = groups.pop(None, [])
    if all(len(group) <= _FEW_TERMS for group in groups.values()):
        return total
    for group in groups.values():
        sums = [x.inputs[0] if x.op is RESHAPE else x for x in group]
        terms = functools.reduce(ADD, [x.inputs[0] for x in sums])
        parts.append(reshape(SUM(terms, **sums[0].attrs), total.dims))
    return functools.reduce(ADD, parts)


def _terms(sums: Iterable[Tensor], outer: MadeBefore) -> list[Tensor]:
    """The terms of `sums`. Totalled one by one, a weight's terms can each be one large product."""
    pending = list(sums)
    terms: dict[Tensor, None] = {}
    seen: set[Tensor] = set()
    while pending:
        node = pending.pop()
        if node.op not in (ADD, RESHAPE) or node in outer:
            terms[node] = None
        elif node not in seen:
            seen.add(node)
            pending += node.inputs
    return list(terms)
