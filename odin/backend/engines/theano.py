"""The Theano engine, on PyTensor: a segment is one function, compiled once for all sizes.

It runs on PyTensor's Python virtual machine, with no rewrites. The C and Numba linkers take half a
minute for a training graph, and the rewrites change results (x / x becomes 1 at 0).
"""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import SequentialGraphRewriter
from pytensor.graph.traversal import toposort
from pytensor.link.vm import VMLinker
from pytensor.scan.op import Scan, ScanInfo
from pytensor.tensor.elemwise import Elemwise

from odin.backend.actions import Bind, SizeOf
from odin.backend.engines.base import Engine, Runner, Segment, Translator
from odin.backend.engines.numpy import run_steps
from odin.graph import walk
from odin.graph.primitives import (
    elementwise,
    leaves,
    movement,
    reductions,
)
from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.scan import RESULT, SCAN, Loop
from odin.graph.sizes import Size
from odin.graph.tensor import Tensor

# Collecting garbage also keeps an op from writing into the array that it returned last time.
_MODE = Mode(VMLinker(allow_gc=True, use_cloop=False, c_thunks=False), SequentialGraphRewriter())
_MAX_DEPTH = 100  # PyTensor recurses along a chain of ops, in up to three frames for each
_SCALAR_OPS = {
    elementwise.ADD: ps.add,
    elementwise.SUBTRACT: ps.sub,
    elementwise.MULTIPLY: ps.mul,
    elementwise.DIVIDE: ps.true_div,
    elementwise.FLOOR_DIVIDE: ps.int_div,
    elementwise.MOD: ps.mod,
    elementwise.POWER: ps.pow,
    elementwise.MAXIMUM: ps.maximum,
    elementwise.MINIMUM: ps.minimum,
    elementwise.NEGATIVE: ps.neg,
    elementwise.SIGN: ps.sign,
    elementwise.ABS: ps.abs,
    elementwise.EXP: ps.exp,
    elementwise.EXPM1: ps.expm1,
    elementwise.LOG: ps.log,
    elementwise.LOG1P: ps.log1p,
    elementwise.SQRT: ps.sqrt,
    elementwise.SIN: ps.sin,
    elementwise.COS: ps.cos,
    elementwise.ARCTAN2: ps.arctan2,
    elementwise.TANH: ps.tanh,
    elementwise.SIGMOID: ps.sigmoid,
    elementwise.ERF: ps.erf,
    elementwise.FLOOR: ps.floor,
    elementwise.CEIL: ps.ceil,
    elementwise.ROUND: ps.round_half_to_even,
    elementwise.LESS: ps.lt,
    elementwise.LESS_EQUAL: ps.le,
    elementwise.EQUAL: ps.eq,
    elementwise.AND: ps.and_,
    elementwise.OR: ps.or_,
    elementwise.XOR: ps.xor,
    elementwise.NOT: ps.invert,
    elementwise.WHERE: ps.switch,
}


class _Elemwise(Elemwise):
    """PyTensor's element-wise op, less checks that cost five times the work of a small step."""

    def perform(self, node: Any, inputs: Sequence[Any], outputs: Sequence[list[Any]]) -> None:
        outputs[0][0] = np.asarray(self.nfunc(*inputs))


class _ArrayOp(Op):
    """An op that applies `function` to arrays, in place of one of PyTensor's own."""

    def __init__(self, function: Callable[..., Any], dtype: str, shape: Sequence[Any]) -> None:
        self.function = function
        self.result = pt.TensorType(dtype, tuple(shape))

    def make_node(self, *inputs: Any) -> Any:
        return Apply(self, [pt.as_tensor(x) for x in inputs], [self.result()])

    def perform(self, node: Any, inputs: Sequence[Any], outputs: Sequence[list[Any]]) -> None:
        outputs[0][0] = np.asarray(self.function(*inputs))


class _CallOp(Op):
    """An op that calls `function`, whose results have the types of `outputs`."""

    def __init__(self, function: Callable[..., Any], outputs: Sequence[Any]) -> None:
        self.function = function
        self.results = [x.type for x in outputs]

    def make_node(self, *inputs: Any) -> Any:
        return Apply(self, inputs, [result() for result in self.results])

    def perform(self, node: Any, inputs: Sequence[Any], outputs: Sequence[list[Any]]) -> None:
        for cell, value in zip(outputs, self.function(*inputs), strict=True):
            cell[0] = value


