"""Write a model as an ONNX file. Only this module imports `onnx`."""

import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

import odin
from odin import backend as K, config
from odin.backend.compile.int8 import factored
from odin.backend.compile.passes import Target, run_passes
from odin.backend.compile.weights import Weights
from odin.backend.shapes import size_inputs
from odin.deploy.exported import ExportedProgram
from odin.deploy.imported import translated
from odin.deploy.interface import ModelProgram
from odin.deploy.targets.onnx_loops import without_loop
from odin.deploy.targets.onnx_rules import (
    ABSENT,
    ONNX,
    OPSET,
    RULES,
    WORKAROUNDS,
    convolves,
    flip,
    has_own_op,
    onnx,
    vector,
)
from odin.graph import sizes, walk
from odin.graph.passes.unroll import is_short, written_out
from odin.graph.passes.workarounds import rewrite_node
from odin.graph.primitives.elementwise import cast
from odin.graph.primitives.leaves import CONSTANT, IOTA, QUANTIZED, argument, size_tensor
from odin.graph.primitives.movement import (
    BROADCAST,
    CONCAT,
    RESHAPE,
    broadcast,
    filled,
    reshape,
    swap,
    unbroadcast,
)
from odin.graph.primitives.products import DOT, MATMUL
from odin.graph.primitives.scan import RESULT, SCAN, Loop
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable
from odin.utils.files import Format, atomic_write

_MOST_BYTES = 2**31 - 2**24  # of a protocol buffer, less room for the nodes
_FRAME_SCALE = 16  # to spare a model of one frame any `Loop`, longer loops are written out too
# Its `ir_version` and then another field, which is not how a safetensors header starts.
_FORMAT = Format("an ONNX model", rb'(?!.{8}\{")\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]')
Names = dict[Tensor, Any]  # each value's name in the file; a loop has a list of them


def write(
    program: ModelProgram, path: str | os.PathLike[str], metadata: Mapping[str, Any], rnn_ops: bool
) -> None:
    """Write `program`, or else raise ValueError with all that prevents it, and write nothing."""
    program = translated(program, _refusal)
    states = program.states
    if states or program.time:  # it is meant as a stream
        program, streaming, _ = program.cut()
        assert isinstance(program, ExportedProgram)
        states = {} if streaming.problem else program.states
    inputs, outputs = program.graph
    nodes = list(walk.with_bodies(walk.toposort(outputs.values())))
    if problems := _problems(inputs, outputs, nodes):
        raise _refusal(problems)
    weights = Weights()
    own_loops = functools.partial(without_loop, weights) if rnn_ops else written_out
    target = Target("ONNX runs the loops", convolves, keeps=has_own_op, own_loops=own_loops)
    results = run_passes([*outputs.values()], target, config.get("dump"))
    failures = [
        (count > 0, flag.message.replace("{}", str(flag.size)))
        for count, flag in zip(results[len(outputs) :], target.flags, strict=True)
    ]
    requirements, given = walk.requirements(nodes), [*inputs.values()]
    failures += _broken(requirements, results)
    failures += [(given[i] < 0, "a size cannot be negative") for i in size_inputs(given, nodes)]

    loops = (x for x in walk.toposort(outputs.values()) if x.op is SCAN)
    is_one_frame = all(x.attrs["length"] == 1 for x in loops)
    writer = _Writer(inputs, outputs, weights, is_one_frame)
    axes = _axis_names(inputs, requirements)
    graph = helper.make_graph(
        writer.finish(dict(zip(outputs, results, strict=False)), failures),
        "odin",
        *([_typed(name, x, axes) for name, x in side.items()] for side in (inputs, outputs)),
        writer.arrays,
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model_gen_version(
        graph, opset_imports=opsets, producer_name="odin", producer_version=odin.__version__
    )
    entries = {**metadata, **({"odin.states": states} if states else {})}
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in entries.items()}
    helper.set_model_props(model, texts)
    with atomic_write(path, _FORMAT) as file:
        file.write(model.SerializeToString())


def _refusal(problems: Sequence[str]) -> ValueError:
    lines = "".join(f"\n- {problem}" for problem in problems)
    return ValueError(f"this model cannot be written as ONNX, so no file was made:{lines}")


def _problems(
    inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], nodes: Sequence[Tensor]
) -> list[str]:
    problems = [
        f"{name!r} names both an input and an output: export one under another name"
        for name in outputs
        if name in inputs
    ]
    if "" in inputs or "" in outputs:
        problems.append("an input or an output has an empty name")
    arrays = (x for x in set(nodes) if x.op is CONSTANT or isinstance(x, Variable))
    if sum(sizes.estimate(x.dims) * np.dtype(x.dtype).itemsize for x in arrays) > _MOST_BYTES:
        problems.append("its weights need more than the 2 GiB that a file can hold")
    return problems


