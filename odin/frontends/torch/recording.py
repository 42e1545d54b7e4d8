"""Run a PyTorch cell once, and record its ATen ops and all that a graph could not honour.

The ops come from a dispatch mode, as they do in `make_fx`. The tensors are real, so the run goes on
past a problem and all are found. Python's profiler hook shows where an `autograd.Function` runs.
"""

import contextlib
import dataclasses
import gc
import inspect
import itertools
import math
import random
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from odin.frontends.torch.aten import COMPLEX, ELEMENTWISE, OPS, TAKE_TENSORS
from odin.frontends.torch.dtypes import DTYPE_NAMES
from odin.frontends.torch.names import Names
from odin.frontends.torch.places import is_cells, place
from odin.frontends.torch.program import Custom, PlainNumber, Recording, Ref, Step, refs
from odin.frontends.torch.short_time import SHORT_TIME
from odin.frontends.torch.snapshot import Snapshot
from odin.utils import nest

# The shape, the dtype and the device of each output of an `autograd.Function` that is a tensor.
Cotangents = tuple[tuple[torch.Size, torch.dtype, torch.device] | None, ...]

_PACKS = torch.autograd.graph.saved_tensors_hooks.__enter__.__code__
_HOOKS = ("register_hook", "register_prehook", "retain_grad")
_READS = ("tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "apply_")
_VALUES = ("_local_scalar_dense", "equal", "allclose")
_SIZES = ("size", "numel", "nelement", "__len__", "__iter__")
TO_PYTHON = ("item", "__bool__", "__int__", "__float__", "tolist", "equal", "allclose")
_FROM_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor")
_IGNORED = ("layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit", "out")
_EXACT = frozenset({bool, int, str, type(None), type(...)})
_EXACT |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
BRANCH = "it reads a tensor's value in Python, as a branch on it does. Choose with torch.where"
_OFFSET = "its backward turns a zero gradient into another. Add such a penalty to the loss"
_COUNT = "it reads the size of x[mask], which depends on values. Use mask.sum()"
_STALE = "its backward reads a tensor that was changed in place. Clone it"
BUFFER = (
    "it changes a parameter or buffer in place, so it carries state by itself. Pass that in "
    "`state`; put batch norm in eval(), or use LayerNorm"
)
QUANTIZED = "its weights are quantized, and kernels take floats. Leave the cell out of that"
HOOK = "a backward hook would not run. Change a gradient with an autograd.Function"


@dataclasses.dataclass
class _FunctionCall:
    """A call of an `autograd.Function`."""

    frame: types.FrameType | None  # of its `forward` or `setup_context`, while that runs
    ctx: Any
    args: Sequence[Any]
    results: tuple[Any, ...] = ()  # as it returned them, before autograd had them
    made: int = 0  # the number of slots at that time
    live: Sequence[int] = ()  # the positions of the results that have a gradient

    def kinds(self) -> Cotangents:
        return tuple(
            (y.shape, y.dtype, y.device) if torch.is_tensor(y) else None for y in self.results
        )


def argument_key(x: Any, item_key: Callable[[Any], Any]) -> Any:
    """A plain argument, or a container, in a form that compares. None for anything else."""
    kind = type(x)
    if kind in _EXACT:
        return kind, x
    if isinstance(x, float):
        return x.hex()  # so that NaN equals itself, and -0.0 differs from 0.0
    if isinstance(x, complex):
        return x.real.hex(), x.imag.hex()
    if isinstance(x, tuple | list):
        return kind, *map(item_key, x)
    if isinstance(x, dict):
        return *x, *map(item_key, x.values())
    if kind is slice:
        return kind, item_key((x.start, x.stop, x.step))
    if isinstance(x, np.integer | np.float32 | np.bool_):
        return kind, item_key(x.item())
    return None


def _without_tensors(x: Any) -> Any:
    return argument_key(x, _without_tensors)


def cotangents_key(y: torch.Tensor) -> tuple[Any, ...]:
    """What tells the `Cotangents` of the `autograd.Function` that has made `y`."""
    return type(y.grad_fn), y.output_nr, y.shape, y.dtype, y.device


def zeros_for(kinds: Cotangents) -> list[Any]:
    """The arguments for a backward."""
    return [kind and torch.zeros(kind[0], dtype=kind[1], device=kind[2]) for kind in kinds]


class Recorder(TorchDispatchMode):
    """One run. The `inputs` have the first slots, and `outside` holds the other tensors it read."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.calls: list[tuple[Any, ...]] = []  # of torch functions, from Python
        self.problems: dict[tuple[str, str], None] = {}  # what, where
        self.outside: dict[int, torch.Tensor] = {}
        self.first_use: dict[int, str] = {}
        self.ran: dict[types.CodeType, dict[str, Any]] = {}  # the cell's code, with its globals
        self._ran_names = Names(is_complete=True)
        self.cotangents: dict[Hashable, Cotangents] = {}
        self.hides_calls = False  # whether an op came from no torch function, as in TorchScript
        self.draws = False
        self._recording = torch.is_grad_enabled()
        self._tensors: list[torch.Tensor] = []
        self._slots: dict[int, int] = {}  # by the tensor's id
        self._aliases: list[torch.Tensor] = []  # others that have a slot, so their ids stay in use
        self._base: list[int] = []  # the slot that each is a differentiable view of, or itself
        self._memory: list[int] = []  # the first slot that has the same memory
        self._varying: set[int] = set()  # the memory that follows from more than buffers
        self._picked: set[int] = set()  # the slots whose size depends on a mask's values
        self._overwritten: dict[int, str] = {}  # bases that were written behind autograd's back
        self._written: dict[int, int] = {}  # by memory: the number of steps at its last write
        self._made_by: dict[int, list[int]] = {}  # by memory: the `calls` that have returned it
        self._tracked: set[int] = set()
        self._resolved: set[int] = set()  # copies of conjugate views, which autograd does not see
        self._numbers = itertools.count()
        self._in_call: str | None = None  # the torch function that is running
        self._is_paused = False
        self._function: _FunctionCall | None = None  # until autograd has its results
        self._functions: dict[int, _FunctionCall] = {}  # by the position of their steps
        self._in_backward = False
        for x in inputs:
            self._new(x, varies=True, tracked=True)

    def run(self, call: Callable[[], Any]) -> Recording:
        """Record `call`, which returns a nest of tensors."""
        with self.recording():
            return self.finish(call())

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """A block whose ops are recorded."""
        with self, _Calls(self), profiling(self._profile):
            yield

    def finish(self, result: Any) -> Recording:
        """End the run inside that block. `result` is a nest of tensors."""
        self._end_function()
        with self._paused():
            results = self._argument(nest.flatten(result))
        self._in_backward = True
        for position, function in self._functions.items():
            self._backward(position, function)
        return Recording(tuple(self.steps), tuple(self.outside), results)

    def has_made(self, x: torch.Tensor) -> bool:
        """Whether `x` is an input of this run, or was computed in it."""
        return id(x) in self._slots and self._slots[id(x)] not in self.outside

    def snapshot(self, roots: dict[str, Any]) -> Snapshot:
        """All that the code which has run can reach from `roots`, and from its globals."""
        with profiling(None):
            for code, scope in self.ran.items():
                self._ran_names.add_code(code, scope)
            return Snapshot(roots, self._ran_names)

    @property
    def names_random(self) -> bool:
        """Whether the code that ran names `random`, from which it may come to draw."""
        return any("random" in code.co_names for code in self.ran)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """A block of the recorder's own, whose calls and ops are not the cell's."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def refuse(self, what: str, where: str | None = None) -> None:
        """Note a problem, by default at the line that is running."""
        self.problems[what, where or place()] = None

    def _read(self, tensors: Sequence[torch.Tensor]) -> None:
        """Python gets these values. That is sound if they follow from buffers alone."""
        if self._varies(tensors):
            self.refuse(BRANCH)
        # Where PyTorch itself reads a value, as in x[:, :buffer], only its ops show the effect.
        self.hides_calls |= bool(tensors) and self._in_call not in TO_PYTHON

    def _varies(self, tensors: Sequence[torch.Tensor]) -> bool:
        return not self._varying.isdisjoint([self._memory[self._slot(x)] for x in tensors])

    def _new(self, x: torch.Tensor, varies: bool, tracked: bool, like: int | None = None) -> int:
        """A slot for `x`, which has the memory of `like`. If `tracked` it is a view of that too."""
        slot = self._slots[id(x)] = len(self._tensors)
        self._tensors.append(x)
        self._base.append(self._base[like] if like is not None and tracked else slot)
        self._memory.append(slot if like is None else self._memory[like])
        if varies:
            self._varying.add(self._memory[slot])
        if tracked:
            self._tracked.add(slot)
        return slot

    def _slot(self, x: torch.Tensor) -> int:
        if id(x) not in self._slots:
            slot = self._new(x, varies=x.requires_grad, tracked=True)
            self.outside[slot], self.first_use[slot] = x, place()
        return self._slots[id(x)]

    def _argument(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return tuple(map(self._argument, x))
        if isinstance(x, torch.dtype):
            return DTYPE_NAMES.get(x, x)
        if not isinstance(x, torch.Tensor):
            return math.nan if isinstance(x, float) and math.isnan(x) else x  # one NaN compares
        slot = self._slot(x)
        tracked = (x.requires_grad or slot in self._resolved) and torch.is_grad_enabled()
        if x.dtype not in DTYPE_NAMES:
            self.refuse(f"it computes in {x.dtype}. Use {', '.join(DTYPE_NAMES.values())}")
        if where := self._overwritten.get(self._base[slot]):
            self.refuse(
                "it changes a tensor in place where autograd does not see it, and uses it again. "
                "Compute a new tensor; for a straight-through gradient, x + (y - x).detach()",
                where,
            )
        if tracked and self._base[slot] not in self._tracked and x.grad_fn is not None:
            self.refuse(f"the gradient {x.grad_fn.name()} is not written in Python")
        return Ref(slot, tracked)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Python calls a torch function. Some of those reveal themselves by no ATen op."""
        if self._is_paused:
            return function(*args, **kwargs)
        if torch.is_grad_enabled():  # the profiler misses an `apply` that C code has called
            self._end_function()
        name = function.__name__
        if name == "__set__" and function.__self__.__name__ in ("data", "grad"):
            self.refuse(
                f"it assigns to a tensor's .{function.__self__.__name__}. Compute a new tensor"
            )
            return None
        is_shape = name == "__get__" and function.__self__.__name__ == "shape"
        code = getattr(function, "__code__", None)
        self.hides_calls |= code is not None and is_cells(code.co_filename)
        start, self._in_call = len(self.steps), name
        try:
            self._check_call("size" if is_shape else name, args, kwargs)
            if function in SHORT_TIME:
                with self._paused():
                    function(*args, **kwargs)  # it raises for arguments that do not fit
                function = SHORT_TIME[function]
            result = function(*args, **kwargs)
        finally:
            self._in_call = None
        made = [x for x in nest.flatten(result) if isinstance(x, torch.Tensor)]
        if made or len(self.steps) > start:
            for x in made:
                if id(x) in self._slots:
                    memory = self._memory[self._slots[id(x)]]
                    self._made_by.setdefault(memory, []).append(len(self.calls))
            ranks = [x.ndim for x in made]
            self.calls.append((name, place(), _without_tensors([args, kwargs]), *ranks))
        return result

    def _check_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name in _HOOKS:
            self.refuse(HOOK)
        elif name in _READS:
            self._read(args[:1])
        elif name in _SIZES and args and self._slots.get(id(args[0])) in self._picked:
            self.refuse(_COUNT)
        elif name in _FROM_LISTS:
            listed = nest.flatten([x for x in (*args, *kwargs.values()) if not torch.is_tensor(x)])
            self._read([x for x in listed if torch.is_tensor(x)])
        elif name == "tensor_split":  # it reads its positions by no op
            self._read([x for x in (*args[1:], *kwargs.values()) if torch.is_tensor(x)])
        elif name in ("grad", "backward"):
            self.refuse("it runs autograd itself. Write that derivative out")
        elif name == "one_hot" and [*args, kwargs.get("num_classes", -1)][1] < 0:
            self._read([*args, *kwargs.values()][:1])

    def __torch_dispatch__(
        self, op: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._is_paused:
            return op(*args, **(kwargs or {}))
        self.hides_calls |= self._in_call is None
        with self._paused():
            if op is torch.ops.aten.lift_fresh.default:
                self._constant(args[0])
                return op(*args)
            return self._op(op, args, kwargs or {})

    def _constant(self, x: torch.Tensor) -> None:
        """Record a tensor that was made from numbers."""
        if not self._in_call:  # torch.Tensor([y]) reads y unseen, so go by the values
            single = [y for y in self._tensors if y.numel() == 1]
            self._read([y for y in single if x.eq(y.detach().to(x.device, x.dtype)).any()])
        data = x.numpy(force=True).tobytes() if x.dtype in DTYPE_NAMES else b""
        shape = tuple(x.shape)
        number = PlainNumber(next(self._numbers), data, DTYPE_NAMES.get(x.dtype, ""), shape)
        slot = self._new(x, varies=False, tracked=False)
        self._add("constant", "new", (number, shape), (), [slot])

    def _number(self, x: Any) -> Any:
        if type(x) not in (int, float):
            return x
        return PlainNumber(next(self._numbers), x, np.array(x).dtype.name, ())

    def _op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.name().removeprefix("aten::").partition(".")[0]
        operands = [x for x in nest.flatten([args, kwargs]) if isinstance(x, torch.Tensor)]
        if self._in_call == "one_hot" and name in ("aminmax", *_VALUES):
            return op(*args, **kwargs)  # only checks
        if name in _VALUES:
            self._read(operands)
            return op(*args, **kwargs)
        is_picked = not self._picked.isdisjoint(map(self._slot, operands))
        if is_picked and name == "view" and self._in_call == "__setitem__":
            result = op(*args)  # PyTorch drops the axis if the mask happens to pick one element
            self._slots[id(result)] = self._slot(args[0])
            self._aliases.append(result)
            return result
        with torch.set_grad_enabled(torch.is_grad_enabled() and name != "detach"):
            given = self._argument(args)
        options = {k: self._argument(v) for k, v in kwargs.items() if v is not None}
        options = {k: v for k, v in options.items() if k not in _IGNORED}
        draws = torch.Tag.nondeterministic_seeded in op.tags
        varies = self._varies(operands) or draws
        self.draws |= draws
        reshapes = torch.Tag.inplace_view in op.tags
        target = args[0] if torch.Tag.inplace in op.tags and not reshapes else kwargs.get("out")
        name = name if name in OPS else name.removesuffix("_")
        self._check_op(op, name, options)
        if name in TAKE_TENSORS:
            given = tuple(map(self._number, given))
            options = {key: self._number(value) for key, value in options.items()}
        if name == "native_batch_norm" and args[5] and args[3] is not None:
            self.refuse(BUFFER)
            args = (*args[:3], None, None, *args[5:])  # so that the buffers stay as they are
        if isinstance(target, torch.Tensor):
            kind = "write" if torch.is_grad_enabled() or not target.requires_grad else "overwrite"
            slots = [self._write(target, varies)]
            result = target if self._memory[slots[0]] in self.outside else op(*args, **kwargs)
        else:
            # The loop raises for the steps that really run, which this one may not be.
            result = None if name == "_linalg_check_errors" else op(*args, **kwargs)
            # Autograd treats the parts of unsafe_split as new tensors, and so may we.
            like = given[0].slot if op.is_view or reshapes else None
            is_view = like is not None and self._keeps_gradient(name, args[0])
            kind = "view" if is_view else "new"
            name = "alias" if is_view and name == "detach" else name
            tracked = is_view or any(x.tracked for x in refs((given, tuple(options.values()))))
            varies = varies and name != "_is_all_true"  # a check of arguments, which the loop makes
            made = [x for x in nest.flatten(result) if isinstance(x, torch.Tensor)]
            slots = [self._new(x, varies, tracked, like) for x in made]
            if name == "clone" and (args[0].is_conj() or args[0].is_neg()):
                self._resolved.update(slots)
            masks = [i for i in args[1] if i is not None] if name == "index" else []
            if (is_picked and name in ELEMENTWISE) or any(i.dtype is torch.bool for i in masks):
                self._picked.update(slots)
        self._add(name, kind, given, tuple(options.items()), slots)
        return result

    def _keeps_gradient(self, name: str, x: torch.Tensor) -> bool:
        """Whether a write to a view of `x` is one to `x` for autograd too, if there is any."""
        if not self._recording:
            return True
        return name != "detach" and (torch.is_grad_enabled() or not x.requires_grad)

    def _check_op(self, op: Any, name: str, options: dict[str, Any]) -> None:
        if name.startswith(("quantized", "_quantized")):
            self.refuse(QUANTIZED)
        elif name not in OPS and name not in COMPLEX:
            self.refuse(f"the bridge has no rule for the op {op}. Write it with other ops")
        if options.pop("generator", None):
            self.refuse(
                "it draws from its own generator. Leave that out, and use torch.manual_seed"
            )

    def _add(self, name: str, kind: str, args: Any, options: Any, slots: list[int]) -> None:
        results = tuple((i, DTYPE_NAMES.get(self._tensors[i].dtype, "")) for i in slots)
        self.steps.append(Step(name, kind, args, options, results, place()))

    def _may_write(self, x: torch.Tensor) -> bool:
        """Whether a write into this tensor from outside can be honoured."""
        return False

    def _write(self, x: torch.Tensor, varies: bool) -> int:
        slot = self._slot(x)
        base, memory = self._base[slot], self._memory[slot]
        if memory in self.outside and not self._may_write(x):
            self.refuse(BUFFER)
            return slot
        if varies:
            self._varying.add(memory)
        self._written[memory] = len(self.steps)
        if memory in self._made_by:  # whether those calls copy may depend on the batch size
            self.calls.append(("write", *self._made_by[memory]))
        for other, shared in enumerate(self._memory):
            if shared == memory and self._base[other] != base:
                self._overwritten[self._base[other]] = place()
        if torch.is_grad_enabled():
            self._tracked.add(base)
        return slot

    def _profile(self, frame: types.FrameType, event: str, value: Any) -> None:
        if self._is_paused:
            return
        if event == "call":
            self._entered(frame)
        elif event == "return" and (function := self._function) and frame is function.frame:
            if frame.f_code.co_name == "setup_context":
                function.args, value = function.args
            function.results = value if isinstance(value, tuple) else (value,)
            function.frame, function.made = None, len(self._tensors)
        elif event == "c_return" and value.__name__ == "apply":
            self._end_function()
        elif event == "c_call" and value.__name__ in _HOOKS:
            self.refuse(HOOK, place(frame))
        elif event == "c_call" and isinstance(value.__self__, random.Random):
            self.refuse("it draws from Python's `random`. Use torch.rand", place(frame))

    def _entered(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if is_cells(code.co_filename):
            self.ran[code] = frame.f_globals
        elif code is _PACKS and frame.f_back and is_cells(frame.f_back.f_code.co_filename):
            self.refuse(HOOK, place(frame))
        in_forward = self._function and self._function.frame
        if in_forward or self._in_backward or torch.is_grad_enabled() or not self._recording:
            return
        # The `forward` or `setup_context` of an autograd.Function gets its context first.
        names, rest, _, values = inspect.getargvalues(frame)
        given = [*(values.get(name) for name in names), *(values.get(rest, ()) if rest else ())]
        if given and isinstance(given[0], FunctionCtx) and not code.co_name.startswith("__"):
            self._end_function()
            self._function = _FunctionCall(frame, given[0], given[1:])

    def _end_function(self) -> None:
        """Add a `Custom` step. Its backward is recorded last, as it would run in training."""
        function = self._function
        if function is None or function.frame is not None:
            return
        self._function, ctx = None, function.ctx
        with self._paused():
            # For an input that is returned as it is, autograd has made a view.
            tensors = [*filter(torch.is_tensor, function.results), *self._tensors[function.made :]]
            live = {y.output_nr: y for y in tensors if y.grad_fn is ctx}
            where = f"{ctx.name().removesuffix('Backward')} at {place()}"
            if not live:
                if ctx.next_functions and any(y.grad_fn for y in tensors):
                    self.refuse("it changes a view in place. Return a new tensor", where)
                return
            function.live = sorted(live)
            outputs = tuple(self._slot(live[i]) for i in function.live)
            self._tracked.update(self._base[slot] for slot in outputs)
            inputs = self._argument(list(itertools.compress(function.args, ctx.needs_input_grad)))
            self._note_cotangents(live.values(), function.kinds())
        self._functions[len(self.steps)] = function
        self.steps.append(Custom(inputs, outputs, (), (), (), where))

    def _note_cotangents(self, results: Iterable[torch.Tensor], kinds: Cotangents) -> None:
        self.cotangents |= {cotangents_key(y): kinds for y in results}

    def _backward(self, position: int, function: _FunctionCall) -> None:
        """Record the backward of the `Custom` step at `position`."""
        custom, wanted = self.steps[position], function.ctx.needs_input_grad
        start, first = len(self.steps), len(self._tensors)
        with torch.no_grad():
            given = zeros_for(function.kinds())
            slots = tuple(self._new(given[i], varies=True, tracked=False) for i in function.live)
            changed = {memory for memory, at in self._written.items() if position < at < start}
            found = function.ctx.apply(*given)
            found = found if isinstance(found, tuple) else (found,)
            if len(found) < (count := len(wanted)):
                raise TypeError(f"the backward of {custom.place} must return {count} gradients")
            pairs = [(function.args[i], found[i]) for i in range(count) if wanted[i]]
            with self._paused():  # the loop has zeros for unused values
                if any(g is not None and g.nan_to_num().any() for _, g in pairs):
                    self.refuse(_OFFSET, custom.place)
            gradients = self._argument(
                [g if g is None else g.sum_to_size(x.shape) for x, g in pairs]
            )
        steps, self.steps[start:] = tuple(self.steps[start:]), []
        used = {x.slot for step in steps for x in refs(step.args) if x.slot < first}
        if any(self._memory[slot] in changed for slot in used):
            self.refuse(_STALE, custom.place)
        self.steps[position] = custom._replace(cotangents=slots, steps=steps, gradients=gradients)


@contextlib.contextmanager
def profiling(hook: Callable[..., None] | None) -> Iterator[None]:
    """A block in which `hook` is Python's profiler. One that was running goes on afterwards.

    The garbage collector waits, or its callbacks and finalizers would pass for the cell's code.
    """
    previous: Any = sys.getprofile()
    collects = gc.isenabled()
    gc.disable()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if collects:
            gc.enable()
        if hasattr(previous, "enable"):  # cProfile is C code
            previous.enable()


class _Calls(TorchFunctionMode):
    """Shows a recorder the torch functions that Python calls."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self._recorder.call(function, args, kwargs or {})
