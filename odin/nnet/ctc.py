"""Connectionist temporal classification: the loss, and the search for the likeliest labels."""

import numbers
from typing import Any

import numpy as np

from odin import backend as K
from odin.graph.ops.coerce import as_float, as_tensor, op
from odin.graph.primitives.elementwise import CHECK
from odin.graph.primitives.indexing import GATHER, checked_indices
from odin.graph.tensor import Tensor
from odin.nnet.core.arguments import positive, with_dims
from odin.nnet.core.costs import row_mean
from odin.nnet.core.logits import class_logits
from odin.nnet.core.masks import clear, unmasked, unpadded
from odin.nnet.loops.decorator import rnn_decorator

_NEVER = -1e30  # the log of probability 0, kept finite so that gradients are
_TOO_SHORT = (
    "ctc: a row has too few frames for its labels. It needs one for each label, and one more "
    "between equal neighbours. Leave it out, use smaller strides, or pass zero_infinity=True."
)


@op
def ctc(
    output: Any,
    target: Any,
    mask: Any = None,
    target_mask: Any = None,
    blank: int = 0,
    *,
    zero_infinity: bool = False,
) -> Tensor:
    """The mean over rows of `-log p(labels)`, summed over all of their alignments with the frames.

    `output` is logits `(batch, time, classes)`, of which `blank` is one, and `mask` covers it.
    `target` is integers `(batch, labels)`, and `target_mask` covers that. A `mask` of numbers
    gives each row its mean weight. A row with too few frames for its labels raises. With
    `zero_infinity` it counts as zero, in the gradient too, as does any other impossible row.
    """
    logits, labels = class_logits(as_float(output)), as_tensor(target)
    if logits.ndim != 3 or logits.shape[-1] is None or labels.dtype not in ("int32", "int64"):
        raise TypeError(
            "ctc takes logits (batch, time, classes) with a fixed number of classes, and integer "
            f"labels; got shape {logits.shape}, and labels of {labels.dtype}"
        )
    (batch, _, classes), blank = logits.dims, _blank("ctc", blank, logits.shape[-1])
    message = "ctc: the labels must be (batch, labels) for logits of shape {}; got {}"
    labels = with_dims(labels, (batch, None), message, logits.dims, labels.dims)
    labels, real = _packed(labels, target_mask)
    message = (
        f"ctc: a label is the blank, {blank}, or is out of range for the output's {{}} classes. "
        "Number the labels without the blank, and give target_mask if some are padding."
    )
    labels = K.where(real, K.where(K.equal(labels, blank), -1, labels), 0)
    labels = checked_indices(labels, classes, message, wrap=False)
    log_p = K.maximum(K.log_softmax(clear(logits, mask, "ctc")), _NEVER)
    frames = K.broadcast_to(unmasked(mask, logits[..., 0], "ctc"), logits.dims[:2])
    repeats = K.pad(K.equal(labels[:, 1:], labels[:, :-1]), [(0, 0), (1, 0)]) & real
    never = K.full(labels.dims, _NEVER, logits.dtype)
    histories = _align(
        log_p,
        gap=K.where(K.arange(labels.dims[1]), never, 0),
        label=never,
        labels=labels,
        repeats=repeats,
        blank=blank,
        mask=None if mask is None else frames,
        name="ctc",
    )
    total = GATHER(_ready(*histories.final), K.sum(real, 1), batch=1)
    total = K.where(total < _NEVER / 2, 0 if zero_infinity else -np.inf, total)
    if not zero_infinity:
        enough = K.sum(real, 1) + K.sum(repeats, 1) <= K.sum(frames, 1)
        total = CHECK(total, enough, message=_TOO_SHORT, size=batch, kind="row")
    cost = row_mean("ctc", -total, mask)
    given_tensors = any(isinstance(x, Tensor) for x in (output, target, mask, target_mask))
    return cost if given_tensors else K.function([], cost, backend="numpy")()  # `op` runs no loop


@rnn_decorator(sequences="log_p", states=["gap", "label"])
def _align(
    log_p: Tensor, gap: Tensor, label: Tensor, labels: Tensor, repeats: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    """The log-probabilities of the paths that are in the blanks before label `i`, and on it."""
    ready = _ready(gap, label)
    label = K.logaddexp(label, K.where(repeats, gap, ready)) + GATHER(log_p, labels, batch=1)
    return ready + log_p[:, blank, None], label


def _ready(gap: Tensor, label: Tensor) -> Tensor:
    """The log-probability of the paths that have given all labels before `i`."""
    return K.logaddexp(gap, K.pad(label[:, :-1], [(0, 0), (1, 0)], constant_values=_NEVER))


def _packed(labels: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    """Each row's unmasked labels at its start, with room for one more, and their mask."""
    real = K.broadcast_to(unmasked(mask, labels, "ctc"), labels.dims)
    real, labels = (K.pad(x, [(0, 0), (0, 1)]) for x in (real, labels))
    order = K.argsort(K.cast(~real, "int32"))
    return GATHER(labels, order, batch=1), GATHER(real, order, batch=1)


def _blank(place: str, blank: Any, classes: Any) -> int:
    if not isinstance(blank, numbers.Integral) or not -classes <= blank < classes:
        raise ValueError(f"{place}: blank must be one of the {classes} classes, got {blank!r}")
    return int(blank % classes)


def ctc_decode(logits: Any, mask: Any = None, beam: int = 1, blank: int = 0) -> list[list[int]]:
    """The labels of each row of `logits`: an array `(batch, time, classes)`, or a list of rows.

    `beam=1` takes each frame's best class, merges repeats and drops blanks. A wider one searches
    for the likeliest labels, summed over their alignments, and keeps so many prefixes.
    """
    beam = positive(beam, "ctc_decode: beam")
    return [
        _search(row, beam, _blank("ctc_decode", blank, row.shape[1]))
        for row in unpadded("ctc_decode", logits, mask)
    ]


def _search(frames: np.ndarray, beam: int, blank: int) -> list[int]:
    if beam == 1:
        path = frames.argmax(1)
        return list(map(int, path[(path != blank) & (np.diff(path, prepend=blank) != 0)]))
    # The scores of each prefix's paths that end in a blank, and in its last label.
    prefixes: list[tuple[int, ...]] = [()]
    gap, label = np.zeros(1), np.full(1, -np.inf)
    for frame in np.maximum(frames, _NEVER):  # Normalising would move all scores alike.
        places = {prefix: i for i, prefix in enumerate(prefixes)}
        last = [prefix[-1] if prefix else blank for prefix in prefixes]
        total = np.logaddexp(gap, label)
        grown = total[:, None] + frame
        grown[range(len(last)), last] = gap + frame[last]
        grown[:, blank] = -np.inf
        gap, label = total + frame[blank], label + frame[last]
        for i, prefix in enumerate(prefixes):
            if prefix and prefix[:-1] in places:
                same = places[prefix[:-1]], prefix[-1]
                label[i], grown[same] = np.logaddexp(label[i], grown[same]), -np.inf
        gap, label = np.append(gap, np.full(grown.size, -np.inf)), np.append(label, grown)
        total = np.logaddexp(gap, label)
        best = np.argsort(-total, kind="stable")[: min(beam, np.isfinite(total).sum())]
        sources = (divmod(int(i) - len(last), len(frame)) for i in best)
        prefixes = [
            prefixes[i] if row < 0 else (*prefixes[row], new)
            for i, (row, new) in zip(best, sources, strict=True)
        ]
        gap, label = gap[best], label[best]
    return list(prefixes[0])
