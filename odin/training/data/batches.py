"""Data sets and streams as batches: shuffled, bucketed, padded, cut in time and shared out."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from odin.training.data.collation import is_collated, with_tuples
from odin.training.data.columns import Column, Ragged, Rectangular, as_column

MOST_BUCKETS = 5  # An engine may compile once for each.
SHORTEST_WIDTH = 8


class Layout(NamedTuple):
    """How columns make up the inputs or the targets: one, a tuple of `size`, or a dict."""

    size: int = 0
    keys: tuple[str, ...] | None = None
    several: bool = False

    def pack(self, values: Sequence[Any]) -> Any:
        """`values` in the structure that the data had."""
        if self.keys is not None:
            return dict(zip(self.keys, values, strict=True))
        return tuple(values) if self.several else values[0]


class Field(NamedTuple):
    """What a graph must know of a column. A `ragged` one is fed with its mask after it."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str
    ragged: bool


class Signature(NamedTuple):
    """The fields of a batch: the inputs, the targets, then the user's mask and weights, if any.

    With `time_mask` that mask is for the model, and otherwise only for the loss.
    """

    inputs: Layout
    targets: Layout
    fields: tuple[Field, ...]
    time_mask: bool
    weighted: bool
    truncate: int | None = None


class Dataset:
    """Columns with one row per example. With `truncate`, batches are cut into so many steps.

    With `own_lengths`, targets are padded to a width of their own, and not to that of the inputs.
    In a stream, `first_row` counts the rows of the batches before this one.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        mask: Any = None,
        truncate: int | None = None,
        weights: Any = None,
        own_lengths: bool = False,
        first_row: int = 0,
    ):
        self.first_row = first_row
        if isinstance(x, Mapping) and "mask" in x and mask is None:
            x, mask = {key: value for key, value in x.items() if key != "mask"}, x["mask"]
        inputs, x_columns = _columns("x", x)
        targets, y_columns = (Layout(), []) if y is None else _columns("y", y)
        masks = [] if mask is None else [as_column("mask", mask)]
        scales = [] if weights is None else [as_column("weights", weights)]
        self.columns = [*x_columns, *y_columns, *masks, *scales]
        self.rows = _common_rows(self.columns, isinstance(x, list))
        if scales and scales[0].row_shape:
            _require_per_target(scales[0], y_columns, own_lengths)
        self._apart = y_columns if own_lengths else []
        self._own_widths: dict[tuple[Ragged, int], int] = {}
        ragged = [c.lengths for c in self.columns if c.lengths is not None and c not in self._apart]
        self.sequence_lengths = ragged
        self.lengths: np.ndarray | None = np.max(ragged, axis=0) if ragged else None
        self.truncate = truncate
        self._timed = [isinstance(column, Ragged) for column in self.columns]
        self._rates: dict[Column, Fraction] = {}  # a target's steps for each step of the input
        if truncate is not None:
            self._rates = _rates(x_columns[0], y_columns + scales, truncate)
            self._find_time(x_columns[0], y_columns)
            if scales:
                self._timed[-1] = bool(scales[0].row_shape)
        free = list(self._timed)
        time_mask = bool(masks) and _runs_over_time(masks[0], self.columns)
        if time_mask:
            # A free axis lets the graph show whether time is kept.
            free[0] = free[self.columns.index(masks[0])] = True
        fields = tuple(map(_field, self.columns, free))
        self.signature = Signature(inputs, targets, fields, time_mask, bool(scales), truncate)

    def _find_time(self, first: Column, targets: list[Column]) -> None:
        """Mark the columns that run along the time axis of the first input."""
        if isinstance(first, Rectangular) and first.row_shape:
            self.lengths = np.full(self.rows, first.row_shape[0])
            self._timed = [
                column in self._rates or column.row_shape[:1] == first.row_shape[:1]
                for column in self.columns
            ]
        for target, rate in self._rates.items():  # steps after the last target make no piece
            covered = -(-_lengths(target) * rate.denominator // rate.numerator)
            self.lengths = np.broadcast_to(np.minimum(_lengths(first), covered), self.rows)
        for column, timed in zip(self.columns, self._timed, strict=True):
            if not timed and (column is first or column in targets or isinstance(column, Ragged)):
                raise ValueError(
                    f"truncate needs (batch, time, ...) inputs, and a target for each step; "
                    f"{first.name} has rows of shape {first.row_shape}, and {column.name} has "
                    f"{column.row_shape}"
                )

    def pieces(self, rows: np.ndarray | slice, width: int | None) -> list["Piece"]:
        """The batch of `rows`, whose sequences fit in `width`: whole, or cut by `truncate`."""
        if self.truncate is None or self.lengths is None:
            return [Piece(self, rows, 0, width)]
        longest, size = max(int(self.lengths[rows].max()), 1), self.truncate
        return [Piece(self, rows, start, start + size) for start in range(0, longest, size)]

    def take(self, piece: "Piece") -> list[np.ndarray]:
        """The arrays that `signature` describes."""
        _, rows, start, stop, unpadded = piece
        arrays: list[np.ndarray] = []
        for column, timed in zip(self.columns, self._timed, strict=True):
            steps = slice(start, stop)
            if stop is not None and (rate := self._rates.get(column)):
                steps = slice(int(start * rate), int(stop * rate))
            if isinstance(column, Rectangular):
                arrays.append(column.take(rows, steps if timed else None))
            elif column in self._apart:
                width = self._own_width(column, piece.indices(), stop)
                arrays.extend(column.take(piece.indices(), slice(0, width)))
            else:
                assert stop is not None and isinstance(rows, np.ndarray)
                if unpadded:
                    longest = column.lengths[rows].max(initial=steps.start)
                    steps = slice(steps.start, min(steps.stop, longest))
                arrays.extend(column.take(rows, steps))
        return arrays

    def _own_width(self, column: Ragged, rows: np.ndarray, stop: int | None) -> int:
        """The width of targets apart. Each width of the inputs has one, so that shapes stay few."""
        if self.lengths is None or stop is None or self.truncate is not None:
            return _rounded(column.lengths[rows])
        if (column, stop) not in self._own_widths:
            self._own_widths[column, stop] = _rounded(column.lengths[self.lengths <= stop])
        return self._own_widths[column, stop]


class Piece(NamedTuple):
    """A batch that has not been read yet: some rows, and the steps from `start` to `stop`.

    If it is `unpadded`, its rows have one length, and are read at just that.
    """

    data: Dataset
    rows: np.ndarray | slice
    start: int
    stop: int | None
    unpadded: bool = False

    def indices(self) -> np.ndarray:
        """The numbers of the rows in `data`."""
        return np.arange(self.data.rows) if isinstance(self.rows, slice) else self.rows

    def numbers(self) -> np.ndarray:
        """The numbers of the rows in the whole of a table or a stream."""
        return self.data.first_row + self.indices()

    def longest(self) -> int:
        """The number of steps of the longest row, or 0 if the rows are no sequences."""
        return 0 if self.data.lengths is None else int(self.data.lengths[self.rows].max())

    def split(self, size: int) -> list["Piece"]:
        """The same, in pieces of at most `size` rows."""
        rows = self.indices()
        return [Piece(self.data, rows[i : i + size], *self[2:]) for i in range(0, len(rows), size)]

    def by_length(self) -> list["Piece"]:
        """The same, in pieces that need no padding. Rows that end before `start` are left out."""
        rows = self.indices()
        lengths = np.stack([each[rows] for each in self.data.sequence_lengths], 1)
        _, kinds, counts = np.unique(lengths, axis=0, return_inverse=True, return_counts=True)
        groups = np.split(rows[np.argsort(kinds.ravel(), kind="stable")], np.cumsum(counts)[:-1])
        pieces = (self._replace(rows=group, unpadded=True) for group in groups)
        return [piece for piece in pieces if not self.start or piece.longest() > self.start]

    def share(self, rank: int, size: int) -> "Piece":
        """The rows of one of `size` processes, which may be none."""
        if size == 1:
            return self
        rows = self.indices()
        if self.unpadded:  # Such pieces are small, so the ranks take turns to be first.
            rank = (rank + rows[0]) % size
        return self._replace(rows=rows[rank::size])

    def arrays(self) -> list[np.ndarray]:
        """Read the batch."""
        return self.data.take(self)


def joined(parts: Sequence[np.ndarray], numbers: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
    """`parts` as one array, in the order of their rows' `numbers`, and padded on other axes."""
    shape = np.max([part.shape for part in parts], 0)
    shape[axis] = sum(map(len, numbers))
    whole = np.zeros(shape, np.result_type(*{part.dtype for part in parts}))
    for part, place in zip(parts, places(parts, numbers, axis), strict=True):
        whole[place] = part
    return whole


