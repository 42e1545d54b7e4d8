"""Forms of `log` and `/` that neither overflow nor lose their gradient, as Theano had them.

The user's nodes stay as they were written, since any of them may be fed, replaced or
differentiated for. Gradients and compilation both take `stable_form` in place of such a node.
"""

import math
from collections.abc import Container, Sequence

from odin.graph.ops.activations import logsumexp, softplus
from odin.graph.passes.rewrite import rewrite, rule
from odin.graph.primitives.elementwise import (
    ADD,
    CAST,
    DIVIDE,
    EXP,
    IDENTITY,
    LOG,
    LOG1P,
    NEGATIVE,
    SIGMOID,
    STOP_GRADIENT,
    SUBTRACT,
    WHERE,
    cast,
    is_zero,
    select,
)
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.leaves import CONSTANT, SIZE
from odin.graph.primitives.movement import CONCAT, RESHAPE, broadcast, reshape, unbroadcast
from odin.graph.primitives.printing import DEBUG_PRINT
from odin.graph.primitives.reductions import MAX, SUM
from odin.graph.tensor import Tensor


def stabilise(outputs: Sequence[Tensor]) -> list[Tensor]:
    """A copy of a graph with every stable form in place. The steps of loops stay as they are."""
    return rewrite(outputs, [rule(LOG, LOG1P, DIVIDE)(stable_form)])


def stable_form(node: Tensor, keep: Container[Tensor] = ()) -> Tensor | None:
    """Another way to compute `node`, if it has a stable one that bypasses nothing in `keep`."""
    forms = _Forms(keep)
    if node.op is LOG:
        return forms.log(node.inputs[0])
    if node.op is LOG1P:
        return forms.log_of_one_plus(node.inputs[0])
    return forms.quotient(*node.inputs) if node.op is DIVIDE else None


def only_moves(node: Tensor) -> bool:
    """Whether `node` only selects or moves the elements of its first input."""
    return node.op.view or node.op in (IDENTITY, GATHER, DEBUG_PRINT)


def is_sigmoid(node: Tensor) -> bool:
    """Whether `node` itself computes a sigmoid, in any spelling."""
    return node.op in (SIGMOID, DIVIDE) and _Forms(()).logit(node) is not None


def is_softmax(node: Tensor) -> bool:
    """Whether `node` itself computes a softmax, by `K.softmax` or written out."""
    return _Forms(()).softmax(node) is not None


