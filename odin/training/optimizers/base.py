"""What all optimizers share: finding the parameters, clipping, and the learning rate."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from odin import backend as K
from odin.graph import roles, walk
from odin.graph.dtypes import FLOATS
from odin.graph.ops.coerce import as_tensor
from odin.graph.query import is_frozen
from odin.graph.rewrites import Collector, frozen_statistics
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable
from odin.nnet import ComputationGraph, Layer
from odin.nnet.core import tree
from odin.nnet.core.arguments import with_dims
from odin.training import argument_checks
from odin.training.schedules import Schedule

Updates: TypeAlias = list[tuple[Variable, Tensor]]
Rate: TypeAlias = float | Variable | Schedule
Parameters: TypeAlias = Variable | Layer | Iterable[Variable | Layer] | None
Arrays: TypeAlias = Mapping[str, np.ndarray]
Paths: TypeAlias = Mapping[Variable, str]
Groups: TypeAlias = list[list[str]]  # sets of parameters, by their paths
Scales: TypeAlias = Mapping[Any, float] | None  # by layer, role or variable

_PREPARED = "prepared"  # a tag on a loss: what `_prepared` has made of it


class MisfitError(ValueError):
    """A checkpoint's state is not that of this run. The message says how."""


class Optimizer(ABC):
    """Turns a loss into the updates of one training step.

    With `clip_norm`, all gradients are scaled by one factor, so that their joint L2 norm is at
    most that. An optimizer keeps one state per parameter, however often `updates` is called.

    `lr_scale` gives layers, roles and variables a factor for the learning rate. A variable's own
    beats that of its innermost layer, which beats that of its narrowest role.
    """

    lr_scale: Scales = None

    def __init__(self, *, clip_norm: float | None = None, lr_scale: Scales = None) -> None:
        if clip_norm is not None:
            argument_checks.number("clip_norm", clip_norm, positive=True)
        self.clip_norm = clip_norm
        if lr_scale is not None:
            kinds = Variable | Layer | roles.Role
            if not isinstance(lr_scale, Mapping) or not all(isinstance(k, kinds) for k in lr_scale):
                raise TypeError(
                    "lr_scale must be a dict from layers, roles or variables to factors, such as "
                    f"{{base: 0.1, N.roles.BIAS: 2}}; got {lr_scale!r:.80}"
                )
            self.lr_scale = {
                k: argument_checks.number(f"lr_scale[{k!r}]", v) for k, v in lr_scale.items()
            }

    def updates(
        self, loss: Tensor | None, parameters: Parameters = None, gradients: Any = None
    ) -> Updates:
        """The `(variable, new value)` pairs of one step down `loss`, with batch norm's.

        `parameters` holds variables and layers; by default, every `PARAMETER` that `loss` depends
        on. Those of a layer that is not `trainable` are left out.

        `gradients` replaces those of `loss`: a list, with one for each parameter, or a dict by
        variable, which chooses the parameters too. `loss` may then be None.
        """
        if not (isinstance(loss, Tensor) or (loss is None and gradients is not None)):
            raise TypeError(f"the loss must be a scalar tensor, got {type(loss).__name__}")
        graph, statistics = (ComputationGraph([]), []) if loss is None else _prepared(loss)
        if parameters is None and isinstance(gradients, Mapping):
            parameters = list(gradients)
        chosen = self._choose(graph, parameters)
        if gradients is None:
            return self._descend(chosen, K.gradients(graph.outputs[0], chosen)) + statistics
        given = _given_gradients(gradients, self._listed(graph, parameters), chosen)
        return self._descend(chosen, given) + statistics

    def _listed(self, graph: ComputationGraph, parameters: Parameters) -> list[Variable]:
        """The variables that `parameters` stands for, frozen ones included."""
        if parameters is None:
            return sorted(_with_role(_variables_under(graph.outputs)), key=lambda x: x.serial)
        return [p for given in as_variables(parameters) for p in _parameters_of(given)]

    def _choose(self, graph: ComputationGraph, parameters: Parameters) -> list[Variable]:
        """The variables to train, each once."""
        chosen = self._listed(graph, parameters)
        if not chosen:
            raise ValueError(
                "there is no parameter to train. Give variables a role, as in "
                "K.variable(value, role=N.roles.WEIGHT), or list them in `parameters`. "
                "A layer has no parameters until it is first called."
            )
        for parameter in chosen:
            if not isinstance(parameter, Variable) or parameter.dtype not in FLOATS:
                raise TypeError(f"only float variables can be trained, got {parameter!r}")
        free = [p for p in chosen if not all(map(is_frozen, getattr(p, "parts", [p])))]
        if not free:
            warnings.warn(
                "every parameter is frozen, so nothing will be trained. Set trainable = True on "
                "the layers that should be.",
                stacklevel=3,
            )
        return list(dict.fromkeys(free))

    def _descend(self, parameters: list[Variable], gradients: list[Tensor]) -> Updates:
        """The updates of the parameters, and of the optimizer's state, for these gradients."""
        pairs = zip(parameters, gradients, strict=True)
        gradients = [p.thawed(g, 0) if isinstance(p, Collector) else g for p, g in pairs]
        if self.clip_norm is not None and gradients:
            gradients = _clipped(gradients, self.clip_norm)
        updates = self._apply(parameters, gradients)
        return [(v, v.thawed(new, v) if isinstance(v, Collector) else new) for v, new in updates]

    def _factors(self, parameters: list[Variable]) -> dict[Variable, Any]:
        """The factors in `lr_scale` that apply. A collector has one for each element."""
        scales = self.lr_scale or {}
        found: dict[Variable, Any] = {}
        parts = [part for p in parameters for part in (p, *getattr(p, "parts", ()))]
        for key in sorted(scales, key=_breadth, reverse=True):
            if isinstance(key, roles.Role):
                held = [p for p in parts if roles.has_roles(p, key)]
            else:
                held = key.variables if isinstance(key, Layer) else [key]
            if set(held).isdisjoint(parts) and not any(map(is_frozen, held)):
                warnings.warn(
                    f"lr_scale lists {key!r}, but that stands for none of the parameters being "
                    "trained, so it has no effect. Give it parts of the model, or leave it out.",
                    stacklevel=2,
                )
            found |= dict.fromkeys(held, scales[key])
        for p in parameters:
            if isinstance(p, Collector) and found:
                each = [found.get(part, found.get(p, 1.0)) for part in p.parts]
                found[p] = np.repeat(each, [part.storage.size for part in p.parts])
        return {p: found[p] for p in parameters if p in found}

    @abstractmethod
    def _apply(self, parameters: list[Variable], gradients: list[Tensor]) -> Updates:
        """`_descend`, after clipping."""

    @abstractmethod
    def _trained(self) -> list[Variable]:
        """Every parameter that it keeps a state for, whether or not that is still trained."""

    @abstractmethod
    def _state(self, paths: Paths) -> tuple[Groups, dict[str, Variable]]:
        """The variables to save for the parameters in `paths`, and the groups that they name."""

    @abstractmethod
    def _restore(self, paths: Paths, groups: Groups, arrays: Arrays) -> bool:
        """Take on saved `groups` and the values of a `_state`, or raise `MisfitError`.

        It returns whether the updates that were made before are out of date.
        """

    def _separate(self, parameters: list[Variable]) -> None:  # noqa: B027
        """Make later updates of `parameters` leave the state of all others as it is."""


