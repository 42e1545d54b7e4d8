"""An optimizer made from the user's own update rule."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from odin.graph import roles, walk
from odin.graph.ops.coerce import as_tensor
from odin.graph.primitives.elementwise import IDENTITY
from odin.graph.substitution import substitute
from odin.graph.tensor import Tensor, next_serial
from odin.graph.variable import Variable
from odin.nnet import ComputationGraph
from odin.training.argument_checks import accepts
from odin.training.optimizers.base import (
    Arrays,
    Groups,
    MisfitError,
    Optimizer,
    Parameters,
    Paths,
    Scales,
    Updates,
    as_variables,
)
from odin.utils.watch import Watch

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
    once, and again if what it closes over changes. It may create variables, which keep their values
    then, and which checkpoints hold. `parameters` replaces the default of `updates`. `lr_scale`
    multiplies the change that the rule makes to a parameter.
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

    _watched = ("_function",)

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
        self._start_watching()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_watch", "_stale")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_watching()

    def _start_watching(self) -> None:
        self._watch = Watch(self._function)
        # The keys of the traces to make again before they are used, and whether the rule changed.
        self._stale = dict.fromkeys(self._traces, False)

    def _listed(self, graph: ComputationGraph, parameters: Parameters) -> list[Variable]:
        return super()._listed(graph, self._parameters if parameters is None else parameters)

    def _apply(self, parameters: list[Variable], gradients: list[Tensor]) -> Updates:
        key, given = frozenset(parameters), dict(zip(parameters, gradients, strict=True))
        if self._watch.changed():
            self._stale = dict.fromkeys(self._traces, True)
        if key not in self._traces:
            self._traces[key] = parameters, self._trace(parameters, gradients)
        order, trace = self._traces[key]
        if key in self._stale:
            new = self._trace(order, [given[p] for p in order])
            trace = _with_state_of(trace, new, only_updated=self._stale.pop(key))
            self._traces[key] = order, trace
        replacements = {old: given[p] for p, old in zip(order, trace.gradients, strict=True)}
        updates = zip(trace.targets, substitute(trace.values, replacements), strict=True)
        factors = self._factors(parameters)
        return [(v, v + (new - v) * factors[v] if v in factors else new) for v, new in updates]

    def _trace(self, parameters: list[Variable], gradients: Sequence[Tensor]) -> _Trace:
        copies, start = [IDENTITY(g) for g in gradients], next_serial()
        with self._watch.tracing():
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

    def _trained(self) -> list[Variable]:
        return [parameter for order, _ in self._traces.values() for parameter in order]

    def _state(self, paths: Paths) -> tuple[Groups, dict[str, Variable]]:
        saved = [traced for key, traced in self._traces.items() if key <= paths.keys()]
        groups = [[paths[parameter] for parameter in order] for order, _ in saved]
        return groups, {
            f"{group}/{index}": variable
            for group, (_, trace) in enumerate(saved)
            for index, variable in enumerate(trace.state)
        }

    def _restore(self, paths: Paths, groups: Groups, arrays: Arrays) -> bool:
        parameters = {path: parameter for parameter, path in paths.items()}
        state: dict[str, Variable] = {}
        for number, group in enumerate(groups):
            if unknown := [path for path in group if path not in parameters]:
                raise MisfitError(f"its optimizer had other parameters, such as {unknown[0]!r}")
            order = [parameters[path] for path in group]
            if (key := frozenset(order)) not in self._traces:
                # This only makes the variables: the parameters stand in for their gradients.
                self._traces[key] = order, self._trace(order, order)
                self._stale[key] = False
            _, trace = self._traces[key]
            state |= {f"{number}/{index}": variable for index, variable in enumerate(trace.state)}
        if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in arrays.items()}:
            raise MisfitError("its optimizer had a rule with other variables")
        for name, variable in state.items():
            variable.set_value(arrays[name])
        return False


def _with_state_of(old: _Trace, new: _Trace, only_updated: bool) -> _Trace:
    """`new`, with the variables of `old` in place of its own, if they correspond.

    A variable that a rule never updates may hold a value that it closes over, which has changed.
    """
    theirs, ours = (
        [v for v in trace.state if v in trace.targets or not only_updated] for trace in (old, new)
    )
    if [(v.shape, v.dtype) for v in theirs] != [(v.shape, v.dtype) for v in ours]:
        return new
    kept: dict[Any, Variable] = dict(zip(ours, theirs, strict=True))
    targets, state = ([kept.get(v, v) for v in listed] for listed in (new.targets, new.state))
    return _Trace(new.gradients, targets, substitute(new.values, kept), state)


def _checked(result: Any) -> Updates:
    given = result.items() if isinstance(result, Mapping) else result
    pairs = list(given) if isinstance(given, Iterable) else [given]
    for pair in pairs:
        if not (
            isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Variable)
        ):
            raise TypeError(f"update_func must return (variable, new value) pairs; got {pair!r}")
    return pairs
