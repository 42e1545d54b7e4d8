"""Rules for the ops that take or give complex tensors, which are pairs of real ones."""

import functools
from typing import Any

from odin.frontends import pairs
from odin.frontends.core import fourier
from odin.frontends.pairs import Complex
from odin.frontends.tensorflow.ops.operands import sizes_in
from odin.frontends.tensorflow.registry import RULES, Kernel
from odin.graph.tensor import Tensor

_MOVES = """Identity Neg Reshape Transpose ExpandDims Squeeze StridedSlice Slice Pad ConcatV2 Pack
    ReverseV2 GatherV2 Sum Mean"""


def _on_each_part(name: str, *operands: Any, **attrs: Any) -> Complex:
    imaginary = (x.imag if isinstance(x, Complex) else x for x in operands)
    return Complex(*(_on_real_parts(name, *given, **attrs) for given in (operands, imaginary)))


def _on_real_parts(name: str, *operands: Any, **attrs: Any) -> Any:
    function, is_factory = RULES[name]
    operands = tuple(x.real if isinstance(x, Complex) else x for x in operands)
    return function(**attrs)(*operands) if is_factory else function(*operands, **attrs)


def _transforms(suffix: str, rank: int) -> dict[str, Kernel]:
    axes = range(-rank, 0)

    def from_real(x: Tensor, lengths: Tensor) -> Any:
        return fourier.rfft(fourier.fitted(x, axes, sizes_in(lengths)), axes)

    def to_real(z: Complex, lengths: Tensor) -> Any:
        *others, n = sizes_in(lengths)
        return fourier.irfft(fourier.fitted(z, axes[:-1], others), axes, n)

    return {
        f"FFT{suffix}": lambda z: fourier.fft(z, axes),
        f"IFFT{suffix}": lambda z: fourier.ifft(z, axes),
        f"RFFT{suffix}": from_real,
        f"IRFFT{suffix}": to_real,
    }


COMPLEX: dict[str, Kernel] = {
    **_transforms("", 1),
    **_transforms("2D", 2),
    **_transforms("3D", 3),
    **{name: functools.partial(_on_each_part, name) for name in _MOVES.split()},
    "Shape": functools.partial(_on_real_parts, "Shape"),
    "Cast": lambda x, *, DstT: x if DstT in pairs.PARTS else x.real,
    "Complex": pairs.pair,
    "Real": lambda z: z.real,
    "Imag": lambda z: z.imag,
    "ComplexAbs": pairs.absolute,
    "Angle": pairs.angle,
    "Conj": pairs.conjugate,
    "Exp": pairs.exp,
    "AddV2": pairs.add,
    "Sub": pairs.subtract,
    "Mul": pairs.multiply,
    "RealDiv": pairs.divide,
}