def _prepared(loss: Tensor) -> tuple[ComputationGraph, Updates]:
    """The graph to descend, and batch norm's updates.

    Optimizers that share a loss get the very same updates, which a function then applies once.
    """
    graph = ComputationGraph(loss)
    frozen = frozen_statistics(graph)
    made: dict[Any, tuple[ComputationGraph, Updates]] = loss.tags.setdefault(_PREPARED, {})
    if (key := (loss, *frozen)) not in made:  # a copy of a tensor shares its tags
        graph = graph.replace(frozen) if frozen else graph
        made[key] = graph, graph.updates
    return made[key]


def _breadth(key: Any) -> tuple[int, int]:
    """Orders the keys of `lr_scale`: variables, then layers, then roles, the narrow ones first."""
    if isinstance(key, roles.Role):
        return 2, (0 if key.parent is None else _breadth(key.parent)[1] - 1)
    return (1, len(tree.sublayers(key))) if isinstance(key, Layer) else (0, 0)


def _given_gradients(given: Any, listed: list[Variable], chosen: list[Variable]) -> list[Tensor]:
    """The user's gradients of `chosen`. A list may have one for each frozen parameter too."""
    if not isinstance(given, Mapping):
        given = list(given) if isinstance(given, list | tuple) else [given]
        if len(given) not in (len(listed), len(chosen)):
            raise ValueError(
                f"there are {len(given)} gradients for {len(chosen)} parameters. Give one for "
                "each, in the order of `parameters`, or a dict by variable."
            )
        given = dict(zip(listed if len(given) == len(listed) else chosen, given, strict=True))
    gradients = []
    for p in chosen:
        if given.get(p) is None:
            raise ValueError(
                f"gradients has none for {p!r}; give one, or leave it out of `parameters`"
            )
        g = as_tensor(given[p], p.dtype)
        gradients.append(with_dims(g, p.dims, f"the gradient for {p!r} has shape {{}}", g.dims))
    return gradients


