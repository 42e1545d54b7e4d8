"""A figure of many batches, or of many processes' shares, as if all rows were one batch."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from odin import backend as K, config
from odin.graph import sizes, walk
from odin.graph.dtypes import FLOATS
from odin.graph.passes.normal_form import only_primitives
from odin.graph.passes.stable import stabilise
from odin.graph.primitives.elementwise import cast
from odin.graph.primitives.leaves import ARGUMENT, CONSTANT, PLACEHOLDER, size_tensor
from odin.graph.tensor import Tensor
from odin.training.data.batches import joined, places
from odin.training.graphs.means import Means, tally
from odin.training.graphs.objective import Scores
from odin.training.graphs.parts import Kind, Parts


@dataclass(eq=False)
class Share:
    """What one batch adds to a figure.

    Attributes:
        form: that of the `Pooling` which made it.
        rows: the number of each of its rows in the data.
        lengths, values: those of the pooling's `lengths` and `parts`, or of some of the parts.
    """

    form: str
    rows: np.ndarray
    lengths: list[np.ndarray]
    values: dict[int, np.ndarray]


class Pooling:
    """One figure of `scores`, cut into the `parts` that each batch computes, and the rest.

    Attributes:
        parts, totals: by number, each part and the placeholder of its value for all batches.
        lengths: the free sizes that the rest reads, other than the number of rows.
        value, weight: the figure and its count of targets, from the totals.
        form: equal for two poolings whose parts can be added to each other.
    """

    def __init__(self, name: str, scores: Scores) -> None:
        self.name, self._terms, self._is_masked = name, scores.figures[name], scores.is_masked
        value = functools.reduce(K.add, [term for term, _ in self._terms])
        figures = [value, scores.weight, tally({name: self._terms}, scores.weight)]
        stable = stabilise(only_primitives([*figures, *scores.outputs]))
        figures, outputs = stable[: len(figures)], stable[len(figures) :]
        found = Parts(figures, scores.inputs, walk.toposort(outputs))
        self.parts, self._kinds = dict(enumerate(found)), list(found.values())
        self._row_axes = [found.row_axes(part) for part in found]
        self._predicted = walk.dependents(walk.toposort(found), outputs)

        rest = list(walk.with_bodies(walk.toposort(figures, found)))
        read = {
            s for x in rest for size in (*x.dims, *walk.free_sizes(x)) for s in sizes.symbols(size)
        }
        self._row_counts = list(read & found.row_counts)
        lengths = sorted(read - found.row_counts, key=lambda s: (s.source.serial, s.axis))
        self.lengths = [size_tensor(sizes.of_atom(symbol)) for symbol in lengths]
        # The rest learns each of its sizes from the shape of an empty array.
        self._shapes = [
            PLACEHOLDER(dims=(sizes.of_atom(symbol), 0), dtype="bool")
            for symbol in [*self._row_counts, *lengths]
        ]

        totals = [PLACEHOLDER(dims=part.dims, dtype=part.dtype) for part in found]
        graph = totals + walk.transform(figures, known=dict(zip(found, totals, strict=True)))
        if Kind.ROWS not in self._kinds and all(x.op is not ARGUMENT for x in rest):
            graph = _in_float64(graph)
        *self.totals, self.value, self.weight, vector = graph
        self.form = _form([self.value, vector], self._kinds)
        self._tally = Rest(self, [vector])

    def share(self, rows: np.ndarray, values: Iterator[np.ndarray], parts: Iterable[int]) -> Share:
        """A batch's share. It takes the `values` of the lengths, and then of these `parts`."""
        lengths = [next(values) for _ in self.lengths]
        return Share(self.form, rows, lengths, dict(zip(parts, values, strict=False)))

    def means(self, shares: Sequence[Share]) -> Means:
        """The figure of all of `shares`."""
        (vector,) = self._tally(shares)
        return Means.from_tally({self.name: self._terms}, vector)

    def is_mean(self) -> bool:
        """Whether the figure is linear in sums of the model's results, and reads some count."""
        results = [self.totals[i] for i, part in self.parts.items() if part in self._predicted]
        read = set(walk.toposort([self.value]))
        if Kind.ROWS in self._kinds or read.intersection(self.totals).issubset(results):
            return False
        as_floats = {x: PLACEHOLDER(dims=x.dims, dtype="float64") for x in results}
        replaced = {x: cast(y, x.dtype) for x, y in as_floats.items()}
        (value,) = walk.transform([self.value], known=replaced)
        slopes = K.gradients(K.cast(value, "float64"), list(as_floats.values()))
        return set(walk.toposort(slopes)).isdisjoint(as_floats.values())

    def shapes(self, shares: Sequence[Share]) -> list[np.ndarray]:
        """Empty arrays that give the number of all rows, and the greatest of each length."""
        lengths = list(zip(*(share.lengths for share in shares), strict=True))
        if not self._is_masked and any(min(each) != max(each) for each in lengths):
            raise ValueError(
                f"{self.name!r} needs all outputs at once, but the batches differ in length and "
                "have no mask. Give the sequences of each batch as a list, or give it a mask."
            )
        rows = [sum(len(share.rows) for share in shares) for _ in self._row_counts]
        return [np.empty((size, 0), bool) for size in [*rows, *map(max, lengths)]]

    def total(self, index: int, shares: Sequence[Share]) -> np.ndarray:
        """The value of a part for all of `shares` together."""
        values, dtype = [share.values[index] for share in shares], self.totals[index].dtype
        if self._kinds[index] is Kind.SHARED:
            return values[0]
        if self._kinds[index] is Kind.SUM:
            summed = np.add.reduce(values, 0, "float64" if dtype in FLOATS else None)
            return np.asarray(summed, dtype)
        (axis,) = self._row_axes[index]
        return joined(values, [share.rows for share in shares], axis)

    def divide(self, index: int, gradient: np.ndarray, shares: Sequence[Share]) -> list[np.ndarray]:
        """The gradient for each share's value of a part, from that for its total."""
        if self._kinds[index] is Kind.SHARED:
            gradient = gradient / len(shares)
        gradient = np.asarray(gradient, self.parts[index].dtype)
        if self._kinds[index] is not Kind.ROWS:
            return [gradient] * len(shares)
        (axis,) = self._row_axes[index]
        values = [share.values[index] for share in shares]
        return [gradient[own] for own in places(values, [share.rows for share in shares], axis)]


