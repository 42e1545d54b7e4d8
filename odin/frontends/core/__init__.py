"""What the importers share. Each translates its library's ops into `K` ops, with these parts."""

__all__: list[str] = []
