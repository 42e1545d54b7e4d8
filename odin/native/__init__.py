"""Generated C: loops, fused maps and products, their build cache and their threads."""

__all__: list[str] = []
