"""Why a loop has to stay in Python."""

import contextlib
from collections.abc import Iterator


class RefusalError(Exception):
    """`what` says why, and what to change. `where` is the line at fault, if it is known."""

    def __init__(self, what: str, where: str | None = None) -> None:
        super().__init__(f"{what}." if where is None else f"{what}. See {where}")
        self.reason = what, where


class UnsteadyError(RefusalError):
    """One step does not tell what the next ones do. A later step may."""


class UnforeseenError(UnsteadyError):
    """The step has run code whose effects were not looked for. Those of the next one will be."""


@contextlib.contextmanager
def refusing_errors() -> Iterator[None]:
    """A block that only looks at the model, so Python can go on whatever fails in it."""
    try:
        yield
    except RefusalError:
        raise
    except Exception as error:
        raise RefusalError(f"ODIN could not take it over: {error!r}") from error
