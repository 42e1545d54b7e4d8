"""Run the loops of `nn.LSTM`, `nn.GRU` and `nn.RNN` as kernels, where that is quicker."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from odin import backend as K
from odin.bridge import costs
from odin.bridge.autograd import Operation
from odin.bridge.modes import why_not_now
from odin.frontends.torch.aten import OPS
from odin.frontends.torch.dtypes import DTYPE_NAMES
from odin.graph.dtypes import FLOATS

FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)  # which those modules call
_ARGUMENTS = 9


def length(args: Sequence[Any]) -> int:
    """The number of steps in a call of one of `FUNCTIONS`. 0 if it is packed, or has no rows."""
    if len(args) != _ARGUMENTS or not isinstance(args[2], list | tuple) or not args[0].numel():
        return 0
    return int(args[0].shape[1 if args[-1] else 0])


def run(function: Any, args: Sequence[Any], insists: bool) -> tuple[Any, str | None]:
    """`function(*args)`, and the reason if no kernel ran it. With `insists`, speed is no bar."""
    x, first, weights, has_biases, layers, rate, training, is_bidirectional, batch_first = args
    kind = function.__name__
    steps = x.transpose(0, 1) if batch_first else x
    starts = list(first) if kind == "lstm" else [first]
    tensors = [x, *starts, *weights]
    has_gradients = torch.is_grad_enabled() and any(y.requires_grad for y in tensors)
    slower = None if insists else costs.why_stock_is_quicker(kind, steps, has_gradients)
    if why := slower or _why_not_plain(tensors) or why_not_now():
        return function(*args), f"{why}."
    each, finals = len(weights) // layers, []
    for layer in range(layers):
        own = weights[layer * each : (layer + 1) * each]
        states = [state.chunk(layers)[layer] for state in starts]
        shapes = tuple(tuple(y.shape) for y in own)
        operation = _layer(kind, shapes, DTYPE_NAMES[x.dtype], has_biases, is_bidirectional)
        # PyTorch draws between the layers, so a seed gives the noise of the plain model.
        steps = torch.dropout(steps, rate, training) if layer and rate else steps
        steps, *last = operation([steps, *states, *own])
        if why := operation.why_not_native():
            return function(*args), f"{why}."
        finals.append(last)
    outputs = steps.transpose(0, 1) if batch_first else steps
    return (outputs, *map(torch.cat, zip(*finals, strict=True))), None


def _why_not_plain(tensors: Sequence[torch.Tensor]) -> str | None:
    dtype = tensors[0].dtype
    is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu for x in tensors)
    if is_plain and DTYPE_NAMES.get(dtype) in FLOATS and all(x.dtype == dtype for x in tensors):
        return None
    return "its tensors are not all of float32 or float64, on the CPU"


@functools.lru_cache(64)
def _layer(
    kind: str,
    shapes: Sequence[tuple[int, ...]],
    dtype: str,
    has_biases: bool,
    is_bidirectional: bool,
) -> Operation:
    """One layer, from its input with time first, its first states and its weights."""
    weights = [K.placeholder(shape, dtype) for shape in shapes]
    x = K.placeholder((None, None, shapes[0][1]), dtype)
    widths = [shapes[1][1], shapes[1][0] // 4] if kind == "lstm" else [shapes[1][1]]
    starts = [K.placeholder((1 + is_bidirectional, None, width), dtype) for width in widths]
    first = starts if kind == "lstm" else starts[0]
    results = OPS[kind](x, first, weights, has_biases, 1, 0.0, False, is_bidirectional, False)
    return Operation([x, *starts, *weights], results)