class Rest:
    """Computes `outputs` from the totals of a `pooling`.

    It `needs` the parts that they read, and those with rows, whose shapes `divide` must know.
    """

    def __init__(self, pooling: Pooling, outputs: Sequence[Tensor]) -> None:
        self._pooling, read = pooling, set(walk.toposort(outputs))
        self.needs = {
            index: part
            for index, part in pooling.parts.items()
            if pooling.totals[index] in read or pooling._kinds[index] is Kind.ROWS
        }
        inputs = [*pooling._shapes, *(pooling.totals[index] for index in self.needs)]
        with config.override(backend="numpy", device="cpu", check_nan=False):
            self._function = K.function(inputs, list(outputs))

    def __call__(self, shares: Sequence[Share]) -> list[np.ndarray]:
        shapes = self._pooling.shapes(shares)
        return self._function.run(shapes + [self._pooling.total(i, shares) for i in self.needs])


class Poolings(dict[str, Pooling]):
    """The pooling of each figure. `outputs` is what a batch computes for all of them."""

    def __init__(self, scores: Scores) -> None:
        super().__init__((name, Pooling(name, scores)) for name in scores.figures)
        self.outputs = [x for each in self.values() for x in [*each.lengths, *each.parts.values()]]

    def shares(self, rows: np.ndarray, values: Iterator[np.ndarray]) -> dict[str, Share]:
        """A batch's share of each figure. It takes the values of `outputs` from `values`."""
        return {name: each.share(rows, values, each.parts) for name, each in self.items()}


def by_form(
    poolings: Iterable[Pooling], shares: Iterable[Share]
) -> list[tuple[Pooling, list[Share]]]:
    """`shares`, sorted by the pooling that they belong to.

    There are several if a figure has one graph for batches with a mask, and another for those
    without. Only a mean can be put together from both.
    """
    known = {pooling.form: pooling for pooling in poolings}
    groups: dict[str, list[Share]] = {}
    for share in shares:
        groups.setdefault(share.form, []).append(share)
    for pooling in map(known.__getitem__, groups if len(groups) > 1 else ()):
        if not pooling.is_mean():
            raise ValueError(
                f"{pooling.name!r} is no mean, and is computed in another way for some batches, "
                "which differ in their shapes or in having a mask. Give all batches one form, such "
                "as (x, y, mask), or give the data as x and y."
            )
    return [(known[form], group) for form, group in groups.items()]


def pooled_means(poolings: Sequence[Poolings], shares: Sequence[Mapping[str, Share]]) -> Means:
    """Each figure, from every batch's share of it. `poolings` are those that made the shares."""
    result = Means(poolings[0])
    for name in result.terms:
        means = Means([name])
        for pooling, group in by_form((p[name] for p in poolings), (s[name] for s in shares)):
            means.add(pooling.means(group))
        result.terms[name], result.weight = means.terms[name], means.weight
    return result


def _in_float64(outputs: Sequence[Tensor]) -> list[Tensor]:
    """A copy of a graph without loops that has no float32, in which large counts would round."""

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.attrs.get("dtype") == "float32":
            return node.op(*inputs, **node.attrs | {"dtype": "float64"})
        return (
            cast(node, "float64")
            if node.dtype in FLOATS and not inputs
            else walk.remake(node, inputs)
        )

    return walk.transform(outputs, visit)


def _form(outputs: Sequence[Tensor], kinds: Sequence[Kind]) -> str:
    """A description of a graph that is equal for equal graphs, in any process."""
    nodes = {node: n for n, node in enumerate(walk.with_bodies(walk.toposort(outputs)))}
    lines: list[Any] = [kinds]
    for node in nodes:
        attrs = {key: value for key, value in node.attrs.items() if key != "loop"}
        stated = attrs["value"].tobytes() if node.op is CONSTANT else attrs
        lines.append((node.op.name, [nodes[x] for x in node.inputs], node.shape, stated))
    return hashlib.sha256(repr(lines).encode()).hexdigest()
