"""Complex tensors as pairs of real ones, and their arithmetic. The graph has no complex dtype.

The gradient of a real loss by such a pair is `d/d real + i d/d imag`, as in PyTorch. An operand
may also be a real tensor or a Python number.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from odin import backend as K
from odin.graph.ops.coerce import as_tensor, broadcast_together, promote
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor

PARTS = {"complex64": "float32", "complex128": "float64"}
_WHOLES = {part: whole for whole, part in PARTS.items()}


class Complex(NamedTuple):
    """Two tensors of one shape and dtype. It is a nest, so loops carry it as it is."""

    real: Tensor
    imag: Tensor

    @property
    def dims(self) -> Dims:
        """The size of each axis."""
        return self.real.dims

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.real.ndim

    @property
    def dtype(self) -> str:
        """A key of `PARTS`."""
        return _WHOLES[self.real.dtype]


def is_complex(x: Any) -> bool:
    """Whether `x` is a pair, or a complex number."""
    return isinstance(x, Complex | complex)


def pair(real: Any, imag: Any) -> Complex:
    """`real + i * imag`, after promoting and broadcasting the two."""
    return Complex(*broadcast_together("complex", *promote(real, imag, at_least="float")))


def parts(x: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of any operand."""
    if isinstance(x, Tensor):
        return x, K.zeros_like(x)
    return x.real, x.imag


def cast(x: Any, dtype: str) -> Any:
    """`x` as any dtype. A real dtype takes the real part, and bool tells what is not zero."""
    if dtype in PARTS:
        return pair(*(as_tensor(part, PARTS[dtype]) for part in parts(x)))
    if not is_complex(x):
        return as_tensor(x, dtype)
    return ~equal(x, 0) if dtype == "bool" else as_tensor(x.real, dtype)


def linear(function: Callable[..., Any], *operands: Any) -> Complex:
    """A `function` that only moves, picks and adds the elements of `operands`, on each part."""
    real, imag = zip(*map(parts, operands), strict=True)
    return pair(function(*real), function(*imag))


def bilinear(product: Callable[[Any, Any], Any], a: Any, b: Any) -> Complex:
    """A `product` of real operands, such as `K.matmul`, for two of which one may be real."""
    if not is_complex(a):
        return linear(lambda part: product(a, part), b)
    if not is_complex(b):
        return linear(lambda part: product(part, b), a)
    real = product(a.real, b.real) - product(a.imag, b.imag)
    imag = product(a.real, b.imag) + product(a.imag, b.real)
    return pair(real, imag)


def add(a: Any, b: Any) -> Complex:
    """`a + b`."""
    return linear(lambda x, y: x + y, a, b)


def subtract(a: Any, b: Any) -> Complex:
    """`a - b`."""
    return linear(lambda x, y: x - y, a, b)


def multiply(a: Any, b: Any) -> Complex:
    """`a * b`."""
    return bilinear(lambda x, y: x * y, a, b)


def divide(a: Any, b: Any) -> Complex:
    """`a / b`."""
    if not is_complex(b):
        return linear(lambda part: part / b, a)
    if isinstance(b, complex):
        return multiply(a, 1 / b)
    unit, scale = _scaled(b)
    return divide(multiply(a, conjugate(unit)), _squared_length(unit) * scale)


def conjugate(z: Complex) -> Complex:
    """`z` with its imaginary part negated."""
    return Complex(z.real, -z.imag)


def equal(a: Any, b: Any) -> Any:
    """Whether both parts are equal."""
    (a_real, a_imag), (b_real, b_imag) = parts(a), parts(b)
    return K.equal(a_real, b_real) & K.equal(a_imag, b_imag)


def where(condition: Any, a: Any, b: Any) -> Complex:
    """`a` where `condition` holds, and else `b`."""
    return linear(lambda x, y: K.where(condition, x, y), a, b)


