"""A graph compiled for a GPU, with CuPy's arrays and CUDA kernels between the engine's segments."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cupy
import numpy as np

from odin import config
from odin.backend.actions import Action, SizeOf, numpy_action, schedule
from odin.backend.compile.lowering import lower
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
from odin.utils.notices import if_slow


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
        with if_slow("optimising a large graph."):
            lowered = lower(
                outputs,
                Target(no_kernels, self._engine.convolves, gpu=mappings),
                config.get("dump"),
            )
        try:
            with self._gpu.device:
                for kernel in lowered.kernels.values():
                    self._gpu.load([kernel])
        except BuildError as error:
            no_kernels = str(error)
            lowered = lower(outputs, Target(no_kernels, self._engine.convolves), config.get("dump"))

        self.no_kernels, sources = no_kernels, self._describe(lowered, inputs)
        regions = _CudaRegions(
            lowered, sources, self._engine, self._gpu, self._segment, self._in_cupy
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

        def bind(size_of: SizeOf) -> Callable[..., Any]:
            run = action.bind(size_of)

            def finished(*inputs: Any) -> Any:
                results = run(*inputs)
                self._gpu.device.synchronize()
                return results

            return finished

        return action if action.cheap else dataclasses.replace(action, bind=bind)

    def _segment(self, segment: Segment) -> Action:
        def compile_segment(segment: Segment) -> Action:
            if not (self.no_kernels or self._is_foreign):
                with contextlib.suppress(BuildError):  # CuPy gives the same values
                    return _with_maps(segment, self._gpu)
            return engine_action(self._engine, segment, self._device)

        action = compile_segment(segment)

        def bind(size_of: SizeOf) -> Callable[..., Any]:
            run = action.bind(size_of)

            def lent(*inputs: Any) -> Any:
                arrays = [dense(x) if isinstance(x, cupy.ndarray) else x for x in inputs]
                self._gpu.device.synchronize()
                adopt = self._engine.from_dlpack
                results = run(*[adopt(x) if isinstance(x, cupy.ndarray) else x for x in arrays])
                self._gpu.device.synchronize()  # before the copies go back to CuPy's pool
                return results

            return lent

        return dataclasses.replace(action, bind=bind) if self._is_foreign else action


class _CudaRegions(Regions):
    """CuPy's arrays take the place of NumPy's next to a kernel."""

    def __init__(self, *arguments: Any) -> None:
        self._in_cupy = arguments[-1]
        super().__init__(*arguments[:-1])

    def _computed(self, node: Tensor, inputs: Sequence[Hashable], key: Hashable) -> Action:
        return numpy_action(node, inputs, key, CUPY.rules)

    def _fetch(self, value: Any) -> Any:
        return self._in_cupy(value)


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
