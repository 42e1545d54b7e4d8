"""`to_torch`: functions and layers written with `K`, for PyTorch's tensors and autograd."""

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from odin import backend as K, config
from odin.bridge.autograd import Operation, dtype_name
from odin.graph import roles
from odin.graph.dtypes import FLOATS
from odin.graph.ops.coerce import as_tensor
from odin.graph.query import ComputationGraph
from odin.graph.variable import Variable
from odin.nnet.core import tree
from odin.nnet.core.layer import Layer
from odin.utils import nest

Shape = tuple[int | None, ...]


def to_torch(f: Callable[..., Any]) -> Any:
    """A function of `K` tensors as a differentiable function of torch tensors.

    A built layer becomes a `torch.nn.Module`, whose parameters and buffers start from its values.
    Arguments that are not tensors are options: each new value is compiled. Both have `explain()`.
    """
    if isinstance(f, torch.nn.Module) or not callable(f):
        raise TypeError(
            f"to_torch takes a function of K tensors or a layer, got {type(f).__name__}. "
            "For a PyTorch cell, use odin.bridge.TorchRNN."
        )
    return TorchLayer(f) if isinstance(f, Layer) else TorchFunction(f)


class _Graph(NamedTuple):
    operation: Operation
    structure: Any  # of the result
    updated: list[int]  # the variables whose new values follow the result


class TorchFunction:
    """Calls `function` with torch tensors. Some of them may stand for its `variables`."""

    def __init__(self, function: Callable[..., Any], variables: Sequence[Variable] = ()) -> None:
        self._function, self._variables = function, list(variables)
        self._graphs: dict[Any, _Graph | None] = {}
        self._free: dict[Any, list[Shape]] = {}
        self._latest: _Graph | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchFunction, (self._function, self._variables)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call([], K.is_training(), [args, kwargs])

    def explain(self) -> str:
        """Say how the loops of the latest call run."""
        return self._latest.operation.explain() if self._latest else "nothing is compiled yet"

    @torch.compiler.disable
    def call(self, values: Sequence[torch.Tensor], training: bool, arguments: list[Any]) -> Any:
        """Run on `arguments`, which is `[args, kwargs]`, with `values` for the variables."""
        arguments = nest.map_leaves(
            lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, arguments
        )
        leaves = nest.flatten(arguments)
        tensors = [x for x in leaves if torch.is_tensor(x)]
        kinds = [(dtype_name(x), x.ndim) if torch.is_tensor(x) else (type(x), x) for x in leaves]
        form = nest.describe(arguments), training, *kinds
        # An axis is free if it looked like a batch or a length at first, or has changed since.
        free = self._free[form] = [
            tuple(n if n == m else None for n, m in zip(x.shape, shape, strict=True))
            for x, shape in zip(tensors, self._free.get(form) or _guessed(tensors), strict=True)
        ]
        if self._graphs.get((form, *free), True):
            try:
                return self._run((form, *free), free, values, training, arguments)
            except (TypeError, ValueError):  # it needs to know a size, or to broadcast along it
                self._graphs.setdefault((form, *free), None)
        fixed: list[Shape] = [tuple(x.shape) for x in tensors]
        return self._run((form, "fixed", *fixed), fixed, values, training, arguments)

    def _run(
        self,
        key: Any,
        shapes: list[Shape],
        values: Sequence[torch.Tensor],
        training: bool,
        arguments: list[Any],
    ) -> Any:
        if (graph := self._graphs.get(key)) is None:
            graph = self._graphs[key] = self._trace(shapes, training, arguments)
        tensors = [x for x in nest.flatten(arguments) if torch.is_tensor(x)]
        # Backward reads the values that forward saw, so what is about to change is copied.
        tensors += [x.clone() if i in graph.updated else x for i, x in enumerate(values)]
        results = iter(graph.operation(tensors))
        self._latest, result = graph, nest.unflatten(graph.structure, results)
        for i, new in zip(graph.updated, results, strict=True):
            values[i].data.copy_(new.detach())
        return result

    def _trace(self, shapes: list[Shape], training: bool, arguments: list[Any]) -> _Graph:
        dtypes = [dtype_name(x) for x in nest.flatten(arguments) if torch.is_tensor(x)]
        inputs = [K.placeholder(*pair) for pair in zip(shapes, dtypes, strict=True)]
        rest = iter(inputs)
        args, kwargs = nest.map_leaves(lambda x: next(rest) if torch.is_tensor(x) else x, arguments)
        floats = {*dtypes, *(x.dtype for x in self._variables)}.intersection(FLOATS)
        with K.training(training), config.override(floatx=min(floats, default="float32")):
            result = self._function(*args, **kwargs)
            outputs = [as_tensor(y) for y in nest.flatten(result)]
        graph = ComputationGraph(outputs)
        if left_out := [x for x in graph.parameters if x not in set(self._variables)]:
            warnings.warn(
                f"to_torch: PyTorch cannot train {left_out[0]!r}, which the function closes over. "
                "Pass it as an argument, convert its layer with to_torch, or freeze that layer.",
                stacklevel=2,
            )
        position = {x: i for i, x in enumerate(self._variables)}
        updates = {position[x]: new for x, new in graph.updates if x in position}
        operation = Operation(inputs + self._variables, [*outputs, *updates.values()])
        return _Graph(operation, nest.map_leaves(lambda _: 0, result), list(updates))


