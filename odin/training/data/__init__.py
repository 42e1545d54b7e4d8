"""From the user's data to batches."""

__all__: list[str] = []