def places(parts: Sequence[np.ndarray], numbers: Sequence[np.ndarray], axis: int) -> Iterator[Any]:
    """The index of each of `parts` in their `joined` array."""
    positions = np.argsort(np.argsort(np.concatenate(numbers), kind="stable"))
    ends = np.cumsum([len(own) for own in numbers])
    for part, rows in zip(parts, np.split(positions, ends[:-1]), strict=True):
        yield tuple(rows if i == axis else slice(size) for i, size in enumerate(part.shape))


Steps: TypeAlias = tuple[Iterable[list[Piece]], int | None]
Shuffler: TypeAlias = "np.random.Generator | None"


def _field(column: Column, free_time: bool) -> Field:
    shape = (None, *column.row_shape[1:]) if free_time else column.row_shape
    return Field(column.name, shape, column.dtype, isinstance(column, Ragged))


def _lengths(column: Column) -> np.ndarray:
    return np.array(column.row_shape[:1]) if column.lengths is None else column.lengths


def _rates(first: Column, targets: list[Column], truncate: int) -> dict[Column, Fraction]:
    """The targets that have a multiple of the steps of `first`, or a part, as after a stride."""
    rates: dict[Column, Fraction] = {}
    for target in targets:
        if not (first.row_shape and target.row_shape) or type(target) is not type(first):
            continue
        ours, theirs = _lengths(first), _lengths(target)
        choices = [Fraction(1, n) for n in range(1, truncate + 1) if truncate % n == 0]
        for rate in [*choices, Fraction(int(theirs.max()), max(int(ours.max()), 1))]:
            excess = theirs * rate.denominator - ours * rate.numerator
            if rate and (truncate * rate).denominator == 1 and abs(excess).max() < rate.denominator:
                rates[target] = rate
                break
    return {target: rate for target, rate in rates.items() if rate != 1}


