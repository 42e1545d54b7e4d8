"""`Layer`: a function of tensors that makes its variables when it first sees an input."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self, SupportsIndex

import numpy as np

from odin.graph import roles
from odin.graph.context import current_step, forbid_in_step, holding, inside_step
from odin.graph.loops.tracing import as_tensors
from odin.graph.ops.creation import variable
from odin.graph.primitives.elementwise import IDENTITY
from odin.graph.query import LAYER, TRAINABLE, is_frozen
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable
from odin.nnet.core import configs, copying, tree, unlisted_weights
from odin.nnet.core.arguments import Initializer, Shape, initial_value
from odin.nnet.init import glorot_uniform
from odin.utils import nest

_BOOKKEEPING = ("_given", "_created", "_delivery", "_latest_call")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")
_in_cloudpickle = ContextVar("in_cloudpickle", default=False)


class Layer(tree.Holder):
    """Subclass it with `build(self, shape)`, which makes parameters, and `call(self, x, ...)`.

    Layers and variables held in attributes, lists, tuples and dicts belong to the layer.
    """

    name: str
    _given: tuple[tuple[Any, ...], dict[str, Any]]  # the constructor's arguments
    _created: list[Variable]  # by `parameter`
    _delivery: tree.Delivery | None = None  # loaded values that wait for `build`
    _latest_call: unlisted_weights.CallShapes | None = None
    _built = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not in __init__, so that a subclass need not call it.
        forbid_in_step(f"a {cls.__name__} layer")
        layer = super().__new__(cls)
        if not hasattr(cls, "name"):
            layer.name = _WORD_BREAK.sub("_", cls.__name__).lower()
        layer._given = tuple(list(a) if type(a) is list else a for a in args), kwargs
        layer._created = []
        return layer

    def __init__(self, name: str | None = None) -> None:
        if name is not None:
            self.name = name

    def build(self, shape: Shape) -> None:
        """Make the parameters, given the first input's shape. It runs once, at the first call."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. If it takes `mask`, a `Sequence` passes its own."""
        raise NotImplementedError(f"{type(self).__name__} must define call(self, x, ...)")

    def output_mask(self, mask: Any) -> Any:
        """The mask of the output, given that of the input; None if the time axis is gone."""
        return mask

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Build if need be, then `call`. Copies of the first input and the result get roles."""
        if not args:
            first = next(iter(inspect.signature(self.call).parameters), "x")
            if first not in kwargs:
                raise TypeError(f"{self!r} needs its input, {first!r}")
            args = (kwargs.pop(first),)
        args = (self._entered(args[0]), *args[1:])
        result = self.call(*args, **kwargs)
        self._latest_call = unlisted_weights.CallShapes(args, kwargs)
        self._hand_down_trainable()
        return self._labelled(result, roles.OUTPUT)

    def parameter(
        self,
        name: str,
        shape: Sequence[int],
        init: Initializer = glorot_uniform,
        role: roles.Role | Iterable[roles.Role] = roles.PARAMETER,
    ) -> Variable:
        """Make a `floatx` variable. `init` is a number, an array or a function of the shape."""
        what = f"parameter {name!r} of {type(self).__name__}"
        shape = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        if None in shape:
            raise ValueError(
                f"{what} would have shape {shape}. Give the input's feature axis a fixed size, "
                "as in K.placeholder((None, 8))."
            )
        self._created.append(variable(initial_value(init, shape, what), name=name, role=role))
        return self._created[-1]

    @property
    def built(self) -> bool:
        """Whether the layer has been called, or has got all of its variables in another way."""
        if self._built:
            return True
        return bool(self.variables) and not any(p.owner._waiting for p in tree.sublayers(self))

    @built.setter
    def built(self, flag: bool) -> None:
        self._built = flag

    @property
    def trainable(self) -> bool:
        """Set it to False to freeze the layer and its sublayers, for updates made afterwards.

        Optimizers leave its variables alone, and batch norm uses and keeps its statistics.
        """
        flag: bool = vars(self).get("trainable", True)
        return flag

    @trainable.setter
    def trainable(self, flag: bool) -> None:
        vars(self)["trainable"] = flag
        self._hand_down_trainable(replace=True)

    def _hand_down_trainable(self, replace: bool = False) -> None:
        """Give `trainable`, if it was set, to the parts made since or, with `replace`, to all."""
        flag = vars(self).get("trainable")
        if not isinstance(flag, int | np.bool_):  # a subclass may keep something else by this name
            return
        for part in tree.parts(self):
            if part.value is part.owner and (replace or "trainable" not in vars(part.owner)):
                vars(part.owner)["trainable"] = bool(flag)
            elif isinstance(part.value, Variable) and (replace or TRAINABLE not in part.value.tags):
                part.value.tags[TRAINABLE] = bool(part.owner.trainable)

    def named_variables(self) -> dict[str, Variable]:
        """Each of `variables` by its path, such as "layers.0.W". A tied one appears once."""
        found: dict[str, Variable] = {}
        for value, places in tree.saved(self).items():
            if found.setdefault(places[0].path, value) is not value:
                raise ValueError(
                    f"two variables of {type(self).__name__} have the path {places[0].path!r}; "
                    "give them different names or keys"
                )
        return found

    @property
    def variables(self) -> list[Variable]:
        """All that is saved: each variable of the layer and its sublayers, with a role or none."""
        return list(tree.saved(self))

    @property
    def parameters(self) -> list[Variable]:
        """The variables that training changes by gradient. It raises if some are yet to be made."""
        if (waiting := unlisted_weights.unbuilt(self)) is not None:
            raise ValueError(
                f"{waiting!r} is not built yet, so the parameters of {self!r} would lack what its "
                "first call makes, and that would not be trained. Pass the layer itself, as in "
                "parameters=[layer], or call it on an input first."
            )
        return self._unfrozen_parameters()

    def _unfrozen_parameters(self) -> list[Variable]:
        parameters = (v for v in self.variables if roles.has_roles(v, roles.PARAMETER))
        return [v for v in parameters if not is_frozen(v)]

    def get_weights(self) -> list[np.ndarray]:
        """Copies of the values of `variables`."""
        return [v.get_value() for v in self.variables]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Give `variables` new values, in order: all of them or, after an error, none."""
        named = self.named_variables()
        needed = [path for path, variable in named.items() if not tree.is_optional(variable)]
        paths = needed if len(weights) == len(needed) else list(named)
        if len(weights) != len(paths):
            hint = "" if self.built else ". It is not built yet: call it on an input first"
            raise ValueError(
                f"{type(self).__name__} has {len(paths)} variables {paths}, "
                f"but set_weights got {len(weights)} arrays{hint}"
            )
        self.set_named_weights(dict(zip(paths, weights, strict=True)))

    def set_named_weights(self, weights: Mapping[str, Any], source: str = "the weights") -> None:
        """Set every variable from `weights`, by path. Layers not yet built get theirs when built.

        Missing, extra and misshapen entries raise ValueError, naming `source`, and change nothing.
        """
        tree.Delivery(self, weights, source).resume()

    def summary(self) -> str:
        """A table of the variables, with their shapes, sizes and roles, and the totals."""
        rows = [("variable", "shape", "size", "role")]
        for path, v in self.named_variables().items():
            labels = list(map(str, v.roles))
            if is_frozen(v):
                labels.append("(frozen)")
            rows.append((path, str(v.shape), f"{_count([v]):,}", " ".join(labels)))
        a, b, c = (max(len(row[column]) for row in rows) for column in range(3))
        layers = [
            f"{'  ' * p.path.count('.')}{p.path}: {p.owner!r}" for p in tree.sublayers(self)[1:]
        ]
        trained, saved = _count(self._unfrozen_parameters()), _count(self.variables)
        return "\n".join(
            [
                repr(self) + ("" if self.built else ", not built yet"),
                *layers,
                *(f"{p:<{a}}  {shape:<{b}}  {size:>{c}}  {role}" for p, shape, size, role in rows),
                f"{trained:,} parameters, {saved - trained:,} other saved values",
            ]
        )

    def get_config(self) -> dict[str, Any]:
        """The class's name and the constructor's arguments, as data that JSON can hold.

        Functions go by name. A lambda has none, and stays in the config as an object.
        """
        return configs.encode(self)

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None
    ) -> Self:
        """A new layer, not yet built. `custom_objects` holds your classes and functions by name."""
        layer: Self = configs.decode(cls, config, custom_objects or {})
        return layer

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle cannot hold a lambda, so a layer with one goes, whole, through cloudpickle."""
        if not _in_cloudpickle.get() and self._holds_local_function():
            import cloudpickle

            with holding(_in_cloudpickle, True):
                return pickle.loads, (cloudpickle.dumps(self),)
        return super().__reduce_ex__(max(int(protocol), 2))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Not by cloudpickle, which would cut a script's classes off from its globals."""
        with holding(_in_cloudpickle, True):
            recipe = self.__reduce_ex__(4)
        with copying.with_closures(self, memo):
            twin: Self = copy._reconstruct(self, memo, *recipe)  # type: ignore[attr-defined]
        return twin

    def _holds_local_function(self) -> bool:
        held = [part.value for part in tree.parts(self)]
        held += nest.flatten([part.owner._given for part in tree.sublayers(self)])
        return any(inspect.isfunction(value) and "<" in value.__qualname__ for value in held)

    def _members(self) -> dict[str, Any]:
        """The attributes, and by name the parameters that no attribute holds."""
        members = {key: value for key, value in vars(self).items() if key not in _BOOKKEEPING}
        held = {id(leaf) for leaf in nest.flatten(members)} if self._created else set()
        for created in self._created:
            if id(created) not in held:
                key = str(created.name)
                while key in members:
                    key += "_"
                members[key] = created
        return members

    @property
    def _waiting(self) -> bool:
        """Whether a `build` of this layer's own has yet to run."""
        return not self._built and type(self).build is not Layer.build

    def _build_once(self, shape: Shape) -> None:
        if not self._built:
            self._run_build(shape)
        self._hand_down_trainable()

    def _run_build(self, shape: Shape) -> None:
        unlisted_weights.forbid_building(self)
        before = dict(vars(self), _created=list(self._created))
        try:
            with inside_step(None):
                self.build(shape)
        except BaseException:
            vars(self).clear()  # a later call starts again, with no variables left over
            vars(self).update(before)
            raise
        self._built = True
        if (delivery := self._delivery) is not None:
            self._delivery = None
            delivery.resume()

    _prepare_step = _build_once  # rnn_decorator calls it before it runs a decorated method

    def _entered(self, x: Any) -> Any:
        """The first input as `call` gets it, with the layer built for it."""
        x = as_tensors(x)
        self._build_once(next((leaf.shape for leaf in nest.flatten(x)), ()))
        return self._labelled(x, roles.INPUT)

    def _labelled(self, value: Any, role: roles.Role) -> Any:
        """`value`, with copies of its tensors that have `role`. Labels cannot leave a step."""
        if current_step() is not None:
            return value
        label = functools.partial(self._marked, role=role)
        if isinstance(value, list):  # a decorated step's list has attributes to keep
            value = copy.copy(value)
            value[:] = nest.map_leaves(label, value)
            return value
        return nest.map_leaves(label, value)

    def _marked(self, x: Any, role: roles.Role) -> Any:
        """A copy of `x` that has `role` and belongs to this layer, if `x` is a tensor."""
        if not isinstance(x, Tensor):
            return x
        result = IDENTITY(x) if x.device is None else IDENTITY(x, device=x.device)
        result.tags[LAYER] = self
        return roles.add_role(result, role)


def _count(variables: Iterable[Variable]) -> int:
    return sum(math.prod(v.storage.shape) for v in variables)
