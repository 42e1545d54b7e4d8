"""The ops behind `K`: NumPy's names and manners, composed from the primitives."""

__all__: list[str] = []
