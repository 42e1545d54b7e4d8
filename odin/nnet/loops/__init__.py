"""`rnn_decorator`, and what one call of a decorated step does."""

__all__: list[str] = []
