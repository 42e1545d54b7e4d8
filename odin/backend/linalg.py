"""`K.linalg`: linear algebra, with NumPy's meanings."""

from odin.graph.ops.linalg import norm

__all__ = ["norm"]
