"""The derivative of a loss by each state of a loop, after each step."""

from dataclasses import replace

from odin.graph import walk
from odin.graph.autodiff import gradients
from odin.graph.dtypes import FLOATS
from odin.graph.loops.tracing import before
from odin.graph.primitives.elementwise import ADD, select
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.movement import filled
from odin.graph.primitives.scan import SCAN, Loop, results_of
from odin.graph.tensor import Tensor


def state_gradients(loss: Tensor, scan: Tensor) -> list[Tensor | None]:
    """For each carry of a traced `scan`, `(time, ...)`; None for one that is not a float.

    Zeros are added to each new state and its history, and the loss is differentiated for them.
    """
    loop: Loop = scan.attrs["loop"]
    probes = {i: argument(y.dims, y.dtype) for i, y in enumerate(loop.nexts) if y.dtype in FLOATS}
    zeros = {i: filled(0, (scan.attrs["length"], *x.dims), x.dtype) for i, x in probes.items()}
    nexts, outputs = (
        tuple(ADD(y, probes[i]) if i in probes else y for i, y in enumerate(part))
        for part in (loop.nexts, loop.outputs)
    )
    probed = replace(
        loop, sequences=(*loop.sequences, *probes.values()), nexts=nexts, outputs=outputs
    )
    inputs = loop.named_inputs(scan.inputs)
    inputs.sequences.extend(zeros.values())
    known = {scan: SCAN(*inputs.flat(), **scan.attrs | {"loop": probed})}
    if not isinstance(loss, Tensor) or scan not in walk.toposort([loss]):
        raise ValueError(f"the loss, {loss!r}, is not computed from this call of {loop.name!r}")
    found = gradients(walk.transform([loss], known=known)[0], zeros)
    if loop.limit is not None:  # after a row's end, its value would depend on how long others ran
        ran = loop.limit_in(results_of(known[scan]).finals)
        found = {i: select(before(ran, g), g, zeros[i]) for i, g in found.items()}
    return [found.get(i) for i in range(len(loop.carries))]
