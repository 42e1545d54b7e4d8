"""One input or target of a data set, however it was given: rows of one shape, or sequences."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from odin.graph.arrays import floatx
from odin.graph.tensor import Tensor

_IN_MEMORY = ("__dlpack__", "iloc", "toarray")  # any library's tensors, pandas, sparse matrices


class Stored:
    """An array that stays where it is kept, such as an h5py dataset, and is read in slices."""

    def __init__(self, source: Any) -> None:
        self.source, self.shape = source, tuple(map(int, source.shape))
        self.ndim, self.dtype = len(self.shape), np.asarray(source[:1]).dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.source[:], dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        """`rows` or `rows, steps`. Rows in any order are read as ascending runs of neighbours."""
        rows, *steps = index if isinstance(index, tuple) else [index]
        if isinstance(rows, slice):
            return np.asarray(self.source[index if steps else rows])
        wanted, order = np.unique(rows, return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        # An MPI rank's share may have no rows.
        slices = [slice(int(run[0]), int(run[-1]) + 1) if len(run) else slice(1) for run in runs]
        return np.concatenate([self[(part, *steps)] for part in slices])[order]


def _as_array(data: Any) -> np.ndarray | Stored:
    """Whatever has a shape and slices is left unread, unless it is known to be in memory."""
    if not hasattr(data, "shape") or any(hasattr(data, name) for name in _IN_MEMORY):
        return np.asarray(data)
    sliced = data.shape and hasattr(data, "__getitem__") and not isinstance(data, Tensor)
    return Stored(data) if sliced else np.asarray(data)


class Rectangular:
    """Rows of one shape. The array, perhaps a memory map, is read a batch at a time."""

    lengths = None

    def __init__(
        self, name: str, array: np.ndarray | Stored, labels: Sequence[Any] | None = None
    ) -> None:
        self.name, self.array, self.labels = name, array, labels
        self.row_shape: tuple[int | None, ...] = array.shape[1:]
        self.dtype = _graph_dtype(name, array.dtype)

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: np.ndarray | slice, steps: slice | None = None) -> np.ndarray:
        """These rows and, if given, only these `steps` of axis 1."""
        return self.array[rows] if steps is None else self.array[rows, steps]


class Ragged:
    """Sequences that differ in length, and agree on their other axes."""

    labels = None

    def __init__(self, name: str, sequences: Sequence[np.ndarray | Stored]) -> None:
        self.name, self.sequences = name, sequences
        self.lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        # An empty list says nothing about the dtype or the other axes.
        filled = {i: sequence for i, sequence in enumerate(sequences) if len(sequence)}
        first, example = next(iter(filled.items()), (0, sequences[0]))
        for i, sequence in filled.items():
            if sequence.shape[1:] != example.shape[1:]:
                raise ValueError(
                    f"{name}[{i}] has shape {sequence.shape}, but {name}[{first}] has "
                    f"{example.shape}. Sequences may differ only in their first axis, time."
                )
        dtypes = {example.dtype, *(sequence.dtype for sequence in filled.values())}
        for dtype in dtypes:
            _graph_dtype(name, dtype)
        self._stored = np.result_type(*dtypes)
        self._step_shape = example.shape[1:]
        self.row_shape: tuple[int | None, ...] = (None, *self._step_shape)
        self.dtype = _graph_dtype(name, self._stored)

    def __len__(self) -> int:
        return len(self.sequences)

    def take(self, rows: np.ndarray, steps: slice) -> tuple[np.ndarray, np.ndarray]:
        """These `steps` of these rows, padded at the end with zeros, and the mask of real ones."""
        width = steps.stop - steps.start
        batch = np.zeros((len(rows), width, *self._step_shape), self._stored)
        for padded, row in zip(batch, rows, strict=True):
            if len(part := self.sequences[row][steps]):
                padded[: len(part)] = part
        return batch, np.arange(steps.start, steps.stop) < self.lengths[rows, None]


Column = Rectangular | Ragged


def as_column(name: str, data: Any) -> Column:
    """An array, a DataFrame, a Series or a list, as a column. Arrays are not copied."""
    if hasattr(data, "iloc"):
        return _from_pandas(name, data)
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise ValueError(f"{name} is a masked array; fill it with .filled(), and pass a mask")
    if isinstance(data, list) or (isinstance(data, np.ndarray) and data.dtype == object):
        return _from_items(name, list(data) if np.iterable(data) else [])
    array = _as_array(data)
    if array.ndim == 0:
        hint = "; convert it with .toarray()" if hasattr(data, "toarray") else ""
        raise TypeError(
            f"{name} must be an array, a DataFrame or a list of sequences, with one row per "
            f"example; got {type(data).__name__}{hint}"
        )
    return Rectangular(name, array)


def _from_items(name: str, items: list[Any]) -> Column:
    arrays = []
    for i, item in enumerate(items):
        try:
            arrays.append(_as_array(item))
        except ValueError:
            raise ValueError(
                f"{name}[{i}] is not rectangular. The steps of a sequence must have one shape."
            ) from None
        if arrays[-1].dtype.kind not in "biuf":
            raise TypeError(f"{name}[{i}] is not numeric: {item!r:.60}. Encode it as numbers.")
        if (arrays[-1].ndim == 0) != (arrays[0].ndim == 0):
            raise ValueError(f"{name} mixes numbers and sequences: see {name}[0] and {name}[{i}]")
    shapes = {array.shape for array in arrays}
    if shapes == {(0,)}:  # Empty lists have no dtype, and integers serve as ids and as values.
        return Ragged(name, [np.zeros(0, np.int64)] * len(arrays))
    if len(shapes) > 1:
        return Ragged(name, arrays)
    return Rectangular(name, np.array(arrays))


def _from_pandas(name: str, data: Any) -> Column:
    if data.ndim == 1 and data.dtype.kind not in "biuf":
        return _from_items(name, list(data))
    frame = data.to_frame() if data.ndim == 1 else data
    for (label, values), missing in zip(frame.items(), frame.isna().any(), strict=True):
        place = name if data.ndim == 1 else f"column {label!r} of {name}"
        if values.dtype.kind not in "biuf" and len(values):
            raise TypeError(
                f"{place} is not numeric: it has dtype {values.dtype}, and starts with "
                f"{values.iloc[0]!r:.60}. Drop it, or encode it as numbers (pandas.to_numeric, "
                "pandas.get_dummies)."
            )
        if missing:
            raise ValueError(
                f"{place} has a missing value at index {values.isna().idxmax()}. "
                "Drop such rows with dropna(), or fill them with fillna()."
            )
    kinds = {dtype.kind for dtype in frame.dtypes}
    dtype = "float64" if "f" in kinds else "bool" if kinds == {"b"} else "int64"
    return Rectangular(name, data.to_numpy(dtype), None if data.ndim == 1 else list(data.columns))


def _graph_dtype(name: str, dtype: np.dtype) -> str:
    """The dtype that values of `dtype` have in the graph."""
    if dtype.kind not in "biuf":
        raise TypeError(f"{name} is not numeric: it has dtype {dtype}. Encode it as numbers.")
    return floatx() if dtype.kind == "f" else "bool" if dtype.kind == "b" else "int64"
