"""`to_torch`: functions and layers written with `K`, for PyTorch's tensors and autograd."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from odin import backend as K, config
from odin.bridge.autograd import Operation
from odin.frontends.torch.dtypes import dtype_name
from odin.graph import roles
from odin.graph.dtypes import FLOATS
from odin.graph.ops.coerce import as_tensor
from odin.graph.query import ComputationGraph, is_frozen
from odin.graph.variable import Variable
from odin.nnet.core import tree, unlisted_weights
from odin.nnet.core.layer import Layer
from odin.utils import nest
from odin.utils.watch import Watch

Shapes = tuple[tuple[int | None, ...], ...]


def to_torch(f: Callable[..., Any]) -> Any:
    """A function of `K` tensors as a differentiable function of torch tensors.

    A built layer becomes a `torch.nn.Module`, whose parameters and buffers start from its values.
    Arguments that are not tensors are options: each new value is compiled, and so is each change to
    what the function closes over. Both have `explain()`.
    """
    if isinstance(f, torch.nn.Module) or not callable(f):
        raise TypeError(
            f"to_torch takes a function of K tensors or a layer, got {type(f).__name__}. "
            "For a PyTorch cell, use odin.bridge.TorchRNN."
        )
    return TorchLayer(f) if isinstance(f, Layer) else TorchFunction(f)


class _TracedFunction(NamedTuple):
    operation: Operation
    structure: Any  # of the result
    updated: list[int]  # the variables whose new values follow the result


class _Call(NamedTuple):
    arguments: list[Any]  # `[args, kwargs]`
    tensors: list[torch.Tensor]  # those among them
    values: Sequence[torch.Tensor]  # of the variables
    training: bool


@dataclasses.dataclass
class _Form:
    """What is kept for calls that differ in nothing but their tensors' sizes and values."""

    watch: Watch
    free: Shapes  # None where an axis looked like a batch or a length, or has changed since
    # None for free shapes at which the function cannot be traced.
    graphs: dict[Shapes, _TracedFunction | None] = dataclasses.field(default_factory=dict)


class TorchFunction:
    """Calls `function` with torch tensors. For a layer, some stand for its variables at `paths`."""

    def __init__(self, function: Any, paths: Sequence[str] = ()) -> None:
        self._function, self._paths = function, list(paths)
        self._forms: dict[Any, _Form] = {}
        self._latest: _TracedFunction | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchFunction, (self._function, self._paths)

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
        key = nest.describe(arguments), training, *kinds, *map(dtype_name, values)
        if (form := self._forms.get(key)) is None:
            options = [x for x in leaves if not torch.is_tensor(x)]
            form = self._forms[key] = _Form(Watch(self._function, *options), _guessed(tensors))
        if form.watch.changed():
            form.graphs.clear()
        free = form.free = tuple(
            tuple(n if n == m else None for n, m in zip(x.shape, shape, strict=True))
            for x, shape in zip(tensors, form.free, strict=True)
        )
        call = _Call(arguments, tensors, values, training)
        if form.graphs.get(free, True):
            try:
                return self._run(form, free, call)
            except (TypeError, ValueError):  # it needs to know a size, or to broadcast along it
                form.graphs.setdefault(free, None)
        return self._run(form, tuple(tuple(x.shape) for x in tensors), call)

    def _run(self, form: _Form, shapes: Shapes, call: _Call) -> Any:
        if (graph := form.graphs.get(shapes)) is None:
            with form.watch.tracing():
                graph = form.graphs[shapes] = self._trace(shapes, call)
        # Backward reads the values that forward saw, so what is about to change is copied.
        values = [x.clone() if i in graph.updated else x for i, x in enumerate(call.values)]
        results = iter(graph.operation(call.tensors + values))
        self._latest, result = graph, nest.unflatten(graph.structure, results)
        for i, new in zip(graph.updated, results, strict=True):
            call.values[i].data.copy_(new.detach())
        return result

    def _trace(self, shapes: Shapes, call: _Call) -> _TracedFunction:
        function, variables = self._with_dtypes([dtype_name(x) for x in call.values])
        dtypes = [dtype_name(x) for x in call.tensors]
        inputs = [K.placeholder(*pair) for pair in zip(shapes, dtypes, strict=True)]
        rest = iter(inputs)
        args, kwargs = nest.map_leaves(
            lambda x: next(rest) if torch.is_tensor(x) else x, call.arguments
        )
        floats = {*dtypes, *(x.dtype for x in variables)}.intersection(FLOATS)
        with K.training(call.training), config.override(floatx=min(floats, default="float32")):
            result = function(*args, **kwargs)
            outputs = [as_tensor(y) for y in nest.flatten(result)]
        graph = ComputationGraph(outputs)
        position = {x: i for i, x in enumerate(variables)}
        _refuse_trained([x for x in graph.parameters if x not in position])
        updates = {position[x]: new for x, new in graph.updates if x in position}
        operation = Operation(inputs + variables, [*outputs, *updates.values()])
        return _TracedFunction(operation, nest.map_leaves(lambda _: 0, result), list(updates))

    def _with_dtypes(self, dtypes: list[str]) -> tuple[Callable[..., Any], list[Variable]]:
        """The function and its variables; copies, if the module has changed their dtypes."""
        named = self._function.named_variables() if self._paths else {}
        variables = [named[path] for path in self._paths]
        if dtypes == [x.dtype for x in variables]:
            return self._function, variables
        layer, variables = copy.deepcopy((self._function, variables))
        for variable, dtype in zip(variables, dtypes, strict=True):
            variable.dtype, variable.storage = dtype, variable.get_value().astype(dtype)
        return layer, variables


