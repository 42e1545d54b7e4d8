"""Random step functions, and their comparison with the same step unrolled in float64."""

import contextlib
import functools
import math
import random
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

from benchmarks.respelling import product
from odin import backend as K, config, nnet as N
from odin.graph import costs
from odin.native.cpu import work_split
from tests.graph.loops import reference
from tests.graph.loops.matrix_states import Matrix, any_matrix


def gram(a):
    """For each row, a positive definite matrix that is well conditioned."""
    v = K.tanh(a[:, :17])
    return K.eye(v.shape[1], dtype=a.dtype) + v[:, :, None] * v[:, None, :] / v.shape[1]


UNARY = {
    "tanh": K.tanh,
    "sigmoid": K.sigmoid,
    "softplus": K.softplus,
    "sin": K.sin,
    "erf": K.erf,
    "gaussian": lambda a: K.exp(-a * a),
    "log": lambda a: K.log(1 + a * a) + K.sqrt(1 + a * a) + K.expm1(K.tanh(a)),
    "softmax": K.softmax,
    "log_softmax": K.log_softmax,
    "normalise": lambda a: (a - K.mean(a, -1, keepdims=True)) / K.sqrt(K.var(a, -1)[:, None] + 1),
    "logsumexp": lambda a: K.logsumexp(a, axis=-1, keepdims=True),
    "prod": lambda a: K.prod(K.tanh(a) + 0.5, axis=1, keepdims=True),
    "cumsum": lambda a: K.cumsum(a, axis=1) * 0.3,
    "cumprod": lambda a: K.cumprod(K.cos(a), axis=1),
    "arctan": lambda a: K.arctan(a) + K.log_sigmoid(a),
    "triangle": lambda a: K.mean(K.tril(gram(a)), axis=1) + K.trace(gram(a), 0, 1, 2)[:, None] / 9,
    "cholesky": lambda a: K.sum(K.linalg.cholesky(gram(a)), axis=1),
    "inverse": lambda a: K.diagonal(K.linalg.inv(gram(a)[:, ::-1]), 0, 1, 2),
    "slogdet": lambda a: K.multiply(*K.linalg.slogdet(gram(a)[:, ::-1]))[:, None],
    "flip": lambda a: a[:, ::-1],
    "stride": lambda a: a[:, ::2],
    "tail": lambda a: a[:, a.shape[1] // 2 :],
    "pad": lambda a: K.pad(a, [(0, 0), (1, 2)]),
    "fold": lambda a: K.sum(K.reshape(K.concatenate([a, a * a], 1), (-1, 2, a.shape[1])), axis=1),
    "transposed": lambda a: K.tanh(a.T * 0.5).T,
    "stop": lambda a: K.stop_gradient(a) * a,
    "nested": lambda a: K.scan(lambda c, v: (K.tanh(c + v), c), a[:, 0], a.T)[1].T,
}
MIXING = {
    "centre": lambda a: a - K.mean(a, axis=0),
    "roll": lambda a: K.roll(a, 1, axis=0),
    "similar": lambda a: K.softmax(a @ a.T) @ a,
    "running": lambda a: K.cumsum(a, axis=0) * 0.3,
}
BINARY = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * K.tanh(b),
    "divide": lambda a, b: a / (2 + K.sin(b)),
    "power": lambda a, b: K.sigmoid(a) ** K.tanh(b),
    "angle": lambda a, b: K.arctan2(a, 2 + K.sin(b)) + K.logaddexp(a, b),
    "solve": lambda a, b: K.linalg.solve(gram(a)[:, ::-1], gram(b))[:, 0],
    "substitute": lambda a, b: K.linalg.solve_triangular(gram(a), b[:, :17, None], True)[..., 0],
    "outer": lambda a, b: K.mean(K.tanh(a[:, :, None] * b[:, None, :]), axis=1),
    "batched": lambda a, b: (
        (K.tanh(a[:, :, None] @ b[:, None, :]) @ K.sin(b)[:, :, None])[..., 0] / b.shape[1]
    ),
}
OTHERS = ["dot", "dot", "dot", "tied", "joined", "concatenate", "split", "bias", "scalar"]
OTHERS += ["embed", "pick", "choose", "attend", "matrix", "vector", "scatter"]
OTHERS += ["max", "argmax", "relu", "merged", "merged", "singular"]
OTHERS += ["while", "while", "custom", "heads", "tiled", "set", "inner"]
OTHERS += ["top_k", "argsort", "conv", "depthwise", "grouped", "shared_solve"]
WIDTHS = [1, 2, 3, 4, 5, 7, 16, 17, 33, 70]


