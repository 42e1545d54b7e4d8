"""Write one cell in the many ways in which users do.

A cell names the axes of its values with letters, of which `b` is the batch and `h` the heads. A
`Writer` turns that into the `K` ops of one `Spelling`.
"""

import functools
import math
import operator
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from odin import backend as K
from odin.graph.tensor import Tensor

Form = Callable[[Tensor, str, Tensor, str, str], Tensor]


def arranged(x: Tensor, letters: str, *groups: str) -> Tensor:
    """`x`, whose axes have `letters`, with an axis for each group of them. Others have size 1."""
    size = dict(zip(letters, K.shape(x), strict=True))
    x = K.transpose(x, [letters.index(c) for c in "".join(groups) if c in letters])
    return K.reshape(x, [math.prod(size.get(c, 1) for c in group) for group in groups])


def by_einsum(a: Tensor, left: str, b: Tensor, right: str, result: str) -> Tensor:
    return K.einsum(f"{left},{right}->{result}", a, b)


def by_sum(a: Tensor, left: str, b: Tensor, right: str, result: str, letters: str = "") -> Tensor:
    """Broadcast, multiply, and add up."""
    letters = letters or "".join(dict.fromkeys(left + right))
    terms = arranged(a, left, *letters) * arranged(b, right, *letters)
    inner = [axis for axis, c in enumerate(letters) if c not in result]
    kept = "".join(c for c in letters if c in result)
    return arranged(K.sum(terms, inner) if inner else terms, kept, *result)


def by_last_axis(a: Tensor, left: str, b: Tensor, right: str, result: str) -> Tensor:
    """The same, with the terms of each sum along the last axes."""
    return by_sum(a, left, b, right, result, "".join(dict.fromkeys(result + left + right)))


def by_matmul(a: Tensor, left: str, b: Tensor, right: str, result: str) -> Tensor:
    """With an axis of size 1 for a side that the matrices lack."""
    size = dict(zip(left + right, (*K.shape(a), *K.shape(b)), strict=True))
    batch = "".join(c for c in result if c in left and c in right)
    rows = "".join(c for c in left if c not in right)
    columns = "".join(c for c in right if c not in left)
    inner = "".join(c for c in left if c not in result)
    y = arranged(a, left, *batch, rows, inner) @ arranged(b, right, *batch, inner, columns)
    letters = batch + rows + columns
    return arranged(K.reshape(y, [size[c] for c in letters]), letters, *result)


def swapped(form: Form) -> Form:
    return lambda a, left, b, right, result: form(b, right, a, left, result)


FORMS = {"einsum": by_einsum, "matmul": by_matmul, "sum": by_sum, "last axis": by_last_axis}
FORMS |= {f"swapped {name}": swapped(form) for name, form in FORMS.items()}


def product(form: str | int, subscripts: str, a: Tensor, b: Tensor) -> Tensor:
    """`einsum(subscripts, a, b)` in one of `FORMS`. A number draws one for each kind of product."""
    if form not in FORMS:
        form = random.Random(f"{form} {subscripts} {b.shape[1:]}").choice(list(FORMS))
    left, right, result = subscripts.replace("->", ",").split(",")
    return FORMS[form](a, left, b, right, result)


class Spelling(NamedTuple):
    """One of `CHOICES` for each field."""

    products: str | int = "einsum"
    weights: str = "in by out"
    gates: str = "joined"
    inputs: str = "separate"
    states: str = "separate"
    layout: str = "batch first"

    def __str__(self) -> str:
        pairs = zip(self._fields, self, Spelling(), strict=True)
        return ", ".join(f"{name} {own}" for name, own, usual in pairs if own != usual) or "plain"


CHOICES = {
    "products": list(FORMS),
    "weights": ["in by out", "out by in"],
    "gates": ["joined", "separate", "stacked"],
    "inputs": ["separate", "joined"],
    "states": ["separate", "joined", "stacked first", "stacked second", "stacked last"],
    "layout": ["batch first", "batch last", "heads first", "matrices transposed"],
}


