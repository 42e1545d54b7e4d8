"""The arrays that a model stores."""

import numpy as np

from odin.graph import roles
from odin.graph.dtypes import DTYPES, FLOATS
from odin.graph.ops.coerce import as_tensor
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable


def constant(array: np.ndarray) -> Tensor:
    """`array` as a constant of its own dtype, which must be one of ODIN's."""
    if array.dtype.name not in DTYPES:
        raise NotImplementedError(f"ODIN has no dtype {array.dtype.name}")
    return as_tensor(array, array.dtype.name)


def weight(name: str, array: np.ndarray) -> Tensor:
    """A float array as a parameter with this `name`, which can be trained. Others are constants."""
    if array.dtype.name not in FLOATS:
        return constant(array)
    variable = Variable(array)
    variable.name = name
    return roles.add_role(variable, roles.WEIGHT if array.ndim > 1 else roles.PARAMETER)


def as_statistic(x: Tensor) -> Tensor:
    """`x`, which is no longer trained if it is a `weight`: a batch norm's mean, for instance."""
    if isinstance(x, Variable):
        x.roles = (roles.PERSISTENT,)
    return x
