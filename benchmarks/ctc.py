"""The CTC loss and its gradient, from logits, beside PyTorch's."""

from collections.abc import Iterator

import numpy as np

from benchmarks.timing import assert_agree, in_turns, row
from odin import backend as K, nnet as N

BATCH, FRAMES, LABELS = 32, 200, 40  # Each row has so many labels, of so many kinds.


def measure() -> Iterator[dict]:
    import torch

    rng = np.random.default_rng(0)
    logits = rng.standard_normal((BATCH, FRAMES, LABELS + 1), "float32")
    labels = rng.integers(1, LABELS + 1, (BATCH, LABELS))
    arrays = logits, labels, np.ones((BATCH, FRAMES), bool), np.ones(labels.shape, bool)
    inputs = [K.placeholder((None, None, *x.shape[2:]), x.dtype) for x in arrays]
    loss = N.losses.ctc(*inputs)
    ours = K.function(inputs, [loss, K.gradients(loss, inputs[0])])

    time_first = torch.tensor(logits.transpose(1, 0, 2).copy(), requires_grad=True)
    rest = torch.from_numpy(labels), *(torch.full((BATCH,), n) for n in (FRAMES, LABELS))

    def theirs() -> list[np.ndarray]:
        loss = torch.nn.functional.ctc_loss(time_first.log_softmax(-1), *rest, reduction="sum")
        (gradient,) = torch.autograd.grad(loss / BATCH, time_first)
        return [loss.detach().numpy() / BATCH, gradient.numpy().transpose(1, 0, 2)]

    assert_agree(ours(*arrays), theirs(), "CTC")
    seconds = in_turns({"ODIN": lambda: ours(*arrays), "PyTorch": theirs})
    label = f"CTC loss, batch {BATCH}, {FRAMES} frames, {LABELS} labels"
    yield row(label, seconds["ODIN"] * 1e3, "PyTorch", seconds["PyTorch"] * 1e3, "ms")
