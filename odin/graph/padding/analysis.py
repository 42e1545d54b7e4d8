"""Compare a graph on a padded batch with the same graph on each row alone, node by node.

Each primitive's `ties` tell where a time axis goes. Where one works along time instead, the two
agree only under some conditions on the row's mask, which are collected as `needs`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from odin.graph import sizes, walk
from odin.graph.dtypes import FLOATS
from odin.graph.following import AxisPlace, links
from odin.graph.padding import along, ranges, through_loops
from odin.graph.padding.facts import REAL, Facts, Region, Span, plain
from odin.graph.padding.findings import Findings
from odin.graph.padding.lengths import GAPS, UNLIKE, Lengths
from odin.graph.padding.ranges import ANYTHING, FINITE, LARGE, Range, union
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.convolution import CONVOLUTIONS
from odin.graph.primitives.custom import CUSTOM, CUSTOM_RESULT
from odin.graph.primitives.deferred import DEFINITIONS, LOOP_GRADIENT
from odin.graph.primitives.fourier import IRFFT, RFFT
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.leaves import CONSTANT, IOTA, NOISE, SIZE, VARIABLE
from odin.graph.primitives.movement import BROADCAST, CONCAT, PAD, RESHAPE, SLICE, TRANSPOSE
from odin.graph.primitives.printing import DEBUG_PRINT
from odin.graph.primitives.products import product_of
from odin.graph.primitives.reductions import ARGMAX, ARGSORT, CUMPROD, CUMSUM, MAX, PROD, SUM
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.tensor import Tensor

_CONSUMED = 1000  # an axis that a primitive consumes is numbered from here, until it is gone
_COMPARING = (e.LESS, e.LESS_EQUAL, e.EQUAL, e.SUBTRACT)


class PaddingAnalysis(Findings):
    """Findings that grow as more of a graph is followed, from the `facts` of its padded inputs."""

    def __init__(
        self, lengths: Lengths, facts: Mapping[Tensor, Facts], rows: Mapping[Tensor, AxisPlace]
    ) -> None:
        super().__init__(lengths, facts, rows)
        self._normal: dict[Tensor, list[Tensor]] = {}
        self._loops: dict[Tensor, Callable[[int], Facts]] = {}

    def follow(self, outputs: Sequence[Tensor]) -> list[Facts]:
        """The facts of `outputs`."""
        for node in walk.toposort(outputs, self.facts):
            if node in self.facts:
                continue
            if node.op is LOOP_GRADIENT:  # only its results have values
                self.facts[node] = plain(FINITE)
            elif node.op is SCAN and not node.attrs["loop"].is_normal:
                self._normal[node], self.facts[node] = DEFINITIONS[SCAN](node), plain(FINITE)
            elif (normal := self._normal_form(node)) is not node:
                (self.facts[node],) = self.follow([normal])
                if normal in self.rows:
                    self.rows[node] = self.rows[normal]
            else:
                self.facts[node] = self._visit(node)
                self._follow_rows(node)
        return [self.facts[node] for node in outputs]

    def _normal_form(self, node: Tensor) -> Tensor:
        """What to follow for a composite op, a gradient, or a result of a loop as written."""
        if node.op is RESULT and node.inputs[0] in self._normal:
            return self._normal[node.inputs[0]][node.attrs["index"]]
        return DEFINITIONS[node.op](node)[0] if node.op in DEFINITIONS.keys() - {SCAN} else node

    def _follow_rows(self, node: Tensor) -> None:
        """Where rows mix in a value that has time, a real step may meet another row's padding."""
        incoming = list(links(node))
        self.rows.follow(incoming)
        mixed = [link.target for link in self.rows.ends(incoming)]
        self.pools_rows |= self.rows.crosses or bool(mixed)
        if self.rows.crosses or any(self.facts[x].spans for x in mixed):
            self.need(UNLIKE)
        if not self.facts[node].spans:
            self.rows.pop(node, None)

    def _follow_body(self, given: Mapping[Tensor, Facts], results: Sequence[Tensor]) -> list[Facts]:
        """The facts of the `results` of a closed graph, whose arguments are `given`."""
        for node in walk.toposort(results):
            self.facts.pop(node, None)
        self.facts.update(given)
        return self.follow(results)

    def _visit(self, node: Tensor) -> Facts:
        inputs = [self.facts[x] for x in node.inputs]
        if node.op is SCAN:
            self.rows.follow(links(node))  # a custom gradient in its body asks for them
            self._loops[node] = through_loops.through(self, node, self._follow_body)
            found = plain(FINITE)
        elif node.op is RESULT:
            found = self._loops[node.inputs[0]](node.attrs["index"])
        elif node.op is CUSTOM:
            found = self._custom(node, inputs)
        elif not inputs:
            found = self._leaf(node)
        elif node.op in (e.IDENTITY, e.CHECK, CUSTOM_RESULT, DEBUG_PRINT):
            found = self._passed_on(node, inputs)
        elif node.op.elementwise:
            found = self._elementwise(node)
        else:
            found = self._by_ties(node)
        self.may_fail |= not all(map(self.lengths.survives_padding, node.requirements))
        return found

    def _leaf(self, node: Tensor) -> Facts:
        if node.op is CONSTANT:
            return plain(ranges.of_array(node.attrs["value"]))
        if node.op is NOISE:
            return self._repeated(plain(FINITE), node, range(node.ndim))
        if node.op not in (SIZE, IOTA):
            is_trained = node.op is VARIABLE and node.dtype in FLOATS
            return plain(ranges.of_dtype(node.dtype)._replace(trained=is_trained))
        size = self.lengths.canonical(node.attrs["size"])
        found = plain(Range(0, LARGE) if node.op is IOTA or sizes.is_nonnegative(size) else FINITE)
        if not self.lengths.vary(size):
            return found
        self.need(GAPS, self.lengths.padding(size) if node.op is SIZE else 0)
        return found if node.op is SIZE else found.with_span(0, Span(size, 0))

    def _repeated(self, facts: Facts, node: Tensor, axes: Iterable[int]) -> Facts:
        """`facts` with a span on those of `axes` that grow with the padding. All is alike there."""
        for axis in axes:
            if self.lengths.vary(node.dims[axis]):
                facts = facts.with_span(axis, Span(self.lengths.canonical(node.dims[axis]), None))
        return facts

    def _passed_on(self, node: Tensor, inputs: list[Facts]) -> Facts:
        if node.op is e.CHECK:
            self.may_fail |= any(not x.is_only(1) for key, x in inputs[1].ranges.items() if key)
        if node.op is CUSTOM_RESULT and inputs[1].at(REAL).trained:
            return inputs[0].mapped(lambda x: x._replace(trained=True))
        return inputs[0]

    def _custom(self, hub: Tensor, inputs: list[Facts]) -> Facts:
        """The user's gradient must keep the padding out too, given zero cotangents there."""
        rule = hub.attrs["loop"]
        trained = any(x.trained for facts in inputs for x in facts.ranges.values())
        if trained and any(facts.spans for facts in inputs):
            given = dict(zip(rule.arguments, inputs, strict=False))
            for dy in rule.sequences:
                zeros = dict.fromkeys(given[dy].ranges, ranges.ZERO)
                given[dy] = given[dy]._replace(ranges=zeros | {REAL: FINITE})
            untrained = {x: facts.mapped(_untrained) for x, facts in given.items()}
            pairs = zip(rule.arguments, hub.inputs, strict=False)
            rows = {argument: self.rows[x] for argument, x in pairs if x in self.rows}
            backward = PaddingAnalysis(self.lengths, untrained, rows)
            targets = inputs[len(rule.arguments) :]
            for passed, target in zip(backward.follow(rule.outputs), targets, strict=False):
                padded = ((x, target.at(key)) for key, x in passed.ranges.items() if key)
                self.may_fail |= any(y.trained and not x.is_only(0) for x, y in padded)
            self.may_fail |= bool(backward.needs)
        return plain(FINITE._replace(trained=trained))

    def _elementwise(self, node: Tensor) -> Facts:
        inputs = [self.facts[x] for x in ranges.reads(node)]
        spans = self.facts[node.inputs[-1]].spans.values()
        if node.op is e.DIVIDE and all(span.offset is None for span in spans):
            # The real elements have the same divisor, so it is not zero.
            a, b = inputs[0], inputs[-1]
            return self._noted(
                self.merged(inputs, lambda key: ranges.quotient(a.at(key), b.at(key)))
            )
        later = self._positions(node) if node.op in _COMPARING else None

        real, _ = ranges.elementwise(node, [facts.at(REAL) for facts in inputs], True)

        def value(region: Region) -> Range:
            operands = [facts.at(region) for facts in inputs]
            if later and (later[0] in region) != (later[1] in region):
                operands = [Range(1, LARGE) if axis in region else ranges.ZERO for axis in later]
            found, spoils = ranges.elementwise(node, operands, not region)
            self.may_fail |= spoils and bool(region)
            is_fill = region and node.dtype in FLOATS and found[:2] != real[:2]
            return ranges.as_meant(found) if is_fill else found

        return self.merged(inputs, value)

    def _positions(self, node: Tensor) -> list[int] | None:
        """The two time axes whose positions `node` compares, as a causal mask does, if it does.

        A padded position then lies after every real one.
        """
        found = []
        for x in node.inputs:
            spans = {a: span for a, span in self.facts[x].spans.items() if span.offset is not None}
            while x.op in (BROADCAST, RESHAPE, TRANSPOSE, e.IDENTITY):
                (x,) = x.inputs
            if x.op is not IOTA or [*spans.values()] != [self.facts[x].spans.get(0)]:
                return None
            found.append(next(iter(spans.items())))
        (a, first), (b, second) = found
        return [a, b] if a != b and first == second else None

    def _by_ties(self, node: Tensor) -> Facts:
        parts, slides = [], False
        for link in links(node):
            facts, axes = self._operand(node, link.source), dict(link.ties)
            for axis in [axis for axis in facts.spans if axis >= 0 and axis not in axes]:
                kept = along.kept(self, link, facts, axis)
                if kept is None or any(axes.get(other) == kept[1] for other in facts.spans):
                    axes[axis] = self._consumed(node, link.position, axis)
                else:
                    facts, axes[axis] = kept
                    slides = True
            parts.append(facts.moved(axes))
        joint = self.merged(parts, lambda region: _term(node, [x.at(region) for x in parts]))
        consumed = [axis for axis in joint.spans if axis >= _CONSUMED]
        along.consume(self, node, joint, consumed)
        found = joint.without(consumed).mapped(lambda terms: _result(node, terms))
        if node.op is BROADCAST:
            (link,) = links(node)
            return self._repeated(found, node, set(range(node.ndim)).difference(link.ties.values()))
        if node.op is RESHAPE:
            return found
        if not slides and self.lengths.vary(*walk.free_sizes(node)):
            self.need(GAPS, *map(self.lengths.padding, self.sizes(walk.free_sizes(node))))
        self._noted(joint)
        return self._noted(found)

    def _operand(self, node: Tensor, x: Tensor) -> Facts:
        """Positions cut from a table, as many as there are steps, make a time axis."""
        facts, axis = self.facts[x], node.attrs.get("axis", 0)
        if node.op is SLICE and axis not in facts.spans and self.lengths.vary(node.dims[axis]):
            return facts.with_span(axis, Span(self.lengths.canonical(x.dims[axis]), 0))
        return facts

    def _noted(self, facts: Facts) -> Facts:
        """`facts`, whose real elements are numbers. NaN in their padding may reach a gradient."""
        self.may_fail |= any(x.nan and x.trained for key, x in facts.ranges.items() if key)
        real = facts.at(REAL)
        real = FINITE._replace(trained=real.trained) if real.nan else real
        return facts._replace(ranges={**facts.ranges, REAL: real})

    def _consumed(self, node: Tensor, i: int, axis: int) -> int:
        """A number for an axis of input `i`. The axes that a product contracts share one."""
        if node.op.product:
            return _CONSUMED + ord(product_of(node)[i][axis])
        return _CONSUMED * (i + 1) + axis


