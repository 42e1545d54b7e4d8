"""A neural Turing machine: a controller with one head that writes a memory, and one that reads it.

Graves, Wayne and Danihelka, "Neural Turing Machines" (2014), with its feed-forward controller.
"""

from odin import backend as K, nnet as N


def length(x):
    return K.sqrt(K.sum(x * x, axis=-1) + 1e-6)


def address(memory, focus, controls):
    """A head's new focus, (batch, slots): found by content, blended, shifted and sharpened."""
    key, shifts = K.tanh(controls[:, 6:]), K.softmax(controls[:, :3])
    strength, gate, sharpness = K.split(controls[:, 3:6], 3, axis=-1)
    cosine = K.einsum("bsw,bw->bs", memory, key) / (length(memory) * length(key)[:, None])
    focus = focus + K.sigmoid(gate) * (K.softmax(K.softplus(strength) * cosine) - focus)
    focus = sum(shifts[:, i : i + 1] * K.roll(focus, i - 1, axis=1) for i in range(3))
    focus = (focus + 1e-6) ** (1 + K.softplus(sharpness))
    return focus / K.sum(focus, axis=-1, keepdims=True)


class NTMCell(N.Cell):
    """Input (batch, features); output (batch, units), that of the controller.

    The state is the memory (batch, slots, width), the focus of each head, and what was last read.
    """

    def __init__(self, units, slots=128, width=20):
        super().__init__(units)
        self.slots, self.width = slots, width

    def build(self, shape):
        self.W = self.parameter("W", (shape[-1] + self.width, self.units))
        self.b = self.parameter("b", (self.units,), 0)
        self.V = self.parameter("V", (self.units, 4 * self.width + 12))
        self.c = self.parameter("c", (4 * self.width + 12,), 0)

    def initial_state(self, batch):
        first = K.broadcast_to(K.eye(self.slots)[0], (batch, self.slots))
        memory = K.zeros((batch, self.slots, self.width)) + 0.01
        return memory, first, first, K.zeros((batch, self.width))

    def call(self, x, state):
        memory, writing, reading, read = state
        h = K.tanh(K.concatenate([x, read], axis=-1) @ self.W + self.b)
        controls = h @ self.V + self.c
        erase, add = K.split(controls[:, : 2 * self.width], 2, axis=-1)
        for_writing, for_reading = K.split(controls[:, 2 * self.width :], 2, axis=-1)

        writing = address(memory, writing, for_writing)
        change = K.tanh(add)[:, None] - K.sigmoid(erase)[:, None] * memory
        memory = memory + writing[:, :, None] * change
        reading = address(memory, reading, for_reading)
        return h, (memory, writing, reading, K.einsum("bs,bsw->bw", reading, memory))
