"""Recognise an LSTM, a GRU or a plain recurrence in a step, by its algebra alone.

    LSTM   c' = f * c + i * g        h' = o * activation(c')
    GRU    h' = z * h + (1 - z) * n
    RNN    h' = activation(...)

Each gate is an activation of `inputs @ W + h @ U + b`. Anything else raises `MismatchError`.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from odin.deploy.targets.polynomials import (
    Columns,
    Expansion,
    MismatchError,
    Polynomial,
    collected,
    monomial,
)
from odin.graph import walk
from odin.graph.primitives.elementwise import LESS_EQUAL, MAXIMUM, SIGMOID, TANH, WHERE
from odin.graph.primitives.movement import CONCAT
from odin.graph.primitives.products import DOT
from odin.graph.tensor import Tensor


@dataclass
class Gate:
    """`activation(sum(x @ W for x, W in inputs) + h @ recurrent + bias + rest)`."""

    bias: np.ndarray
    recurrent: np.ndarray
    inputs: dict[Tensor, np.ndarray] = field(default_factory=dict)
    rest: Polynomial = field(default_factory=dict)
    activation: str = "Sigmoid"


@dataclass
class StockCell:
    """A cell as ONNX's op of that `kind` takes it. `gates` and `activations` are in its order.

    `states` are the carries `h` and, for an LSTM, `c`. A GRU that resets after the product has
    a `hidden_bias`, which is reset with it.
    """

    kind: str
    states: list[Tensor]
    gates: list[Gate]
    activations: list[str]
    peepholes: np.ndarray | None = None
    hidden_bias: np.ndarray | None = None


def stock_cell(
    nexts: Mapping[Tensor, Tensor],
    stateful: walk.Dependents,
    known: Callable[[Tensor], np.ndarray | None],
) -> StockCell:
    """A cell among the carries of `nexts` whose inputs are not `stateful`."""
    for h in nexts:
        if h.ndim == 2 and h.shape[1] and h.dtype == "float32":
            matcher = _Matcher(h, nexts, stateful, known)
            for match in (matcher.lstm, matcher.gru, matcher.rnn):
                with contextlib.suppress(MismatchError):
                    return match()
    raise MismatchError


def _expect(holds: object) -> None:
    if not holds:
        raise MismatchError


class _Matcher:
    """Tries to read a step as a cell whose output is the state `h`."""

    def __init__(
        self,
        h: Tensor,
        nexts: Mapping[Tensor, Tensor],
        stateful: walk.Dependents,
        known: Callable[[Tensor], np.ndarray | None],
    ) -> None:
        self.nexts, self.stateful, self.known = nexts, stateful, known
        self.expand = Expansion(h.dims[0], known, whole=set(nexts.values()))
        self.h = self.expand.all_of(h)

    def rnn(self) -> StockCell:
        (new,) = self._factors(self._next(self.h), 1)
        gate = self._gate(new)
        _expect(not gate.rest and gate.recurrent.any())
        return StockCell("RNN", [self.h.node], [gate], [gate.activation])

    def lstm(self) -> StockCell:
        output, shown = self._gated(self._next(self.h))
        activation, argument = self._activation(shown)
        (new_c,) = self._factors(self.expand(argument), 1)
        carries = [x for x, new in self.nexts.items() if self.h.of(new) == new_c]
        terms = self._next(self.h.of(carries[0])) if carries else {}
        keeping = [(x, term) for x in carries for term in terms if self.h.of(x) in term]
        _expect(len(keeping) == 1 and keeping[0][0].shape[1:] == self.h.node.shape[1:])
        ((carry, term),) = keeping
        c = self.h.of(carry)
        (forget,) = self._factors(_divided({term: terms[term]}, c), 1)
        admit, candidate = self._gated({key: x for key, x in terms.items() if key != term})

        i, o, f, g = map(self._gate, (admit, output, forget, candidate))
        nothing = np.zeros_like(g.bias)
        peepholes = [gate.rest.pop((x,), nothing) for gate, x in ((i, c), (o, new_c), (f, c))]
        _expect(f.activation == "Sigmoid" and not any(gate.rest for gate in (i, o, f, g)))
        activations = ["Sigmoid", g.activation, activation]
        cell = StockCell("LSTM", [self.h.node, carry], [i, o, f, g], activations)
        return replace(cell, peepholes=np.hstack(peepholes)) if np.any(peepholes) else cell

    def gru(self) -> StockCell:
        z, candidate = self._interpolation()
        n = self._gate(candidate)
        _expect(n.rest and not n.recurrent.any())
        first, *_ = n.rest
        if len(first) == 1 and first[0].node.op is DOT:  # (r * h) @ U
            _expect(len(n.rest) == 1)
            ((operand, matrix),) = self._product(first[0], n.rest[first])
            (reset,) = self._factors(_divided(self._all(operand), self.h), 1)
            n.recurrent, hidden_bias = matrix, None
        else:  # r * (h @ U + b)
            reset = next((x for x in first if x.node.op is SIGMOID), self.h)
            hidden = self._affine(_divided(n.rest, reset))
            _expect(not hidden.inputs and not hidden.rest)
            n.recurrent, hidden_bias = hidden.recurrent, hidden.bias
        r = self._gate(reset)
        _expect(z.activation == r.activation == "Sigmoid" and not z.rest and not r.rest)
        activations = ["Sigmoid", n.activation]
        return StockCell("GRU", [self.h.node], [z, r, n], activations, hidden_bias=hidden_bias)

    def _interpolation(self) -> tuple[Gate, Columns]:
        """The gate `z` and the candidate `n` of `h' = z * h + (1 - z) * n`."""
        h, terms = self.h, self._next(self.h)
        others = {x for term in terms for x in term} - {h}
        _expect(len(others) == 2)
        for z, n in (tuple(others), tuple(others)[::-1]):
            if _equal(terms, {monomial(z, h): 1, (n,): 1, monomial(z, n): -1}):
                return self._gate(z), n
            if _equal(terms, {monomial(z, n): 1, (h,): 1, monomial(z, h): -1}):
                gate = self._gate(z)  # 1 - sigmoid(x) is sigmoid(-x)
                inputs = {x: -matrix for x, matrix in gate.inputs.items()}
                return replace(gate, bias=-gate.bias, recurrent=-gate.recurrent, inputs=inputs), n
        raise MismatchError

    def _next(self, state: Columns) -> Polynomial:
        return self.expand.definition(state.of(self.nexts[state.node]))

    def _all(self, node: Tensor) -> Polynomial:
        return self.expand(self.expand.all_of(node))

    def _factors(self, terms: Polynomial, count: int) -> tuple[Columns, ...]:
        """The factors of a plain product of so many."""
        factors = next(iter(terms), ())
        _expect(len(factors) == count and _equal(terms, {factors: 1}))
        return factors

    def _gated(self, terms: Polynomial) -> tuple[Columns, Columns]:
        """The factors of `sigmoid(...) * value`."""
        gate, value = sorted(self._factors(terms, 2), key=lambda x: x.node.op is not SIGMOID)
        _expect(gate.node.op is SIGMOID)
        return gate, value

    def _activation(self, columns: Columns) -> tuple[str, Columns]:
        """ONNX's name of the function that gives `columns`, and its argument."""
        node = columns.node
        if node.op in (SIGMOID, TANH):
            return node.op.name.title(), columns.of(node.inputs[0])
        _expect(node.op in (MAXIMUM, WHERE))
        zeros = [x for x in node.inputs if self._is_zero(x)]
        if node.op is WHERE:  # where(x <= 0, 0, x)
            test, low, x = node.inputs
            _expect(test.op is LESS_EQUAL and test.inputs[0] is x and low in zeros)
            _expect(self._is_zero(test.inputs[1]))
        else:
            _expect(len(zeros) == 1)
            (x,) = (x for x in node.inputs if x not in zeros)
        return "Relu", columns.of(x)

    def _is_zero(self, node: Tensor) -> bool:
        return (array := self.known(node)) is not None and not array.any()

    def _gate(self, columns: Columns) -> Gate:
        activation, argument = self._activation(columns)
        return replace(self._affine(self.expand(argument)), activation=activation)

    def _affine(self, terms: Polynomial) -> Gate:
        """Sort `terms` into those that any gate may have, and the rest."""
        units = len(self.h.positions)
        gate = Gate(np.zeros(units, "float32"), np.zeros((units, units), "float32"))
        for factors, coefficient in terms.items():
            if not factors:
                gate.bias += coefficient
            elif len(factors) > 1 or factors[0].node.op is not DOT:
                gate.rest[factors] = coefficient
            else:
                self._add_product(gate, factors[0], coefficient)
        return gate

    def _add_product(self, gate: Gate, columns: Columns, coefficient: np.ndarray) -> None:
        parts = self._product(columns, coefficient)
        for x, matrix in parts:
            if x not in self.stateful:
                gate.inputs[x] = gate.inputs.get(x, 0) + matrix
            elif (terms := self._all(x)).keys() == {(self.h,)}:
                gate.recurrent += terms[self.h,][:, None] * matrix
            else:
                _expect(len(parts) == 1)
                gate.rest[columns,] = coefficient

    def _product(self, columns: Columns, scale: np.ndarray) -> list[tuple[Tensor, np.ndarray]]:
        """Each part that the left operand of a product is joined from, with its matrix."""
        x, weights = columns.node.inputs
        matrix = self.known(weights)
        if matrix is None or len(self.expand.all_of(x).positions) != x.dims[-1]:
            raise MismatchError
        matrix = np.broadcast_to(matrix, weights.shape)[:, columns.positions] * scale  # type: ignore[arg-type]
        is_joined = x.op is CONCAT and x.attrs["axis"] == x.ndim - 1
        parts = x.inputs if is_joined and x in self.stateful else (x,)
        ends = np.cumsum([len(self.expand.all_of(part).positions) for part in parts])
        return list(zip(parts, np.split(matrix, ends[:-1]), strict=True))


def _equal(terms: Polynomial, wanted: Mapping[tuple[Columns, ...], int]) -> bool:
    return terms.keys() == wanted.keys() and all((terms[key] == wanted[key]).all() for key in terms)


def _divided(terms: Polynomial, factor: Columns) -> Polynomial:
    """`terms` over a `factor` that each of them has once."""
    _expect(all(factors.count(factor) == 1 for factors in terms))
    return collected((tuple(x for x in key if x != factor), terms[key]) for key in terms)
