"""`Model.to_c`: fix a model's sizes, refuse what C cannot run, and write its two files."""

import operator
import os
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from odin.backend.compile.single_kernel import SingleKernel
from odin.backend.shapes import resolve, size_inputs
from odin.deploy import cutting
from odin.deploy.exported import ExportedProgram, Shapes
from odin.deploy.imported import translated
from odin.deploy.interface import Cut, ModelProgram
from odin.deploy.names import check_names
from odin.graph import sizes, walk
from odin.graph.passes.normal_form import normal_form
from odin.graph.passes.unroll import without_single_steps
from odin.graph.primitives.convolution import CONV, CONV_INPUT, CONVOLUTIONS, parts
from odin.graph.primitives.leaves import NOISE
from odin.graph.primitives.printing import DEBUG_PRINT
from odin.graph.primitives.products import letter_sizes
from odin.graph.primitives.scan import SCAN
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.native.cpu import standalone
from odin.native.cpu.standalone import Port
from odin.utils.files import Format, atomic_write

_FORMAT = Format("C that ODIN wrote", rb"/\* A model exported by ODIN")
_ADVICE = {
    NOISE: "noise: C has no generator, so make the random numbers an input, and build the graph "
    "outside K.training()",
    DEBUG_PRINT: "debug_print: take it out",
}


class Cost(NamedTuple):
    """What a model takes in C. The struct holds its `states` and the scratch memory."""

    weight_bytes: int
    states: list[str]
    state_bytes: int
    scratch_bytes: int
    multiply_adds: int
    delay: int


def write(
    program: ModelProgram,
    path: str | os.PathLike[str],
    shapes: Mapping[str, Sequence[int]],
    delay: bool = False,
) -> Cost:
    """Write `NAME.c` and `NAME.h`, or else raise and write nothing."""
    target = Path(path)
    if target.suffix not in (".c", "") or not re.fullmatch(r"[A-Za-z]\w*", target.stem, re.ASCII):
        raise ValueError(
            f"the file's name gives the C functions theirs, so {target.name!r} will not do. Use "
            "letters, digits and _, with a letter first, as in 'my_model.c'."
        )
    program = translated(program, _refusal)
    given = _checked_shapes(program, shapes)
    own, late = program, 0
    if not _open_sizes(program, given):
        program, late = _for_runs(program, program.input_shapes(given), delay)
    single, multiply_adds, rings = _single_kernel(own, program, given)

    inputs, outputs = list(program.inputs), list(program.outputs)
    feeding = program.states.values()
    ports = (
        [Port(x, i) for i, x in enumerate(inputs) if x not in program.states],
        [Port(y, i) for i, y in enumerate(outputs) if y not in feeding],
        [Port(x, inputs.index(x), outputs.index(y), x in rings) for x, y in program.states.items()],
    )
    weights = single.weights([x.get_value() for x in single.variables])
    files = standalone.files(target.stem, single.kernel, weights, ports, late, _shows_doubles(own))
    with (
        atomic_write(target.with_suffix(".h"), _FORMAT) as h,
        atomic_write(target.with_suffix(".c"), _FORMAT) as c,
    ):
        h.write(files.header.encode())
        c.write(files.source.encode())
    memory = files.state_bytes, files.scratch_bytes
    return Cost(files.weight_bytes, list(program.states), *memory, multiply_adds, late)


def _shows_doubles(program: ExportedProgram) -> bool:
    """Whether the caller sees any float64. The states of `export_layer` are the stream's own."""
    states = {} if program.streaming is None else program.states
    arrays = [*program.inputs.items(), *program.outputs.items()]
    hidden = {*states, *states.values()}
    return any(x.dtype == "float64" for name, x in arrays if name not in hidden)


def _refusal(problems: Sequence[str]) -> ValueError:
    lines = "".join(f"\n- {problem}" for problem in dict.fromkeys(problems))
    return ValueError(f"this model cannot be written as C, so no file was made:{lines}")


def _single_kernel(
    own: ExportedProgram, program: ExportedProgram, given: Shapes
) -> tuple[SingleKernel, int, Container[str]]:
    """The `program` for the runs of `own` at the `given` shapes, its multiply-adds and its rings.

    One error lists all obstacles.
    """
    rings: Container[str] = ()
    inputs, outputs = program.graph
    problems = _open_sizes(program, given)
    if not problems:
        _require_fit(program, shapes := program.input_shapes(given))
        inputs, outputs = program.graph_for(shapes)
        problems += [
            f"state {x!r} changes its shape, from {inputs[x].shape} to {outputs[y].shape}"
            for x, y in program.states.items()
            if inputs[x].shape != outputs[y].shape
        ]
    if not problems:
        fixed = Cut(ExportedProgram(inputs, outputs, program.states))
        program, rings = cutting.ringed(own, fixed, copies=1)
        inputs, outputs = program.graph
    # A loop of one step would only copy its states in and out.
    results = without_single_steps(normal_form([*outputs.values()]))
    single = SingleKernel([*inputs.values()], results)
    for node in single.uncovered:
        problems.append(_ADVICE.get(node.op, f"{node.op.name}: the C generator does not cover it"))
    if problems:
        raise _refusal(problems)
    return single, _multiply_adds(results, inputs.values()), rings


