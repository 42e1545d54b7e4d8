"""Whether a kernel is quicker than PyTorch. Counts decide that, not clocks, so each run is alike.

Starting a kernel takes about a millisecond: a snapshot, an observed step and two calls of a graph.
"""

import math
from typing import Any

import torch

from odin.frontends.torch.loops.observing import Observation
from odin.frontends.torch.loops.trial import StepRecorder

_LONGEST_REST = 256  # calls
MANY_OBJECTS = 1000
_ELEMENTS = 8192  # of a result, which take as long as one more call
_WINDOWS = 500  # elements that a step's convolutions may read, for each of its ops


def work_of(step: Observation) -> int:
    """What a step costs PyTorch at the least, in calls on tiny tensors. A weight counts as one."""
    weights = [x for x in step.tensors if isinstance(x, torch.nn.Parameter)]
    made = [x for x in step.tensors if step.made_at(x) is not None]
    return step.calls + len(weights) + sum(x.numel() for x in made) // _ELEMENTS


def fewest_steps(work: float, objects: int, has_gradients: bool) -> int:
    """The length from which a kernel gains, if a snapshot has to look at so many `objects`."""
    start = (240 + objects) / work
    return int(10 + start if has_gradients else 16 + 2.3 * start)


class Rest:
    """The calls of a model for which "nothing to gain" stands, without a new look."""

    def __init__(self) -> None:
        self.until = 0  # the number of the first call after it
        self._length = 0

    def extend(self, call: int, objects: int = 0) -> None:
        """The `call` with this number has found nothing. Each rest is twice as long as the last.

        A look at very many `objects` is spread over as many calls.
        """
        self._length = min(2 * self._length, _LONGEST_REST) or 1
        self.until = call + max(self._length, objects - MANY_OBJECTS)


def why_python_is_quicker(recorder: StepRecorder) -> str | None:
    """The reason why a kernel would lose at any length, if there is one."""
    windows = 0
    for step in recorder.steps:
        if getattr(step, "name", None) == "convolution":
            filters = recorder.shape(step.args[1].slot)
            windows += (
                math.prod(recorder.shape(step.results[0][0])) * math.prod(filters[1:]) // filters[0]
            )
    if windows > _WINDOWS * len(recorder.steps):
        return "its step is mostly convolution, at which PyTorch is as quick. Nothing is lost"
    return None


def why_stock_is_quicker(kind: str, x: Any, has_gradients: bool) -> str | None:
    """The same for a loop of PyTorch's own over `x`, which is `(time, batch, features)`."""
    length, batch = x.shape[:2]
    if kind == "lstm" and x.dtype is torch.float32 and torch.backends.mkldnn.is_available():
        gains = has_gradients and batch >= 16 and length >= 64  # against oneDNN's own kernel
    else:
        gains = length >= (16 if has_gradients else 32)
    return None if gains else "that is as quick for such a call"
