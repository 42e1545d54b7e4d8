"""Runs an imported graph, node by node."""

from typing import Any, NamedTuple

import numpy as np

from odin.deploy.tf import ops  # noqa: F401  (fills the table)
from odin.deploy.tf.graph import DTYPES, Graph, Node
from odin.deploy.tf.registry import Kernel, UnknownOperationError, bind

_LOWERED_CONTROL_FLOW = {"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch"}
_VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}

Problems = dict[str, set[str]]


class _Step(NamedTuple):
    node: Node
    kernel: Kernel
    results: list[tuple[str, np.dtype | None]]
    last_uses: list[str]


class _NodeError(ValueError):
    """An op failed, and the message already says which."""


class Runner:
    """A graph as a function from its inputs to the list of its outputs. It keeps no values."""

    def __init__(self, graph: Graph, problems: Problems) -> None:
        """Bind each node to its kernel, noting in `problems` every op that cannot be bound."""
        self.graph = graph
        self.steps: list[_Step] = []
        seen = set(graph.outputs)
        for node in reversed(graph.nodes):
            last_uses = list({*node.inputs, *node.outputs} - seen)
            seen.update(last_uses)
            attrs = {key: _runnable(value, problems) for key, value in node.attrs.items()}
            try:
                kernel = bind(node.op, attrs, len(node.inputs))
                results = list(zip(node.outputs, map(_dtype, node.dtypes), strict=True))
            except ValueError as error:
                problems.setdefault(node.op, set()).add(str(error))
            else:
                self.steps.append(_Step(node, kernel, results, last_uses))
        self.steps.reverse()

    def __call__(self, *arrays: Any) -> list[Any]:
        given = dict(zip(self.graph.inputs, arrays, strict=True))
        values = given.copy()
        for node, kernel, results, last_uses in self.steps:
            try:
                result = kernel(*[values[name] for name in node.inputs])
                if len(results) == 1 and type(result) not in (list, tuple):
                    result = (result,)
                for (name, dtype), value in zip(results, result or (), strict=True):
                    if name not in given:  # one result of several may be fed
                        values[name] = value if dtype is None else np.asarray(value, dtype)
            except (_NodeError, MemoryError):
                raise
            except Exception as error:
                shapes = ", ".join(str(getattr(values[n], "shape", "?")) for n in node.inputs)
                raise _NodeError(
                    f"{node.op} {node.name!r} failed on inputs of shapes {shapes}: {error}"
                ) from error
            for name in last_uses:
                del values[name]
        return [values[name] for name in self.graph.outputs]


def compile_graph(graph: Graph) -> Runner:
    """Return the graph's runner, or raise one error that lists everything unsupported."""
    problems: Problems = {}
    runner = Runner(graph, problems)
    if not problems:
        return runner
    listed = ", ".join(
        f"{name} ({'; '.join(sorted(reasons))})" if any(reasons) else name
        for name, reasons in sorted(problems.items())
    )
    message = (
        f"unsupported TensorFlow ops: {listed}. Add each as a NumPy function with "
        '@odin.deploy.register_op("Name"), before importing or loading the model.'
    )
    if _LOWERED_CONTROL_FLOW & problems.keys():
        message += " Loops and branches import if frozen with lower_control_flow=False."
    if _VARIABLES & problems.keys():
        message += " A GraphDef must be frozen first, since it holds no values for its variables."
    error = UnknownOperationError(message)
    error.operations = tuple(sorted(problems))
    raise error


def _dtype(name: str | None) -> np.dtype | None:
    if name is not None and name not in DTYPES:
        raise ValueError(f"dtype {name} is not handled")
    return None if name is None else DTYPES[name]


def _runnable(value: Any, problems: Problems) -> Any:
    if isinstance(value, list):
        return [_runnable(item, problems) for item in value]
    if isinstance(value, np.ndarray):
        value.flags.writeable = False  # shared by every call
    return Runner(value, problems) if isinstance(value, Graph) else value