def _variables_under(tensors: Sequence[Tensor]) -> list[Variable]:
    return [x for x in walk.toposort(tensors) if isinstance(x, Variable)]


def _with_role(variables: Iterable[Variable]) -> list[Variable]:
    return [variable for variable in variables if roles.has_roles(variable, roles.PARAMETER)]


def _parameters_of(given: Any) -> list[Any]:
    """A variable, or the parameters of a layer, frozen ones included."""
    if not isinstance(given, Layer):
        return [given]
    if not given.built and not given.variables:
        raise ValueError(
            f"`parameters` lists {given!r}, which has not been called, so the loss does not depend "
            "on it. List the layers of the model that is trained."
        )
    return _with_role(given.variables)


def as_variables(parameters: Any) -> list[Any]:
    """One variable or layer, or several, as a list."""
    if isinstance(parameters, Tensor | Layer):
        return [parameters]
    if isinstance(parameters, str) or not isinstance(parameters, Iterable):
        raise TypeError(f"parameters must be a list of variables or layers; got {parameters!r}")
    return list(parameters)


def _clipped(gradients: Sequence[Tensor], limit: float) -> list[Tensor]:
    # In float32 the squares of an exploding gradient overflow, just when clipping is needed.
    norm = K.sqrt(sum(K.sum(K.square(K.cast(g, "float64"))) for g in gradients))
    scale = K.minimum(limit / (norm + 1e-6), 1)
    return [g * K.cast(scale, g.dtype) for g in gradients]


class Slots:
    """One parameter's share of an update: its buffers, and the scalars of this step."""

    def __init__(
        self, parameter: Variable, buffers: dict[str, Variable], lr: Tensor, updates: Updates
    ) -> None:
        self._parameter, self._buffers, self._updates = parameter, buffers, updates
        self.lr = lr

    def old(self, name: str) -> Variable:
        """The buffer `name` before this step. It starts at zero."""
        if name not in self._buffers:
            self._buffers[name] = _buffer(np.zeros_like(self._parameter.get_value()), name)
        return self._buffers[name]

    def keep(self, name: str, value: Tensor) -> Tensor:
        """Make `value` the next value of the buffer `name`, and return it."""
        self._updates.append((self.old(name), value))
        return value

    def average(self, name: str, value: Tensor, decay: float) -> Tensor:
        """Fold `value` into the exponential moving average `name`, and return that."""
        return self.keep(name, decay * self.old(name) + (1 - decay) * value)

    def debias(self, decay: float) -> Tensor:
        """`1 - decay**t` at the parameter's t-th update: the total weight of an average."""
        t = K.cast(self._buffers["count"] + 1, "float64")
        return K.cast(1 - decay**t, self._parameter.dtype)


def _buffer(value: np.ndarray, name: str) -> Variable:
    return K.variable(value, value.dtype, name, roles.ALGORITHM_BUFFER)


