"""Padding that was added at the end of rows, whose owner gave none and expects to see none."""

from collections.abc import Mapping, Sequence
from typing import Any

from odin.graph import walk
from odin.graph.following import FIRST_AXIS
from odin.graph.ops import reductions
from odin.graph.padding import ranges
from odin.graph.padding.analysis import PaddingAnalysis
from odin.graph.padding.facts import Facts, Span, padded, plain
from odin.graph.padding.last_steps import last_step_indices
from odin.graph.padding.lengths import AT_END, Lengths, as_tensors, evaluate, symbol_of
from odin.graph.passes.stable import stabilise
from odin.graph.primitives.leaves import IOTA
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

_ADDED = "added padding"  # tags a mask that marks nothing else


class AddedPadding:
    """The zeros at the end of `(batch, time, ...)` placeholders. `masks` holds the mask of each."""

    def __init__(self, masks: Mapping[Tensor, Tensor]) -> None:
        self._inputs = dict(masks)
        self._masks = {mask: x.dims[1] for x, mask in masks.items()}  # and those made from sizes
        self._others: dict[Tensor, ranges.Range] = {}
        self._batch = next(iter(masks)).dims[0]
        self._lengths = self._with_equal({})
        for mask in self._masks:
            mask.tags[_ADDED] = self

    def _with_equal(self, equal: Mapping[Tensor, Tensor]) -> Lengths:
        """The lengths of the inputs, if each key of `equal` has those of its value."""
        aliases: dict[Any, Dim] = {}
        for x, mask in self._inputs.items():
            for y in (x, mask):
                aliases[symbol_of(y.dims[0])] = self._batch
                aliases[symbol_of(y.dims[1])] = equal.get(x, x).dims[1]
        return Lengths([x.dims[1] for x in self._inputs], aliases, AT_END)

    def mask_for(self, x: Tensor, offered: Tensor | None = None) -> Tensor | None:
        """The mask of `x`: that `offered` if it is as long, and None if axis 1 is not time."""
        if x.ndim < 2 or not self._lengths.vary(x.dims[1]):
            return None
        size = self._lengths.canonical(x.dims[1])
        for mask in [*([] if offered is None else [offered]), *self._masks]:
            if mask.ndim > 1 and self._lengths.is_zero(
                self._lengths.canonical(mask.dims[1]) - size
            ):
                break
        else:
            values = as_tensors(size)
            for given, flags in self._inputs.items():
                values[symbol_of(given.dims[1])] = reductions.sum(flags, 1, keepdims=True)
            mask = IOTA(size=size) < evaluate(size, values)
            self._masks[mask] = size
        mask.tags[_ADDED] = self
        return mask

    def include(self, x: Tensor, fill: ranges.Range) -> Tensor:
        """`x`, which is known to have the row's own values along axis 1, and after them `fill`."""
        self._others[x] = fill
        return x

    def equal_lengths(self, outputs: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """The inputs that `outputs` require to be as long as an earlier one, each with that one."""
        required = walk.requirements(walk.with_bodies(walk.toposort(outputs)))
        zeros = {self._lengths.canonical(r.left - r.right) for r in required if r.exact}
        first = {x: x for x in self._inputs}
        for a in self._inputs:
            for b in self._inputs:
                if a is not b and a.dims[1] - b.dims[1] in zeros:
                    old, new = sorted([first[a], first[b]], key=lambda x: -x.serial)
                    first = {x: new if y is old else y for x, y in first.items()}
        return {x: y for x, y in first.items() if x is not y}

    def is_harmless(self, results: Sequence[tuple[Tensor, Tensor | None]]) -> bool:
        """Whether the graph shows that each result, less what its mask leaves out, is as unpadded.

        The same then holds for its gradients, and padding fails no check.
        """
        tensors = [x for pair in results for x in pair if x is not None]
        lengths = self._with_equal(self.equal_lengths(tensors))

        def given(size: Dim, real: ranges.Range, fill: ranges.Range = ranges.ZERO) -> Facts:
            return padded(1, Span(lengths.canonical(size), 0), real, fill)

        seeds = {x: given(x.dims[1], ranges.of_dtype(x.dtype)) for x in self._inputs}
        seeds |= {x: given(size, ranges.Range(1, 1)) for x, size in self._masks.items()}
        for x, fill in self._others.items():
            real = ranges.of_dtype(x.dtype)
            seeds[x] = given(x.dims[1], real, fill) if lengths.vary(x.dims[1]) else plain(real)
        stable = stabilise(tensors)
        for gather, counted in last_step_indices(walk.toposort(stable)):
            table, index = gather.inputs
            extra = lengths.canonical(table.dims[1] - self._masks.get(counted, 0))
            if counted in self._masks and lengths.is_zero(extra) and not lengths.vary(*index.dims):
                seeds[index] = plain(ranges.Range(0, ranges.LARGE))
        rows = {x: FIRST_AXIS for x, facts in seeds.items() if facts.spans}
        analysis = PaddingAnalysis(lengths, seeds, rows)
        analysis.follow(stable)
        stable_form: dict[Tensor | None, Tensor] = dict(zip(tensors, stable, strict=True))
        if not all(_covers(analysis, stable_form.get(mask), stable_form[y]) for y, mask in results):
            return False
        return not (analysis.needs or analysis.may_fail)


def _covers(analysis: PaddingAnalysis, mask: Tensor | None, result: Tensor) -> bool:
    """Whether `mask` leaves out all the padding of `result`, which then must follow its steps."""
    spans = analysis.facts[result].spans
    if not spans or mask is None:
        return not spans
    flags = analysis.facts[mask]
    if {*flags.spans, *spans} != {1} or not flags.fill(1).is_only(0):
        return False
    span = analysis.common(spans[1], flags.spans.get(1, spans[1]))
    analysis.need_none_before(span)
    return span.outer == 1 and analysis.rows.is_first_in(result)


def added_padding(mask: Any) -> AddedPadding | None:
    """The padding that `mask` marks, if it is nothing but added padding."""
    return mask.tags.get(_ADDED) if isinstance(mask, Tensor) else None
