"""Checksums of a sample of the rows, which tell the data of one run or MPI rank from another's."""

import dataclasses
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from odin.training.data.batches import Dataset, Source, Table, UserBatches
from odin.training.data.columns import Column, Rectangular
from odin.training.parallel import Group

Item = TypeVar("Item")

_ROWS_OF_TABLE, _ROWS_OF_BATCH, _BATCHES_OF_LIST = 256, 8, 32
_VALUES_OF_COLUMN = 2**20  # Of long rows, fewer are read, and of very long ones only the start.


class Checksum(NamedTuple):
    """That of a `sample` of rows, which depends on how they are batched, and of the `first_row`."""

    first_row: int
    batch_size: int  # 0 for a table
    sample: int


def checksum(source: Source, first: Dataset) -> Checksum | None:
    """That of a table, a list of batches, or the `first` batch of any other stream.

    An iterator has none: it cannot be read again to see whether it shuffles.
    """
    if isinstance(source, UserBatches) and isinstance(source.batches, Iterator):
        return None
    numbers = [of_rows(first, _ROWS_OF_TABLE)]
    if isinstance(source, UserBatches) and isinstance(source.batches, list | tuple):
        some = dataclasses.replace(source, batches=_spread(source.batches, _BATCHES_OF_LIST))
        batches = some.read(0)
        numbers += [len(source.batches), *(of_rows(data, _ROWS_OF_BATCH) for data in batches)]
    first_row = _crc([_of_column(column, 1) for column in first.columns])
    return Checksum(first_row, 0 if isinstance(source, Table) else first.rows, _crc(numbers))


def has_changed(source: Source, earlier: Sequence[int] | None, epoch: int = 0) -> bool:
    """Whether `source` is known to give other rows in `epoch` than it did `earlier`."""
    if earlier is None or (found := checksum(source, source.sample(epoch))) is None:
        return False
    first_row, batch_size, sample = earlier
    if found.first_row == first_row and (found.batch_size != batch_size or found.sample == sample):
        return False
    # A stream that shuffles or augments at random differs from itself.
    return isinstance(source, Table) or checksum(source, source.sample(epoch)) == found


def of_rows(data: Dataset, most: int) -> int:
    """That of the number of rows, and of up to `most` of them, from all over `data`."""
    return _crc([data.rows, *(_of_column(column, most) for column in data.columns)])


def _of_column(column: Column, most: int) -> int:
    length, *step_shape = (size or 0 for size in column.row_shape or (1,))
    length = length if column.lengths is None else int(column.lengths.max())
    step_size = max(math.prod(step_shape), 1)
    steps = slice(max(_VALUES_OF_COLUMN // _ROWS_OF_BATCH // step_size, 1))
    fitting = max(_VALUES_OF_COLUMN // max(length * step_size, 1), _ROWS_OF_BATCH)
    result = 0
    for row in _spread(range(len(column)), min(most, fitting)):
        if isinstance(column, Rectangular):
            values = column.take(slice(row, row + 1), steps if column.row_shape else None)[0]
        else:
            values = column.sequences[row][steps]
        # The same rows agree however they are stored.
        with np.errstate(over="ignore"):
            values = np.asarray(values, "<f4" if values.dtype.kind == "f" else "<f8")
        result = zlib.crc32(values.astype("<f8").tobytes(), _crc([result, values.size]))
    return result


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    """Up to `most` items at even distances, the first and the last among them."""
    places = np.linspace(0, len(items) - 1, min(most, len(items)))
    return [items[round(place)] for place in places]


def _crc(numbers: list[int]) -> int:
    return zlib.crc32(repr(numbers).encode())


def compare_with_other_ranks(source: Source, group: Group) -> None:
    """Raise unless each rank has the same rows. A stream is compared as it gives each batch."""

    def compare_batch(batch: Dataset | None) -> None:
        # The end is compared too, since another rank's stream may be longer.
        _compare(group, source.name, -1 if batch is None else of_rows(batch, _ROWS_OF_BATCH))

    if isinstance(source, UserBatches):
        source.inspect = compare_batch
    else:
        _compare(group, source.name, of_rows(source.data, _ROWS_OF_TABLE))


def _compare(group: Group, name: str, own: int) -> None:
    highest, negated_lowest = group.largest(f"the checksum of {name}", own, -own)
    if highest != -negated_lowest:
        raise ValueError(
            f"the MPI ranks have different rows in {name}. Every rank must give fit the same data, "
            "in the same order, and takes its own share of each batch. If the script splits, "
            "shuffles or augments at random, give that the same seed on every rank."
        )
