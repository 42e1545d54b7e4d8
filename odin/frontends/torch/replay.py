"""Build the graph of a recorded step. Writes in place become new values, and views follow them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from odin import backend as K, config
from odin.frontends import pairs
from odin.frontends.pairs import PARTS, Complex
from odin.frontends.torch.aten import COMPLEX, ELEMENTWISE, FAILURES, OPS, TAKE_DTYPE, TAKE_TENSORS
from odin.frontends.torch.aten.rules import require
from odin.frontends.torch.dtypes import DTYPE_NAMES
from odin.frontends.torch.program import Custom, Formula, PlainNumber, Ref, Step, refs
from odin.graph.autodiff import backpropagate
from odin.graph.dtypes import FLOATS, INTEGERS
from odin.graph.ops.coerce import as_tensor
from odin.graph.passes.simplify import simplify
from odin.graph.primitives.leaves import argument, size_tensor
from odin.graph.sizes import Size, product
from odin.graph.tensor import Tensor
from odin.utils import nest

View = functools.partial[Any]  # of `_part`
_HALF = 1 << 32
_PICKED = (
    "the shape of x[mask] depends on values, so it serves only in y[mask] = f(x[mask]), element "
    "by element. Use torch.where"
)
_COMPLEX_PICKED = "complex tensors with x[mask]. Use torch.where"


class _Picked(NamedTuple):
    """Stands for `x[mask]`: a value of the mask's shape, of which only that part counts."""

    value: Tensor
    mask: Tensor


class _LeftOut(NamedTuple):
    """Stands for a result that its rule does not give, and for all that is made from it."""

    reason: str
    failures: Sequence["Failure"] = ()  # for an `info` of linear algebra, should it be checked


class Failure(NamedTuple):
    """PyTorch would raise an `error` with this `message` if any of `where` is true."""

    where: Tensor
    error: type[Exception]
    message: str


