"""`K.linalg`: linear algebra, with NumPy's meanings."""

from odin.graph.ops.linalg import cholesky, inv, norm, slogdet, solve, solve_triangular

__all__ = ["cholesky", "inv", "norm", "slogdet", "solve", "solve_triangular"]
