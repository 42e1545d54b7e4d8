"""What is in force while a graph is being built: the training flag, and the step being traced."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")

_training = ContextVar("training", default=False)
_step: ContextVar[str | None] = ContextVar("step", default=None)


@contextmanager
def holding(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Give a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_training() -> bool:
    """Whether graphs are built for training (dropout on, batch statistics). Off by default."""
    return _training.get()


def set_training(flag: bool) -> None:
    """Set the training flag for the graphs that this thread builds from now on."""
    _training.set(bool(flag))


def training(flag: bool = True) -> AbstractContextManager[None]:
    """Set the training flag for the graphs built inside a `with` block."""
    return holding(_training, bool(flag))


def current_step() -> str | None:
    """The name of the step that is being traced, if any."""
    return _step.get()


def inside_step(name: str | None) -> AbstractContextManager[None]:
    """Mark a block as tracing the step `name`. None lifts the mark, as a layer's `build` does."""
    return holding(_step, name)


def forbid_in_step(what: str) -> None:
    """Raise TypeError if a step is being traced."""
    if (step := _step.get()) is not None:
        raise TypeError(
            f"step {step!r} creates {what}. Each call of the loop would get a new one: "
            "create it outside the step, or in the build() of a layer made outside."
        )
