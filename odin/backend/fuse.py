"""`fuse`: run a function of arrays as one kernel, with no temporaries."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from odin import config
from odin.backend.engines.numpy import quietly
from odin.backend.function import Function
from odin.backend.fusion import map_step
from odin.backend.schedule import numpy_step, schedule
from odin.backend.shapes import resolve
from odin.graph import walk
from odin.graph.arrays import as_array, floatx
from odin.graph.ops.coerce import as_tensor
from odin.graph.ops.creation import placeholder
from odin.graph.primitive import FLOATS, INTEGERS
from odin.graph.tensor import Tensor
from odin.native.compiler import BuildError
from odin.native.expressions import COMBINE
from odin.native.maps import FUSABLE, MOST_OPERANDS, MapKernel
from odin.native.runtime import Resources
from odin.utils import nest


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile element-wise ops, with reductions among them, into a kernel with no temporaries.

    The result takes arrays and numbers by position, which broadcast as in NumPy. It is built once
    for each combination of dtypes, ranks and keyword arguments. Given a tensor, it joins the graph.
    Without a C compiler, or with `fusion` off, NumPy computes the same values.
    """
    name = getattr(function, "__name__", "the function")
    traced: dict[Hashable, Callable[..., Any]] = {}

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        for i, x in enumerate(args):
            if not isinstance(x, Tensor | np.ndarray | np.generic | int | float):
                raise TypeError(
                    f"argument {i} of the fused {name} must be an array or a number, got "
                    f"{type(x).__name__}. Pass options, such as axis=, by keyword."
                )
        if any(isinstance(x, Tensor) for x in (*args, *options.values())):
            return function(*args, **options)
        arrays, settings = _as_arrays(args, name), config.current()
        types = [(x.dtype.name, tuple(1 if n == 1 else None for n in x.shape)) for x in arrays]
        key = settings, *types, *sorted((k, _as_key(k, v, name)) for k, v in options.items())
        if key not in traced:
            inputs = [placeholder(shape, dtype) for dtype, shape in types]
            traced[key] = _compile(inputs, function(*inputs, **options), settings)
        return traced[key](*arrays)

    return call


def _as_key(keyword: str, value: Any, name: str) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(_as_key(keyword, item, name) for item in value)
    if not isinstance(value, Hashable):
        raise TypeError(
            f"keyword {keyword!r} of the fused {name} is part of its signature, so it cannot be a "
            f"{type(value).__name__}. Pass arrays by position."
        )
    return type(value), value


def _as_arrays(args: Sequence[Any], name: str) -> list[np.ndarray]:
    """Arrays keep their dtypes. Python's numbers take those of the arrays."""
    present = {x.dtype.name for x in args if hasattr(x, "dtype")}
    weak = {
        float: max(present.intersection(FLOATS), default=floatx()),
        int: max(present.intersection(INTEGERS), default="int64"),
    }
    dtypes = [x.dtype.name if hasattr(x, "dtype") else weak.get(type(x)) for x in args]
    return [
        as_array(x, dtype if dtype in FLOATS + INTEGERS else None, f"an argument of {name}")
        for x, dtype in zip(args, dtypes, strict=True)
    ]


def _compile(inputs: list[Tensor], result: Any, settings: config.Settings) -> Callable[..., Any]:
    outputs = [as_tensor(y) for y in nest.flatten(result)]
    order = walk.toposort(outputs)
    if any(node.op.compute is None and node not in inputs for node in order):
        return Function(
            inputs, result, backend="numpy"
        )  # variables, noise or loops need the driver

    # Only reductions, and what other ops read or give, are stored. The rest is done on the way.
    read = {x for node in order if node.op not in FUSABLE | COMBINE.keys() for x in node.inputs}
    stored = {x for x in order if x.op not in FUSABLE or x in read or x in outputs}
    kernels = {
        y: MapKernel([y], stored - {y}) for y in stored if y.op in FUSABLE or y.op in COMBINE
    }
    resources = Resources(settings.threads)
    steps = [numpy_step(x, x.inputs, x) for x in order if x not in inputs]
    if settings.fusion and all(len(k.operands) < MOST_OPERANDS for k in kernels.values()):
        with contextlib.suppress(BuildError):
            resources.load(list(kernels.values()))
            steps = [
                map_step(kernels[x], resources) if x in kernels else numpy_step(x, x.inputs, x)
                for x in order
                if x in stored and x not in inputs
            ]
    program = schedule(steps, inputs, outputs)
    requirements = [r for node in order for r in node.requirements]
    labels = [f"argument {i}" for i in range(len(inputs))]
    bound: dict[Hashable, Callable[..., Any]] = {}

    def run(*arrays: np.ndarray) -> Any:
        shapes = tuple(x.shape for x in arrays)
        if (ready := bound.get(shapes)) is None:
            if len(bound) > 64:
                bound.clear()
            ready = bound[shapes] = quietly(program(resolve(inputs, labels, arrays, requirements)))
        values = list(map(np.asarray, ready(*arrays)))
        owned = (
            y.flags.writeable and not any(np.may_share_memory(x, y) for x in arrays) for y in values
        )
        return nest.unflatten(
            result, [y if own else y.copy() for y, own in zip(values, owned, strict=True)]
        )

    return run
