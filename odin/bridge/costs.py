"""Whether a kernel is quicker than PyTorch. Counts decide that, not clocks, so each run is alike.

Starting a kernel takes about a millisecond: a snapshot, an observed step and two calls of a graph.
"""

import math
from typing import Any

import torch

from odin.frontends.torch.loops.trial import StepRecorder

_TRIED = 10  # calls in which a loop that is too short still runs as a kernel
_PATIENCE = 40  # how much longer a refused loop runs in Python than it takes to observe it
_WINDOWS = 500  # elements that a step's convolutions may read, for each of its ops


def fewest_steps(calls: int, has_gradients: bool) -> int:
    """The length from which a kernel gains, if a step makes so many `calls` of PyTorch."""
    return (12 + 64 // max(calls, 1)) * (1 if has_gradients else 2)


def rest_after_refusal(calls: int, has_gradients: bool) -> int:
    """The steps to leave to Python before the loop is observed again."""
    return _PATIENCE * fewest_steps(calls, has_gradients)


class ShortRuns:
    """Tells when a loop keeps being too short to gain.

    Its first calls run as kernels all the same, so that a try on a small input builds and checks
    the kernel that longer ones will use.
    """

    def __init__(self) -> None:
        self.fewest = 0
        self._calls: set[int] = set()

    def add(self, call: int, length: int, fewest: int) -> None:
        """A kernel has run a loop of this `length`, in the `call` with this number."""
        self.fewest = fewest
        if length < fewest:
            self._calls.add(call)

    def leaves_to_python(self, call: int, length: int) -> bool:
        """Whether Python is to run a loop of this length."""
        return length < self.fewest and len(self._calls) >= _TRIED and call not in self._calls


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
