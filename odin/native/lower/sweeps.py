"""Lower a nest that sweeps over a matrix, with what all its lines share kept in registers.

A line is the run of elements that the lanes go along. The operands and the sums that are the same
for each line stay in short local buffers, which a compiler turns into registers. Sums along a line
are finished for `LANES` lines at once.
"""

from collections.abc import Sequence

from odin.graph import sizes
from odin.graph.dtypes import FLOATS, INT8
from odin.graph.long_sums import LANE_SUM
from odin.graph.primitives.reductions import SUM
from odin.graph.sizes import Dim, Size
from odin.native import ir
from odin.native.ir import LANES, MOST_LANES, Address, Statement, apply, variable
from odin.native.lower.nests import SHORT_LINE, Elements, Output, along, cast, fits_a_register

TOP, USED, PAIR = map(variable, ("top", "lines", "pair"))


class Sweep(Elements):
    """Work whose last two loops run over the lines of a matrix, and along each."""

    def over_lines(
        self, line: Size, count: Dim, lane: Size, size: Dim, folded: Sequence[Output]
    ) -> tuple[list[Statement], list[Output]] | None:
        is_long = not isinstance(count, int) or count >= MOST_LANES // 2
        if not is_long or not isinstance(size, int) or size > LANE_SUM:
            return None
        before, after = self._hold(line, lane, size) if size <= SHORT_LINE else ([], [])
        sums = [x for x in folded if x.reduction is SUM and x.total.dtype in FLOATS]
        of_line = [x for x in sums if ir.stride(x.address.offset, line) != 0]
        is_short = fits_a_register(size, count)
        onward = [x for x in folded if is_short and ir.stride(x.address.offset, line) == 0]
        body = self.along_line(lane, 0, size, size, unrolls=True)
        for x in sums:
            if x in of_line or x in onward:
                body = _into_own_register(x, body, line if x in of_line else None)
        body = self.folding([x for x in folded if x not in of_line + onward], body)
        loop = ir.For("axis", line, 0, count, 1, body)
        if of_line:
            before += [ir.Local(_parts(x), 2 * MOST_LANES**2) for x in of_line]
            used = LANES if isinstance(count, int) and count % MOST_LANES == 0 else USED
            group = [
                ir.Let(USED, sizes.minimum(LANES, count - TOP)),
                loop._replace(start=TOP, stop=TOP + used),
                *(y for x in of_line for y in _finished(x, line, used)),
            ]
            loop = ir.For("axis", TOP, 0, count, LANES, group)
        return [ir.Scope("", [*before, loop, *after])], onward

    def _hold(self, line: Size, lane: Size, size: int) -> tuple[list[Statement], list[Statement]]:
        """Move to local buffers what is the same for all lines. It gives the copies in and out."""
        held: dict[Address, Address] = {}
        before, after = list[Statement](), list[Statement]()

        def local(address: Address, is_changed: bool) -> Address:
            step = ir.stride(address.offset, lane)
            if step == 0 or ir.stride(address.offset, line) != 0:
                return address
            if address not in held:
                buffer = ir.Buffer(f"held{len(held)}", address.buffer.dtype)
                held[address] = Address(buffer, lane)
                own, shared = Address(buffer, lane, 1), address._replace(stride=step)
                before.extend([ir.Local(buffer, SHORT_LINE), _copy(shared, own, lane, size)])
                after.extend([_copy(own, shared, lane, size)] if is_changed else [])
            return held[address]

        for i, item in enumerate(self.items):
            if isinstance(item, Output):
                if item.reduction and (address := local(item.address, True)) != item.address:
                    self.items[i] = item._replace(address=address)
            elif isinstance(load := item.expression, ir.Load) and load.dtype != INT8:
                load = load._replace(address=local(load.address, False))
                self.items[i] = item._replace(expression=load)
        return before, after


def _copy(source: Address, target: Address, lane: Size, size: int) -> Statement:
    def vector(used: Dim) -> list[Statement]:
        return [ir.Store(target, used, ir.Load(source, used, source.buffer.dtype))]

    return ir.Scope("", along(lane, 0, size, vector, unroll=SHORT_LINE // MOST_LANES))


def _parts(output: Output) -> ir.Buffer:
    return ir.Buffer(f"parts_of_{output.total.name}", output.total.dtype)


def _into_own_register(output: Output, body: list[Statement], line: Size | None) -> list[Statement]:
    """`body`, in which a line does not wait for the sum of those before it.

    Its vector of sums is kept for `_finished` if it has a `line`, and else added to the total.
    """
    total = output.total
    own = total._replace(name=f"line_{total.name}")
    body = ir.rewritten(body, lambda x: own if isinstance(x, ir.Value) and x == total else x)
    end: Statement = ir.Assign(total, apply("add", total, own))
    if line is not None:
        end = ir.Store(Address(_parts(output), (line - TOP) * LANES, 1), LANES, own)
    return [ir.Define(own, ir.Number(0, own.dtype)), *body, end]


def _finished(output: Output, line: Size, used: Dim) -> list[Statement]:
    """Add up the lanes of each line's vector, pair by pair, into one lane for each line."""
    parts, dtype = _parts(output), output.address.buffer.dtype

    def part(number: Dim) -> ir.Load:
        return ir.Load(Address(parts, number * LANES, 1), LANES, parts.dtype)

    pairs = apply("add_pairs", part(2 * PAIR), part(2 * PAIR + 1))
    step = ir.stride(output.address.offset, line)
    target = Address(output.address.buffer, output.address.offset + (TOP - line) * step, step)
    total = apply("add", ir.Load(target, used, dtype), cast(part(2 * LANES - 2), dtype))
    joined = [ir.Store(part(LANES + PAIR).address, LANES, pairs)]
    return [
        ir.For("sequence", PAIR, 0, LANES - 1, 1, joined, MOST_LANES),
        ir.Store(target, used, total),
    ]
