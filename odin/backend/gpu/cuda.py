"""A graph compiled for a GPU, with CuPy's arrays and CUDA kernels between the engine's segments."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cupy
import numpy as np

from odin import config
from odin.backend.actions import Action, SizeOf, schedule
from odin.backend.compile.lowering import Lowered, lower
from odin.backend.compile.passes import Target
from odin.backend.compile.program import Program, engine_action
from odin.backend.compile.regions import Regions
from odin.backend.engines.base import Engine, Segment
from odin.backend.engines.cupy import CUPY, ENGINE
from odin.backend.engines.residents import Resident, uploading
from odin.backend.partition import GroupKind, gpu_partition
from odin.graph import randomness
from odin.graph.primitives.leaves import draw
from odin.graph.tensor import Tensor
from odin.native.cpu.compiler import BuildError
from odin.native.cuda.device import Gpu, dense, gpu_named
from odin.native.cuda.elements import Map
from odin.native.cuda.mappings import Mappings


class CudaProgram(Program):
    """A `Program` that takes `Resident`s as well, and gives one for each array of CuPy's.

    `no_kernels` is the reason why nothing generated may run, if there is one.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        engine: Engine,
        device: str,
        no_kernels: str | None,
    ) -> None:
        self._is_foreign, self._device = not engine.on_host, device
        self._engine, self._gpu = engine if self._is_foreign else ENGINE, gpu_named(device)
        mappings = Mappings(self._gpu, graphs=not self._is_foreign)

        def prepare(why_not: str | None) -> Lowered:
            target = Target(why_not, self._engine.convolves, gpu=mappings)
            lowered = lower(outputs, target, config.get("dump"))
            with self._gpu.device:
                for kernel in lowered.kernels.values():
                    self._gpu.load([kernel])
            return lowered

        lowered, sources = self._lower(prepare, inputs, no_kernels)
        regions = Regions(
            lowered, sources, self._engine, self._gpu, self._segment, self._in_cupy, CUPY
        )
        actions = [self._awaited(x) if self._is_foreign else x for x in regions.actions]
        uploads = [
            uploading(x, self._on_device)
            if x in self.variables
            else Action(lambda _: self._in_cupy, [("stored", x)], [x], single=True)
            for x in sources
        ]
        self._bind = schedule(uploads + actions, [("stored", x) for x in sources], regions.outputs)

    def bind(self, size_of: SizeOf) -> Callable[..., list[Any]]:  # type: ignore[override]
        """The function for one shape signature."""
        with self._gpu.device:
            bound = self._bind(size_of)

        def run(*arrays: Any) -> list[Any]:
            with self._gpu.device:
                return [Resident(y) if isinstance(y, cupy.ndarray) else y for y in bound(*arrays)]

        return run

    def draw(self, node: Tensor, shape: tuple[int, ...], key: tuple[int, ...]) -> Any:
        """The same noise as on the host. NumPy's normal draws cannot be had out of order."""
        if node.attrs["kind"] != "uniform" or self.no_kernels:
            return draw(node, shape, key)
        with self._gpu.device:
            return Resident(self._gpu.uniform(randomness.generator(key), shape, node.dtype))

    def _in_cupy(self, x: Any) -> Any:
        """An array of any engine or device, as CuPy's on this one."""
        if isinstance(x, Resident) and x.array.device.id == self._gpu.device.id:
            return x.array
        if isinstance(x, cupy.ndarray):
            return x
        if self._engine.shares(x, self._device):
            self._gpu.device.synchronize()  # TensorFlow takes no stream to wait on
            return cupy.from_dlpack(self._engine.to_dlpack(x))
        return cupy.asarray(np.asarray(x))

    def _on_device(self, x: Any) -> Any:
        return x if self._engine.shares(x, self._device) else self._in_cupy(x)

    def _awaited(self, action: Action) -> Action:
        """Each library reuses memory in the order of its own stream, so none may run ahead."""

        def finished(run: Callable[..., Any], *inputs: Any) -> Any:
            results = run(*inputs)
            self._gpu.device.synchronize()
            return results

        return action if action.cheap else _wrapped(action, finished)

    def _segment(self, segment: Segment) -> Action:
        if not (self.no_kernels or self._is_foreign):
            with contextlib.suppress(BuildError):  # CuPy gives the same values
                return _with_maps(segment, self._gpu)
        action = engine_action(self._engine, segment, self._device)
        return _wrapped(action, self._lent) if self._is_foreign else action

    def _lent(self, run: Callable[..., Any], *inputs: Any) -> Any:
        """The results of another library's `run`, which borrows CuPy's arrays."""
        arrays = [dense(x) if isinstance(x, cupy.ndarray) else x for x in inputs]
        self._gpu.device.synchronize()
        adopt = self._engine.from_dlpack
        results = run(*[adopt(x) if isinstance(x, cupy.ndarray) else x for x in arrays])
        self._gpu.device.synchronize()  # before the copies go back to CuPy's pool
        return results


def _wrapped(action: Action, call: Callable[..., Any]) -> Action:
    """`action`, whose function is passed to `call` with its inputs."""
    return replace(action, bind=lambda size_of: functools.partial(call, action.bind(size_of)))


def _with_maps(segment: Segment, gpu: Gpu) -> Action:
    """The action that runs `segment` with a kernel for each group of element-wise work."""
    partition = gpu_partition(segment)
    maps = {
        group: Map(f"odin_map{i}", group.results, group.operands, gpu)
        for i, group in enumerate(partition.groups)
        if group.kind is GroupKind.MAP
    }
    if maps:
        with gpu.device:
            gpu.load(list(maps.values()))
    native = {
        group: Action(functools.partial(kernel.bind, gpu=gpu), group.operands, group.results)
        for group, kernel in maps.items()
    }
    return Action(partition.schedule(native, CUPY), segment.inputs, segment.outputs)
