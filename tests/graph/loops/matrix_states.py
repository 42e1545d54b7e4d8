"""Random steps whose state is a matrix for each head, such as `S = decay * S + outer(k, v)`."""

import math
from dataclasses import dataclass

from benchmarks.respelling import arranged
from odin import backend as K

SIDES = [2, 2, 3, 4, 5, 8, 15, 16, 17, 24, 32, 33, 48, 63, 64, 64]
# The axes that a decay has: b(atch), h(eads), k(eys) and v(alues). Without b, it is a weight.
DECAYS = ["", "h", "hkv", "b", "bh", "bh", "bhk", "bhk", "bhv"]
RULES = ["add", "add", "add", "delta", "delta", "low rank", "normalised"]
RULES += ["tanh", "momentum", "rescaled", "mixed", "squared"]


@dataclass
class Matrix:
    """The part of a step that has the matrix. `heads` is None if there is no such axis."""

    heads: int | None
    keys: int
    values: int
    decays: list[str]
    rule: str
    transposed: bool  # whether the state has its values before its keys
    reads_old: bool  # whether the query reads the state from before the step
    underflows: bool  # whether some decays are 0, or nearly
    alone: bool  # whether it is the whole step, and each of its inputs is a sequence
    from_zeros: bool
    keeps_history: bool  # whether the loss may read the state of every step
    shares_keys: bool  # whether all heads have the same query and key
    cache: int | None  # the bytes that kernels are to take for a large state, if not the real ones

    def letters(self, letters):
        """Those axes of a value that exist, in their order."""
        letters = letters.replace("kv", "vk") if self.transposed else letters
        return letters if self.heads else letters.replace("h", "")

    def shape(self, letters):
        """The sizes of those, apart from the batch."""
        size = {"h": self.heads, "k": self.keys, "v": self.values}
        return tuple(size[c] for c in self.letters(letters) if c != "b")

    @property
    def state_shapes(self):
        extra = {"normalised": ["bhk"], "momentum": ["bhkv"]}.get(self.rule, [])
        return [self.shape(letters) for letters in ["bhkv", *extra]]

    @property
    def input_shapes(self):
        named = {"q": "bhk", "k": "bhk", "v": "bhv", "rate": "bh", "a": "bhk"}
        named |= dict.fromkeys("qk", "bk") if self.shares_keys else {}
        named |= {letters: letters for letters in self.decays if "b" in letters}
        return {name: self.shape(letters) for name, letters in named.items()}

    @property
    def features(self):
        return sum(map(math.prod, self.input_shapes.values()))

    def inputs(self, x):
        """Each input, cut from the last axis of `x`."""
        found, start = {}, 0
        for name, shape in self.input_shapes.items():
            part = x[..., start : (start := start + math.prod(shape))]
            found[name] = K.reshape(part, (*K.shape(x)[:-1], *shape))
        return found

    def step(self, states, inputs, weight, einsum):
        """The new states, and what the query reads. `weight(key, *shape)` gives a variable."""

        def product(subscripts, a, b):
            return einsum(self.letters(subscripts), a, b)

        def spread(x, letters, over="bhkv"):
            return arranged(x, self.letters(letters), *self.letters(over))

        def outer(k, v):
            return product("bhk,bhv->bhkv", k, v)

        def read(S, q):
            return product("bhk,bhkv->bhv", q, S)

        old = S = states[0]
        for letters in self.decays:
            gate = inputs[letters] if "b" in letters else weight(letters, *self.shape(letters))
            decay = K.exp(-200 * K.relu(gate) ** 3) if self.underflows else K.sigmoid(gate + 2)
            S = spread(decay, letters) * S
        q, k, a = (K.tanh(inputs[name]) / math.sqrt(self.keys) for name in "qka")
        if self.shares_keys:
            q, k = (K.broadcast_to(spread(x, "bk", "bhk"), K.shape(a)) for x in (q, k))
        v, rate, others = inputs["v"], K.sigmoid(inputs["rate"]), []
        if self.rule == "delta":
            S = S + outer(k, spread(rate, "bh", "bhv") * (v - read(S, k)))
        elif self.rule == "low rank":
            S = S - outer(a * spread(rate, "bh", "bhk"), read(old, a)) + outer(k, v)
        elif self.rule == "momentum":
            others = [spread(rate, "bh") * states[1] / 2 + outer(k, v - K.tanh(read(S, k)))]
            S = S + others[0] / 2
        elif self.rule == "mixed":
            S = K.tanh(S @ weight("mixer", S.shape[-1], S.shape[-1]) / 2) + outer(k, v)
        elif self.rule == "squared":
            S = S - K.tanh(S) @ (K.tanh(S).mT @ K.tanh(S)) / math.prod(S.shape[-2:]) + outer(k, v)
        else:
            S = S + spread(rate, "bh") * outer(k, v)
        if self.rule == "tanh":
            S = K.tanh(S)
        elif self.rule == "rescaled":
            S = S / K.sqrt(1 + K.mean(S * S, -1 if self.reads_old else (-2, -1), keepdims=True))
        y = read(old if self.reads_old else S, q)
        if self.rule == "normalised":
            others = [spread(rate, "bh", "bhk") * states[1] + k]
            y = y / spread(1 + product("bhk,bhk->bh", others[0], q) ** 2, "bh", "bhv")
        return [S, *others], y


def any_matrix(rng):
    """A `Matrix` drawn from a `random.Random`."""
    keys = rng.choice(SIDES)
    return Matrix(
        heads=rng.choice([None, 1, 2, 3, 4]),
        keys=keys,
        values=rng.choice([keys, rng.choice(SIDES)]),
        decays=sorted(set(rng.choices(DECAYS, k=rng.choice([0, 1, 1, 1, 1, 2])))),
        rule=rng.choice(RULES),
        transposed=rng.random() < 1 / 3,
        reads_old=rng.random() < 1 / 4,
        underflows=rng.random() < 1 / 5,
        alone=rng.random() < 2 / 3,
        from_zeros=rng.random() < 1 / 3,
        keeps_history=rng.random() < 1 / 6,
        shares_keys=rng.random() < 1 / 5,
        cache=rng.choice([None, rng.choice([16, 64, 256, 1024, 4096])]),
    )
