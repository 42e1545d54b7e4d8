"""The mLSTM: each head stores pairs of keys and values in a matrix, and reads it with a query.

Beck et al., "xLSTM: Extended Long Short-Term Memory" (2024).
"""

from odin import backend as K, nnet as N


class MLSTMCell(N.Cell):
    """Input (batch, features); output (batch, heads * size).

    For each row and head, the state is the matrix C, the normaliser n and the stabiliser m.
    """

    def __init__(self, heads, size):
        super().__init__(heads * size)
        self.heads, self.size = heads, size

    def build(self, shape):
        self.W = self.parameter("W", (shape[-1], 4 * self.units))
        self.W_i = self.parameter("W_i", (shape[-1], self.heads), N.init.normal)
        self.W_f = self.parameter("W_f", (shape[-1], self.heads), N.init.normal)
        self.b_i = self.parameter("b_i", (self.heads,), 0)
        self.b_f = self.parameter("b_f", (self.heads,), 3)

    def initial_state(self, batch):
        heads, size = (batch, self.heads), self.size
        return K.zeros((*heads, size, size)), K.zeros((*heads, size)), K.zeros(heads)

    def call(self, x, state):
        C, n, m = state
        q, k, v, o = K.split(K.reshape(x @ self.W, (-1, self.heads, 4 * self.size)), 4, axis=-1)
        k = k / self.size**0.5
        log_i, log_f = x @ self.W_i + self.b_i, K.log_sigmoid(x @ self.W_f + self.b_f)
        new_m = K.maximum(log_f + m, log_i)  # C and n are kept divided by exp(m)
        i, f = K.exp(log_i - new_m), K.exp(log_f + m - new_m)

        C = f[..., None, None] * C + i[..., None, None] * K.einsum("bhv,bhk->bhvk", v, k)
        n = f[..., None] * n + i[..., None] * k
        divisor = K.maximum(abs(K.sum(n * q, axis=-1)), K.exp(-new_m))
        h = K.sigmoid(o) * K.einsum("bhvk,bhk->bhv", C, q) / divisor[..., None]
        return K.reshape(h, (-1, self.units)), (C, n, new_m)
