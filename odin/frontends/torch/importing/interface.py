"""The inputs and outputs of an imported module: their names, and tensors to run it on."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from odin import backend as K
from odin.frontends.pairs import PARTS, Complex
from odin.frontends.torch.dtypes import DTYPE_NAMES
from odin.frontends.torch.effects import CellSnapshot
from odin.frontends.torch.loops.following import follow, handling
from odin.graph import sizes
from odin.graph.arrays import as_dtype
from odin.graph.sizes import Symbol
from odin.graph.tensor import Tensor
from odin.utils import nest

Hints = Mapping[Symbol, int]


def _named(name: str, value: Any, is_leaf: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of a nest. The key or the position of each is added to `name`."""
    if is_leaf(value):
        yield name, value
    elif value is not None:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(f"{name}_{key}" if name else str(key), item, is_leaf)


def _is_shape(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return not any(isinstance(item, list | tuple | Mapping) for item in x)
    return not isinstance(x, Mapping)


def _distinct(pairs: list[tuple[str, Any]], what: str) -> dict[str, Any]:
    named = dict(pairs)
    if len(named) < len(pairs):
        raise ValueError(f"from_torch: two {what} get one name, among {[x for x, _ in pairs]}")
    return named


def named_outputs(result: Any) -> dict[str, Any]:
    """The leaves of the result of `forward`, by their keys or else by their positions."""
    if not isinstance(result, Mapping):
        return {f"output_{i}": y for i, y in enumerate(nest.flatten(result))}
    leaves = _named("", result, lambda x: not isinstance(x, list | tuple | Mapping | None))
    return _distinct(list(leaves), "outputs")


def as_real(x: Any) -> Any:
    """An input or an output as the `Model` has it. A complex one gains a last axis of size 2."""
    if isinstance(x, torch.Tensor):
        return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return K.stack(list(x), -1) if isinstance(x, Complex) else x


class Interface:
    """Calls `module` with tensors of these `shapes` and `dtypes`.

    Attributes:
        placeholders: the inputs of the graph, by name.
        inputs: the same as the module sees them, where a complex one is a pair.
    """

    def __init__(self, module: torch.nn.Module, shapes: Any, dtypes: Mapping[str, Any]) -> None:
        if not isinstance(shapes, Mapping) or not shapes:
            raise TypeError(
                "from_torch: shapes must name the arguments of forward, as in "
                f'{{"x": (None, None, 8)}}; got {shapes!r}'
            )
        self.module, self._shapes = module, shapes
        leaves = _distinct(list(_named("", shapes, _is_shape)), "inputs")
        if unknown := [name for name in dtypes if name not in leaves]:
            raise ValueError(f"from_torch: dtypes names {unknown}, but the inputs are {[*leaves]}")
        self.placeholders: dict[str, Tensor] = {}
        self.inputs: list[Any] = []
        for name, shape in leaves.items():
            dtype = dtypes.get(name, "float32")
            dtype = DTYPE_NAMES.get(dtype, dtype)
            if dtype in PARTS:
                x = K.placeholder((*shape, 2), PARTS[dtype], name)
            else:
                x = K.placeholder(shape, as_dtype(dtype), name)
            self.placeholders[name] = x
            self.inputs.append(Complex(x[..., 0], x[..., 1]) if dtype in PARTS else x)
        self.symbols = [s for x in self.inputs for size in x.dims for s in sizes.symbols(size)]
        self._device = next((x.device for x in module.parameters()), torch.device("cpu"))

    def elements(self, hints: Hints) -> int:
        """The size of the largest input."""
        return max(sizes.evaluate(sizes.product(x.dims), hints) for x in self.inputs)

    def examples(self, hints: Hints, only_ones: bool = True) -> list[torch.Tensor]:
        """Random inputs. Floats are between 0 and 1, and others are 1, or else either."""
        made = []
        for x in self.inputs:
            shape = [sizes.evaluate(size, hints) for size in x.dims]
            dtype = getattr(torch, x.dtype)
            if dtype.is_floating_point or dtype.is_complex:
                made.append(torch.rand(shape, dtype=dtype))
            else:
                made.append(torch.randint(int(only_ones), 2, shape).to(dtype))
        return [x.to(self._device) for x in made]

    def call(self, tensors: list[torch.Tensor], follows: bool = False) -> dict[str, Any]:
        """The outputs by name. Copies are passed, which the module may change."""
        rest = (x.clone() for x in tensors)

        def filled(shapes: Any) -> Any:
            if _is_shape(shapes):
                return next(rest)
            if isinstance(shapes, Mapping):
                return {key: filled(item) for key, item in shapes.items()}
            return type(shapes)(map(filled, shapes))

        arguments = filled(self._shapes)
        function = follow(self.module) if follows else self.module
        if arguments.keys() <= _keywords(self.module.forward):
            return named_outputs(function(**arguments))
        return named_outputs(function(*arguments.values()))

    def plain_call(self, tensors: list[torch.Tensor], calls: int = 1) -> dict[str, Any]:
        """What PyTorch gives at the last of so many `calls`. The module stays as it is."""
        without_kernels = handling(lambda loop: loop.iterable)  # for what `odin.compile` has made
        with CellSnapshot(self.module), torch.no_grad(), without_kernels:
            copies: dict[int, Any] = {}
            for part in self.module.modules():
                for held in (part._parameters, part._buffers):
                    for name, x in held.items():
                        if x is not None and id(x) not in copies:
                            copies[id(x)] = copy.deepcopy(x) if x.is_leaf else x.clone()
                        held[name] = copies.get(id(x))
            return [self.call(tensors) for _ in range(calls)][-1]


def _keywords(function: Any) -> set[str]:
    """The arguments that may be given by name."""
    with contextlib.suppress(ValueError):  # it is written in C
        parameters = inspect.signature(function).parameters.values()
        return {x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    return set()
