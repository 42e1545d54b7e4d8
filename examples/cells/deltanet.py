"""Gated DeltaNet: a matrix memory that decays, and corrects what it holds under each new key.

Yang, Kautz and Hatamizadeh, "Gated Delta Networks: Improving Mamba2 with Delta Rule" (2024).
This is the recurrence, without the convolutions and the output gate of the paper's block.
"""

from odin import backend as K, nnet as N


def unit(x):
    return x / K.sqrt(K.sum(x * x, axis=-1, keepdims=True) + 1e-6)


class DeltaNetCell(N.Cell):
    """Input (batch, features); output (batch, heads * size); state (batch, heads, size, size)."""

    def __init__(self, heads, size):
        super().__init__(heads * size)
        self.heads, self.size = heads, size

    def build(self, shape):
        self.W = self.parameter("W", (shape[-1], 3 * self.units))
        self.W_alpha = self.parameter("W_alpha", (shape[-1], self.heads), N.init.normal)
        self.W_beta = self.parameter("W_beta", (shape[-1], self.heads), N.init.normal)
        self.b_alpha = self.parameter("b_alpha", (self.heads,), 3)

    def initial_state(self, batch):
        return K.zeros((batch, self.heads, self.size, self.size))

    def call(self, x, S):
        q, k, v = K.split(K.reshape(x @ self.W, (-1, self.heads, 3 * self.size)), 3, axis=-1)
        q, k = unit(q), unit(k)
        alpha, beta = K.sigmoid(x @ self.W_alpha + self.b_alpha), K.sigmoid(x @ self.W_beta)

        S = alpha[..., None, None] * S
        error = v - K.einsum("bhvk,bhk->bhv", S, k)
        S = S + beta[..., None, None] * K.einsum("bhv,bhk->bhvk", error, k)
        return K.reshape(K.einsum("bhvk,bhk->bhv", S, q), (-1, self.units)), S
