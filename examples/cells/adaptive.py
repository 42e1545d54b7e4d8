"""Adaptive computation time: each row repeats a step until it chooses to halt.

Graves, "Adaptive Computation Time for Recurrent Neural Networks" (2016).
"""

from odin import backend as K, nnet as N


class AdaptiveCell(N.Cell):
    """Input (batch, features); output (batch, units).

    The state is the output and the ponder cost so far, (batch,). Add that cost to the loss.
    """

    def __init__(self, units, max_steps=100, epsilon=0.01):
        super().__init__(units)
        self.max_steps, self.epsilon = max_steps, epsilon

    def build(self, shape):
        self.W = self.parameter("W", (shape[-1], self.units))
        self.U = self.parameter("U", (self.units, self.units))
        self.b = self.parameter("b", (self.units,), 0)
        self.first = self.parameter("first", (self.units,), N.init.normal)  # marks a new input
        self.w_halt = self.parameter("w_halt", (self.units,), N.init.normal)
        self.b_halt = self.parameter("b_halt", (), -0.4)

    def initial_state(self, batch):
        return K.zeros((batch, self.units)), K.zeros((batch,))

    def call(self, x, state):
        s, cost = state

        def unfinished(carry):
            *_, spent = carry
            return spent < 1 - self.epsilon

        def ponder(carry):
            s, mean, n, _, spent = carry
            s = K.tanh(x @ self.W + K.equal(n, 0)[:, None] * self.first + s @ self.U + self.b)
            halt = K.sigmoid(s @ self.w_halt + self.b_halt)
            last = (spent + halt >= 1 - self.epsilon) | (n + 1 >= self.max_steps)
            p = K.where(last, 1 - spent, halt)
            return s, mean + p[:, None] * s, n + 1, p, spent + p

        zero = K.zeros_like(cost)
        start = s, K.zeros_like(s), zero, zero, zero
        _, mean, n, remainder, _ = K.while_loop(unfinished, ponder, start, self.max_steps)
        return mean, (mean, cost + n + remainder)
