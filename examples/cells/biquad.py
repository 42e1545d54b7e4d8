"""A biquad filter with learnt coefficients, in transposed direct form II.

y[t] = b0 x[t] + b1 x[t-1] + b2 x[t-2] - a1 y[t-1] - a2 y[t-2]
"""

from odin import backend as K, nnet as N


class BiquadCell(N.Cell):
    """Input and output (batch, channels). It starts as a low-pass filter.

    It is stable while |a2| < 1 and |a1| < 1 + a2, which nothing here enforces.
    """

    def build(self, shape):
        self.output_size = shape[-1]
        self.b = self.parameter("b", (3,), [0.05, 0.1, 0.05])
        self.a = self.parameter("a", (2,), [-1.4, 0.6])

    def initial_state(self, batch):
        return K.zeros((batch, self.output_size)), K.zeros((batch, self.output_size))

    def call(self, x, state):
        (s1, s2), b, a = state, self.b, self.a
        y = b[0] * x + s1
        return y, (b[1] * x - a[0] * y + s2, b[2] * x - a[1] * y)
