"""Cutting a time series into examples."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from odin.training.argument_checks import count
from odin.training.data.columns import Rectangular, as_column


def windows(data: Any, length: int, horizon: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Cut a `(time, ...)` series into every run of `length` steps and the `horizon` steps after it.

    Returns inputs `(n, length, ...)` and targets `(n, horizon, ...)`: read-only views of `data`.
    """
    length, horizon = count("length", length), count("horizon", horizon)
    column = as_column("data", data)
    if not isinstance(column, Rectangular):
        raise ValueError("data must be one series whose steps have one shape; cut each by itself")
    if len(column) < length + horizon:
        raise ValueError(
            f"the series has {len(column)} steps, but length={length} and horizon={horizon} "
            f"need at least {length + horizon}"
        )
    series = np.asarray(column.array)
    runs = np.moveaxis(sliding_window_view(series, length + horizon, axis=0), -1, 1)
    return runs[:, :length], runs[:, length:]