def _untrained(values: Range) -> Range:
    return values._replace(trained=False)


def _multiplies(node: Tensor) -> bool:
    return node.op.product is not None or node.op in CONVOLUTIONS


def _term(node: Tensor, operands: list[Range]) -> Range:
    """The range of what `node` adds up, picks from or moves."""
    if _multiplies(node):
        return ranges.product(*operands)
    return operands[0] if node.op in (GATHER, SCATTER_ADD) else union(operands)


def _result(node: Tensor, terms: Range) -> Range:
    if node.op.view or node.op in (CONCAT, GATHER, MAX):
        return terms
    if node.op is PAD:
        return union([terms, ranges.ZERO])
    if _multiplies(node) or node.op in (SUM, CUMSUM, SCATTER_ADD):
        return ranges.summed(terms)
    if node.op in (RFFT, IRFFT):
        return ranges.summed(ranges.product(terms, Range(-1, 1)))
    if node.op in (ARGMAX, ARGSORT):
        is_first = node.op is ARGMAX and terms.is_only(terms.low)
        return ranges.ZERO if is_first else Range(0, LARGE)
    is_finite = node.op in (PROD, CUMPROD) and union([_untrained(terms), FINITE]) == FINITE
    return (FINITE if is_finite else ANYTHING)._replace(trained=terms.trained)
