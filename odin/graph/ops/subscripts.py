"""The notation of `einsum`."""

import re
from collections.abc import Sequence

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_FIRST_SPARE = 0x100  # the axes under an ellipsis get labels from here, which no user can write


def parse(subscripts: str, shapes: Sequence[tuple[int | None, ...]]) -> tuple[list[str], str]:
    """One label for each axis of each operand, and the labels of the result."""
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum takes subscripts first, such as 'ij,jk->ik'; got {subscripts!r}")

    def check(condition: object, problem: str) -> None:
        if not condition:
            raise ValueError(f"einsum {subscripts!r}: {problem}")

    left, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    for term in (*terms, output):
        check(_TERM.fullmatch(term), f"{term!r} must be letters, with at most one '...'")
    check(len(terms) == len(shapes), f"it names {len(terms)} operands, but got {len(shapes)}")
    hidden = []
    for term, shape in zip(terms, shapes, strict=True):
        hidden.append(len(shape) - len(term.replace("...", "")))
        check(
            hidden[-1] >= 0 if "..." in term else not hidden[-1], f"{term!r} does not fit {shape}"
        )
    spare = "".join(chr(_FIRST_SPARE + i) for i in range(max(hidden)))
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    check("..." in output or not spare, "the result needs '...' too")
    for label in output.replace("...", ""):
        check(label in left, f"the result's {label!r} is in no operand")
        check(output.count(label) == 1, f"the result has {label!r} twice")
    inputs = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return inputs, output.replace("...", spare)