def single_changes() -> Iterator[Spelling]:
    """The plain spelling, and each that differs from it in one choice."""
    yield Spelling()
    for name, (_, *others) in CHOICES.items():
        yield from (Spelling(**{name: choice}) for choice in others)


def any_spelling(rng: random.Random) -> Spelling:
    drawn = Spelling(**{name: rng.choice(choices) for name, choices in CHOICES.items()})
    return drawn._replace(products=rng.choice([drawn.products, rng.randint(0, 999)]))


@dataclass
class Cell:
    """`step(writer, states, inputs)` gives the new states, and an output. Each has its letters."""

    step: Callable[["Writer", list[Tensor], list[Tensor]], tuple[list[Tensor], Tensor]]
    states: list[str]
    inputs: list[str]
    output: str
    sizes: dict[str, int]


@dataclass
class Writer:
    """Writes `cell` in a `spelling`.

    `variables` are the same in all spellings, unless each is to have its `own`, as in a real model.
    """

    cell: Cell
    spelling: Spelling
    own: bool = False
    dtype: str = "float32"
    batch: int | None = None
    steps: int | None = None  # if it is given, they are written out, with no loop
    variables: dict[object, Tensor] = field(default_factory=dict)

    def order(self, letters: str) -> str:
        """The axes in the order in which this spelling has them."""
        layout = self.spelling.layout
        if layout == "matrices transposed":
            return letters.replace("kv", "vk")
        if "b" not in letters:
            return letters
        rank = {"batch last": {"b": 1}, "heads first": {"h": -1}}.get(layout, {})
        return "".join(sorted(letters, key=lambda c: rank.get(c, 0)))

    def axis(self, letters: str, letter: str) -> int:
        return self.order(letters).index(letter)

    def spread(self, x: Tensor, letters: str, over: str) -> Tensor:
        """`x`, with an axis of size 1 for each letter that it lacks."""
        return arranged(x, self.order(letters), *self.order(over))

    def product(self, subscripts: str, a: Tensor, b: Tensor) -> Tensor:
        left, right, result = map(self.order, subscripts.replace("->", ",").split(","))
        return product(self.spelling.products, f"{left},{right}->{result}", a, b)

    def weight(self, name: str, letters: str) -> Tensor:
        """Random numbers that are the same in any spelling."""
        if name not in self.variables:
            shape = [self.cell.sizes[c] for c in letters]
            value = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
            self.variables[name] = K.variable(value / math.sqrt(max(shape)), self.dtype)
        return self.variables[name]

    def stored(self, key: object, x: Tensor) -> Tensor:
        """The weights `x`, as this spelling keeps them."""
        if self.own and ("own", key) not in self.variables:
            self.variables["own", key] = K.variable(x.eval(), self.dtype)
        return self.variables["own", key] if self.own else x

    def parameter(self, name: str, letters: str, over: str) -> Tensor:
        """Weights that work element by element, on values with the letters `over`."""
        return self.spread(self.stored(name, self.weight(name, letters)), letters, over)

    def gates(self, name: str, count: int, terms: dict[str, Tensor], result: str) -> list[Tensor]:
        """`count` sums of a bias, and of each of `terms` (by its letters) times weights."""
        mode, out = self.spelling.gates, result[-1]
        lead = "g" if mode == "stacked" else ""

        def kept(term: str, own: str, gates: Sequence[int]) -> Tensor:
            each = [self.weight(f"{name} {term} {gate}", own) for gate in gates]
            return K.stack(each) if lead else K.concatenate(each, -1)

        def total(gates: Sequence[int]) -> Tensor:
            products = []
            for letters, (x, members) in self._operands(terms).items():
                heads = "".join(c for c in result[1:-1] if c in letters)
                own = heads + letters[-1] + result[1 + len(heads) :]
                each = [kept(term, own.replace(letters[-1], term[-1]), gates) for term in members]
                W, own = K.concatenate(each, len(lead + heads)), lead + own
                if self.spelling.weights == "out by in":
                    turned = own.replace(letters[-1], "") + letters[-1]
                    W, own = arranged(W, own, *turned), turned
                W = self.stored((name, letters, *gates), W)
                products.append(self.product(f"{letters},{own}->{lead}{result}", x, W))
            bias = self.stored((name, *gates), kept("bias", result[1:], gates))
            products.append(self.spread(bias, lead + result[1:], lead + result))
            return functools.reduce(operator.add, products)

        if mode == "separate":
            return [total([gate]) for gate in range(count)]
        if lead:
            return unstacked(total(range(count)), self.axis(lead + result, lead))
        return list(K.split(total(range(count)), count, self.axis(result, out)))

    def _operands(self, terms: dict[str, Tensor]) -> dict[str, tuple[Tensor, list[str]]]:
        """What is multiplied, by its letters, with the terms that it holds."""
        first = next(iter(terms))
        if self.spelling.inputs == "joined" and len({letters[:-1] for letters in terms}) == 1:
            return {
                first: (K.concatenate([*terms.values()], self.axis(first, first[-1])), [*terms])
            }
        return {letters: (x, [letters]) for letters, x in terms.items()}

    def scan(self, sequences: Sequence[Tensor], batch: object) -> Tensor:
        """The output of every step, from states of zeros."""
        cell, mode, first = self.cell, self.spelling.states, self.cell.states[0]
        if len(cell.states) == 1 or len(set(cell.states)) > 1:
            mode = "separate"
        axis = {"stacked first": 0, "stacked second": 1, "stacked last": -1}.get(mode)

        def packed(states: list[Tensor]) -> object:
            if mode == "joined":
                return K.concatenate(states, self.axis(first, first[-1]))
            return states if axis is None else K.stack(states, axis)

        def step(carry: Tensor, inputs: list[Tensor]) -> tuple[object, Tensor]:
            if mode == "joined":
                carry = K.split(carry, len(cell.states), self.axis(first, first[-1]))
            states, y = cell.step(self, carry if axis is None else unstacked(carry, axis), inputs)
            return packed(states), y

        shapes = ([cell.sizes.get(c, batch) for c in self.order(own)] for own in cell.states)
        start = [K.zeros(shape, self.dtype) for shape in shapes]
        cell.step(self, start, [x[0] for x in sequences])  # makes the variables
        if self.steps is None:
            return K.scan(step, packed(start), list(sequences))[1]
        carry, ys = packed(start), []
        for t in range(self.steps):
            carry, y = step(carry, [x[t] for x in sequences])
            ys.append(y)
        return K.stack(ys)

    def graph(self) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs; and a loss with its gradients for those, and then for the weights."""
        sizes = self.cell.sizes | {"b": self.batch}
        shapes = ([self.steps, *map(sizes.get, self.order(own))] for own in self.cell.inputs)
        xs = [K.placeholder(shape, self.dtype) for shape in shapes]
        ys = self.scan(xs, K.shape(xs[0])[1 + self.axis(self.cell.inputs[0], "b")])
        loss = K.mean(ys * ys)
        weights = [x for key, x in self.variables.items() if isinstance(key, tuple) == self.own]
        return xs, [loss, *K.gradients(loss, xs + weights)]

    def data(self, batch: int, steps: int) -> list[np.ndarray]:
        """The same numbers in any spelling, laid out as it has them."""
        rng, sizes, arrays = np.random.default_rng(0), self.cell.sizes | {"b": batch}, []
        for own in self.cell.inputs:
            x = rng.normal(size=[steps, *map(sizes.get, own)]).astype(self.dtype)
            arrays.append(np.einsum(f"t{own}->t{self.order(own)}", x).copy())
        return arrays


def unstacked(x: Tensor, axis: int) -> list[Tensor]:
    before = (slice(None),) * (axis % x.ndim)
    return [x[(*before, i)] for i in range(x.shape[axis])]