def _guessed(tensors: Sequence[torch.Tensor]) -> list[Shape]:
    """The shapes, with None for the leading sizes of the tensor with the most axes."""
    data = [x for x in tensors if not isinstance(x, torch.nn.Parameter)]
    main = max(data, key=torch.Tensor.dim, default=torch.zeros(()))
    leading = main.shape[: min(2, main.ndim - main.is_floating_point())]

    def is_free(x: torch.Tensor, axis: int) -> bool:
        if isinstance(x, torch.nn.Parameter) or axis > 1 or x.shape[axis] not in leading:
            return False
        return axis < x.ndim - 1 or x.shape == leading

    return [tuple(None if is_free(x, i) else n for i, n in enumerate(x.shape)) for x in tensors]


class TorchLayer(torch.nn.Module):
    """An ODIN layer as a module. Its variables keep their paths as keys of `state_dict()`."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        if not layer.built and any(part.owner._waiting for part in tree.sublayers(layer)):
            raise ValueError(
                f"to_torch: {layer!r} is not built yet, so it has no parameters to convert. "
                "Call it on an input first, as in layer(K.placeholder((None, None, 8)))."
            )
        self._layer, trained = copy.deepcopy(layer), set(layer.parameters)
        self._paths = list(layer.named_variables())
        self._functions: dict[tuple[str, ...], TorchFunction] = {}
        for path, variable in layer.named_variables().items():
            *parents, name = path.split(".")
            owner: Any = self
            for part in parents:
                if part not in owner._modules:
                    owner._modules[part] = torch.nn.Module()
                owner = owner._modules[part]
            value = torch.from_numpy(variable.get_value())
            if roles.has_roles(variable, roles.PARAMETER):
                owner._parameters[name] = torch.nn.Parameter(value, variable in trained)
            else:
                owner._buffers[name] = value

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the layer, with this module's parameters and its training flag."""
        values = list(map(self._value, self._paths))
        dtypes = tuple(map(dtype_name, values))
        if dtypes not in self._functions:
            layer = copy.deepcopy(self._layer)
            variables = list(layer.named_variables().values())
            for variable, dtype in zip(variables, dtypes, strict=True):
                variable.dtype, variable.storage = dtype, variable.get_value().astype(dtype)
            self._functions[dtypes] = TorchFunction(layer, variables)
        self._latest = self._functions[dtypes]
        return self._latest.call(values, self.training, [args, kwargs])

    def _value(self, path: str) -> torch.Tensor:
        *parents, name = path.split(".")
        owner = functools.reduce(lambda module, part: module._modules[part], parents, self)
        return (owner._parameters | owner._buffers)[name]

    def explain(self) -> str:
        """Say how the loops of the latest call run."""
        return self._latest.explain() if self._functions else "nothing is compiled yet"
