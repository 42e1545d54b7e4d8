"""A call of `TorchRNN` as a Python loop, which is how `from_torch` records it."""

from typing import Any

import torch

from odin.bridge.rnn_calls import RNNCall
from odin.frontends.torch.importing import IMPORT
from odin.frontends.torch.loops.following import follow
from odin.frontends.torch.tracer import Sample
from odin.utils import nest


def _chosen(flags: torch.Tensor, a: Any, b: Any) -> Any:
    """The rows of the nest `a` where `flags` holds, and else those of `b`."""
    pairs = zip(nest.flatten_like(b, a), nest.flatten(b), strict=True)
    return nest.unflatten(
        b, [torch.where(flags.view(-1, *[1] * (y.ndim - 1)), x, y) for x, y in pairs]
    )


def _or_zeros(flags: torch.Tensor, values: Any) -> Any:
    return _chosen(flags, values, nest.map_leaves(torch.zeros_like, values))


def run_steps(
    cell: Any, call: RNNCall, backwards: bool, options: dict[str, Any]
) -> tuple[Any, Any]:
    """`(outputs, final state)`."""
    state, kept = call.state, []
    start = call.state if call.reset_to is None else call.reset_to
    batch, length = nest.flatten(call.x)[0].shape[:2]
    times = IMPORT.get().range(length)
    for t in reversed(times) if backwards else times:
        x, mask, reset = nest.map_leaves(lambda y, t=t: y[:, t], (call.x, call.mask, call.reset))  # type: ignore[misc]
        old = state
        state = state if reset is None else _chosen(reset, start, state)
        sample = Sample(cell, x if mask is None else _or_zeros(mask, x), state, options)
        x, state = nest.map_leaves(torch.clone, (sample.x, state))  # the cell may change them
        output, leaves = sample.split(follow(cell)(x, state, **options), batch)
        state = nest.unflatten(old, leaves)
        if mask is not None:
            output, state = _or_zeros(mask, output), _chosen(mask, state, old)
        kept.append(nest.flatten(output))
    columns = zip(*(reversed(kept) if backwards else kept), strict=True)
    return nest.unflatten(output, [torch.stack(column, 1) for column in columns]), state