class Replay:
    """The value of each slot, and of each number that is an input. Views are taken when read."""

    def __init__(
        self, values: Mapping[Any, Any], views: Mapping[int, tuple[int, View]] | None = None
    ) -> None:
        self._values, self._views = dict(values), dict(views or {})
        self.failures: list[Failure] = []

    def copy(self) -> Self:
        """One that goes on from here by itself, with no failures yet."""
        return type(self)(self._values, self._views)

    def put(self, slot: Any, value: Any) -> None:
        """Give `slot` a value of its own, so that it is no view."""
        self._views.pop(slot, None)
        self._values[slot] = value

    def run(self, steps: Sequence[Step | Custom]) -> None:
        """Apply `steps`. Raises NotImplementedError for a use of an op that its rule lacks."""
        for step in steps:
            if isinstance(step, Custom):
                self._custom(step)
                continue
            try:
                self._step(step)
            except (NotImplementedError, TypeError, ValueError) as error:
                raise NotImplementedError(
                    f"the bridge cannot run aten.{step.name} at {step.place}:\n  {error}"
                ) from error

    def get(self, x: Any) -> Any:
        """An argument of a step, with tensors in place of references and sizes."""
        if isinstance(x, Ref):
            value = self._read(x.slot)
            return value if x.tracked else _each(_detached, value)
        if isinstance(x, PlainNumber):
            return self._values[x] if x in self._values else self.get(x.value)
        if isinstance(x, Formula):
            operands = [as_tensor(y, "float64") for y in self.get(x.operands)]
            return operands[0] if x.name == "float" else getattr(K, x.name)(*operands)
        if isinstance(x, tuple):
            return tuple(map(self.get, x))
        return size_tensor(x) if isinstance(x, Size) else x

    def tensor(self, x: Ref) -> Any:
        """A result of the cell or of a backward: a tensor, or a complex pair."""
        if not isinstance(value := self.get(x), Tensor | Complex):
            why = _PICKED if isinstance(value, _Picked) else value.reason
            raise NotImplementedError(f"the bridge cannot run this code: {why}.")
        return value

    def _read(self, slot: int) -> Any:
        if slot in self._views:
            base, view = self._views[slot]
            whole = self._read(base)
            return view(whole) if isinstance(whole, Complex) else _each(view, whole)
        return self._values[slot]

    def _write(self, slot: int, value: Any) -> None:
        while slot in self._views:
            slot, view = self._views[slot]
            require(view.args[0] is not OPS["unfold"], "a write to windows, which may overlap")
            value = _put_back(self._read(slot), view, value)
        self._values[slot] = value

    def _step(self, step: Step) -> None:
        if step.name == "_linalg_check_errors":
            self.failures += self._read(step.args[0].slot).failures
        if not step.results:
            return
        dtypes = [dtype for _, dtype in step.results]
        default = DTYPE_NAMES[torch.get_default_dtype()]
        floatx = dtypes[0] if dtypes[0] in FLOATS else PARTS.get(dtypes[0], default)
        args, options = self._arguments(step, floatx)
        dtype = options.pop("dtype", None)
        failures: list[Failure] = []
        is_complex = dtypes[0] in PARTS or bool(refs((args, *options.values()), Complex | complex))
        require(not (is_complex and refs(args, _Picked)), _COMPLEX_PICKED)
        rule = self._rule(step.name, is_complex)

        def apply(*args: Any) -> list[Tensor]:
            if dtype and isinstance(step.args[0], Ref) and step.name not in TAKE_DTYPE:
                args = (_as_operand(args[0], dtype), *args[1:])
            extra = {"dtype": dtypes[0]} if step.name in TAKE_DTYPE else {}
            with config.override(floatx=floatx):
                results = _listed(rule(*args, **options, **extra))
                check = None if is_complex else FAILURES.get(step.name)
                if check and (found := check(*args, **options)):
                    where, error, what = found
                    failures.append(Failure(where, error, f"{what}, at {step.place}"))
            return [pairs.cast(y, kind) for y, kind in zip(results, dtypes, strict=False)]

        lacking = [y for x in refs(step.args) if isinstance(y := self._read(x.slot), _LeftOut)]
        results = [] if lacking or not dtypes[0] else _with_picked(step.name, apply, args)
        reason = f"it uses a further result of aten.{step.name} at {step.place}"
        lacking.append(_LeftOut(reason, failures))
        if not step.name.endswith("_ex") or options.get("check_errors"):
            self.failures += failures
        for i, (slot, _) in enumerate(step.results):
            result = results[i] if i < len(results) else lacking[0]
            if step.kind == "view" and isinstance(result, Tensor | Complex):
                view = functools.partial(_part, rule, args[1:], i)
                self._views[slot] = step.args[0].slot, view
            elif step.kind == "write":
                self._write(slot, result)
            elif step.kind == "overwrite":
                self._write(slot, _straight_through(self._read(slot), result))
            else:
                self._values[slot] = result

    def _rule(self, name: str, is_complex: bool) -> Callable[..., Any]:
        require(name in COMPLEX or not is_complex, "complex tensors in this op")
        return (COMPLEX if is_complex else OPS)[name]

    def _arguments(self, step: Step, floatx: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and the options. Element by element, they get one dtype, as in PyTorch."""
        args, options = self.get(step.args), {name: self.get(x) for name, x in step.options}
        if step.name not in ELEMENTWISE and step.name not in TAKE_TENSORS:
            return args, options
        # A `PlainNumber` widens nothing, even as an input.
        operands = [_unpicked(self._read(x.slot)) for x in refs(step.args)]
        operands = [x.real if isinstance(x, Complex) else x for x in operands]
        common = _common_float([x for x in operands if isinstance(x, Tensor)]) or floatx
        # An op that gives floats converts its integers before it does anything else.
        kinds = FLOATS + INTEGERS if step.results[0][1] in (*FLOATS, *PARTS) else FLOATS

        def converted(x: Any) -> Any:
            return _each(lambda y: K.cast(y, common) if y.dtype in kinds else y, x)

        return tuple(map(converted, args)), {name: converted(x) for name, x in options.items()}

    def _custom(self, step: Custom) -> None:
        later = self.copy()
        ys = [self.tensor(Ref(slot, False)) for slot in step.outputs]

        def backward(dys: list[Tensor]) -> Any:
            later._values |= zip(step.cotangents, dys, strict=True)
            later.run(step.steps)
            gradients = tuple(x and later.tensor(x) for x in step.gradients)
            return gradients[0] if len(gradients) == 1 else gradients

        results = K.custom_gradient(lambda *xs: (ys, backward))(*map(self.tensor, step.inputs))
        for slot, result in zip(step.outputs, results, strict=True):
            self.put(slot, result)


@K.custom_gradient
def _straight_through(old: Tensor, new: Tensor) -> Any:
    return new, lambda gradient: (gradient, None)


def _as_operand(x: Any, dtype: str) -> Any:
    """`x` for an op that is to compute in `dtype`."""
    return _each(lambda part: K.cast(part, dtype), x) if dtype in FLOATS else pairs.cast(x, dtype)


def _listed(results: Any) -> list[Any]:
    """What a rule gave, as a list of its results."""
    is_several = isinstance(results, list | tuple) and not isinstance(results, Complex)
    return list(results) if is_several else [results]


def _common_float(tensors: Sequence[Tensor]) -> str | None:
    """The widest float. One without axes does not widen one that has some."""
    floats = [x for x in tensors if x.dtype in FLOATS]
    return max(floats, key=lambda x: (x.ndim > 0, x.dtype)).dtype if floats else None


def _unpicked(x: Any) -> Any:
    return x.value if isinstance(x, _Picked) else x


def _part(rule: Callable[..., Any], args: Sequence[Any], index: int, x: Tensor) -> Any:
    return _listed(rule(x, *args))[index]


def _detached(x: Tensor) -> Tensor:
    return K.stop_gradient(x) if x.dtype in FLOATS else x


def _each(function: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, _Picked):
        return x._replace(value=function(x.value))
    return nest.map_leaves(function, x) if isinstance(x, Tensor | Complex) else x


def _with_picked(name: str, apply: Callable[..., list[Tensor]], args: Any) -> Sequence[Any]:
    """`apply(*args)`, where an index may be a mask, and an argument the `x[mask]` that it gave."""
    indices = args[1] if name in ("index", "index_put") else ()
    masks = [x for x in indices if x is not None and x.dtype == "bool"]
    picked = [x for x in args if isinstance(x, _Picked)]
    if not masks and not picked:
        return apply(*args)
    if isinstance(args[0], Complex) and name == "index_put":
        real = functools.partial(_with_picked, name, apply)
        return [pairs.linear(lambda x, y: real((x, indices, y, *args[3:]))[0], args[0], args[2])]
    require(not refs(args, Complex), _COMPLEX_PICKED)
    mask, *others = masks + [x.mask for x in picked]
    plain = tuple(map(_unpicked, args))
    operands = [x for x in args[1 if masks else 0 :] if isinstance(x, Tensor)]
    if len(set(simplify([mask, *others]))) > 1 or any(x.dims not in ((), (1,)) for x in operands):
        raise NotImplementedError(_PICKED)
    if masks and all(x is None for x in indices[:-1]):
        x = plain[0]
        after = x.ndim - len(indices) + 1 - mask.ndim
        spread = K.reshape(mask, mask.dims + (1,) * after)
        if name == "index_put":
            return [K.where(spread, plain[2] + x if any(args[3:]) else plain[2], x)]
        if mask.ndim == x.ndim and not picked:
            return [_Picked(x, mask)]
    elif name in ELEMENTWISE:
        # What the other places compute, such as NaN, must reach no gradient and fail no check.
        guarded = [K.where(mask, x, True) if isinstance(x, Tensor) else x for x in plain]
        return [_Picked(apply(*guarded)[0], mask)]
    raise NotImplementedError(_PICKED)


def _put_back(base: Any, view: View, value: Any) -> Any:
    """`base` with `value` in the part that `view` shows. A view's gradient is its inverse."""
    olds, news = nest.flatten(base), nest.flatten(value)  # two each, if they are complex
    dtype = olds[0].dtype if olds[0].dtype in FLOATS else "float64"
    wholes = [argument(x.dims, dtype) for x in olds]
    shown = nest.flatten(view(nest.unflatten(base, wholes)))

    def spread(xs: Sequence[Tensor]) -> list[Any]:
        seeds = [K.broadcast_to(K.cast(x, dtype), shown[0].dims) for x in xs]
        return backpropagate(list(zip(shown, seeds, strict=True)), wholes)

    if base.dtype == "int64":  # a float64 holds only half of it
        high, low = (K.cast(spread([x])[0], "int64") for x in (value // _HALF, value % _HALF))
        moved = [high * _HALF + low]
    else:
        moved = [K.cast(x, olds[0].dtype) for x in spread(news)]
    if len(shown) * product(shown[0].dims) != len(olds) * product(base.dims):
        hits = spread([K.ones(())] * len(shown))
        triples = zip(hits, moved, olds, strict=True)
        moved = [K.where(K.not_equal(hit, 0), new, old) for hit, new, old in triples]
    return nest.unflatten(base, moved)
