"""A model's outputs, batch by batch, put back in the order and lengths of the input."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from odin import backend as K, nnet as N
from odin.training.data.batches import Piece, Signature
from odin.training.graphs.forward import Forward, lengths_of
from odin.utils import nest


class Predictor:
    """The model outside training, for batches of one signature."""

    def __init__(self, model: N.Layer, signature: Signature) -> None:
        with K.training(False):
            forward = Forward(model, signature)
        self.structure = forward.output
        self.by_length = not forward.is_harmless([])
        padded = any(field.ragged for field in signature.fields)
        pairs = [
            (output, lengths_of(mask) if padded and mask is not None else None)
            for output, mask in zip(nest.flatten(forward.output), forward.masks, strict=True)
        ]
        self._function = K.function(forward.placeholders, pairs)

    def __call__(self, piece: Piece) -> list[Any]:
        """For each tensor of the output, its rows: an array, or a list of trimmed sequences."""
        arrays, results = piece.arrays(), []
        for output, lengths in self._function(*arrays):
            if output.shape[:1] != arrays[0].shape[:1]:
                raise ValueError(
                    f"predict needs one row of output per row of input, but {len(arrays[0])} rows "
                    f"gave shape {output.shape}"
                )
            if lengths is not None:
                output = [row[:length].copy() for row, length in zip(output, lengths, strict=True)]
            results.append(output)
        return results


def join(work: Iterable[tuple[Piece, Predictor]]) -> Any:
    """Run each piece, and gather the rows in input order, in the structure of the output."""
    batches, positions = [], []
    for whole, predictor in work:
        for piece in whole.by_length() if predictor.by_length else [whole]:
            batches.append(predictor(piece))
            positions.append(piece.numbers())
    order = np.argsort(np.concatenate(positions))
    leaves = [_ordered(parts, order) for parts in zip(*batches, strict=True)]
    return nest.unflatten(predictor.structure, leaves)


def _ordered(parts: tuple[Any, ...], order: np.ndarray) -> Any:
    if all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)[order]
    rows = [row for part in parts for row in part]
    return [rows[index] for index in order]
