"""A graph as one operation of PyTorch's autograd: a forward function, and a backward one."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from odin import config
from odin.backend.function import Function, GpuFunction
from odin.frontends.pairs import Complex
from odin.graph import randomness, walk
from odin.graph.autodiff import backpropagate, carries_gradient
from odin.graph.context import holding
from odin.graph.passes.normal_form import normal_form
from odin.graph.primitives.leaves import NOISE, PLACEHOLDER
from odin.graph.primitives.scan import RESULT
from odin.graph.tensor import Tensor
from odin.native.cpu.convention import address
from odin.native.cpu.runtime import TEAM
from odin.utils import nest

# PyTorch's OpenMP threads spin for milliseconds after each op, so kernels run on those threads.
_TEAM = address(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None))
Flags = tuple[bool, ...]


def refuse_tracing(what: str) -> None:
    """PyTorch's tracers cannot see into a kernel, and would keep its result as a constant."""
    if torch.jit.is_tracing() or get_proxy_mode() is not None:
        raise NotImplementedError(
            f"torch.export, torch.onnx.export and torch.jit.trace cannot record {what}, whose "
            "kernels are not PyTorch's ops. Export a model that runs the step in a Python loop."
        )


def device_of(tensors: Sequence[torch.Tensor]) -> str:
    """Where a call runs: on the GPU of its tensors, if any of them is on one."""
    gpus = {f"gpu:{x.get_device()}" for x in tensors if not x.is_cpu}
    if len(gpus) > 1:
        raise ValueError(f"the tensors of a call are on {' and '.join(sorted(gpus))}. Use one GPU.")
    return gpus.pop() if gpus else "cpu"