def _runs_over_time(mask: Column, columns: list[Column]) -> bool:
    """Whether the user's mask is (batch, time) like the first input, and not only for the loss."""
    first = columns[0]
    if mask.row_shape and mask.row_shape == first.row_shape[:1]:
        return True
    if mask.row_shape and any(isinstance(column, Ragged) for column in columns):
        raise ValueError(
            f"the mask must be (batch, time) like {first.name}, whose rows have shape "
            f"{first.row_shape}; its own have {mask.row_shape}"
        )
    return False


def _require_per_target(weights: Column, targets: list[Column], own_lengths: bool) -> None:
    """Raise unless `weights`, which are not one for each row, cover the target's leading axes."""
    if own_lengths:
        raise ValueError(
            "with targets of their own length, weights must be one number for each row"
        )
    target = min(targets, key=lambda column: (column.lengths is None, not column.row_shape))
    ours, theirs = weights.row_shape, target.row_shape[: len(weights.row_shape)]
    if target.lengths is None or ours[1:] != theirs[1:]:
        fits = ours == theirs
    elif weights.lengths is None:
        fits = target.lengths.max() <= ours[0]
    else:
        fits = np.array_equal(weights.lengths, target.lengths)
    if not fits:
        raise ValueError(
            f"weights must be one number for each row, or have the lengths and leading axes of "
            f"{target.name}. Its rows have shape {target.row_shape}, and theirs have {ours}."
        )


