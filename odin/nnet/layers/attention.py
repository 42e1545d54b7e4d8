"""Scaled dot-product attention."""

import math
from typing import Any

from odin import backend as K
from odin.graph.ops.attention import window_attention
from odin.graph.ops.coerce import as_float
from odin.graph.ops.tiling import extend
from odin.graph.tensor import Tensor
from odin.nnet import init
from odin.nnet.core.arguments import Initializer, Shape, positive, with_dims
from odin.nnet.core.layer import Layer
from odin.nnet.core.masks import clear, unmasked
from odin.nnet.layers.basic import Dense


class MultiHeadAttention(Layer):
    """Each step of `x`, `(batch, time, features)`, looks at `memory`, which is `x` by default.

        head = softmax(query(x) @ key(memory).T / sqrt(features / heads)) @ value(memory)
        y = output(the heads, side by side)

    `query`, `key`, `value` and `output` are dense layers of `features` units, and each head has
    an equal share of the first three. With `causal`, step `t` sees only positions up to `t`.
    With a `window` too, it sees only the last so many, itself included, and the layer streams.
    Masked steps give zero, and so does a head that sees nothing.
    """

    window: int | None = None  # for a pickle that has none

    def __init__(
        self,
        heads: int,
        causal: bool = False,
        *,
        window: int | None = None,
        W_init: Initializer = init.glorot_uniform,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.heads = positive(heads, "MultiHeadAttention: heads")
        self.causal, self.W_init = causal, W_init
        if window is not None:
            self.window = positive(window, "MultiHeadAttention: window")
            if not causal:
                raise ValueError("MultiHeadAttention: a window looks back, so it needs causal=True")

    def build(self, shape: Shape) -> None:
        if len(shape) != 3 or shape[-1] is None or shape[-1] % self.heads:
            raise ValueError(
                f"{self!r} takes (batch, time, features), with a fixed number of features that "
                f"its {self.heads} heads can share equally; got shape {shape}"
            )
        self.query, self.key, self.value, self.output = (
            Dense(shape[-1], W_init=self.W_init) for _ in range(4)
        )

    def call(
        self, x: Tensor, memory: Any = None, mask: Any = None, memory_mask: Any = None
    ) -> Tensor:
        place, size = "MultiHeadAttention", self.query.units // self.heads
        x = clear(as_float(x), mask, place)
        source = x if memory is None else as_float(memory)
        message = f"{place}: x and memory must be (batch, time, features), got {{}} and {{}}"
        steps = None
        if self.window is not None:
            steps, message = x.dims[1], message + ". With a window they need the same length"
        source = with_dims(source, (x.dims[0], steps, None), message, x.dims, source.dims)
        valid = K.broadcast_to(unmasked(memory_mask, source[..., 0], place), source.dims[:2])
        valid = clear(valid, mask if memory is None else None, place)
        source = clear(source, valid, place)

        def split(y: Tensor) -> Tensor:
            return K.reshape(y, (*y.dims[:2], self.heads, size))

        queries, keys = split(self.query(x) / math.sqrt(size)), split(self.key(source))
        values = split(self.value(source))
        if self.window is None:
            heads = self._to_all(queries, keys, values, valid)
        else:
            past = (extend(y, 1, self.window - 1, 0, (0, 0)) for y in (keys, values, valid))
            heads = window_attention(queries, *past)
        return clear(self.output(K.reshape(heads, x.dims)), mask, place)

    def _to_all(self, queries: Tensor, keys: Tensor, values: Tensor, valid: Tensor) -> Tensor:
        seen = valid[:, None, None]
        if self.causal:
            seen = seen & (K.arange(keys.dims[1]) <= K.arange(queries.dims[1])[:, None])
        scores = K.swapaxes(queries, 1, 2) @ K.transpose(keys, (0, 2, 3, 1))
        weights = K.softmax(K.where(seen, scores, -math.inf))
        heads: Tensor = K.swapaxes(weights @ K.swapaxes(values, 1, 2), 1, 2)
        return heads