class ElementwiseOptimizer(Optimizer):
    """An optimizer with a learning rate, whose rule treats each element by itself.

    Attributes:
        step: a variable that counts the updates made.
    """

    # Beside a schedule, a rate that is negative until a number is assigned to `lr`. Through it
    # that number reaches the functions that were compiled with the schedule.
    _override: Variable | None = None

    def __init__(
        self, lr: Rate, *, clip_norm: float | None = None, lr_scale: Scales = None
    ) -> None:
        super().__init__(clip_norm=clip_norm, lr_scale=lr_scale)
        self.lr = lr
        self.step = _buffer(np.zeros((), "int64"), "step")
        self._buffers: dict[Variable, dict[str, Variable]] = {}

    @property
    def lr(self) -> Any:
        """The schedule or, for a fixed rate, a variable. Assign a number, or either of those."""
        return vars(self)["lr"]

    @lr.setter
    def lr(self, rate: Rate | Tensor) -> None:
        if not callable(rate) and not isinstance(rate, Variable):
            rate = self._fixed(rate)
        if isinstance(rate, Variable):
            argument_checks.number("lr", rate.get_value()[()])
            roles.add_role(rate, roles.ALGORITHM_HYPERPARAMETER)
        vars(self)["lr"] = rate

    def _fixed(self, value: Any) -> Variable:
        """The variable of a fixed rate, which updates read already if there are any, at `value`."""
        present = vars(self).get("lr")
        if isinstance(value, Tensor) and _variables_under([value]) == [present]:
            value = value.eval()  # as from `optimizer.lr *= 0.5`
        value = argument_checks.number("lr", value[()] if isinstance(value, np.ndarray) else value)
        if not isinstance(present, Variable):
            present, self._override = self._override, None
        if present is None:
            return K.variable(value, "float64", "lr")
        present.set_value(value)
        return present

    @abstractmethod
    def _rule(self, p: Variable, g: Tensor, slots: Slots) -> Tensor:
        """The next value of the parameter `p`, whose gradient is `g`."""

    def _apply(self, parameters: list[Variable], gradients: list[Tensor]) -> Updates:
        # Parameters that join later, as when a layer is unfrozen, count their own updates.
        count = _buffer(np.zeros((), "int64"), "count")
        buffers = [self._buffers.setdefault(p, {"count": count}) for p in parameters]
        counters = dict.fromkeys([self.step, *(own["count"] for own in buffers)])
        state: Updates = [(counter, counter + 1) for counter in counters]
        lr = self._rate()
        rates = {p: lr * factor for p, factor in self._factors(parameters).items()}
        moved = [
            (p, self._rule(p, g, Slots(p, own, K.cast(rates.get(p, lr), p.dtype), state)))
            for p, g, own in zip(parameters, gradients, buffers, strict=True)
        ]
        return moved + state

    def _rate(self) -> Tensor:
        if isinstance(self.lr, Variable):
            return self.lr
        try:
            rate = self.lr(K.cast(self.step, "float64"))
        except TypeError as error:
            error.add_note("A schedule gets the step as a tensor: write it with K ops.")
            raise
        rate = rate if isinstance(rate, Tensor) else K.constant(rate, "float64")
        if rate.ndim:
            raise ValueError(f"a schedule must return a scalar, got shape {rate.shape}")
        if self._override is None:
            self._override = K.variable(-1.0, "float64", "lr")
        rate = K.where(self._override < 0, K.cast(rate, "float64"), self._override)
        return roles.add_role(rate, roles.ALGORITHM_HYPERPARAMETER)

    def _trained(self) -> list[Variable]:
        return list(self._buffers)

    def _state(self, paths: Paths) -> tuple[Groups, dict[str, Variable]]:
        return [], {"step": self.step} | {
            f"{paths[parameter]}/{kind}": buffer
            for parameter, buffers in self._buffers.items()
            if parameter in paths
            for kind, buffer in buffers.items()
        }

    def _restore(self, paths: Paths, groups: Groups, arrays: Arrays) -> bool:
        saved = _by_parameter(paths, arrays)
        count = _buffer(np.zeros((), "int64"), "count")
        for parameter, values in saved.items():
            buffers = self._buffers.setdefault(parameter, {"count": count})
            for kind in [kind for kind in values if kind not in buffers]:
                buffers[kind] = _buffer(np.zeros_like(parameter.get_value()), kind)
        rearranged = self._split_counts(lambda p: int(saved[p]["count"]) if p in saved else 0)
        _, state = self._state(paths)
        for name, variable in state.items():
            # A parameter that was never trained, or an option that is new, starts from zero.
            variable.set_value(arrays.get(name, np.zeros_like(variable.get_value())))
        return rearranged

    def _separate(self, parameters: list[Variable]) -> None:
        self._split_counts(set(parameters).__contains__)

    def _split_counts(self, key: Callable[[Variable], Hashable]) -> bool:
        """Let parameters share a count of updates only if they agree in `key`.

        Sharing saves work in each step. It returns whether a count had to be split.
        """
        counts: dict[Variable, dict[Hashable, Variable]] = {}
        for parameter, buffers in self._buffers.items():
            shared = buffers["count"]
            parts = counts.setdefault(shared, {key(parameter): shared})
            if key(parameter) not in parts:
                parts[key(parameter)] = _buffer(shared.get_value(), "count")
            buffers["count"] = parts[key(parameter)]
        return any(len(parts) > 1 for parts in counts.values())


def _by_parameter(paths: Paths, arrays: Arrays) -> dict[Variable, dict[str, Any]]:
    """The saved buffers of each parameter, by their kind."""
    parameters = {path: parameter for parameter, path in paths.items()}
    collectors = [p for p in paths if isinstance(p, Collector)]
    saved: dict[Variable, dict[str, Any]] = {}
    for name in [name for name in arrays if name != "step"]:
        path, _, kind = name.rpartition("/")
        parameter = parameters.get(path)
        if parameter is None and collectors:
            continue  # a collector of other parts, from before a layer was frozen or unfrozen
        if parameter is None or (kind != "count" and arrays[name].shape != parameter.shape):
            raise MisfitError(f"its optimizer had other parameters, such as {path!r}")
        saved.setdefault(parameter, {})[kind] = arrays[name]
    if apart := [part for p in collectors if p not in saved for part in p.parts if part in saved]:
        raise MisfitError(f"its optimizer had other parameters, such as {paths[apart[0]]!r}")
    return saved