def _broken(
    requirements: Sequence[Requirement], results: Sequence[Tensor]
) -> list[tuple[Tensor, str]]:
    """By how much each requirement fails. ONNX would broadcast or clamp, without a word.

    Only its `Reshape` is strict, so what one of those in `results` requires needs no check.
    """
    reshapes = (x for x in walk.toposort(results) if x.op is RESHAPE and 0 not in x.dims)
    checked = {_condition(r) for x in reshapes for r in x.requirements if r.exact}
    failures = []
    for r in requirements:
        if (condition := _condition(r)) not in checked:
            checked.add(condition)
            over = vector(r.left - r.right)
            excess = abs(over) if r.exact else K.maximum(over, 0)
            failures.append((excess, r.message.replace("{}", "?")))
    return failures


def _condition(requirement: Requirement) -> Hashable:
    """The same for requirements that differ by a factor, or by the order of an equation's sides."""
    over = requirement.left - requirement.right
    over = sizes.floordiv(over, math.gcd(*sizes.terms_of(over).values()) or 1)
    return frozenset([over, -over]) if requirement.exact else over


def _axis_names(
    inputs: Mapping[str, Tensor], requirements: Sequence[Requirement]
) -> dict[Dim, str]:
    """A name for each free axis of the inputs. Those that must be equal share the first one's."""
    names: dict[Dim, str] = {}
    for name, x in inputs.items():
        names |= {size: f"{name}_{i}" for i, size in enumerate(x.dims) if x.shape[i] is None}
    order = list(names.values())
    for r in requirements:
        if r.exact and r.left in names and r.right in names:
            first, later = sorted([names[r.left], names[r.right]], key=order.index)
            names = {size: first if name == later else name for size, name in names.items()}
    return names


def _typed(name: str, x: Tensor, axes: Mapping[Dim, str]) -> Any:
    shape = [size if isinstance(size, int) else axes.get(size) for size in x.dims]
    return helper.make_tensor_value_info(name, _code(np.dtype(x.dtype)), shape)


def _code(value: Any) -> Any:
    return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value


@dataclass
class _Ends:
    """The nodes whose inputs a file does not need. Its matrices are stored as they are used."""

    names: Names
    weights: Weights

    def __contains__(self, node: Any) -> bool:
        return node in self.names or self.weights.is_matrix(node)


