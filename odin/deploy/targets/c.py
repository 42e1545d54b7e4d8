"""`Model.to_c`: fix a model's sizes, refuse what C cannot run, and write its two files."""

import operator
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from odin.backend.compile.single_kernel import SingleKernel
from odin.backend.shapes import resolve, size_inputs
from odin.deploy.exported import ExportedProgram
from odin.deploy.imported import ImportedProgram
from odin.deploy.interface import ModelProgram
from odin.deploy.names import check_names
from odin.frontends.tensorflow.graph import with_bodies
from odin.graph import sizes, walk
from odin.graph.passes.normal_form import normal_form
from odin.graph.passes.rewrite import map_loops
from odin.graph.passes.unroll import written_out
from odin.graph.primitives.convolution import CONV
from odin.graph.primitives.leaves import NOISE, PLACEHOLDER
from odin.graph.primitives.printing import DEBUG_PRINT
from odin.graph.primitives.scan import SCAN, Results, run_loop
from odin.graph.substitution import substitute
from odin.graph.tensor import Tensor
from odin.native.cpu import standalone
from odin.native.cpu.standalone import Port
from odin.utils.files import Format, atomic_write

Shapes = Mapping[str, Sequence[int]]
_FORMAT = Format("C that ODIN wrote", rb"/\* A model exported by ODIN")
_ADVICE = {
    NOISE: "noise: C has no generator, so make the random numbers an input, and build the graph "
    "outside K.training()",
    DEBUG_PRINT: "debug_print: take it out",
}


def write(program: ModelProgram, path: str | os.PathLike[str], shapes: Shapes) -> None:
    """Write `NAME.c` and `NAME.h`, or else raise and write nothing."""
    target = Path(path)
    if target.suffix not in (".c", "") or not re.fullmatch(r"[A-Za-z]\w*", target.stem, re.ASCII):
        raise ValueError(
            f"the file's name gives the C functions theirs, so {target.name!r} will not do. Use "
            "letters, digits and _, with a letter first, as in 'my_model.c'."
        )
    if isinstance(program, ImportedProgram):
        ops = ", ".join(sorted({node.op for node in with_bodies(program.graph.nodes)}))
        raise _refusal([f"imported TensorFlow ops ({ops}): write the model with K ops"])
    assert isinstance(program, ExportedProgram)
    program = _for_runs(program, shapes)
    single = _single_kernel(program, shapes)

    inputs, outputs = list(program.inputs), list(program.outputs)
    feeding = program.states.values()
    ports = (
        [Port(x, i) for i, x in enumerate(inputs) if x not in program.states],
        [Port(y, i) for i, y in enumerate(outputs) if y not in feeding],
        [Port(x, inputs.index(x), outputs.index(y)) for x, y in program.states.items()],
    )
    weights = single.weights([x.get_value() for x in single.variables])
    header, source = standalone.files(target.stem, single.kernel, weights, ports)
    with (
        atomic_write(target.with_suffix(".h"), _FORMAT) as h,
        atomic_write(target.with_suffix(".c"), _FORMAT) as c,
    ):
        h.write(header.encode())
        c.write(source.encode())


def _refusal(problems: Sequence[str]) -> ValueError:
    lines = "".join(f"\n- {problem}" for problem in dict.fromkeys(problems))
    return ValueError(f"this model cannot be written as C, so no file was made:{lines}")