def _columns(name: str, data: Any) -> tuple[Layout, list[Column]]:
    if isinstance(data, Mapping):
        layout = Layout(len(data), tuple(data), True)
        columns = [as_column(f"{name}[{key!r}]", value) for key, value in data.items()]
    elif isinstance(data, tuple):
        layout = Layout(len(data), None, True)
        columns = [as_column(f"{name}[{i}]", value) for i, value in enumerate(data)]
    else:
        layout, columns = Layout(1), [as_column(name, data)]
    if not columns:
        raise ValueError(f"{name} is empty: it holds no array")
    return layout, columns


def _common_rows(columns: list[Column], x_is_list: bool) -> int:
    first = columns[0]
    if len(first) == 0:
        raise ValueError(f"{first.name} is empty: it has no rows")
    for column in columns:
        if len(column) != len(first):
            hint = " Give several inputs as a tuple: a list is one input." if x_is_list else ""
            raise ValueError(
                f"{first.name} has {len(first)} rows, but {column.name} has {len(column)}. "
                f"Their lengths must be equal: one row for each example.{hint}"
            )
    return len(first)


def bucket_widths(lengths: np.ndarray) -> np.ndarray:
    """A few widths, in order, to pad `lengths` to: each is the one that saved the most padding."""
    values, counts = np.unique(np.maximum(lengths, 1), return_counts=True)
    up_to, widths = np.concatenate([[0], np.cumsum(counts)]), np.array([len(values) - 1])
    while len(widths) < MOST_BUCKETS:
        bucket = np.searchsorted(widths, np.arange(len(values)))
        first = np.concatenate([[0], widths + 1])[bucket]
        saving = (values[widths[bucket]] - values) * (up_to[1:] - up_to[first])
        if saving.max() <= 0.02 * lengths.sum():
            break
        widths = np.sort(np.append(widths, saving.argmax()))
    result: np.ndarray = values[widths]
    return result


class Table:
    """A data set that is all there, so that its rows can be put in any order."""

    def __init__(self, data: Dataset, batch_size: int, name: str = "x") -> None:
        self.data, self.batch_size, self.name = data, batch_size, name
        self._widths = None  # for each row
        if data.lengths is not None:
            widths = bucket_widths(data.lengths)
            self._widths = widths[np.searchsorted(widths, data.lengths)]

    def sample(self, epoch: int) -> Dataset:
        """Data that shows what the batches are like."""
        return self.data

    def steps(self, epoch: int, rng: Shuffler, accumulate: int, by_length: bool = False) -> Steps:
        """The pieces of each update, which are the parts of one large batch, and their number.

        `rng` shuffles, within buckets. With `by_length`, the rows go from short to long.
        """
        size = self.batch_size * accumulate
        order = np.arange(self.data.rows) if rng is None else rng.permutation(self.data.rows)
        starts = np.arange(0, len(order), size)
        lengths = self.data.lengths if by_length else None if rng is None else self._widths
        if lengths is not None:
            # Batches run on across buckets, so that only one is short and shapes stay few.
            order = order[np.argsort(lengths[order], kind="stable")]
            starts = starts if rng is None else rng.permutation(starts)
        batches = (order[start : start + size] for start in starts)
        pieces = (piece for rows in batches for piece in self.data.pieces(rows, self._width(rows)))
        steps = (piece.split(self.batch_size) if accumulate > 1 else [piece] for piece in pieces)
        if self.data.truncate is None:
            return steps, len(starts)
        listed = list(steps)
        return listed, len(listed)

    def _width(self, rows: np.ndarray) -> int | None:
        return None if self._widths is None else int(self._widths[rows].max())


