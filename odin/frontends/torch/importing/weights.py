"""The tensors that a module reads besides its arguments, as variables and constants."""

from typing import Any

import numpy as np
import torch

from odin.frontends.core.weights import as_statistic, constant, weight
from odin.frontends.pairs import Complex
from odin.graph.tensor import Tensor


class Weights:
    """Gives each its value in the graph. Parameters and buffers keep their names."""

    def __init__(self, module: torch.nn.Module) -> None:
        named = [*module.named_buffers(), *module.named_parameters()]
        self._named = {id(x): (name, x) for name, x in named}
        self._values: dict[int, tuple[Any, torch.Tensor]] = {}

    def __call__(self, x: torch.Tensor) -> Any:
        if id(x) not in self._values:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                array = x.numpy(force=True).copy()
            if x.is_complex():
                value: Any = Complex(
                    self._real(x, array.real.copy(), ".real"),
                    self._real(x, array.imag.copy(), ".imag"),
                )
            else:
                value = self._real(x, array, "")
            self._values[id(x)] = value, x
        return self._values[id(x)][0]

    def _real(self, x: torch.Tensor, array: np.ndarray, suffix: str) -> Tensor:
        if id(x) not in self._named:
            return constant(array)
        variable = weight(self._named[id(x)][0] + suffix, array)
        is_trained = isinstance(x, torch.nn.Parameter) and x.requires_grad
        return variable if is_trained else as_statistic(variable)