def _single_kernel(program: ExportedProgram, shapes: Shapes) -> SingleKernel:
    """The model at `shapes`. One error lists all that stands in the way."""
    inputs, outputs = program.graph
    nodes = list(walk.with_bodies(walk.toposort(outputs.values())))
    new, problems = _fixed_inputs(program, nodes, shapes)
    results = list(outputs.values())
    if not problems:
        results = substitute(results, dict(zip(inputs.values(), new, strict=True)))
        before, after = (
            dict(zip(inputs, new, strict=True)),
            dict(zip(outputs, results, strict=True)),
        )
        problems += [
            f"state {x!r} changes its shape, from {before[x].shape} to {after[y].shape}"
            for x, y in program.states.items()
            if before[x].shape != after[y].shape
        ]
    single = SingleKernel(new, map_loops(normal_form(results), _without_single_steps))
    for node in single.uncovered:
        problems.append(_ADVICE.get(node.op, f"{node.op.name}: the C generator does not cover it"))
    if problems:
        raise _refusal(problems)
    return single


def _fixed_inputs(
    program: ExportedProgram, nodes: Sequence[Tensor], shapes: Shapes
) -> tuple[list[Tensor], list[str]]:
    """Placeholders with no free axes; or the model's own, and why their sizes are not known."""
    inputs = program.graph[0]
    try:
        given = tuple((name, tuple(map(operator.index, shapes[name]))) for name in shapes.keys())  # noqa: SIM118
    except (TypeError, AttributeError):
        raise TypeError(
            f'shapes must map names to tuples of integers, as in {{"x": (1, 1, 8)}}, not {shapes!r}'
        ) from None
    check_names(shapes, inputs, "input")
    if negative := [pair for pair in given if min(pair[1], default=0) < 0]:
        raise ValueError("input {!r} cannot have the shape {}".format(*negative[0]))
    known, old, names = program.solve_sizes(given), list(inputs.values()), list(inputs)
    dims = {name: tuple(sizes.substitute(n, known) for n in x.dims) for name, x in inputs.items()}
    dims.update(given)
    free = [name for name, own in dims.items() if not all(isinstance(size, int) for size in own)]
    free = [name for name in free if name not in program.states] or free  # states mostly follow
    problems = [f"input {x!r} has free axes, {dims[x]}: give its shape in `shapes`" for x in free]
    problems += [
        f"input {names[i]!r} is used as a size: make it a number" for i in size_inputs(old, nodes)
    ]
    if problems:
        return old, problems
    new = [PLACEHOLDER(dims=dims[name], dtype=x.dtype) for name, x in inputs.items()]
    arrays = [np.broadcast_to(0, [size or 0 for size in x.shape]) for x in new]
    resolve(old, [f"input {name!r}" for name in names], arrays, walk.requirements(nodes), ())
    return new, []


def _for_runs(program: ExportedProgram, shapes: Shapes) -> ExportedProgram:
    """The program of a stream, unless each run at `shapes` can only be a whole sequence."""
    inputs, outputs = program.graph
    nodes = list(walk.with_bodies(walk.toposort(outputs.values())))
    new, problems = _fixed_inputs(program, nodes, shapes)
    if problems:
        return program
    chunk, streaming, time = program.cut()
    assert isinstance(chunk, ExportedProgram)
    fixed = dict(zip(inputs, new, strict=True))
    lengths = [(name, fixed[name].shape[axis] or 0) for name, axis in time]
    is_stream = bool(program.states) or any(steps == 1 for _, steps in lengths)
    # A fixed axis 1 of `export_layer` is the length of every call, and may be no time at all.
    is_fixed = any(inputs[name].shape[axis] is not None for name, axis in time)
    if streaming.problem:
        if is_stream and not (is_fixed and all(node.op not in (SCAN, CONV) for node in nodes)):
            advice = "C runs it only without states, and on a whole sequence at a time"
            raise _refusal([f"its runs would be no stream: {streaming.problem}. {advice}"])
        return program
    if is_fixed or all(streaming.fits(steps) for _, steps in lengths):
        return chunk
    if is_stream:
        raise streaming.misfit(*lengths[0])
    return program


def _without_single_steps(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
    """A loop of one step would only copy its states in and out."""
    loop, length = scan.attrs["loop"], scan.attrs["length"]
    return written_out(scan, inputs) if length == 1 else run_loop(loop, inputs, length)