@dataclass
class UserBatches:
    """The user's own batches: `(x, y)` or `(x, y, mask)` or, without `targets`, `x` alone.

    `inspect` is shown each batch as it is read, and then None for the end.
    """

    name: str
    batches: Any
    truncate: int | None
    targets: bool
    own_lengths: bool
    inspect: Callable[[Dataset | None], None] = lambda batch: None

    def __post_init__(self) -> None:
        if not is_stream(self.batches) and not isinstance(self.batches, list | tuple):
            raise TypeError(
                f"{self.name} is of type {type(self.batches).__name__}, and there is no y. Give "
                "the targets, or make it an iterable of (x, y) batches."
            )
        self._started: tuple[int, Iterator[Dataset]] | None = None

    def require_repeatable(self) -> None:
        """Raise if the batches can be read only once. A user's iterator may rewind itself."""
        built_in = type(self.batches).__module__ in ("builtins", "itertools")
        if built_in and isinstance(self.batches, Iterator):
            raise TypeError(
                f"{self.name} is a generator or an iterator, which would be exhausted after one "
                "epoch. Give a re-iterable: a list of batches, or an object with __iter__."
            )

    def sample(self, epoch: int) -> Dataset:
        """The first batch of `epoch`, which `steps` will still give."""
        rest = self.read(epoch)
        first = next(rest)
        self._started = epoch, itertools.chain([first], rest)
        return first

    def steps(self, epoch: int, rng: Shuffler, accumulate: int, by_length: bool = False) -> Steps:
        """The pieces of each update, one from each of `accumulate` batches, and their number.

        A stream keeps its own order, whatever `rng` and `by_length` ask for.
        """
        started, self._started = self._started, None
        batches = started[1] if started and started[0] == epoch else self.read(epoch)
        groups = iter(lambda: list(map(_whole, itertools.islice(batches, accumulate))), [])
        # The longest come first, so each keeps its place among the states that are carried.
        steps = (
            [piece for piece in step if piece is not None]
            for group in groups
            for step in itertools.zip_longest(*sorted(group, key=len, reverse=True))
        )
        known = isinstance(self.batches, Sized) and self.truncate is None
        return steps, -(-len(self.batches) // accumulate) if known else None

    def read(self, epoch: int) -> Iterator[Dataset]:
        """A new pass over the batches."""
        if hasattr(self.batches, "set_epoch"):
            self.batches.set_epoch(epoch)
        number, rows, collated = 0, 0, False
        for number, batch in enumerate(self.batches, 1):
            if self.targets and not (isinstance(batch, tuple | list) and len(batch) in (2, 3)):
                raise TypeError(
                    f"without y, {self.name} must give batches (x, y) or (x, y, mask); "
                    f"batch {number} is {batch!r:.60}"
                )
            if number == 1:  # A later batch of sequences may look collated by chance.
                collated = is_collated(self.batches, batch, self.targets)
            parts = with_tuples(batch) if collated else batch if self.targets else [batch]
            x, y, mask = (*parts, None, None)[:3]
            try:
                data = Dataset(
                    x,
                    y if self.targets else None,
                    mask,
                    self.truncate,
                    own_lengths=self.own_lengths,
                    first_row=rows,
                )
            except (TypeError, ValueError) as error:
                raise type(error)(f"batch {number} of {self.name}: {error}") from None
            rows += data.rows
            self.inspect(data)
            yield data
        if not number:
            hint = f" in epoch {epoch + 1}. Iterating over it must start it again" if epoch else ""
            raise ValueError(f"{self.name} is empty: it gave no batch{hint}")
        self.inspect(None)


def _whole(batch: Dataset) -> list[Piece]:
    if batch.lengths is None:
        return batch.pieces(slice(None), None)
    return batch.pieces(np.arange(batch.rows), _rounded(batch.lengths))


def _rounded(lengths: np.ndarray) -> int:
    """A width for `lengths` that later ones, still unknown, may share: a power of two."""
    return 1 << (int(lengths.max(initial=SHORTEST_WIDTH)) - 1).bit_length()


Source = Table | UserBatches


def pieces_of(source: Source) -> Iterator[Piece]:
    """All batches, for a pass whose order does not matter."""
    steps, _ = source.steps(0, None, 1, by_length=True)
    return itertools.chain.from_iterable(steps)


def is_stream(data: Any) -> bool:
    """Whether `data` is an iterable that cannot be meant as rows."""
    holds_rows = isinstance(data, list | tuple | Mapping | str) or hasattr(data, "shape")
    return isinstance(data, Iterable) and not holds_rows
