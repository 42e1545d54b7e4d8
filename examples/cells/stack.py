"""A recurrent network on a stack: a large state, of which each step writes one slot.

A step pushes a value that it computes from its input and the top of the stack. If the input's first
feature is negative, it pops two values before that. A full stack has its top replaced.
"""

from odin import backend as K, nnet as N


class StackCell(N.Cell):
    """Input (batch, features); output (batch, units), the value pushed.

    The state is the memory (batch, slots, units) and the slot of each row's top. Slot 0 is never
    written, and stands for the empty stack.
    """

    def __init__(self, units, slots):
        super().__init__(units)
        self.slots = slots

    def build(self, shape):
        self.W = self.parameter("W", (shape[-1], self.units))
        self.U = self.parameter("U", (self.units, self.units))

    def initial_state(self, batch):
        return K.zeros((batch, self.slots, self.units)), K.zeros((batch,), "int64")

    def call(self, x, state):
        memory, top = state
        top = K.clip(K.where(x[:, 0] < 0, top - 2, top), 0, self.slots - 2)
        below = K.take_along_axis(memory, top[:, None, None], axis=1)[:, 0]
        value = K.tanh(x @ self.W + below @ self.U)
        memory = K.scatter(memory, top[:, None, None] + 1, value[:, None], axis=1)
        return value, (memory, top + 1)
