"""One error for all that an importer cannot translate."""

from typing import Any

_MOST_PLACES = 3  # shown for each problem


def refuse_unless(condition: Any, reason: str) -> None:
    """In the rule of an op: refuse this use of it, for `reason`, unless `condition` holds."""
    if not condition:
        raise NotImplementedError(reason)


class Report:
    """The ops that could not be translated, each with the reason and its places in the source."""

    def __init__(self) -> None:
        self.places: dict[tuple[str, str], dict[str, None]] = {}

    def add(self, op: str, place: str, reason: str = "ODIN has no such op") -> None:
        """Note that `op` cannot be translated at `place`, which is a node or a line."""
        self.places.setdefault((op, reason), {})[place] = None

    def raise_if_any(self, source: str) -> None:
        """Raise NotImplementedError with all that was noted about `source`, if anything was."""
        lines = []
        for (op, reason), places in self.places.items():
            shown = ", ".join(list(places)[:_MOST_PLACES])
            if len(places) > _MOST_PLACES:
                shown += f" and {len(places) - _MOST_PLACES} more"
            line = f"- {op} ({shown}): {reason}"
            lines.append(line if line.isprintable() else ascii(line)[1:-1])
        if lines:
            raise NotImplementedError("\n".join([f"{source} cannot be translated:", *lines]))