@K.custom_gradient
def steered(a, gain, linear):
    """A loop refuses a second derivative unless the rule is `linear`."""
    bent = (lambda dy: dy / (2 + a * a)) if linear else K.tanh
    return K.sin(a) * gain, lambda dy: (bent(dy) * K.cos(a) * gain, K.sum(dy * a, 0))


@dataclass
class Program:
    """`ops` are `(name, first operand, second operand, width)`, over a growing list of values."""

    batch: int
    time: int
    features: int
    states: list[int]
    ops: list[tuple[str, int, int, int]]
    dtype: str
    free: bool
    masked: bool
    resets: bool
    backwards: bool
    threads: int
    second_order: bool
    seed: int
    until: bool = False
    recompute: bool | int | None = None
    by_columns: bool = False  # whether threads must share products, and not rows
    tape: bool = False
    diagonal: bool = False  # whether a state reads the one before element by element
    matrix: Matrix | None = None
    spelling: int | str = "einsum"  # of the loop's products, as `product` takes it

    @property
    def mixes_rows(self):
        return any(op[0] in MIXING for op in self.ops)


def any_program(rng):
    """A program drawn from a `random.Random`. A third are respelt, and a fifth have a matrix."""
    program = vector_program(rng)
    rng = random.Random(repr(program))
    if rng.random() < 1 / 3:
        program.spelling = rng.randint(0, 1000)
    return with_matrix(program, rng) if rng.random() < 1 / 5 else program


def matrix_program(rng):
    """A program that has a matrix for a state."""
    return with_matrix(replace(vector_program(rng), spelling=rng.randint(0, 1000)), rng)


