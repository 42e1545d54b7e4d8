"""The ONNX ops that ODIN reads."""

from odin.frontends.onnx.ops import (  # noqa: F401  (each enters its rules)
    control,
    convolution,
    creation,
    elementwise,
    fourier,
    indexing,
    normalization,
    recurrent,
    reductions,
    resizing,
    sequences,
    shaping,
)
from odin.frontends.onnx.ops.table import RULES

_DEFINED = """
    AffineGrid Attention BlackmanWindow CastLike CausalConvWithState CenterCropPad GeGLU Gelu
    GroupedMatMul LogCumSumExp
    HammingWindow HannWindow HardSwish LinearAttention MeanVarianceNormalization
    NegativeLogLikelihoodLoss RMSNormalization RotaryEmbedding SoftmaxCrossEntropyLoss SwiGLU Swish
"""
BY_DEFINITION = frozenset(_DEFINED.split())
"""The ops that need no rule, since ONNX defines them by others."""

__all__ = ["BY_DEFINITION", "RULES"]