def _multiply_adds(results: Sequence[Tensor], sources: Iterable[Tensor]) -> int:
    """Those of the products and convolutions that depend on `sources`, if no loop stops early."""
    order = walk.toposort(results)
    total: Dim = 0
    for node in walk.dependents(order, sources).intersection(order):
        if node.op is SCAN:
            loop = node.attrs["loop"]
            total += node.attrs["length"] * _multiply_adds(loop.results, loop.arguments)
        elif node.op in CONVOLUTIONS:
            _, filters, output = parts(node)
            total += sizes.product(output.dims[:-1]) * sizes.product(filters.dims)
        elif node.op.product:
            total += sizes.product(letter_sizes(node).values())
    return sizes.estimate((total,))  # all sizes are fixed


def _checked_shapes(program: ExportedProgram, shapes: Mapping[str, Sequence[int]]) -> Shapes:
    try:
        given = {name: tuple(map(operator.index, shape)) for name, shape in shapes.items()}
    except (TypeError, AttributeError):
        raise TypeError(
            f'shapes must map names to tuples of integers, as in {{"x": (1, 1, 8)}}, not {shapes!r}'
        ) from None
    check_names(given, program.inputs, "input")
    for name, shape in given.items():
        if min(shape, default=0) < 0:
            raise ValueError(f"input {name!r} cannot have the shape {shape}")
    return given


def _open_sizes(program: ExportedProgram, given: Shapes) -> list[str]:
    """Why the `given` shapes leave a size unknown."""
    shapes, names, nodes = program.input_shapes(given), list(program.inputs), _nodes(program)
    inputs = [*program.graph[0].values()]
    free = [name for name, shape in shapes.items() if None in shape]
    free = [name for name in free if name not in program.states] or free  # states mostly follow
    problems = [f"input {x!r} has free axes, {shapes[x]}: give its shape in `shapes`" for x in free]
    for i in size_inputs(inputs, nodes):
        problems.append(f"input {names[i]!r} is used as a size: make it a number")
    return problems


def _require_fit(program: ExportedProgram, shapes: Shapes) -> None:
    arrays = [np.broadcast_to(0, [size or 0 for size in shape]) for shape in shapes.values()]
    labels = [f"input {name!r}" for name in shapes]
    resolve([*program.graph[0].values()], labels, arrays, walk.requirements(_nodes(program)), ())


def _nodes(program: ExportedProgram) -> list[Tensor]:
    return list(walk.with_bodies(walk.toposort(program.graph[1].values())))


def _for_runs(program: ExportedProgram, shapes: Shapes, delay: bool) -> tuple[ExportedProgram, int]:
    """A stream's program and delay, unless runs at `shapes` can only be whole sequences."""
    plan = cutting.delayed_cut(program) if delay else cutting.DelayedCut(program.cut())
    chunk, streaming, time = plan.cut
    assert isinstance(chunk, ExportedProgram)
    lengths = [(name, shapes[name][axis] or 0) for name, axis in time]
    is_stream = delay or bool(program.states) or any(steps == 1 for _, steps in lengths)
    # A fixed axis 1 of `export_layer` is the length of every call, and may be no time at all.
    is_fixed = any(program.graph[0][name].shape[axis] is not None for name, axis in time)
    if streaming.problem:
        has_memory = any(node.op in (SCAN, CONV, CONV_INPUT) for node in _nodes(program))
        if is_stream and (has_memory or delay or not is_fixed):
            advice = " C runs it only without states, and on a whole sequence at a time"
            advice = cutting.advice(program) or advice
            raise _refusal([f"its runs would be no stream: {streaming.problem}.{advice}"])
        return program, 0
    if is_fixed or all(streaming.fits(steps) for _, steps in lengths):
        if plan.ended:
            chunk = chunk.changed(dict.fromkeys(plan.ended, False), {}, None)
        return chunk, plan.delay.steps
    if is_stream:
        raise streaming.misfit(*lengths[0])
    return program, 0
