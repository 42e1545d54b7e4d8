"""`Model.to_layer`: a model's graph as a layer, with its own copy of the weights."""

import inspect
import json
import keyword
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from odin import backend as K
from odin.deploy.imported import translated
from odin.deploy.interface import ModelProgram
from odin.deploy.names import check_names
from odin.deploy.quantizing import in_floats
from odin.graph import roles, serialize, sizes, walk
from odin.graph.dtypes import FLOATS, INTEGERS
from odin.graph.loops.tracing import as_tensors
from odin.graph.ops.coerce import as_tensor
from odin.graph.primitives.elementwise import CHECK, LOST_GRADIENT
from odin.graph.primitives.movement import reshape
from odin.graph.streaming.axes import equations, linked
from odin.graph.substitution import substitute
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable
from odin.nnet.core import configs
from odin.nnet.core.arguments import with_dims
from odin.nnet.core.layer import Layer


class ModelLayer(Layer):
    """A layer of a model's inputs: in order, by name, or together in one tuple or dict.

    It returns the output, or a dict if there are several. A state that is left out starts from
    zeros. If all are, the outputs that only feed them are left out too.

    The graph is kept as data, so the layer copies and pickles at any depth, and each call has its
    own loops and noise.

    Args:
        graph: the graph as JSON text. Its placeholders are the inputs, and then the weights.
        constants: the arrays that `graph` refers to.
        weights: the first value of each weight.
        inputs, outputs, states: their names, as in a `Model`.
    """

    def __init__(
        self,
        graph: str,
        constants: Mapping[str, np.ndarray],
        weights: Sequence[np.ndarray],
        inputs: Sequence[str],
        outputs: Sequence[str],
        states: Mapping[str, str],
    ) -> None:
        self._graph, self._constants = graph, constants
        self._inputs, self._outputs, self._states = inputs, outputs, states
        placeholders, _ = self._decoded()
        self._takes_float64 = any(x.dtype == "float64" for x in placeholders[: len(inputs)])
        for x, value in zip(placeholders[len(inputs) :], weights, strict=True):
            variable = Variable(value)
            variable.name, variable.roles = x.name, x.roles
            self._created.append(variable)  # so that its path is its name
        self.built = True

    @property
    def call(self) -> Callable[..., Any]:  # type: ignore[override]
        """Its parameters are the inputs, so `Trainer` and `Sequence` see one called `mask`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            return self._applied(self._by_name(args, kwargs))

        names = [
            name if name.isidentifier() and not keyword.iskeyword(name) else f"_input_{position}"
            for position, name in enumerate(self._inputs)
        ]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind, default=None) for name in names]
        vars(call)["__signature__"] = inspect.Signature(parameters)
        return call

    def _entered(self, x: Any) -> Any:
        """An array for a float64 input is not rounded to `floatx` on its way in."""
        return super()._entered(as_tensors(x, "float64") if self._takes_float64 else x)

    def _decoded(self) -> tuple[list[Tensor], list[Tensor]]:
        return serialize.decode(json.loads(self._graph), self._constants)

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        match args:
            case [Mapping() as named]:
                return self._by_name((), {**named, **kwargs})
            case [tuple() | list() as several]:
                args = several
        given = dict(zip(self._inputs, args, strict=False))
        if len(given) < len(args) or not given.keys().isdisjoint(kwargs):
            raise TypeError(f"{self!r} takes each of the inputs {list(self._inputs)} once")
        given = {name: x for name, x in {**given, **kwargs}.items() if x is not None}
        required = [name for name in self._inputs if name not in self._states]
        check_names(given, self._inputs, "input", required)
        return given

    def _applied(self, given: Mapping[str, Any]) -> Any:
        placeholders, results = self._decoded()
        inputs = dict(zip(self._inputs, placeholders, strict=False))
        outputs = dict(zip(self._outputs, results, strict=True))
        if absent := [name for name in self._states if name not in given]:
            results = substitute(results, self._zero_states(absent, inputs, outputs))
        values = {inputs[name]: self._fitted(name, x, inputs[name]) for name, x in given.items()}
        values.update(zip(placeholders[len(inputs) :], self._created, strict=True))
        outputs = dict(zip(self._outputs, substitute(results, values), strict=True))
        if len(absent) == len(self._states):
            feeding = self._states.values()
            outputs = {name: y for name, y in outputs.items() if name not in feeding} or outputs
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def _fitted(self, name: str, value: Any, like: Tensor) -> Tensor:
        """`value` with the dtype and the fixed sizes of the input `like`."""
        x = as_tensor(value, like.dtype if like.dtype in FLOATS else None)
        if x.dtype in FLOATS and like.dtype in INTEGERS:
            raise TypeError(f"input {name!r} of {self!r} must be {like.dtype}, but it is {x.dtype}")
        shown = repr(name).replace("{}", "{ }")
        message = f"input {shown} of {self!r} must have shape {like.shape}, but got {{}}"
        if (x.dtype, like.dtype) == ("int64", "int32"):
            problem = f"input {shown} of {self!r} has a number that int32 cannot hold"
            x = CHECK(x, K.equal(K.cast(x, "int32"), x), message=problem, size=0)
        x = with_dims(K.cast(x, like.dtype), like.shape, message, x.dims)
        pairs = zip(like.shape, x.dims, strict=True)
        return reshape(x, tuple(size if fixed is None else fixed for fixed, size in pairs))

    def _zero_states(
        self, absent: Sequence[str], inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> dict[Tensor, Tensor]:
        """Zeros for the placeholders of the `absent` states, in the sizes of the other inputs."""
        equal = list(equations(walk.toposort(outputs.values())))
        for name, output in self._states.items():
            equal += zip(inputs[name].dims, outputs[output].dims, strict=True)
        known: dict[Any, Any] = {}
        sizes.solve(equal, known)
        given = [x for name, x in inputs.items() if name not in absent]
        for size in (size for x in given for size in x.dims):
            known = linked(size, equal) | known
        zeros = {}
        for name in absent:
            x = inputs[name]
            if any(not sizes.symbols(size) <= known.keys() for size in x.dims):
                raise ValueError(
                    f"state {name!r} has shape {x.shape}, and the other inputs do not settle its "
                    f"free axes. Give {self!r} its first value."
                )
            zeros[x] = K.zeros([sizes.substitute(size, known) for size in x.dims], x.dtype)
        return zeros


configs.BUILT_IN[ModelLayer.__name__] = ModelLayer


def _refusal(problems: Sequence[str]) -> ValueError:
    return ValueError(f"this model cannot be a layer, since its {problems[0]}")


def as_layer(source: ModelProgram) -> ModelLayer:
    """The layer of `source`. If no variable has a role, all the float ones are parameters."""
    program = in_floats(translated(source, _refusal))
    inputs, outputs = program.graph
    nodes = walk.toposort(outputs.values())
    if places := [x.name for x in nodes if x.attrs.get("kind") == LOST_GRADIENT]:
        raise ValueError(
            f"this model cannot be a layer: the import lacks the tf.custom_gradient at {places}, "
            "so it would train wrongly. Write it with tf.stop_gradient, as in "
            "x + tf.stop_gradient(tf.round(x) - x), and import the model again."
        )
    variables = [x for x in nodes if isinstance(x, Variable)]
    has_roles = any(x.roles for x in variables)
    names = {x: name for name, x in program.tensors.items()}
    weights: dict[Tensor, Tensor] = {}
    for number, x in enumerate(variables):
        weights[x] = K.placeholder(x.shape, x.dtype, names.get(x, f"variable_{number}"))
        is_parameter = x.dtype in FLOATS and not has_roles
        roles.add_role(weights[x], roles.PARAMETER if is_parameter else x.roles)
    results = substitute([*outputs.values()], weights)
    graph, constants = serialize.encode([*inputs.values(), *weights.values()], results)
    values = [np.asarray(x.storage) for x in variables]
    return ModelLayer(json.dumps(graph), constants, values, [*inputs], [*outputs], program.states)
