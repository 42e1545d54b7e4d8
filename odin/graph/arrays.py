"""Turn what users pass into NumPy arrays of ODIN's dtypes, without losing anything silently."""

from typing import Any

import numpy as np

from odin import config
from odin.graph.dtypes import DTYPES


def floatx() -> str:
    """The default float dtype."""
    dtype: str = config.get("floatx")
    return dtype


def as_dtype(dtype: Any) -> str:
    """The name of `dtype`. None means `floatx`."""
    if dtype is None or (isinstance(dtype, str) and dtype == "floatx"):
        return floatx()
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in DTYPES:
        raise TypeError(f"dtype {name} is not supported; use one of {', '.join(DTYPES)}")
    return name


def real_array(value: Any, what: str) -> np.ndarray:
    """`value` as NumPy reads it, which must be as booleans, integers or floats."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what} is not a rectangular array; pad it, and use a mask") from error
    if array.dtype.kind not in "biuf":
        given = type(value).__name__ if array.ndim == 0 else f"an array of {array.dtype}"
        raise TypeError(f"{what} must hold real numbers or booleans, got {given}")
    return array


def as_array(value: Any, dtype: str | None = None, what: str = "the value") -> np.ndarray:
    """Return `value` as an array of `dtype`; by default `floatx`, int32, int64 or bool.

    Floats never become integers, and a value that the dtype cannot hold raises. The result may
    share memory with `value`. `what` names the value in errors.
    """
    array = real_array(value, what)
    kind = array.dtype.kind
    if dtype is None:
        kept = array.dtype.name if array.dtype.name in DTYPES else "int64"
        dtype = floatx() if kind == "f" else kept
    if array.dtype == dtype:
        return array if array.flags.aligned else array.copy()
    if kind == "f" and dtype.startswith("int") and array.size:
        raise TypeError(
            f"{what} must be {dtype}, but it holds floats ({array.dtype}). "
            f"If they are whole numbers, convert them with .astype('{dtype}')."
        )
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            result = array.astype(dtype)
        fits = dtype.startswith("float") or np.array_equal(result, array)
    except FloatingPointError:
        fits = False
    if not fits:
        hint = ": give only 0 and 1" if dtype == "bool" else " (overflow)"
        raise ValueError(f"{what} holds values that do not fit in {dtype}{hint}")
    return result


def frozen_copy(array: np.ndarray) -> np.ndarray:
    """A read-only, C-ordered copy, which is safe to keep while its source changes."""
    copy = np.array(array, order="C")
    copy.flags.writeable = False
    return copy
