"""The options of a model and its optimizer that a script or a callback may set, as plain data."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from odin import backend as K, config
from odin.graph.variable import Variable
from odin.nnet import Layer
from odin.nnet.core import tree
from odin.training.optimizers.base import ElementwiseOptimizer, Optimizer
from odin.training.schedules import Schedule

RATE = "optimizer/lr"
_PLAIN = bool | int | float | str | None
_SAMPLED_STEPS = [0, *(int(1.7**power) for power in range(32))]


class Options:
    """Each public attribute that holds a number, a string or a tuple of those, by name.

    Among them are each layer's `trainable` and the `RATE`. A schedule is given as a string, by
    which it can be recognised but not restored.
    """

    def __init__(self, model: Layer, optimizer: Optimizer | None = None) -> None:
        self._model, self._optimizer = model, optimizer
        self._described: tuple[Schedule | None, str] = None, ""

    def read(self) -> dict[str, Any]:
        """The present values, as JSON holds them."""
        values = {}
        for name, owner, key in self._places():
            value = self._value(owner, key)
            parts = value if isinstance(value, list) else [value]
            if all(isinstance(part, _PLAIN) for part in parts):
                values[name] = value
        return values

    def write(self, values: Mapping[str, Any]) -> None:
        """Set these, and leave the others as they are."""
        # A layer hands its `trainable` down, so those inside it are set after it, and all of them.
        wanted = self.read() | dict(values)
        for name, owner, key in self._places():
            value = wanted.get(name)
            is_schedule = name == RATE and isinstance(value, str)
            if name in wanted and value != self._value(owner, key) and not is_schedule:
                setattr(owner, key, tuple(value) if isinstance(value, list) else value)

    def _places(self) -> Iterator[tuple[str, Any, str]]:
        """The name, the owner and the attribute of each option, outer layers first."""
        for part in tree.sublayers(self._model):
            for key in dict.fromkeys(["trainable", *vars(part.owner)]):
                if not key.startswith("_"):
                    yield f"model/{part.path or '.'}/{key}", part.owner, key
        for key in [] if self._optimizer is None else list(vars(self._optimizer)):
            if not key.startswith("_"):
                yield f"optimizer/{key}", self._optimizer, key

    def _value(self, owner: Any, key: str) -> Any:
        value = getattr(owner, key)
        if key == "lr" and isinstance(owner, ElementwiseOptimizer):
            if isinstance(value, Variable):
                return float(value.get_value())
            if self._described[0] is not value:
                self._described = value, _describe(value)
            return self._described[1]
        if type(value) is tuple:
            return [_item(part) for part in value]
        return tuple(value) if isinstance(value, list) else _item(value)  # A list is no option.


def _item(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _describe(schedule: Schedule) -> str:
    """Its rates at a few steps, rounded so that machines agree."""
    step = K.placeholder((), "float64")
    with config.override(backend="numpy", device="cpu", fusion=False, check_nan=False):
        rate = K.function([step], K.cast(schedule(step), "float64"))
    with np.errstate(all="ignore"):
        return " ".join(f"{rate(float(n)):.5g}" for n in _SAMPLED_STEPS)


class Script:
    """Tells the options that a script has given from those that callbacks set during `fit`.

    Attributes:
        given: the value that the script last gave each option.
        own: the attributes that the model sets when it is called. They are no options.
    """

    def __init__(self, model: Layer, optimizer: Optimizer) -> None:
        self.options, self._of_model = Options(model, optimizer), Options(model)
        self.given: dict[str, Any] = {}
        self.own: set[str] = set()
        self._left: dict[str, Any] = {}
        self._epochs: int | None = None

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """A block that calls the model. What changes in it is the model's `own`."""
        before = self._of_model.read()
        yield
        for name, value in self._of_model.read().items():
            if before.get(name, value) != value and not name.endswith("/trainable"):
                self.own.add(name)

    def begin(self, options: dict[str, Any], epochs: int) -> set[str]:
        """Note the options as a `fit` begins. Return those that were set for its further epochs.

        Such a one wins even if it was set back to its first value. With the same `epochs` as the
        last time, that is rather the same lines being run again.
        """
        kept = {name for name in self.given if self._left.get(name) == options.get(name)}
        edited = (options.keys() & self._left.keys()) - kept
        self.given = {
            name: self.given[name] if name in kept else value for name, value in options.items()
        }
        self._left = options
        return edited if self._epochs not in (None, epochs) else set()

    def end(self, options: dict[str, Any], epochs: int | None) -> None:
        """Note them as it ends. `epochs` is None if the checkpoint was ahead of that `fit`."""
        self._left, self._epochs = options, epochs
