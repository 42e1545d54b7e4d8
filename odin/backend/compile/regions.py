"""Cut a graph into native loops and the engine segments between them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from odin.backend.actions import Action, SizeOf, numpy_action
from odin.backend.compile.lowering import Lowered
from odin.backend.engines.base import Engine, Segment
from odin.backend.engines.numpy import NUMPY, Library
from odin.graph import walk
from odin.graph.primitives.leaves import CONSTANT, IOTA, SIZE, VARIABLE
from odin.graph.primitives.movement import RESHAPE, SLICE, TRANSPOSE
from odin.graph.primitives.reductions import ARGMAX, SUM
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.tensor import Tensor
from odin.native.cpu.runtime import Resources

if TYPE_CHECKING:
    from odin.native.cuda.device import Gpu

_FIXED = (CONSTANT, SIZE, IOTA)
_SHRINKING = (SUM, ARGMAX)


def viewed(node: Tensor) -> Tensor:
    """The node whose memory `node` is a view of, or `node` itself."""
    while node.op.view:
        (node,) = node.inputs
    return node


class Regions:
    """The actions that compute a lowered graph from its `sources`.

    A value is keyed by its node, in the form of whatever made it, or by `("host", node)` as an
    array of the kernels' `library`, which `fetch` makes of an engine's. Views next to a native loop
    are taken there, where they cost nothing.
    """

    def __init__(
        self,
        lowered: Lowered,
        sources: Iterable[Tensor],
        engine: Engine,
        resources: "Resources | Gpu",
        run_segment: Callable[[Segment], Action],
        fetch: Callable[[Any], Any],
        library: Library = NUMPY,
    ) -> None:
        self.kernels, self.resources = lowered.kernels, resources
        self.fetch, self.library = fetch, library
        order = walk.toposort(lowered.outputs)
        self.readers = walk.consumers(order)
        results = {x for x in order if x.op is RESULT and x.inputs[0] in self.kernels}
        self.transposed_results = {
            x for x in order if x.op is TRANSPOSE and _stack_of(x) in results
        }
        self.given = results.union(sources)
        self.keys: dict[Tensor, Hashable] = {
            x: x for x in self.given if engine.on_host or x.op is not VARIABLE
        }
        self.actions: list[Action] = []

        depth: dict[Tensor, int] = {}
        for node in order:
            depth[node] = max((depth[x] for x in node.inputs), default=0) + (node in self.kernels)
        levels = range(1, max(depth.values(), default=0) + 1)
        stages = [[scan for scan in self.kernels if depth[scan] == level] for level in levels]
        demands = [[viewed(x) for scan in stage for x in scan.inputs] for stage in stages]
        # These run as soon as they can, so that their large operands need not outlast a loop.
        for node in order:
            if node.op in _SHRINKING and 0 < depth[node] < len(demands):
                demands[depth[node]].append(node)
        segments = self._segments([*demands, lowered.outputs])
        for segment, stage in zip(segments, [*stages, []], strict=True):
            if segment.outputs:
                for x in segment.inputs:
                    if x in self.transposed_results:
                        self.host(x)
                parts = segment.parts() if engine.compiles_each_shape else [segment]
                self.actions += map(run_segment, parts)
            for scan in stage:
                self._add_loop(scan)
        self.outputs = [self.host(x) if self._on_host(x) else x for x in lowered.outputs]

    def _on_host(self, node: Tensor) -> bool:
        source = viewed(node)
        return source in self.given or source.op in _FIXED

    def _segments(self, demands: Sequence[Sequence[Tensor]]) -> list[Segment]:
        """Each node runs in the first segment that needs it. Views and constants are repeated."""
        owner: dict[Tensor, int] = {}
        inputs: list[list[Tensor]] = []
        outputs: list[dict[Tensor, None]] = [{} for _ in demands]
        for i, demanded in enumerate(demands):
            wanted = [x for x in demanded if not self._on_host(x)]
            known = self.given | self.transposed_results | owner.keys()
            nodes = walk.toposort([x for x in wanted if x not in known], known)
            inputs.append([x for x in nodes if x in known])
            for x in nodes:
                if x not in known and x.inputs and not x.op.view and x.op is not SCAN:
                    owner[x] = i
                    # A loop of the engine runs once: all of its results belong to this segment.
                    if x.op is RESULT:
                        owner |= dict.fromkeys(self.readers[x.inputs[0]], i)
            for x in [*wanted, *(x for x in inputs[i] if x in owner)]:
                outputs[owner.get(x, i)][x] = None
        return [Segment(tuple(a), tuple(b)) for a, b in zip(inputs, outputs, strict=True)]

    def host(self, node: Tensor) -> Hashable:
        """The key of `node` as a NumPy array, after adding the actions that make it one."""
        chain = [node]
        while chain[-1] not in self.keys and chain[-1].op.view:
            chain += chain[-1].inputs
        for x in reversed(chain):
            if x in self.keys:
                continue
            key = self.keys[x] = x if x in self.transposed_results else ("host", x)
            if x.op.view or x.op in _FIXED:
                inputs = [self.keys[y] for y in x.inputs]
                self.actions.append(numpy_action(x, inputs, key, self.library.rules))
            else:
                self.actions.append(Action(lambda _: self.fetch, [x], [key], single=True))
        return self.keys[node]

    def _add_loop(self, scan: Tensor) -> None:
        kernel, loop = self.kernels[scan], scan.attrs["loop"]
        given = dict(zip(loop.arguments, scan.inputs, strict=True))
        inputs = [self.host(given[x]) for x in kernel.arguments]
        inputs += [self._packed(given[x]) for x in kernel.packed]
        wanted = {x.attrs["index"]: x for x in self.readers[scan]}
        swapped = {_stack_of(y) for y in self.transposed_results if y.attrs["order"][0] == 1}
        # The layout of what only kernels read is left to them.
        batch_major = {
            index: x in swapped
            for index, x in wanted.items()
            if not self.readers[x] or any(y not in self.kernels for y in self.readers[x])
        }
        outputs = [wanted.get(index, (scan, index)) for index in range(len(loop.results) + 1)]

        def bind(size_of: SizeOf) -> Callable[..., Any]:
            return kernel.bind(size_of, size_of(scan.attrs["length"]), batch_major, self.resources)

        self.actions.append(Action(bind, inputs, outputs))

    def _packed(self, matrix: Tensor) -> Hashable:
        """The key of a matrix laid out for products. Weights that have not changed stay packed."""
        key, source = ("packed", matrix), viewed(matrix)
        if any(key in action.outputs for action in self.actions):
            return key
        # A free size could select another part of the same weights.
        views = walk.toposort([matrix], {source})
        lasts = source.op in (VARIABLE, CONSTANT) and not any(map(walk.free_sizes, views))
        last: tuple[Any, Any] = None, None

        def bind(size_of: SizeOf) -> Callable[..., Any]:
            rows, columns = map(size_of, matrix.dims)
            pack = self.resources.packer(rows, columns, matrix.dtype)

            def pack_if_new(array: Any, version: Any) -> Any:
                nonlocal last
                seen, packed = last
                if seen is not version:
                    last, packed = (None, None), None  # frees the old copy's memory for the new one
                    packed = pack(array)
                    last = version, packed
                return packed

            return pack_if_new if lasts else pack

        version = [source if source.op is VARIABLE else self.host(source)] if lasts else []
        self.actions.append(Action(bind, [self.host(matrix), *version], [key]))
        return key


def _stack_of(transposed: Tensor) -> Tensor:
    """Its input, from before chunks of time were joined and cut to length."""
    (x,) = transposed.inputs
    joined = x.inputs[0] if x.op is SLICE else x
    is_joined = joined.op is RESHAPE and joined.dims[1:] == joined.inputs[0].dims[2:]
    return joined.inputs[0] if is_joined else x
