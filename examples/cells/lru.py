"""The linear recurrent unit: a diagonal complex recurrence, in real arithmetic.

Orvieto et al., "Resurrecting Recurrent Neural Networks for Long Sequences" (2023):
h = lambda * h + gamma * B x and y = Re(C h) + D * x, with lambda = exp(-nu + i theta).
"""

import numpy as np

from odin import backend as K, nnet as N


class LRUCell(N.Cell):
    """Input and output (batch, features). The state is the two parts of h, each (batch, units)."""

    def build(self, shape):
        n, self.output_size = self.units, shape[-1]
        radius, phase = N.init.uniform((n,), 0.9, 0.999), N.init.uniform((n,), 0.01, np.pi)
        self.log_nu = self.parameter("log_nu", (n,), np.log(-np.log(radius)))
        self.log_theta = self.parameter("log_theta", (n,), np.log(phase))
        self.B_re = self.parameter("B_re", (shape[-1], n))
        self.B_im = self.parameter("B_im", (shape[-1], n))
        self.C_re = self.parameter("C_re", (n, shape[-1]))
        self.C_im = self.parameter("C_im", (n, shape[-1]))
        self.D = self.parameter("D", (shape[-1],), 1)

    def initial_state(self, batch):
        return K.zeros((batch, self.units)), K.zeros((batch, self.units))

    def call(self, x, state):
        re, im = state
        radius, theta = K.exp(-K.exp(self.log_nu)), K.exp(self.log_theta)
        a, b, gamma = radius * K.cos(theta), radius * K.sin(theta), K.sqrt(1 - radius**2)
        re, im = (
            a * re - b * im + gamma * (x @ self.B_re),
            a * im + b * re + gamma * (x @ self.B_im),
        )
        return re @ self.C_re - im @ self.C_im + self.D * x, (re, im)
