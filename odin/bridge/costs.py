"""Whether a kernel is quicker than PyTorch. It is decided by counts, so it is the same each run."""

from typing import NamedTuple

# In microseconds, of which only the ratios matter.
_CALL = 2.0  # of PyTorch
_GRADIENT = 5.0  # of such a call
_OBSERVED = 9.0  # what observing adds to it
_KERNEL = 600.0  # a snapshot, and the call of a kernel
_IN_PYTHON = 3  # steps
_PATIENCE = 40  # how much longer a refused loop runs in Python than it takes to observe it


class StepCost(NamedTuple):
    """A step makes so many `calls` of PyTorch."""

    calls: int
    has_gradients: bool

    def _break_even(self) -> float:
        """The number of steps that take as long in Python as it takes to start a kernel."""
        calls = max(self.calls, 1)
        step = calls * (_CALL + _GRADIENT if self.has_gradients else _CALL)
        return (_KERNEL + calls * _OBSERVED) / step

    def fewest(self) -> int:
        """The length from which a kernel gains."""
        return _IN_PYTHON + round(self._break_even())

    def rest(self) -> int:
        """The steps to leave to Python after a refusal, before the loop is observed again."""
        return round(_PATIENCE * self._break_even())
