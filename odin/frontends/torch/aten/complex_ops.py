"""Rules for the ops that take or give complex tensors, which are pairs of real ones."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from odin import backend as K
from odin.frontends import pairs
from odin.frontends.pairs import Complex
from odin.frontends.torch.aten import (
    creation,
    elementwise,
    layout,
    products,
    reductions,
    spatial,
)
from odin.frontends.torch.aten.rules import Rule, is_one, require, table
from odin.graph.tensor import Tensor
from odin.utils import nest

_REAL = elementwise.RULES | layout.RULES | products.RULES | reductions.RULES | creation.RULES
_REAL |= spatial.RULES
_MADE_REAL = "zeros ones eye new_zeros new_ones empty empty_like new_empty"  # and then cast
_MOST_PRODUCTS = 64  # the largest exponent that is multiplied out


def _on_each_part(names: str, *positions: int) -> dict[str, Rule]:
    """Ops that only move, pick and add the values in their arguments at these `positions`."""

    def part_of(x: Any, which: int) -> Any:
        if type(x) is tuple:  # the list of `cat`
            return tuple(part_of(item, which) for item in x)
        return pairs.parts(x)[which]

    def rule(name: str, *args: Any, **options: Any) -> Any:
        def run(which: int) -> list[Tensor]:
            given = [part_of(x, which) if i in positions else x for i, x in enumerate(args)]
            return nest.flatten(_REAL[name](*given, **options))

        require(not any(map(pairs.is_complex, options.values())), "a complex option")
        return [pairs.pair(real, imag) for real, imag in zip(run(0), run(1), strict=True)]

    return {name: functools.partial(rule, name) for name in names.split()}


def _scaled(x: Any, factor: Any) -> Any:
    if is_one(factor):
        return x
    return pairs.multiply(x, factor) if any(map(pairs.is_complex, (x, factor))) else x * factor


def _divide(a: Any, b: Any, rounding_mode: None = None) -> Any:
    return pairs.divide(a, b) if any(map(pairs.is_complex, (a, b))) else a / b


def _matmul(a: Any, b: Any) -> Complex:
    return pairs.bilinear(K.matmul, a, b)


def _add_product(x: Complex, a: Complex, b: Complex, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _scaled(_matmul(a, b), alpha)
    return product if beta == 0 else pairs.add(_scaled(x, beta), product)


def _power(a: Any, b: Any) -> Complex:
    a = pairs.pair(*pairs.parts(a))
    if isinstance(b, int | float) and abs(b) <= _MOST_PRODUCTS and b == int(b):
        return pairs.whole_power(a, int(b))
    return pairs.power(a, b)


def _cosh(z: Complex) -> Complex:
    cosh, sinh = (_REAL[name](z.real) for name in ("cosh", "sinh"))
    return Complex(cosh * K.cos(z.imag), sinh * K.sin(z.imag))


def _sinh(z: Complex) -> Complex:
    cosh, sinh = (_REAL[name](z.real) for name in ("cosh", "sinh"))
    return Complex(sinh * K.cos(z.imag), cosh * K.sin(z.imag))


def _polar(length: Tensor, angle: Tensor) -> Complex:
    """PyTorch multiplies the gradient of `length` by its sign."""
    fixed = K.stop_gradient(length)
    signed = K.where(length < 0, 2 * fixed - length, fixed)
    return pairs.polar(K.where(length > 0, length, signed), angle)


def _full(shape: Sequence[Any], value: Any) -> Complex:
    return pairs.linear(functools.partial(K.full, shape), value)


def _mirrored(z: Complex) -> Complex:
    """`z` with its parts exchanged. That turns `sinh` into `sin`, and `tanh` into `tan`."""
    return Complex(z.imag, z.real)


def _variance(z: Complex, *args: Any, **options: Any) -> Any:
    return _REAL["var"](z.real, *args, **options) + _REAL["var"](z.imag, *args, **options)


def _deviation(z: Complex, *args: Any, **options: Any) -> Any:
    return pairs.absolute(Complex(*(_REAL["std"](part, *args, **options) for part in z)))


def _copy(x: Any, value: Any, blocking: bool = False) -> Any:
    value = pairs.cast(value, x.dtype)
    return nest.map_leaves(lambda part: K.broadcast_to(part, x.dims), value)


def _normal(shape: Sequence[Any]) -> Complex:
    return Complex(*(K.random_normal(shape) * math.sqrt(0.5) for _ in range(2)))


def _constant(data: Any, shape: Sequence[int], dtype: str) -> Any:
    if isinstance(data, Complex):  # it changes from call to call
        return data
    return _from_last_axis(_REAL["constant"](data, (*shape, 2), pairs.PARTS[dtype]))


def _from_last_axis(x: Tensor) -> Complex:
    return Complex(x[..., 0], x[..., 1])


_ELEMENTWISE = table(
    {
        "add": lambda a, b, alpha=1: pairs.add(a, _scaled(b, alpha)),
        "sub": lambda a, b, alpha=1: pairs.subtract(a, _scaled(b, alpha)),
        "rsub": lambda a, b, alpha=1: pairs.subtract(b, _scaled(a, alpha)),
        "mul": _scaled,
        "div": _divide,
        "reciprocal": lambda z: pairs.divide(1, z),
        "addcmul": lambda x, a, b, value=1: pairs.add(x, _scaled(_scaled(a, b), value)),
        "addcdiv": lambda x, a, b, value=1: pairs.add(x, _scaled(_divide(a, b), value)),
        "lerp": lambda a, b, weight: pairs.add(a, pairs.multiply(pairs.subtract(b, a), weight)),
        "pow": _power,
        "sqrt": pairs.sqrt,
        "rsqrt": lambda z: pairs.divide(1, pairs.sqrt(z)),
        "exp": pairs.exp,
        "exp2": lambda z: pairs.exp(pairs.multiply(z, math.log(2))),
        "expm1": pairs.expm1,
        "log": pairs.log,
        "log1p": pairs.log1p,
        "log2": lambda z: pairs.divide(pairs.log(z), math.log(2)),
        "log10": lambda z: pairs.divide(pairs.log(z), math.log(10)),
        "sinh": _sinh,
        "cosh": _cosh,
        "tanh": pairs.tanh,
        "sin": lambda z: _mirrored(_sinh(_mirrored(z))),
        "cos": lambda z: pairs.conjugate(_cosh(_mirrored(z))),
        "tan": lambda z: _mirrored(pairs.tanh(_mirrored(z))),
        "sigmoid": pairs.sigmoid,
        "abs": pairs.absolute,
        "angle": pairs.angle,
        "sgn": pairs.sign,
        "polar": _polar,
        "complex": pairs.pair,
        "_conj _conj_physical": pairs.conjugate,
        "eq": pairs.equal,
        "ne": lambda a, b: ~pairs.equal(a, b),
        "isnan": lambda z: K.isnan(z.real) | K.isnan(z.imag),
        "where": pairs.where,
        "masked_fill": lambda x, mask, value: pairs.where(mask, value, x),
        "clone alias _to_copy scalar_tensor": lambda x: x,
        **_on_each_part("neg detach", 0),
    }
)
RULES = _ELEMENTWISE | table(
    {
        **_on_each_part(
            """view _unsafe_view t transpose permute unsqueeze squeeze expand select slice split
            split_with_sizes unsafe_split unbind cat stack repeat roll flip tril triu diagonal
            diag_embed index index_select gather reflection_pad1d reflection_pad2d
            replication_pad1d replication_pad2d sum mean cumsum trace unfold unfold_backward""",
            0,
        ),
        **_on_each_part("constant_pad_nd index_put", 0, 2),
        **_on_each_part("index_add scatter scatter_add", 0, 3),
        "view_as_real": lambda z: K.stack(list(z), -1),
        "view_as_complex": _from_last_axis,
        "copy fill": _copy,
        "mm bmm mv dot": _matmul,
        "vdot": lambda a, b: _matmul(pairs.conjugate(a), b),
        "addmm baddbmm addmv": _add_product,
        "var": _variance,
        "std": _deviation,
        "linalg_vector_norm": lambda z, *args: _REAL["linalg_vector_norm"](
            pairs.absolute(z), *args
        ),
        "constant": _constant,
        "full": _full,
        "full_like": lambda x, value: _full(x.dims, value),
        "new_full": lambda x, shape, value: _full(shape, value),
        "zeros_like zero": lambda x: K.zeros(x.dims),
        "ones_like": lambda x: K.ones(x.dims),
        "randn": _normal,
        "randn_like": lambda x: _normal(x.dims),
        **{name: _REAL[name] for name in _MADE_REAL.split()},
    }
)
