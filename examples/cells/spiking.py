"""Leaky integrate-and-fire neurons, trained through a surrogate for the gradient of a spike.

Neftci, Mostafa and Zenke, "Surrogate Gradient Learning in Spiking Neural Networks" (2019).
"""

from odin import backend as K, nnet as N


@K.custom_gradient
def spike(v):
    """A step at 0, with the slope of a fast sigmoid for its gradient."""
    slope = 1 / (1 + 10 * abs(v)) ** 2
    return K.cast(v > 0, v.dtype), lambda dy: dy * slope


class SpikingCell(N.Cell):
    """Input (batch, features); output (batch, units) of 0 and 1; state: potentials and spikes."""

    def __init__(self, units, decay=0.9):
        super().__init__(units)
        self.decay = decay

    def build(self, shape):
        self.W = self.parameter("W", (shape[-1], self.units))
        self.U = self.parameter("U", (self.units, self.units))

    def initial_state(self, batch):
        return K.zeros((batch, self.units)), K.zeros((batch, self.units))

    def call(self, x, state):
        v, s = state
        v = self.decay * v + x @ self.W + s @ self.U - s  # a spike takes the threshold, 1, off v
        s = spike(v - 1)
        return s, (v, s)
