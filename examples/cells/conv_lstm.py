"""An LSTM over images, with convolutions in place of products.

Shi et al., "Convolutional LSTM Network: A Machine Learning Approach for Precipitation Nowcasting"
(2015), without its peephole connections.
"""

from odin import backend as K, nnet as N


class ConvLSTMCell(N.Cell):
    """Input (batch, height, width, channels); output and two states with `units` channels."""

    def __init__(self, units, size=3):
        super().__init__(units)
        self.size = size

    def build(self, shape):
        _, self.height, self.width, channels = shape
        self.W = self.parameter("W", (self.size, self.size, channels, 4 * self.units))
        self.U = self.parameter("U", (self.size, self.size, self.units, 4 * self.units))
        self.b = self.parameter("b", (4 * self.units,), 0)

    def initial_state(self, batch):
        shape = batch, self.height, self.width, self.units
        return K.zeros(shape), K.zeros(shape)

    def call(self, x, state):
        h, c = state
        gates = K.conv(x, self.W, pad="same") + K.conv(h, self.U, pad="same") + self.b
        i, f, g, o = K.split(gates, 4, axis=-1)
        c = K.sigmoid(f) * c + K.sigmoid(i) * K.tanh(g)
        h = K.sigmoid(o) * K.tanh(c)
        return h, (h, c)
