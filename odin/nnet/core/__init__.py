"""What every layer is made of: the base class, its tree of parts, masks, configs and weights."""

__all__: list[str] = []
