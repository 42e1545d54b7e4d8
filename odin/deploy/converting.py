"""`odin convert`: read a model of any source, and write it in the format that a name asks for."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from odin import config
from odin.deploy import cutting
from odin.deploy.exported import ExportedProgram
from odin.deploy.imported import translated
from odin.deploy.interface import Streaming
from odin.deploy.model import Model, from_onnx, from_tensorflow
from odin.deploy.names import check_names
from odin.deploy.targets import c


class Options(NamedTuple):
    """The first four are as in `from_onnx`. `states` are added to those that the source lists."""

    shapes: Mapping[str, Any]
    constants: Mapping[str, Any]
    states: Mapping[str, str]
    time: Mapping[str, int] | None
    int8: bool = False
    delay: bool = False


def convert(source: str, output: str, options: Options) -> str:
    """Write `output`, and say what was written."""
    is_c, is_from_onnx = output.endswith(".c"), Path(source).suffix.lower() == ".onnx"
    if not output.endswith((".onnx", ".c", ".safetensors")):
        raise ValueError(f"{output} must end in .onnx or .c, or in .safetensors for a model file")
    if os.path.realpath(output) == os.path.realpath(source):
        raise ValueError(f"{output} is the model itself, which would be lost; choose another name")
    if options.shapes and not is_c and (options.time or not is_from_onnx):
        raise ValueError("--shape is only for C; other formats keep the free axes, so leave it out")
    if options.delay and not is_c:
        raise ValueError("--delay is only for C; in Python, call model.stream(delay=True)")

    with config.override(fusion=False):  # it is not run, so it needs no kernels
        if is_from_onnx:
            model = _from_onnx(source, options, Path(output).suffix)
        elif os.path.isdir(source) or Path(source).suffix == ".keras":
            model = _changed(from_tensorflow(source), options)
        else:
            model = _changed(Model(source), options)
        model = model.quantize() if options.int8 else model
    if is_c:
        return _report(output, c.write(model._program, output, options.shapes, options.delay))
    write = model.to_onnx if output.endswith(".onnx") else model.save
    write(output)
    return f"wrote {output}"


def _from_onnx(source: str, options: Options, suffix: str) -> Model:
    """Each run stands alone, as in ONNX, unless time is named or the C takes single steps of it."""

    def read(shapes: Mapping[str, Any], time: Mapping[str, int] | None) -> Model:
        model = from_onnx(source, shapes=shapes, constants=options.constants)
        return _changed(model, options._replace(constants={}, time=time))

    if options.time or options.delay:
        return read({}, options.time)
    if suffix == ".safetensors":  # its calls stand alone anyway, and it has `stream()`
        return read(options.shapes, options.time)
    problem = None
    if suffix == ".c" and options.shapes and options.time is None:
        with contextlib.suppress(NotImplementedError, ValueError):  # it may need fixed shapes
            model = read({}, None)
            streaming = _by_single_steps(translated(model._program, ValueError), options.shapes)
            if streaming is not None and not streaming.problem:
                return model
            problem = None if streaming is None or model.states else streaming.problem
    if problem:
        reason, _, _ = problem.partition(". ")  # the rest is advice for Python
        late = "add --delay, " if cutting.advice(model._program) else ""
        raise ValueError(
            f"--shape gives the time axis one step, but the runs would be no stream: {reason}. "
            f"Give the whole length, {late}list the states with --state, or add --no-time"
        )
    return read(options.shapes, {})


def _by_single_steps(program: ExportedProgram, given: Mapping[str, Any]) -> Streaming | None:
    """How `program` streams, if the `given` shapes leave its free time axis one step."""
    check_names(given, program.inputs, "input")
    _, streaming, time = program.cut()
    shapes, inputs = program.input_shapes(given), program.graph[0]
    steps = (shapes[x][axis : axis + 1] for x, axis in time if inputs[x].shape[axis] is None)
    return streaming if (1,) in steps else None


def _changed(model: Model, options: Options) -> Model:
    if not (options.constants or options.states) and options.time is None:
        return model

    def refusal(problems: list[str]) -> ValueError:
        return ValueError(f"this model takes no --state, --constant or --time: {problems[0]}")

    program = translated(model._program, refusal)
    changed = Model._from_program(program.changed(options.constants, options.states, options.time))
    changed.metadata = model.metadata
    return changed


def _report(output: str, cost: c.Cost) -> str:
    states = ", ".join(map(repr, cost.states)) or "none, so each run stands alone"
    lines = [
        f"wrote {output} and {output.removesuffix('.c')}.h",
        f"  weights  {cost.weight_bytes:>13,} bytes",
        f"  state    {cost.state_bytes:>13,} bytes: {states}",
        f"  scratch  {cost.scratch_bytes:>13,} bytes",
        f"  a run    {cost.multiply_adds:>13,} multiply-adds",
    ]
    if cost.delay:
        lines.append(f"  delay    {cost.delay:>13,} steps")
    return "\n".join(lines)
