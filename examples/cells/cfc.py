"""A closed-form continuous-time cell: a gate that depends on the time blends two estimates.

Hasani et al., "Closed-form Continuous-time Neural Networks" (2022).
"""

from odin import backend as K, nnet as N


class CfCCell(N.Cell):
    """Input (batch, features), of which the last is the time that passed; output (batch, units)."""

    def __init__(self, units, backbone=128):
        super().__init__(units)
        self.backbone = backbone

    def build(self, shape):
        self.W = self.parameter("W", (shape[-1] + self.units, self.backbone))
        self.b = self.parameter("b", (self.backbone,), 0)
        self.V = self.parameter("V", (self.backbone, 4 * self.units))
        self.c = self.parameter("c", (4 * self.units,), 0)

    def call(self, x, h):
        z = 1.7159 * K.tanh(0.666 * (K.concatenate([x, h], axis=-1) @ self.W + self.b))
        early, late, rate, offset = K.split(z @ self.V + self.c, 4, axis=-1)
        gate = K.sigmoid(rate * x[:, -1:] + offset)
        h = (1 - gate) * K.tanh(early) + gate * K.tanh(late)
        return h, h
