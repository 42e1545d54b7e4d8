"""`Model.quantize`: choose the weights that become int8, and which of their elements share a scale.

A **channel** is the elements that one output of a product adds up, or one row of a table.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from odin.backend.compile.int8 import LEAST_CHANNEL, TOP_LEVEL, is_whole, levels_of
from odin.backend.compile.weights import Weights
from odin.deploy.exported import ExportedProgram
from odin.deploy.imported import translated
from odin.deploy.interface import ModelProgram
from odin.graph import sizes, walk
from odin.graph.arrays import frozen_copy
from odin.graph.dtypes import FLOATS, INT8
from odin.graph.passes.normal_form import normal_form
from odin.graph.passes.simplify import simplify
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.convolution import CONV, CONV_INPUT
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.leaves import CONSTANT, QUANTIZED, VARIABLE
from odin.graph.primitives.movement import BROADCAST, CONCAT, PAD, RESHAPE, TRANSPOSE, unbroadcast
from odin.graph.primitives.products import product_of
from odin.graph.primitives.scan import SCAN
from odin.graph.substitution import substitute
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable

_LARGE = 1024  # elements
_RULED_OUT = -1e4
_KEEPING_AXES = (CONCAT, PAD, e.MULTIPLY, e.NEGATIVE, e.CAST)


class _Channels(NamedTuple):
    """The channels of `x`, each of which runs along the axes `within`."""

    x: Tensor
    within: frozenset[int]


def quantized(source: ModelProgram) -> ExportedProgram:
    """A copy of `source`, with its large weights rounded to int8. It shares no variable."""
    program = translated(source, _refusal)
    names = {x: name for name, x in program.tensors.items()}
    outputs = [*program.graph[1].values()]
    weights = Weights()
    chosen: dict[Tensor, _Channels] = {}
    partners: set[Tensor] = set()  # what they meet on their way, such as the gain of a weight norm
    for use in _uses(simplify(normal_form(outputs)), weights):
        for leaf, channels in _stored(use):
            array = weights.value(leaf)
            has_counts = leaf.op is CONSTANT and is_whole(array) and np.abs(array).max() > 1
            if not (has_counts or _is_mask(leaf, array)):
                chosen.setdefault(leaf, channels)
                partners.update(walk.toposort([use.x]))

    new: dict[Tensor, Tensor] = {}
    for x in walk.toposort(outputs):
        if x in chosen:
            new[x] = _rounded(x, weights.value(x), chosen[x], names.get(x))
        elif isinstance(x, Variable):
            new[x] = _fixed(x) if x in partners and x.dtype in FLOATS else Variable(x.get_value())
    return _with_leaves(program, new)


def in_floats(program: ExportedProgram) -> ExportedProgram:
    """`program`, with a variable or a constant again in place of each quantized array."""
    new: dict[Tensor, Tensor] = {}
    for x in walk.toposort(program.graph[1].values()):
        if x.op is QUANTIZED:
            array = frozen_copy(Weights().value(x))
            new[x] = Variable(array) if x.attrs["kind"] == VARIABLE.name else CONSTANT(value=array)
    return _with_leaves(program, new) if new else program


def _refusal(problems: Sequence[str]) -> ValueError:
    return ValueError(f"this model cannot be quantized, since its {problems[0]}")


def _with_leaves(program: ExportedProgram, new: Mapping[Tensor, Tensor]) -> ExportedProgram:
    for old, leaf in new.items():
        leaf.name, leaf.roles = old.name, old.roles
    inputs, outputs = program.graph
    outputs = dict(zip(outputs, substitute([*outputs.values()], new), strict=True))
    return ExportedProgram(inputs, outputs, program.states, program.streaming, program.time)


def _uses(results: Sequence[Tensor], weights: Weights) -> Iterator[_Channels]:
    """The weights that each product, convolution and lookup applies to data, in loops too."""
    for node in walk.toposort(results):
        if node.op is SCAN:
            loop = node.attrs["loop"]
            given = zip(loop.invariants, loop.named_inputs(node.inputs).invariants, strict=True)
            known = {inside: x for inside, x in given if x in weights}
            yield from _uses(walk.transform(loop.results, known=known), weights)
        elif node not in weights:
            yield from (use for use in _operands(node) if unbroadcast(use.x) in weights)


def _operands(node: Tensor) -> Iterator[_Channels]:
    if node.op.product:
        product = product_of(node)
        for x, letters in zip(node.inputs, product, strict=False):
            yield _Channels(x, frozenset(map(letters.index, product.inner)))
    elif node.op in (CONV, CONV_INPUT, GATHER) and (w := node.op.weights(node)) is not None:
        output_axis = {CONV: w.ndim - 1, CONV_INPUT: w.ndim - 2, GATHER: 0}[node.op]
        yield _Channels(w, frozenset(range(w.ndim)) - {output_axis})


def _stored(use: _Channels) -> Iterator[tuple[Tensor, _Channels]]:
    """The large arrays that `use` only arranges or scales, each with its own channels."""
    waiting, seen = [use], {use}
    while waiting:
        channels = waiting.pop()
        x = channels.x
        leaf = x.inputs[0] if x.op is RESHAPE else x  # it may have no axis of its own for them
        if leaf.op not in (VARIABLE, CONSTANT):
            waiting += [source for source in _sources(channels) if source not in seen]
            seen.update(waiting)
        elif leaf.dtype in FLOATS and _is_worth_it(channels):
            yield leaf, channels


def _is_worth_it(channels: _Channels) -> bool:
    x, within = channels
    length = sizes.estimate(tuple(x.dims[axis] for axis in within))
    return x.ndim > 1 and sizes.estimate(x.dims) >= _LARGE and length >= LEAST_CHANNEL


def _sources(channels: _Channels) -> list[_Channels]:
    """The same channels in each input of a node. Where an axis is lost, several share a scale."""
    node, within = channels
    if node.op is TRANSPOSE:
        within = frozenset(node.attrs["order"][axis] for axis in within)
    elif node.op is BROADCAST:
        added = node.ndim - node.inputs[0].ndim
        within = frozenset(axis - added for axis in within if axis >= added)
    elif node.op is RESHAPE:
        old, new = _spans(node.inputs[0]), _spans(node)
        within = frozenset(
            axis
            for axis, (start, stop) in enumerate(old)
            if any(max(start, new[i][0]) < min(stop, new[i][1]) for i in within)
        )
    elif node.op is GATHER and not node.attrs["batch"]:
        picks = node.inputs[1].ndim
        within = frozenset(max(axis - picks + 1, 0) for axis in within)
    elif not (node.op.view or node.op in (*_KEEPING_AXES, e.DIVIDE)):
        return []
    inputs = node.inputs[:1] if node.op in (GATHER, e.DIVIDE) else node.inputs
    return [_Channels(x, within) for x in inputs]


def _spans(x: Tensor) -> list[tuple[int, int]]:
    """For each axis, its stride and that of the axis before."""
    strides = [math.prod(size or 0 for size in x.shape[axis:]) for axis in range(x.ndim + 1)]
    return list(zip(strides[1:], strides, strict=False))


def _is_mask(leaf: Tensor, array: np.ndarray) -> bool:
    """Whether it rules choices out by a score so low that int8 would lose all the others."""
    lowest = array.min()
    is_meant = np.isfinite(lowest) or leaf.op is CONSTANT
    return bool(is_meant and lowest <= _RULED_OUT and array.max() < -lowest / TOP_LEVEL)


def _fixed(x: Variable) -> Tensor:
    """`x` with all its digits, as what cannot change, so that a kernel may count on its value."""
    array = frozen_copy(x.get_value())
    ones = frozen_copy(np.ones_like(array, INT8))
    return QUANTIZED(levels=ones, scale=array, dims=x.dims, kind=VARIABLE.name)


def _rounded(leaf: Tensor, array: np.ndarray, channels: _Channels, name: str | None) -> Tensor:
    if not np.isfinite(array).all():
        raise ValueError(
            f"this model cannot be quantized, since its weight {name or leaf!r} holds NaN or "
            "infinity, which int8 cannot. Export it with finite weights."
        )
    array = array.reshape(channels.x.shape)  # type: ignore[arg-type]
    scale = frozen_copy(np.abs(array).max(tuple(channels.within), keepdims=True) / TOP_LEVEL)
    levels = levels_of(array, scale)
    return QUANTIZED(levels=levels, scale=scale, dims=leaf.dims, kind=leaf.op.name)
