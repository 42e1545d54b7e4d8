"""What streams and C make of a model's chunk: its delay, its rings, and the rows of its states."""

from collections.abc import Mapping
from typing import NamedTuple

from odin.deploy.exported import ExportedProgram
from odin.deploy.imported import ImportedProgram
from odin.deploy.interface import Cut, ModelProgram
from odin.graph import sizes, walk
from odin.graph.streaming.axes import equations, linked, named_axes
from odin.graph.streaming.delaying import Delay, LateOutput
from odin.graph.streaming.rings import Past, with_rings
from odin.graph.streaming.timing import AHEAD, UnstreamableError

_FREE_TIME = "For delay=True, export it with None for the size of time"


class DelayedCut(NamedTuple):
    """A `cut` whose outputs may be late.

    Attributes:
        outputs: how late each is. One that is no sequence has None, unless it feeds a state.
        ended: the name of the input, if any, that is true for the last chunk, which is filler.
        fillers: the time axis of each input that has one, and its length in that chunk.
    """

    cut: Cut
    delay: Delay = Delay([])
    outputs: Mapping[str, LateOutput | None] = {}
    ended: tuple[str, ...] = ()
    fillers: Mapping[str, tuple[int, int]] = {}


def delayed_cut(program: ModelProgram) -> DelayedCut:
    """The cut of `program` that may look ahead. If there is none, its `streaming` has a problem."""
    cut = program.cut()
    whole = program.translation if isinstance(program, ImportedProgram) else program
    if not isinstance(whole, ExportedProgram) or len(cut.time) != 1:
        return DelayedCut(cut)
    inputs, outputs = whole.graph
    axes = {inputs[name]: axis for name, axis in (whole.time or dict(cut.time)).items()}
    if any(x.shape[axis] is not None for x, axis in axes.items()):
        problem = cut.streaming.problem and f"{cut.streaming.problem}. {_FREE_TIME}"
        return DelayedCut(Cut(cut.program, cut.streaming._replace(problem=problem), cut.time))
    time = named_axes(axes, walk.toposort([*inputs.values(), *outputs.values()]))
    delay = Delay([_on_time(y.dims, time) for y in outputs.values()])
    ended: tuple[str, ...] = ()
    if cut.streaming.problem:
        try:
            chunk, delay = whole.chunk_program(time, delays=True)
        except UnstreamableError as error:
            # A file's own words name the layer, unless they only blame a look ahead.
            if whole.streaming is None or AHEAD in cut.streaming.problem:
                cut = cut._replace(streaming=cut.streaming._replace(problem=error.problem))
            return DelayedCut(cut)
        assert chunk.streaming is not None
        cut = Cut(chunk, chunk.streaming, cut.time)
        ended = tuple(chunk.inputs.keys() - chunk.states.keys() - inputs.keys())
    pairs = zip(outputs, delay.outputs, strict=True)
    late = {name: y for name, y in pairs if y is not None or name not in whole.states.values()}
    names, steps = {x: name for name, x in inputs.items()}, {next(iter(time)): delay.filler}
    fillers = {names[s.source]: (s.axis or 0, sizes.evaluate(n, steps)) for s, n in time.items()}
    return DelayedCut(cut, delay, late, ended, fillers)


def _on_time(dims: sizes.Dims, time: dict[sizes.Symbol, sizes.Dim]) -> LateOutput | None:
    axes = (axis for axis, size in enumerate(dims) if not sizes.symbols(size).isdisjoint(time))
    return next(map(LateOutput, axes), None)


def advice(program: ModelProgram) -> str:
    """What to add to the refusal of a stream, if `delay=True` would do."""
    cut, delay, *_ = delayed_cut(program)
    if cut.streaming.problem:
        return ""
    late = f", with a delay of {delay.steps}" if delay.steps else ""
    return f" With delay=True it streams{late}."


def _internal(own: ModelProgram, cut: Cut) -> list[str]:
    """The states that ODIN made, whose layout is its own affair."""
    return [x for x in cut.program.states if own.streaming is not None or x not in own.states]


def ringed(own: ModelProgram, cut: Cut, copies: int) -> tuple[ExportedProgram, dict[str, Past]]:
    """The program of the `cut` of `own` with rings, which are not among its states; and those."""
    program = cut.program
    assert isinstance(program, ExportedProgram)
    inputs, outputs = program.graph
    positions = {inputs[x]: list(outputs).index(program.states[x]) for x in _internal(own, cut)}
    results, found = with_rings([*outputs.values()], positions, cut.streaming.stride, copies)
    if not (pasts := {name: found[x] for name, x in inputs.items() if x in found}):
        return program, {}
    inputs = inputs | {name: past.ring for name, past in pasts.items()}
    states = {name: output for name, output in program.states.items() if name not in pasts}
    return ExportedProgram(inputs, dict(zip(outputs, results, strict=True)), states), pasts


def row_axes(own: ModelProgram, cut: Cut) -> dict[str, int | None]:
    """The axis of each state that holds the rows, or None if the graph does not tell."""
    program = cut.program
    axes: dict[str, int | None] = dict.fromkeys(program.states, 0)
    if not isinstance(program, ExportedProgram):
        return axes
    inputs, outputs = program.graph
    equal = list(equations(walk.toposort(outputs.values())))
    for name, output in program.states.items():
        equal += zip(inputs[name].dims, outputs[output].dims, strict=True)
        equal += zip(outputs[output].dims, inputs[name].dims, strict=True)
    # The rows are the first free axis of an input that is not time, or failing that the first.
    given = [name for name in inputs if name not in program.states] or list(inputs)
    counts = [
        size
        for name in [*dict(cut.time), *given]
        for axis, size in enumerate(inputs[name].dims[:2])
        if (name, axis) not in cut.time
    ]
    count = next((size for size in counts[:2] if not isinstance(size, int)), next(iter(counts), 0))
    same = linked(count, equal)
    for name in own.states:
        dims = [sizes.substitute(size, same) for size in inputs[name].dims]
        is_first = dims[:1] == [count] and own.streaming is not None  # as `export_layer` has it
        is_clear = is_first or dims.count(count) == 1 or count == 1
        axes[name] = dims.index(count) if count in dims and is_clear else None
    return axes
