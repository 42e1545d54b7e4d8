"""The sLSTM: an LSTM with an exponential input gate, whose heads each have their own weights.

Beck et al., "xLSTM: Extended Long Short-Term Memory" (2024).
"""

from odin import backend as K, nnet as N


class SLSTMCell(N.Cell):
    """Input (batch, features); output (batch, heads * size); four states (batch, heads, size)."""

    def __init__(self, heads, size):
        super().__init__(heads * size)
        self.heads, self.size = heads, size

    def build(self, shape):
        self.W = self.parameter("W", (shape[-1], 4 * self.units))
        self.R = self.parameter("R", (self.heads, self.size, 4 * self.size))
        self.b = self.parameter("b", (4 * self.units,), 0)

    def initial_state(self, batch):
        zeros = K.zeros((batch, self.heads, self.size))
        return zeros, zeros, zeros, zeros - 1e30  # so that n is 1 after a step, and never 0

    def call(self, x, state):
        h, c, n, m = state
        gates = K.reshape(x @ self.W + self.b, (-1, self.heads, 4 * self.size))
        z, log_i, f, o = K.split(gates + K.einsum("bhd,hde->bhe", h, self.R), 4, axis=-1)
        log_f = K.log_sigmoid(f)
        new_m = K.maximum(log_f + m, log_i)  # c and n are kept divided by exp(m)
        i, f = K.exp(log_i - new_m), K.exp(log_f + m - new_m)
        c, n = f * c + i * K.tanh(z), f * n + i
        h = K.sigmoid(o) * c / n
        return K.reshape(h, (-1, self.units)), (h, c, n, new_m)