def _function(inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    """A function that neither checks nor copies its inputs and outputs."""
    return pytensor.function(
        [pytensor.In(x, borrow=True, mutable=False) for x in inputs],
        [pytensor.Out(x, borrow=True) for x in outputs],
        mode=_MODE,
        on_unused_input="ignore",
        trust_input=True,
    )


def _shallow(outputs: list[Any]) -> list[Any]:
    """The same outputs, from a graph that is cut into calls if it is too deep for PyTensor."""
    pieces: list[list[Any]] = [[]]
    depths: dict[Any, int] = {}
    for node in toposort(outputs):
        depth = 1 + max((depths.get(x, 0) for x in node.inputs), default=0)
        if depth > _MAX_DEPTH:
            pieces.append([])
            depths, depth = {}, 1
        pieces[-1].append(node)
        depths.update(dict.fromkeys(node.outputs, depth))
    if len(pieces) == 1:
        return outputs
    last_read = {x: i for i, piece in enumerate(pieces) for node in piece for x in node.inputs}
    last_read.update(dict.fromkeys(outputs, len(pieces)))
    new: dict[Any, Any] = {}
    for i, piece in enumerate(pieces):
        made = dict.fromkeys(y for node in piece for y in node.outputs)
        read = dict.fromkeys(x for node in piece for x in node.inputs)
        given = [x for x in read if x not in made and not isinstance(x, Constant)]
        kept = [y for y in made if last_read.get(y, i) > i]
        results = _CallOp(_function(given, kept), kept)(
            *(new.get(x, x) for x in given), return_list=True
        )
        new.update(zip(kept, results, strict=True))
    return _shallow([new.get(x, x) for x in outputs])


def _variable(node: Tensor) -> Any:
    return pt.tensor(dtype=node.dtype, shape=node.shape)


def _typed(x: Any, shape: Sequence[int | None]) -> Any:
    """`x`, marked as broadcastable on just the axes that are 1 in `shape`."""
    if x.broadcastable == tuple(size == 1 for size in shape):
        return x
    return _ArrayOp(lambda array: array, x.dtype, shape)(x)


def _window(axis: int, start: Any, step: int, count: Any) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, start + count * step, step),)


