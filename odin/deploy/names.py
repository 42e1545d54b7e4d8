"""Looking tensors up by name, and checking the names in a call."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any


class NamedTensors:
    """Gives a model or an ensemble `get`, `[]` and `in`."""

    _tensors: Mapping[str, Any]

    def get(self, *names: str) -> Any:
        """The tensor with this name, or a tuple of tensors for several names."""
        return self[names[0]] if len(names) == 1 else tuple(self[name] for name in names)

    def __getitem__(self, name: str) -> Any:
        if name not in self._tensors:
            close = difflib.get_close_matches(str(name), self._tensors)
            hint = f"Did you mean {_listed(close)}?" if close else "describe() lists them."
            raise KeyError(f"no tensor is named {name!r}. {hint}")
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors


def check_names(
    given: Collection[str], valid: Collection[str], what: str, required: Iterable[str] = ()
) -> None:
    """Raise TypeError if a name is not `valid`, or a `required` one is not `given`."""
    choices = f"the {what}s are {_listed(valid)}" if valid else f"there are no {what}s"
    if unknown := [name for name in given if name not in valid]:
        raise TypeError(f"unknown {what} {_listed(unknown)}: {choices}.")
    if missing := [name for name in required if name not in given]:
        raise TypeError(f"missing {what} {_listed(missing)}: {choices}.")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