class _Forms:
    def __init__(self, keep: Container[Tensor]) -> None:
        self.keep = keep

    def made_by(self, x: Tensor, op: object) -> bool:
        return x.op is op and x not in self.keep

    def source(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The node whose elements `x` selects or moves, and the nodes from `x` back to it."""
        chain = []
        while only_moves(x) and x not in self.keep:
            chain.append(x)
            x = x.inputs[0]
        return x, chain

    def argument(self, x: Tensor, op: object) -> Tensor | None:
        """`t`, if `x` is the element-wise `op(t)`, perhaps indexed afterwards."""
        x, chain = self.source(x)
        return _moved(x.inputs[0], chain) if self.made_by(x, op) else None

    def number(self, x: Tensor) -> float | None:
        source = unbroadcast(x)
        is_number = self.made_by(source, CONSTANT) and not source.dims and x not in self.keep
        return float(source.attrs["value"]) if is_number else None

    def is_count(self, x: Tensor) -> bool:
        """Whether `x` is a positive number or a size, such as a mean divides by."""
        source = unbroadcast(x)
        return (self.number(x) or 0) > 0 or (source.op is CAST and source.inputs[0].op is SIZE)

    def added_to_one(self, x: Tensor) -> Tensor | None:
        if self.made_by(x, ADD):
            for one, other in (x.inputs, x.inputs[::-1]):
                if self.number(one) == 1:
                    return other
        return None

    def log(self, x: Tensor) -> Tensor | None:
        x, chain = self.source(x)
        form = None if x in self.keep else self._log(x)
        return None if form is None else _moved(form, chain)

    def _log(self, x: Tensor) -> Tensor | None:
        if x.op is SIGMOID:
            return -softplus(-x.inputs[0])
        if x.op is SUBTRACT and self.number(x.inputs[0]) == 1:
            return self.log_of_one_minus(x.inputs[1])
        if (other := self.added_to_one(x)) is not None:
            return self.log_of_one_plus(other)
        if x.op is DIVIDE:
            return self.log_of_quotient(*x.inputs)
        if x.op not in (ADD, SUM):
            return None
        exponents = [t for y in x.inputs if (t := self.argument(y, EXP)) is not None]
        if len(exponents) < len(x.inputs):
            return None
        if x.op is SUM and _peaks_at_zero(exponents[0], x.attrs["axes"]):
            # The sum is a little over 1, and would round away the log of a likely class.
            top = cast(is_zero(exponents[0]), x.dtype)
            return LOG1P(SUM(x.inputs[0] - top, **x.attrs) + (SUM(top, **x.attrs) - 1))
        if x.op is SUM:
            return logsumexp(exponents[0], x.attrs["axes"], keepdims=True)
        return logsumexp(CONCAT(*(reshape(t, (*t.dims, 1)) for t in exponents), axis=x.ndim), -1)

    def log_of_one_plus(self, x: Tensor) -> Tensor | None:
        if self.made_by(x, NEGATIVE):
            return self.log_of_one_minus(x.inputs[0])
        t = self.argument(x, EXP)
        return None if t is None or _is_inside_softplus(t) else softplus(t)

    def log_of_one_minus(self, x: Tensor) -> Tensor | None:
        if (t := self.logit(x)) is not None:
            return -softplus(t)
        p, chain = self.source(x)
        if (found := self.softmax(p)) is None:
            return None
        # Only the one entry above a half can round to 1. The others add up to what it lacks.
        (t, axes), is_top = found, p > 0.5
        others = logsumexp(select(is_top, -math.inf, t), axes, keepdims=True)
        lacking = broadcast(others - logsumexp(t, axes, keepdims=True), p.dims)
        return _moved(select(is_top, lacking, LOG1P(-select(is_top, 0, p))), chain)

    def softmax(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
        """`t` and the axes, if `x` is `exp(t) / sum(exp(t), axes)`."""
        if not self.made_by(x, DIVIDE) or not self.made_by(x.inputs[0], EXP):
            return None
        (t,), below = x.inputs[0].inputs, unbroadcast(x.inputs[1])
        if below.op is WHERE:  # K.softmax divides by 1 where the sum is 0
            below = below.inputs[2] if self.number(below.inputs[1]) == 1 else below
        total = below
        while total.op in (RESHAPE, IDENTITY):
            total = total.inputs[0]
        is_total = self.made_by(total, SUM) and total.dims == below.dims
        if is_total and self.argument(total.inputs[0], EXP) is t:
            return t, total.attrs["axes"]
        return None

    def logit(self, x: Tensor) -> Tensor | None:
        """`t`, if `x` is `sigmoid(t)` in any spelling."""
        p, chain = self.source(x)
        form = self.quotient(*p.inputs) if self.made_by(p, DIVIDE) else None
        return self.argument(x if form is None else _moved(form, chain), SIGMOID)

    def log_of_quotient(self, a: Tensor, b: Tensor) -> Tensor | None:
        """A softmax has an exponential above, and a mean of exponentials has a count below."""
        if (form := self.quotient(a, b)) is not None:
            return self.log(form)
        if (t := self.argument(a, EXP)) is not None:
            below = self.log(b)
            return t - (LOG(b) if below is None else below)
        above = self.log(a) if self.is_count(b) else None
        return None if above is None else above - LOG(b)

    def quotient(self, a: Tensor, b: Tensor) -> Tensor | None:
        """`a / (1 + exp(t))`, through `sigmoid`."""
        other = self.added_to_one(b)
        t = None if other is None else self.argument(other, EXP)
        if t is None or _is_inside_softplus(t):
            return None
        if self.argument(a, EXP) is t:
            return SIGMOID(t)
        return SIGMOID(-t) if self.number(a) == 1 else a * SIGMOID(-t)


def _moved(x: Tensor, chain: Sequence[Tensor]) -> Tensor:
    """`x`, indexed as the input of the last of `chain` is to give the first."""
    for node in reversed(chain):
        x = node.op(x, *node.inputs[1:], **node.attrs)
    return x


def _peaks_at_zero(t: Tensor, axes: tuple[int, ...]) -> bool:
    """Whether `t` is `x - max(x, axes)`."""
    if t.op is not SUBTRACT:
        return False
    x, peak = (_without_copies(unbroadcast(y)) for y in t.inputs)
    return peak.op is MAX and peak.attrs["axes"] == axes and _without_copies(peak.inputs[0]) is x


def _without_copies(x: Tensor) -> Tensor:
    while x.op in (IDENTITY, STOP_GRADIENT):
        (x,) = x.inputs
    return x


def _is_inside_softplus(t: Tensor) -> bool:
    """Whether `t` is the `-abs(x)` of `softplus`, which is stable as it is."""
    return t.op is WHERE and t.inputs[1].op is NEGATIVE and t.inputs[1].inputs[0] is t.inputs[2]