class Operation:
    """Computes `outputs` from one torch tensor for each of `inputs`, differentiably.

    Each of those is a tensor or a complex pair. `only_once` is the reason why there is no second
    derivative, if there is one.
    """

    def __init__(
        self, inputs: Sequence[Any], outputs: Sequence[Any], only_once: str | None = None
    ) -> None:
        self.inputs: list[Tensor] = nest.flatten(list(inputs))
        self.outputs: list[Tensor] = nest.flatten(list(outputs))
        self.only_once = only_once
        self._has_pairs = any(isinstance(x, Complex) for x in (*inputs, *outputs))
        self._structure = list(outputs)
        self._compiled: dict[tuple[Flags, int, str], _Halves] = {}

    def __call__(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        refuse_tracing("a function or layer of to_torch")
        if not self._has_pairs:
            return self._on_real(tensors)
        parts = nest.flatten([(x.real, x.imag) if x.is_complex() else x for x in tensors])
        results = nest.unflatten(self._structure, self._on_real(parts))
        return tuple(torch.complex(*y) if isinstance(y, tuple) else y for y in results)

    def _on_real(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        recording = torch.is_grad_enabled()
        wanted = tuple([recording and x.requires_grad for x in tensors])
        key = wanted, torch.get_num_threads(), device_of(tensors)
        if key not in self._compiled:
            self._compiled[key] = _Halves(self, *key)
        halves = self._latest = self._compiled[key]
        results: tuple[torch.Tensor, ...] = _Node.apply(halves, *tensors)
        return results

    def why_not_native(self) -> str | None:
        """The reason why a loop of the latest call runs on the engine, if one does."""
        return self._latest.why_not_native

    def explain(self) -> str:
        """How the loops of the latest call run, forward and backward."""
        halves = self._latest
        backward = halves.backward.explain().splitlines()[1:] if any(halves.wanted) else []
        return "\n".join([halves.forward.explain(), *backward])


class _Halves:
    """The graph of an operation and its gradient, cut at the residuals so that no loop runs twice.

    A residual is a value of the forward half that the backward half reads.
    """

    def __init__(self, operation: Operation, wanted: Flags, threads: int, device: str) -> None:
        self.inputs, self.device = operation.inputs, device
        self.outputs = normal_form(operation.outputs)  # so its gradients are built at once
        self.only_once, self.wanted, self.threads = operation.only_once, wanted, threads
        self.targets = [x for x, want in zip(self.inputs, wanted, strict=True) if want]
        order = walk.toposort(self.outputs, set(self.inputs))
        active = walk.dependents(filter(carries_gradient, order), self.targets)
        self.cotangents = {
            i: PLACEHOLDER(dims=y.dims, dtype=y.dtype)
            for i, y in enumerate(self.outputs)
            if y in active
        }
        self.noises = [x for x in order if x.op is NOISE]
        self.gradients_from = functools.cache(self._gradients_from)
        self.whole_backward = functools.cache(self._whole_backward)
        self.gradients = self.gradients_from(tuple(self.cotangents))
        self.residuals = self._residuals(order) if self.cotangents else []
        self.forward = self._compile(self.inputs, self.outputs + self.residuals)

    def _gradients_from(self, used: tuple[int, ...]) -> dict[int, Tensor]:
        """The gradient of each input that the outputs at the positions `used` reach."""
        seeds = [(self.outputs[i], self.cotangents[i]) for i in used]
        found = dict(zip(self.targets, backpropagate(seeds, self.targets), strict=True))
        return {i: g for i, x in enumerate(self.inputs) if (g := found.get(x)) is not None}

    def _residuals(self, forward: Sequence[Tensor]) -> list[Tensor]:
        """The noises, and what else the gradients read of `forward` or of a forward loop."""
        inputs, gradients = set(self.inputs), self.gradients.values()
        order = walk.toposort(gradients, inputs)
        backward = walk.dependents(order, self.cotangents.values())
        varying = walk.dependents(order, self.inputs + self.noises) - backward - inputs
        computed = {x for x in forward if x.inputs and not x.op.view}
        kept = {x for x in varying if x in computed or x.op is RESULT}
        return self.noises + [x for x in walk.toposort(gradients, kept | inputs) if x in kept]

    def _compile(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Function:
        settings = config.override(backend="numpy", device=self.device, threads=self.threads)
        with settings, holding(TEAM, _TEAM):
            return (Function if self.device == "cpu" else GpuFunction)(inputs, outputs)

    @functools.cached_property
    def backward(self) -> Function:
        """From the inputs, the residuals and all cotangents to `gradients`."""
        given = [*self.inputs, *self.residuals, *self.cotangents.values()]
        return self._compile(given, list(self.gradients.values()))

    @functools.cached_property
    def why_not_native(self) -> str | None:
        """The reason why a loop of either half runs on the engine, if one does."""
        functions = [self.forward, self.backward] if self.cotangents else [self.forward]
        return next((why for x in functions for why in x._program.refusals), None)

    def _whole_backward(self, used: tuple[int, ...]) -> Operation:
        """From the inputs, the noises and some cotangents to gradients. It runs both halves."""
        given = [*self.inputs, *self.noises, *(self.cotangents[i] for i in used)]
        fresh = {x: PLACEHOLDER(dims=x.dims, dtype=x.dtype) for x in self.noises}
        gradients = walk.transform(list(self.gradients_from(used).values()), known=dict(fresh))
        return Operation([fresh.get(x, x) for x in given], gradients)


def _run(function: Function, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not isinstance(function, GpuFunction):
        return list(map(torch.from_numpy, function.run([x.numpy(force=True) for x in tensors])))
    import cupy

    def lent(x: torch.Tensor) -> Any:
        with torch.cuda.device_of(x):  # PyTorch exports only from its current device
            return cupy.from_dlpack(x.detach().resolve_neg())

    with function.current_device(), contextlib.ExitStack() as stack:
        if on_gpu := [x for x in tensors if x.is_cuda]:
            stack.enter_context(_as_pytorch(on_gpu[0].device))
        arrays = [x.numpy(force=True) if device_of([x]) == "cpu" else lent(x) for x in tensors]
        return [torch.from_dlpack(y) for y in function.run(arrays)]


@contextlib.contextmanager
def _as_pytorch(device: torch.device) -> Iterator[None]:
    """A block in which CuPy works on PyTorch's current stream, and takes memory from its pool.

    So neither waits for the other, and memory that one of them has freed serves both.
    """
    import cupy

    def allocate(size: int) -> Any:
        owner = torch.empty(size, dtype=torch.uint8, device=device)
        memory = cupy.cuda.UnownedMemory(owner.data_ptr(), size, owner, device.index)
        return cupy.cuda.MemoryPointer(memory, 0)

    stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream(device))
    with stream, cupy.cuda.using_allocator(allocate):
        yield


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, halves: _Halves, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with contextlib.ExitStack() as stack:
            if halves.noises:
                seed = int(torch.randint(1 << 62, (), device="cpu"))
                stack.enter_context(randomness.using(randomness.RandomSource([seed])))
            results = _run(halves.forward, tensors)
        outputs = results[: len(halves.outputs)]
        ctx.halves, ctx.kinds = halves, [(y.shape, y.dtype, y.device) for y in outputs]
        ctx.save_for_backward(*tensors, *results[len(outputs) :])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[y for i, y in enumerate(outputs) if i not in halves.cotangents]
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *arrived: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        halves, saved = ctx.halves, ctx.saved_tensors
        used = tuple(i for i in halves.cotangents if arrived[i] is not None)
        # As in PyTorch, an input that only unused outputs need gets None, which optimizers skip.
        reached, found = halves.gradients_from(used), None
        if not torch.is_grad_enabled():
            found = _from_residuals(halves, saved, arrived, ctx.kinds, used)
        elif halves.only_once:
            raise NotImplementedError(
                f"there is no second derivative (create_graph=True) of {halves.only_once}. "
                "Run the cell in a Python loop for that term."
            )
        if found is None:
            given = [*saved[: len(halves.inputs + halves.noises)], *(arrived[i] for i in used)]
            found = dict(zip(reached, halves.whole_backward(used)(given), strict=True))
        return None, *[found[i] if i in reached else None for i in range(len(halves.inputs))]


def _from_residuals(
    halves: _Halves,
    saved: Sequence[torch.Tensor],
    arrived: Sequence[torch.Tensor | None],
    kinds: Sequence[tuple[torch.Size, torch.dtype, torch.device]],
    used: tuple[int, ...],
) -> dict[int, torch.Tensor] | None:
    """The gradients, with zeros for unused outputs. None if such a zero may have become a NaN."""
    cotangents = [
        arrived[i] if i in used else torch.zeros((), dtype=dtype, device=device).expand(shape)
        for i, (shape, dtype, device) in enumerate(kinds)
        if i in halves.cotangents
    ]
    found = _run(halves.backward, [*saved, *cotangents])
    if len(used) < len(cotangents) and any(x.numel() and math.isnan(x.max()) for x in found):
        return None
    return dict(zip(halves.gradients, found, strict=True))
