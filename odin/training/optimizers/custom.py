"""An optimizer made from the user's own update rule."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from odin.graph import roles, walk
from odin.graph.ops.coerce import as_tensor
from odin.graph.primitives.elementwise import IDENTITY
from odin.graph.substitution import substitute
from odin.graph.tensor import Tensor, next_serial
from odin.graph.variable import Variable
from odin.nnet import ComputationGraph
from odin.training.checks import accepts
from odin.training.optimizers.base import (
    Optimizer,
    Parameters,
    Scales,
    Updates,
    as_pairs,
    as_variables,
)

UpdateFunction = Callable[[list[Variable], list[Tensor]], Any]


def universal(
    update_func: UpdateFunction,
    parameters: Parameters = None,
    *,
    clip_norm: float | None = None,
    lr_scale: Scales = None,
) -> Optimizer:
    """Make an optimizer from `update_func(parameters, gradients) -> updates`.

    It gets two lists of tensors, and returns `(variable, new value)` pairs or a dict. It is called
    once, and may create variables, which checkpoints then hold. `parameters` replaces the default
    of `updates`. `lr_scale` multiplies the change that the rule makes to a parameter.
    """
    if not callable(update_func) or not accepts(update_func, [], []):
        raise ValueError(
            f"update_func must take two arguments, (parameters, gradients); got {update_func!r}"
        )
    return Universal(update_func, parameters, clip_norm, lr_scale)


class _Trace(NamedTuple):
    """The result of the one call of a rule. Other gradients are substituted into it."""

    gradients: list[Tensor]
    targets: list[Variable]
    values: list[Tensor]
    state: list[Variable]


class Universal(Optimizer):
    """See `universal`."""

    def __init__(
        self,
        function: UpdateFunction,
        parameters: Parameters,
        clip_norm: float | None,
        lr_scale: Scales,
    ) -> None:
        super().__init__(clip_norm=clip_norm, lr_scale=lr_scale)
        self._function = function
        self._parameters = None if parameters is None else as_variables(parameters)
        self._traces: dict[frozenset[Variable], tuple[list[Variable], _Trace]] = {}

    def _listed(self, graph: ComputationGraph, parameters: Parameters) -> list[Variable]:
        return super()._listed(graph, self._parameters if parameters is None else parameters)

    def _apply(self, parameters: list[Variable], gradients: list[Tensor]) -> Updates:
        key = frozenset(parameters)
        if key not in self._traces:
            self._traces[key] = parameters, self._trace(parameters, gradients)
        order, trace = self._traces[key]
        given = dict(zip(parameters, gradients, strict=True))
        replacements = {old: given[p] for p, old in zip(order, trace.gradients, strict=True)}
        updates = zip(trace.targets, substitute(trace.values, replacements), strict=True)
        factors = self._factors(parameters)
        return [(v, v + (new - v) * factors[v] if v in factors else new) for v, new in updates]

    def _trace(self, parameters: list[Variable], gradients: list[Tensor]) -> _Trace:
        copies, start = [IDENTITY(g) for g in gradients], next_serial()
        pairs = _checked(self._function(list(parameters), list(copies)))
        targets = [target for target, _ in pairs]
        values = [v if isinstance(v, Tensor) else as_tensor(v, x.dtype) for x, v in pairs]
        state = [
            node
            for node in walk.toposort([*targets, *values], stop=set(copies))
            if isinstance(node, Variable) and node not in parameters
            if node in targets or node.serial > start
        ]
        for variable in state:
            if variable.serial > start and not variable.roles:
                roles.add_role(variable, roles.ALGORITHM_BUFFER)
        return _Trace(copies, targets, values, state)

    def _state(self, names: Mapping[Variable, str]) -> dict[str, Variable]:
        _, trace = self._traces[frozenset(names)]
        return {str(index): variable for index, variable in enumerate(trace.state)}


def _checked(result: Any) -> Updates:
    pairs = as_pairs(result) if isinstance(result, Iterable) else [result]
    for pair in pairs:
        if not (
            isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Variable)
        ):
            raise TypeError(f"update_func must return (variable, new value) pairs; got {pair!r}")
    return pairs