def _scaled(z: Complex) -> tuple[Complex, Tensor]:
    """`z / scale` and `scale`, such that squares neither overflow nor vanish."""
    largest = K.stop_gradient(K.maximum(abs(z.real), abs(z.imag)))
    scale = K.where((largest > 0) & K.isfinite(largest), largest, 1)
    return divide(z, scale), scale


def _squared_length(z: Complex) -> Tensor:
    return z.real * z.real + z.imag * z.imag


def absolute(z: Complex) -> Any:
    """`|z|`. Its gradient at 0 is 0."""
    unit, scale = _scaled(z)
    is_zero = equal(z, 0)
    return K.where(is_zero, 0, K.sqrt(K.where(is_zero, 1, _squared_length(unit))) * scale)


def angle(z: Complex) -> Any:
    """The angle of `z`, in `[-pi, pi]`."""
    return K.arctan2(z.imag, z.real)


def sign(z: Complex) -> Complex:
    """`z / |z|`, and 0 at 0."""
    is_zero = equal(z, 0)
    return where(is_zero, 0, divide(z, K.where(is_zero, 1, absolute(z))))


def polar(length: Any, angle: Any) -> Complex:
    """`length * exp(i * angle)`."""
    return pair(length * K.cos(angle), length * K.sin(angle))


def exp(z: Complex) -> Complex:
    """`e ** z`."""
    return polar(K.exp(z.real), z.imag)


def expm1(z: Complex) -> Complex:
    """`exp(z) - 1`, accurate near 0."""
    real = K.expm1(z.real) * K.cos(z.imag) - 2 * K.square(K.sin(z.imag / 2))
    return Complex(real, exp(z).imag)


def log(z: Complex) -> Complex:
    """The logarithm whose imaginary part is in `[-pi, pi]`."""
    return Complex(K.log(absolute(z)), angle(z))


def log1p(z: Complex) -> Complex:
    """`log(1 + z)`, accurate near 0."""
    is_small = absolute(z) < 0.5
    small = where(is_small, z, 0)
    near_zero = K.log1p(2 * small.real + _squared_length(small)) / 2
    plain = log(Complex(z.real + 1, z.imag))
    return Complex(K.where(is_small, near_zero, plain.real), plain.imag)


def sqrt(z: Complex) -> Complex:
    """The root whose real part is not negative."""
    is_left = z.real < 0
    larger = K.sqrt(absolute(z) / 2 + K.where(is_left, -z.real, z.real) / 2)
    smaller = z.imag / K.where(larger > 0, 2 * larger, 1)
    side = K.where(K.stop_gradient(angle(z)) < 0, -1, 1)  # the angle tells -0.0 from 0.0
    return where(is_left, Complex(side * smaller, side * larger), Complex(larger, smaller))


def tanh(z: Complex) -> Complex:
    """The hyperbolic tangent."""
    t = K.tanh(z.real)
    cos = K.cos(z.imag)
    sin = K.sin(z.imag)
    return divide(Complex(t * cos, sin), Complex(cos, t * sin))


def sigmoid(z: Complex) -> Complex:
    """`1 / (1 + exp(-z))`."""
    is_left = z.real < 0
    small = exp(where(is_left, z, multiply(z, -1)))
    return divide(where(is_left, small, 1), add(small, 1))


def whole_power(z: Complex, exponent: int) -> Complex:
    """`z ** exponent`, by products."""
    if exponent < 0:
        return whole_power(divide(1, z), -exponent)
    if exponent < 2:
        return where(bool(exponent), z, 1)
    root = whole_power(z, exponent // 2)
    square = multiply(root, root)
    return multiply(square, z) if exponent % 2 else square


def power(z: Complex, exponent: Any) -> Complex:
    """`z ** exponent`, by the logarithm. At `z == 0` it is 0 if the real part is positive."""
    is_zero = equal(z, 0) & (parts(exponent)[0] > 0)
    return where(is_zero, 0, exp(multiply(log(where(is_zero, 1, z)), exponent)))