def _refuse_trained(closed_over: Sequence[Variable]) -> None:
    for x in closed_over:
        if roles.has_roles(x, roles.PARAMETER) and not is_frozen(x):
            raise ValueError(
                f"to_torch: the weight {x!r} is closed over, so it has no path, and PyTorch could "
                "neither train nor save it. Pass it as an argument, make it a part of the layer "
                "that you convert, or freeze its layer with trainable = False."
            )


def _guessed(tensors: Sequence[torch.Tensor]) -> Shapes:
    """The shapes, with None for the leading sizes of the tensor with the most axes."""
    data = [x for x in tensors if not isinstance(x, torch.nn.Parameter)]
    main = max(data, key=torch.Tensor.dim, default=torch.zeros(()))
    leading = main.shape[: min(2, main.ndim - main.is_floating_point())]

    def is_free(x: torch.Tensor, axis: int) -> bool:
        if isinstance(x, torch.nn.Parameter) or axis > 1 or x.shape[axis] not in leading:
            return False
        return axis < x.ndim - 1 or x.shape == leading

    return tuple(
        tuple(None if is_free(x, i) else n for i, n in enumerate(x.shape)) for x in tensors
    )


class TorchLayer(torch.nn.Module):
    """An ODIN layer as a module. Its variables keep their paths as keys of `state_dict()`."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        if (waiting := unlisted_weights.unbuilt(layer)) is not None:
            raise ValueError(
                f"to_torch: {waiting!r} is not built yet, so it has no parameters to convert. "
                "Call it on an input first, as in layer(K.placeholder((None, None, 8)))."
            )
        _refuse_trained(unlisted_weights.closed_over(layer))
        self._layer, self._paths = copy.deepcopy(layer), list(layer.named_variables())
        # A method that closes over a weight of the model goes on reading the original.
        if shared := set(unlisted_weights.closed_over(self._layer)).intersection(layer.variables):
            self._layer = copy.deepcopy(layer, {id(x): x for x in shared})
        for path, variable in layer.named_variables().items():
            *parents, name = path.split(".")
            owner: Any = self
            for part in parents:
                if part not in owner._modules:
                    owner._modules[part] = torch.nn.Module()
                owner = owner._modules[part]
            value = torch.from_numpy(variable.get_value())
            if roles.has_roles(variable, roles.PARAMETER):
                owner._parameters[name] = torch.nn.Parameter(value, not is_frozen(variable))
            else:
                owner._buffers[name] = value

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the layer, with this module's parameters and its training flag."""
        values = list(map(self._value, self._paths))
        return self._function.call(values, self.training, [args, kwargs])

    @functools.cached_property
    def _function(self) -> TorchFunction:
        return TorchFunction(self._layer, self._paths)

    def _value(self, path: str) -> torch.Tensor:
        *parents, name = path.split(".")
        owner = functools.reduce(lambda module, part: module._modules[part], parents, self)
        return (owner._parameters | owner._buffers)[name]

    def explain(self) -> str:
        """Say how the loops of the latest call run."""
        return self._function.explain()

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """PyTorch's place for older formats: a variable with no role may be absent."""
        named = self._layer.named_variables()
        absent = [p for p in self._paths if prefix + p not in state and tree.is_optional(named[p])]
        state.update({prefix + path: self._value(path) for path in absent})
        tree.warn_of_absent(absent, "the state_dict")
        super()._load_from_state_dict(state, prefix, *args, **kwargs)
