"""A liquid time-constant cell: a differential equation, solved by an inner loop in each step.

Hasani et al., "Liquid Time-Constant Networks" (2021): dh/dt = -h / tau + f(h, x) * (A - h).
"""

from odin import backend as K, nnet as N


class LiquidCell(N.Cell):
    """Input (batch, features); state and output (batch, units)."""

    def __init__(self, units, substeps=6):
        super().__init__(units)
        self.substeps = substeps

    def build(self, shape):
        self.W = self.parameter("W", (shape[-1], self.units))
        self.U = self.parameter("U", (self.units, self.units))
        self.b = self.parameter("b", (self.units,), 0)
        self.A = self.parameter("A", (self.units,), N.init.normal((self.units,), std=1))
        self.log_tau = self.parameter("log_tau", (self.units,), 0)

    def call(self, x, h):
        dt, tau = 1 / self.substeps, K.exp(self.log_tau)

        def substep(h, _):  # Euler's method, implicit in the terms that are linear in h
            f = K.sigmoid(x @ self.W + h @ self.U + self.b)
            return (h + dt * f * self.A) / (1 + dt * (1 / tau + f)), None

        h, _ = K.scan(substep, h, length=self.substeps)
        return h, h