class _Writer:
    """Makes nodes. Each is made once, in the outermost loop that has all of its inputs."""

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        weights: Weights,
        is_one_frame: bool,
    ) -> None:
        self.inputs: Names = {ABSENT: ""} | {x: name for name, x in inputs.items()}
        self.weights, self.is_one_frame = weights, is_one_frame
        self.taken, self.numbers = {*inputs, *outputs}, itertools.count()
        self.scopes: list[list[Any]] = [[]]  # the nodes of the graph, and of each open loop
        self.depths: dict[str, int] = {}
        self.made: dict[Any, Any] = {}
        self.arrays: list[Any] = []
        self.is_quantized = any(x.op is QUANTIZED for x in walk.toposort(outputs.values()))

    def finish(
        self, outputs: Mapping[str, Tensor], failures: list[tuple[Tensor, str]]
    ) -> list[Any]:
        """The nodes of the graph. A run in which one of `failures` is not 0 ends in an error."""
        names, zero = dict(self.inputs), vector(0)
        # ONNX has no assertion, but an index out of range is an error, which names its node.
        zeros = [
            onnx(
                "Gather", zero, zero, reshape(cast(x, "int64"), (1,)), name=f"check {i}: {message}"
            )
            for i, (x, message) in enumerate(failures)
        ]
        for name, y in outputs.items():
            if zeros:  # the outputs read the checks, or a runtime might leave them out
                index = reshape(sum(zeros[1:], zeros[0]), ())
                y = onnx("Gather", y, onnx("Unsqueeze", y, y, zero), index)
            self.scopes[0].append(helper.make_node("Identity", [self.value(y, names)], [name]))
        return self.scopes[0]

    def fresh(self, stem: str, depth: int) -> str:
        while (name := f"{stem}_{next(self.numbers)}") in self.taken:
            pass
        self.depths[name] = depth
        return name

    def value(self, x: Tensor, names: Names) -> Any:
        """The name of `x`, after making what it needs."""
        for node in walk.toposort([x], _Ends(names, self.weights)):
            # Most broadcasts are implicit in their readers, which ask for those that are not.
            # So it is with a matrix, whose reader may want it in another layout.
            waits = node.op is BROADCAST or self.weights.is_matrix(node)
            if node not in names and (node is x or not waits):
                names[node] = self.translate(node, names)
        return names[x]

    def translate(self, node: Tensor, names: Names) -> Any:
        if isinstance(node, Variable):
            return self.array(node, node.get_value(), node.name)
        if node.op in (CONSTANT, QUANTIZED) or self.weights.is_matrix(node):
            array = self.weights.value(node)
            return self.array((array.dtype, array.shape, array.tobytes()), array)
        if node.op is SCAN and self.is_one_frame and is_short(node, _FRAME_SCALE):
            results = written_out(node, list(node.inputs), _FRAME_SCALE)
            return [self.value(y, names) for y in results.flat()]
        if node.op is SCAN:
            return self.loop(node, names)
        if node.op is RESULT:
            return names[node.inputs[0]][node.attrs["index"]]
        if node.op is not ONNX and 0 in node.dims:  # optimisers take a size of 0 for a 1, or fail
            empty = onnx("ConstantOfShape", cast(node, "float32"), vector(*node.dims))
            return self.value(onnx("Cast", node, empty, to=np.dtype(node.dtype)), names)
        if (replaced := rewrite_node(node, WORKAROUNDS)) is not node:
            return self.value(replaced, names)
        if node.op in (DOT, MATMUL) and (matrix := self.left_matrix(node)) is not None:
            product = DOT(swap(node.inputs[1], -1, -2), matrix.T)
            return self.value(broadcast(swap(product, -1, -2), node.dims), names)
        if node.op is not ONNX:
            return self.value(RULES[node.op.name](node, *node.inputs), names)
        op, inputs = node.attrs["name"], [self.value(x, names) for x in node.inputs]
        attributes = {key: _code(value) for key, value in node.attrs["options"]}
        position, count = node.attrs["result"]
        if (key := (op, *inputs, *attributes.items())) not in self.made:
            depth = max(self.depths.get(name, 0) for name in inputs)
            self.made[key] = [self.fresh(op, depth) for _ in range(count)]
            self.scopes[depth].append(helper.make_node(op, inputs, self.made[key], **attributes))
        return self.made[key][position]

    def left_matrix(self, product: Tensor) -> Tensor | None:
        """The weights `F` of `F @ x`. A quantizer finds them only as the right operand."""
        (a, b), left = product.inputs, unbroadcast(product.inputs[0])
        is_one = left.dims[-2:] == a.dims[-2:] and sizes.product(left.dims[:-2]) == 1
        if is_one and self.weights.is_matrix(left) and unbroadcast(b) not in self.weights:
            return reshape(left, left.dims[-2:])
        return None

    def array(self, key: Any, value: np.ndarray, name: str | None = None) -> str:
        if key not in self.made:
            factors = factored(value) if self.is_quantized else None
            self.made[key] = self.scaled(*factors) if factors else self.stored(value, name)
        return str(self.made[key])

    def stored(self, value: np.ndarray, name: str | None = None) -> str:
        self.arrays.append(numpy_helper.from_array(value, self.fresh(name or "constant", 0)))
        return str(self.arrays[-1].name)

    def scaled(self, levels: np.ndarray, scale: np.ndarray) -> str:
        """Runtimes work this out once, as they load. A `DequantizeLinear` they run in each call."""
        floats, product = self.fresh("Cast", 0), self.fresh("Mul", 0)
        self.scopes[0] += [
            helper.make_node("Cast", [self.stored(levels)], [floats], to=_code(scale.dtype)),
            helper.make_node("Mul", [floats, self.stored(scale)], [product]),
        ]
        return product

    def loop(self, scan: Tensor, names: Names) -> list[str]:
        """A `Loop`, whose body reads sequences and invariants from outside. It has no totals.

        If it has outputs and stops early, it takes one skipped step, whose zeros fill the rest.
        """
        loop, count = scan.attrs["loop"], size_tensor(scan.attrs["length"])
        states, sequences, invariants = loop.named_inputs(scan.inputs)
        step, goes_on = argument((), "int64"), argument((), "bool")
        if loop.limit is not None:
            count = K.minimum(count, _furthest(loop.limit_in(states)) + int(bool(loop.outputs)))
        operands = [self.value(x, names) for x in (count, K.constant(True), *states)]
        shared = dict(zip(loop.invariants, invariants, strict=True))
        # The step reads these itself, so that it can ask for another layout.
        matrices = {a: x for a, x in shared.items() if self.weights.is_matrix(x)}
        loop = loop.with_results(walk.transform(loop.results, known=dict(matrices)))
        shared = {a: x for a, x in shared.items() if a not in matrices}
        outer = {x: self.value(x, names) for x in (count, *sequences, *shared.values())}

        depth, arguments = len(self.scopes), [step, goes_on, *loop.carries]
        self.scopes.append([])
        inner = self.inputs | outer | {x: self.fresh("argument", depth) for x in arguments}
        inner |= {a: outer[x] for a, x in shared.items()}
        time = count - 1 - step if loop.reverse else step

        def one_step(seen: Names, *others: Tensor) -> list[str]:
            for element, x in zip(loop.sequences, sequences, strict=True):
                seen[element] = self.value(onnx("Gather", element, x, time), seen)
            return [self.value(y, seen) for y in (*others, *loop.results)]

        if loop.limit is None:
            values = one_step(inner, goes_on)
        elif loop.outputs:
            runs = time < _furthest(loop.limit)
            values = self.unless_skipped(loop, runs, time, inner, one_step)
            values.insert(0, inner[runs if loop.stops_itself else goes_on])
        else:
            further = step + 1 < _furthest(loop.limit_in(loop.nexts))
            values = one_step(inner, further if loop.stops_itself else goes_on)
        typed = [_typed(inner[x], x, {}) for x in arguments]
        body = self.closed(loop.name or "loop", typed, (goes_on, *loop.results), values)
        made = [self.fresh("Loop", depth - 1) for _ in loop.results]
        self.scopes[-1].append(helper.make_node("Loop", operands, made, body=body))

        finals, stacks, _ = loop.named_results(made)
        last = None
        if loop.limit is not None:
            names[limit := argument(loop.limit.dims, "int64")] = loop.limit_in(finals)
            last = K.minimum(count - 1, _furthest(limit))
        for i, y in enumerate(loop.outputs):
            names[stack := argument((scan.attrs["length"], *y.dims), y.dtype)] = stacks[i]
            stacks[i] = self.value(_in_order(stack, loop.reverse, last), names)
        return finals + stacks

    def unless_skipped(
        self,
        loop: Loop,
        runs: Tensor,
        time: Tensor,
        names: Names,
        one_step: Callable[[Names], list[str]],
    ) -> list[str]:
        """An `If` that gives the results of a step that `runs`, or the old states and zeros."""
        seen = dict(names)
        flag = self.value(runs, names)
        zeros = [filled(0, y.dims, y.dtype) for y in loop.outputs]
        unchanged = [self.value(y, names) for y in (*loop.carries, *zeros)]
        self.scopes.append([])
        skip = self.closed("skip", [], loop.results, unchanged)
        self.scopes.append([])
        seen |= {x: self.copied(names[x]) for x in (time, *loop.carries)}  # its work stays inside
        run = self.closed("step", [], loop.results, one_step(seen))
        made = [self.fresh("If", len(self.scopes) - 1) for _ in loop.results]
        self.scopes[-1].append(
            helper.make_node("If", [flag], made, then_branch=run, else_branch=skip)
        )
        return made

    def copied(self, name: str) -> str:
        """A copy of a value, which belongs to the innermost graph."""
        copy = self.fresh("copy", len(self.scopes) - 1)
        self.scopes[-1].append(helper.make_node("Identity", [name], [copy]))
        return copy

    def closed(
        self, name: str, inputs: list[Any], results: Sequence[Tensor], values: list[str]
    ) -> Any:
        """End the innermost graph. Each of its results must be a value of its own."""
        outputs = [_typed(self.copied(x), y, {}) for x, y in zip(values, results, strict=True)]
        return helper.make_graph(self.scopes.pop(), name, inputs, outputs)


def _furthest(limit: Tensor) -> Tensor:
    return K.max(CONCAT(reshape(limit, (sizes.product(limit.dims),)), vector(0), axis=0))


def _in_order(stack: Tensor, reverse: bool, last: Tensor | None) -> Tensor:
    """An output of a `Loop`, in the order of time. Its `last` step stands for all that it left out.

    A `Gather` gives that a shape which follows from sizes, so that `from_onnx` can read it.
    """
    if last is not None:
        steps = K.minimum(IOTA(size=stack.dims[0]), last)
        stack = onnx("Gather", stack, stack, last - steps if reverse else steps)
    stack = onnx("Reshape", stack, stack, vector(*stack.dims), allowzero=1)  # no steps, no shape
    return flip(stack, stack, 0) if reverse and last is None else stack