def with_matrix(program, rng):
    matrix = any_matrix(rng)
    program = replace(program, matrix=matrix, ops=program.ops[:3])
    if matrix.alone:
        program = replace(program, features=matrix.features, states=[], ops=[], tape=False)
        program.time = rng.choice([program.time] * 3 + [12, 33, 70])
    if program.time > 12:
        program.second_order = False
    elements = program.time * math.prod(matrix.state_shapes[0])
    program.batch = max(1, min(program.batch, 500_000 // elements))
    return program


def vector_program(rng):
    width, names = rng.choice(WIDTHS), [*UNARY, *BINARY, *BINARY, *OTHERS, *OTHERS, *MIXING]

    def size(others=WIDTHS):
        return rng.choice([width, rng.choice(others)])

    def op():
        return rng.choice(names), rng.randint(0, 5), rng.randint(0, 9), size()

    return Program(
        batch=size([1, 2, 3, 7, 13, 101]),
        time=rng.choice([1, 2, 3, 4, 7]),
        features=size(),
        states=[size() for _ in range(rng.randint(1, 3))],
        ops=[op() for _ in range(rng.randint(2, 8))],
        dtype=rng.choice(["float64", "float32"]),
        free=rng.random() < 1 / 2,
        masked=rng.random() < 1 / 2,
        resets=rng.random() < 1 / 2,
        backwards=rng.random() < 1 / 2,
        threads=rng.choice([1, 2, 3, 7]),
        second_order=rng.random() < 1 / 8,
        seed=rng.randint(0, 1000),
        until=rng.random() < 1 / 5,
        recompute=rng.choice([None, None, None, 2, 3, True]),
        by_columns=rng.random() < 1 / 3,
        tape=rng.random() < 1 / 5,
    )


class Model:
    """The step of a program. Its first call makes the weights, so must be outside a loop."""

    def __init__(self, program, dtype, plain):
        self.plain = plain  # whether its inner loops are written out
        self.program, self.dtype, self.weights = program, dtype, {}
        self.product = functools.partial(product, "einsum" if plain else program.spelling)

    def weight(self, key, *shape):
        if (key, shape) not in self.weights:
            rng = np.random.default_rng([self.program.seed, len(self.weights)])
            value = rng.normal(size=shape) / np.sqrt(shape[0] if shape else 1)
            self.weights[key, shape] = K.variable(value.astype("float32"), self.dtype)
        return self.weights[key, shape]

    def fit(self, key, a, width):
        return a if a.shape[1] == width else self.linear(key, a, width)

    def linear(self, key, a, width):
        return self.product("bi,io->bo", a, self.weight(key, a.shape[1], width))

    def singular(self, key, x):
        """Not finite on a row of zeros, so a mask must guard it, which needs independent rows."""
        if (self.program.masked or self.program.until) and self.program.mixes_rows:
            return x[:, :1]
        return K.tanh(K.log(K.sum(x * x, axis=1, keepdims=True)) * self.weight(key))

    def repeated(self, key, a, counts):
        """Each row goes through a layer its own number of times."""

        def body(carry):
            h, left = carry
            return K.tanh(h @ self.weight(key, n, n) + self.weight(key, n) + a), left - 1

        n = a.shape[1]
        body(carry := (a, counts))
        if not self.plain:
            return K.while_loop(lambda c: c[1] > 0, body, carry, 3 + 200 * (key % 2))[0]
        for done in range(3):
            carry = K.where(counts[:, None] > done, body(carry)[0], carry[0]), counts
        return carry[0]

    def inner(self, key, a, b):
        """A loop that is too long to be unrolled, with products before, in and after its steps."""
        U, V, W = (self.weight((key, i), a.shape[1], a.shape[1]) for i in range(3))

        def step(h, v):
            return K.tanh(h @ U / 2 + v @ V), h @ W

        xs, ys = K.stack([b * (i / 9) for i in range(9)]), []
        if not self.plain:
            h, ys = K.scan(step, a, xs)
            return h + K.mean(ys, 0)
        for v in xs:
            a, y = step(a, v)
            ys.append(y)
        return a + K.mean(K.stack(ys), 0)

    def convolved(self, key, cells, width, groups):
        """Along the features. `width` picks the size, stride, dilation and padding."""
        filters = self.weight(key, 1 + width % 3, cells.shape[-1] // groups, 4)
        pad = "same" if width % 2 else "causal"
        y = K.conv(cells, filters, 1 + (width > 5), pad, 1 + (width % 4 == 1), groups)
        return K.mean(K.tanh(y), axis=-1)

    def apply(self, key, name, a, b, width, x, ids, memory):
        n = a.shape[1]
        if name in UNARY or name in MIXING:
            return (UNARY | MIXING)[name](a)
        if name in BINARY:
            is_system = name in ("solve", "substitute")
            broadcasts = name in ("outer", "batched") or (b.shape[1] == 1 and not is_system)
            return BINARY[name](a, b if broadcasts else self.fit(key, b, n))
        if (
            name in ("max", "argmax", "relu", "top_k", "argsort")
            and self.program.dtype == "float32"
        ):
            name = "bias"  # rounding could put a value on the other side of a kink

        def blocks(*shape):
            return K.reshape(K.tanh(self.fit(key, a, math.prod(shape))), (-1, *shape))

        rules = {
            "while": lambda: self.repeated(key, a, ids % 4),
            "inner": lambda: self.inner(key, a, self.fit(key, b, n)),
            "custom": lambda: steered(a, self.weight(key, n), linear=self.program.second_order),
            "set": lambda: K.scatter(a, K.stack([ids, 2 * ids], 1) % n, b[:, :1] * [1, 2], axis=1),
            "heads": lambda: K.reshape(
                self.product("bhd,hde->bhe", blocks(3, 8), self.weight(key, 3, 8, 9)), (-1, 27)
            ),
            "tiled": lambda: K.reshape(blocks(9, 4) @ K.sin(blocks(9, 4)).mT, (-1, 81)) / 4,
            "merged": lambda: K.reshape(
                K.tanh(K.reshape(K.stack([a, a * a], 1), (-1, n)) @ self.weight(key, n, width)),
                (-1, 2 * width),
            ),
            "singular": lambda: a + self.singular(key, x),
            "max": lambda: a - K.max(a + self.weight(key, n), axis=1, keepdims=True),
            "argmax": lambda: self.weight(key, n, width)[K.argmax(a + self.weight(key, n), axis=1)],
            "top_k": lambda: K.top_k(a + self.weight(key, n), min(width, n))[0],
            "argsort": lambda: K.take_along_axis(a, K.argsort(a + self.weight(key, n)), axis=1),
            "conv": lambda: self.convolved(key, K.stack([a, self.fit(key, b, n)], -1), width, 1),
            "depthwise": lambda: self.convolved(key, K.stack([a, K.sin(a)], -1), width, 2),
            "grouped": lambda: self.convolved(key, K.stack([a, K.sin(a)] * 2, -1), width, 2),
            "shared_solve": lambda: K.linalg.solve(
                gram(self.weight(key, 1, n))[0], a[:, :17, None]
            )[..., 0],
            "relu": lambda: K.maximum(K.relu(a + self.weight(key, n)), K.abs(a - self.weight(key))),
            "dot": lambda: self.linear(key, a, width),
            "tied": lambda: K.tanh(a @ self.weight("tied", n, n)) @ self.weight("tied", n, n).T,
            "joined": lambda: K.concatenate([a, b], 1) @ self.weight(key, n + b.shape[1], width),
            "concatenate": lambda: K.concatenate([a, b], axis=-1),
            "split": lambda: K.multiply(*K.split(K.tanh(a @ self.weight(key, n, 2 * width)), 2, 1)),
            "bias": lambda: a * self.weight(key, n) + self.weight("shared", n),
            "scalar": lambda: a * self.weight(key),
            "embed": lambda: a + self.weight(key, 5, n)[ids],
            "pick": lambda: a + K.take_along_axis(b, ids[:, None] % b.shape[1], axis=1),
            "choose": lambda: K.where(ids[:, None] > 1, a, K.tanh(a)),
            "scatter": lambda: a * self.fit(key, K.one_hot(ids, 5, dtype=a.dtype), n),
            "vector": lambda: (a @ self.weight(key, n))[:, None] + b,
            "matrix": lambda: K.mean((memory * K.tanh(b[:, :1, None])) @ self.weight(key, 3, n), 1),
            "attend": lambda: self.product(
                "bs,bsd->bd", K.softmax(K.sum(memory * self.fit(key, a, 3)[:, None], -1)), memory
            ),
        }
        return rules[name]()

    def sequences(self, x):
        """What the step takes for `x`."""
        matrix = self.program.matrix
        return matrix.inputs(x) if matrix and matrix.alone else x

    def initial(self, states):
        matrix = self.program.matrix
        count = len(matrix.state_shapes) if matrix and matrix.from_zeros else 0
        return [*map(K.zeros_like, states[:count]), *states[count:]]

    def step(self, x, ids, states, memory):
        """The matrix comes first among the states. What its query reads reaches the others."""
        matrix = self.program.matrix
        if matrix is None:
            return self.vector_step(x, ids, states, memory)
        if matrix.alone:
            return matrix.step(states, x, self.weight, self.product)
        count = len(matrix.state_shapes)
        others, y = self.vector_step(x, ids, states[count:], memory)
        inputs = matrix.inputs(self.linear("matrix", K.tanh(y), matrix.features))
        own, y = matrix.step(states[:count], inputs, self.weight, self.product)
        y = K.reshape(y, (-1, math.prod(y.shape[1:])))
        if self.program.seed % 3:
            others[0] = K.tanh(others[0] + self.fit("read", y, others[0].shape[1]))
        return own + others, y

    def vector_step(self, x, ids, states, memory):
        states, tape = (states[:-1], states[-1]) if self.program.tape else (states, None)
        values = [*states, x]
        if tape is not None:
            values.append(K.take_along_axis(tape, 3 * ids[:, None, None], 1)[:, 0])
        for key, (name, i, j, width) in enumerate(self.program.ops):
            a, b = values[-1 - i % len(values)], values[j % len(values)]
            values.append(self.apply(key, name, a, b, width, x, ids, memory))
        before = [h if self.program.diagonal else h[:, :1] for h in states]
        new = [
            K.tanh(self.fit(("state", i), values[-1 - i], h.shape[1]) + 0.5 * before[i - 1])
            for i, h in enumerate(states)
        ]
        y = values[len(values) * 2 // 3]
        if tape is not None:
            write = K.scatter if self.program.seed % 2 else K.scatter_add
            places = K.stack([ids * 3, 6 - ids][: 1 + self.program.seed % 3 // 2], 1)[..., None]
            tape = write(tape, places, K.tanh(self.fit("tape", y, 3))[:, None], 1)
            y = y + tape[K.arange(K.shape(tape)[0]), 2 * ids][:, :1]
        return new + [tape] * self.program.tape, y


def data(program):
    rng, size = np.random.default_rng(program.seed), (program.batch, program.time)

    def normal(*shape):
        return rng.normal(size=shape).astype("float32")

    x, ids = normal(*size, program.features), rng.integers(0, 5, size)
    mask = rng.random(size) < (0.7 if program.masked else 2)
    if program.mixes_rows:  # a mask that differs between the rows is then refused
        mask[:] = mask[0]
    x[~mask], ids[~mask] = np.nan, 99
    reset = rng.random(size) < (0.3 if program.resets else -1)
    states = [normal(program.batch, width) for width in program.states]
    states += [normal(program.batch, 17, 3)] * program.tape
    if program.matrix:
        states[:0] = [normal(program.batch, *shape) for shape in program.matrix.state_shapes]
    return [x, ids, mask, reset, normal(program.batch, 4, 3), *states]


def unrolled(model, x, ids, mask, reset, memory, *initial):
    program, states = model.program, list(initial)
    padding = 0 if program.mixes_rows else 1  # only mixing can see it
    histories, pending = {}, K.zeros((K.shape(x)[0], 1), "bool")
    stopped = pending

    def choose(flags, a, b):
        return K.where(K.reshape(flags, (-1, *[1] * (a.ndim - 1))), a, b)

    for t in range(program.time)[:: -1 if program.backwards else 1]:
        valid, marked = mask[:, t, None] & ~stopped, reset[:, t, None]
        stopped |= valid & K.equal(ids[:, t, None], 4) & program.until
        restart = pending if program.backwards else marked & valid
        pending = K.where(valid, marked, pending)
        begun = [choose(restart, a, b) for a, b in zip(initial, states, strict=True)]
        element, index = K.where(valid, x[:, t], padding), K.where(valid[:, 0], ids[:, t], 0)
        new, y = model.step(model.sequences(element), index, begun, memory)
        states = [choose(valid, a, b) for a, b in zip(new, states, strict=True)]
        histories[t] = [*states, choose(valid, y, K.zeros_like(y))]
    columns = zip(*[histories[t] for t in range(program.time)], strict=True)
    return [K.stack(column, axis=1) for column in columns] + states


def looped(model, x, ids, mask, reset, memory, *initial):
    program = model.program
    model.step(model.sequences(x[:, 0]), ids[:, 0], initial, memory)
    step = N.rnn_decorator(
        lambda x, ids, h, memory: (*model.step(x, ids, h, memory), ids),
        sequences=["x", "ids"],
        states=["h", "y", "i"],
    )
    options = {"mask": mask if program.masked else None, "reset": reset if program.resets else None}
    options["until"] = (lambda h, y, i: K.equal(i, 4)) if program.until else None
    options["recompute"] = program.recompute
    x = model.sequences(x)
    result = step(x, ids, list(initial), memory, backwards=program.backwards, **options)
    return [*result[0], result[1], *result.final[0]]


def graph(program, build, dtype, free):
    """The inputs, and the results of `build` followed by their gradients."""
    model, inputs = Model(program, dtype, build is unrolled), []
    for i, array in enumerate(data(program)):
        count = (2 if i < 5 else 1) * free
        shape = (None,) * count + array.shape[count:]
        inputs.append(K.placeholder(shape, dtype if array.dtype.kind == "f" else array.dtype))
    results = build(model, *inputs[:5], *model.initial(inputs[5:]))
    if program.matrix and not program.matrix.keeps_history:
        results = results[len(program.matrix.state_shapes) :]
    used = [y for i, y in enumerate(results) if (program.seed >> i) % 2] or results
    loss = sum(K.mean(K.sin(y + i)) for i, y in enumerate(used))
    wrt = [inputs[0], *inputs[4:], *model.weights.values()]
    gradients = K.gradients(loss, wrt)
    if program.second_order:
        gradients += K.gradients(sum(K.mean(K.sin(g)) for g in gradients), wrt)
    return inputs, used + gradients


class IllConditionedError(Exception):
    """Rounding alone spoils the results of this program, however it is run."""


def expectations(program):
    """Each result of the unrolled step in float64, with the error allowed in each of its entries.

    That is a multiple of what rounding does to that very entry, and never more than a fixed part
    of the largest one. Neither the compiler nor any float32 code has a say in it.
    """
    inputs, outputs = graph(program, unrolled, "float64", free=False)
    feed = {x: array.astype(x.dtype) for x, array in zip(inputs, data(program), strict=True)}
    kind, found = np.finfo(program.dtype), []
    for wanted, spread in reference.with_spread(outputs, feed, float(kind.eps)):
        assert np.isfinite(wanted).all()
        most = {"float32": 2e-4, "float64": 1e-10}[program.dtype] * (np.abs(wanted).max() + 0.01)
        if not spread.max() <= most / 4:
            raise IllConditionedError(program)
        own = 64 * spread + 16 * kind.eps * np.abs(wanted) + kind.tiny**0.5
        found.append((wanted, np.minimum(own, most)))
    return found


def check(program, *settings, expected=None):
    """`compare`, under the costs that the program asks for."""
    cache = program.matrix and program.matrix.cache
    made_up = {"CACHED_STATE": cache, "RECOMPUTE_WORK": 0, "MOVED_BYTE_WORK": 0} if cache else {}
    with mock.patch.multiple(costs, **made_up) if made_up else contextlib.nullcontext():
        return compare(program, settings, expected)


def compare(program, settings, expected):
    """Compare the loop, under each of `settings`, with the unrolled step; give the last account."""
    expected = expected or expectations(program)
    for setting in settings:
        inputs, outputs = graph(program, looped, program.dtype, program.free)
        with config.override(threads=program.threads, **setting):
            function = K.function(inputs, outputs)
        account = function.explain()
        if setting["fusion"]:
            assert "engine loop" not in account
        copies = 0 if program.by_columns else work_split._MOST_COPIES
        with mock.patch.object(work_split, "_MOST_COPIES", copies):
            results = function(*data(program))
        for result, (wanted, allowed) in zip(results, expected, strict=True):
            assert result.dtype == program.dtype and result.shape == wanted.shape
            wrong = ~(np.abs(result - wanted) <= allowed)
            assert not wrong.any(), (result[wrong], wanted[wrong], allowed[wrong], account)
    return account