class _Translator(Translator):
    rules: ClassVar[Mapping[Primitive, Callable[..., Any]]] = {
        leaves.CONSTANT: lambda *, value: pt.constant(value, dtype=value.dtype),
        leaves.SIZE: lambda *, size: pt.as_tensor(size, dtype="int64"),
        leaves.IOTA: lambda *, size: pt.arange(size, dtype="int64"),
        **{primitive: _Elemwise(scalar) for primitive, scalar in _SCALAR_OPS.items()},
        movement.BROADCAST: lambda x, *, dims: pt.alloc(x, *dims),
        movement.RESHAPE: lambda x, *, dims: x.reshape(dims),
        movement.TRANSPOSE: lambda x, *, order: x.dimshuffle(order),
        movement.SLICE: lambda x, *, axis, start, step, size: x[_window(axis, start, step, size)],
        movement.FLIP: pt.flip,
        reductions.MAX: lambda x, *, axes: pt.max(x, axes, keepdims=True),
        reductions.ARGMAX: lambda x, *, axis: pt.argmax(x, axis, keepdims=True),
        reductions.ARGSORT: lambda x, *, axis: pt.argsort(x, axis, kind="stable"),
    }

    def value(self, node: Tensor, operands: list[Any]) -> Any:
        if node.op not in self.rules and node.op not in (SCAN, RESULT):
            return self._on_arrays(node, operands)
        if node.op.elementwise:  # a constant gets its leading axes now, and not at every step
            operands = [
                pt.constant(x.data, ndim=node.ndim, dtype=x.dtype) if isinstance(x, Constant) else x
                for x in operands
            ]
        result = super().value(node, operands)
        return result if node.op is SCAN else _typed(result, node.shape)

    def _on_arrays(self, node: Tensor, operands: list[Any]) -> Any:
        """The primitive's NumPy code, for one that has no rule.

        PyTensor's own are slow without C, add float32 one by one, or take a batch matrix by matrix.
        To pad, it would work out the shape of all that came before, which takes minutes.
        """
        compute, free, count = node.op.compute, walk.free_sizes(node), len(operands)
        assert compute is not None

        def run(*values: Any) -> Any:
            known = dict(zip(free, map(int, values[count:]), strict=True))
            return compute(*values[:count], **walk.map_sizes(node.attrs, known.__getitem__))

        function = run if free else functools.partial(compute, **node.attrs)
        return _ArrayOp(function, node.dtype, node.shape)(*operands, *map(self.sizes.get, free))

    def _limited(self, loop: Loop, step: Any, length: Any, inputs: list[Any]) -> list[Any]:
        def run(count: Any, *values: Any) -> list[Any]:
            known, arrays = dict(zip(self.sizes, values, strict=False)), values[len(self.sizes) :]
            shapes = [
                [int(known[n]) if isinstance(n, Size) else n for n in y.dims] for y in loop.outputs
            ]

            def one(*given: Any) -> Any:
                return step(*known.values(), *map(np.asarray, given))

            return run_steps(loop, one, int(count), shapes, *arrays)

        results = [pt.tensor(dtype=x.dtype, shape=(None,) * x.ndim) for x in loop.carries]
        results += [pt.tensor(dtype=y.dtype, shape=(None,) * (y.ndim + 1)) for y in loop.outputs]
        operands = pt.as_tensor(length, dtype="int64"), *self.sizes.values(), *inputs
        return list(_CallOp(run, results)(*operands, return_list=True))

    def scan(
        self, loop: Loop, length: Any, states: list[Any], sequences: list[Any], fixed: list[Any]
    ) -> list[Any]:
        """Build the `Scan` op itself: `pytensor.scan` would store every state of every step."""
        if not loop.results:
            return []
        sizes = list(self.sizes.values())
        carries, elements, invariants, inner_sizes = (
            [_variable(x) for x in loop.carries],
            [_variable(x) for x in loop.sequences],
            [_variable(x) for x in loop.invariants],
            [size.type() for size in sizes],
        )
        inner = _Translator(self.segment, inner_sizes)
        nexts, outputs = inner.step(loop, carries + elements + invariants)
        if loop.limit is not None:  # its own `Scan` can stop, but cannot start late
            step = _function(
                inner_sizes + carries + elements + invariants, _shallow(nexts + outputs)
            )
            return self._limited(loop, step, length, states + sequences + fixed)
        info = ScanInfo(
            n_seqs=len(elements),
            mit_mot_in_slices=(),
            mit_mot_out_slices=(),
            mit_sot_in_slices=(),
            sit_sot_in_slices=(),
            n_untraced_sit_sot=len(carries),
            n_nit_sot=len(outputs),
            n_non_seqs=len(invariants) + len(sizes),
            as_while=False,
        )
        nexts = [_typed(x, like.shape) for x, like in zip(nexts, loop.carries, strict=True)]
        arguments = elements + carries + invariants + inner_sizes
        op = Scan(arguments, _shallow(outputs + nexts), info, mode=_MODE)

        def in_order(x: Any) -> Any:
            return x[::-1] if loop.reverse else x

        steps = pt.as_tensor(length, dtype="int64")
        operands = [
            *(
                _typed(in_order(x), (None, *y.shape))
                for x, y in zip(sequences, loop.sequences, strict=True)
            ),
            *(_typed(x, y.shape) for x, y in zip(states, loop.carries, strict=True)),
            *[steps] * len(outputs),
            *(_typed(x, y.shape) for x, y in zip(fixed, loop.invariants, strict=True)),
        ]
        results = op(steps, *operands, *sizes, return_list=True)
        # After zero steps every axis of a stack is empty, so each one is given its shape.
        stacks = [
            in_order(x.reshape([length, *self.shape(like)]))
            for x, like in zip(results, loop.outputs, strict=False)
        ]
        return [*results[len(outputs) :], *stacks]


class TheanoEngine(Engine):
    """Runs segments with `pytensor.function`, and loops with its `Scan`."""

    def compile(self, segment: Segment, device: str) -> Bind:
        sizes = [pt.lscalar() for _ in segment.sizes]
        inputs = [_variable(x) for x in segment.inputs]
        function = _function(sizes + inputs, _shallow(_Translator(segment, sizes).outputs(inputs)))
        lock = threading.Lock()  # a function keeps the values of a call in itself

        def bind(size_of: SizeOf) -> Runner:
            known = [np.array(size_of(size), np.int64) for size in segment.sizes]

            def run(*arrays: Any) -> Any:
                with lock, np.errstate(all="ignore"):
                    return function(*known, *map(np.asarray, arrays))

            return run

        return bind


ENGINE = TheanoEngine()
