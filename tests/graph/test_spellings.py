"""The spellings of a cell reach one normal form, and have the same values and gradients."""

import collections
import dataclasses
import os
import random

import numpy as np
import pytest

from benchmarks.respelling import FORMS, Spelling, Writer, any_spelling, product, single_changes
from benchmarks.spelt_cells import CELLS, heads
from odin import backend as K, config, nnet as N
from odin.backend.compile.lowering import lower
from odin.backend.compile.passes import Target
from odin.graph import sizes, walk
from odin.graph.passes.normal_form import normal_form
from odin.graph.passes.prune import prune
from odin.graph.passes.simplify import simplify
from tests.graph.loops import reference
from tests.helpers import normal

COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "24"))
SEED = os.environ.get("ODIN_TEST_SEED", "0")


def small(cell):
    """`cell` with sizes that differ wherever they may, so that no wrong axis goes unseen."""
    own = {"i": 5, "h": 2, "u": 6, "o": 6, "k": 6, "v": 6 if "u" in cell.sizes else 7}
    return dataclasses.replace(cell, sizes=own)


def work_of_step(y):
    """The states and products of the loop under `y`, and how many elements each other op makes.

    Of the views, only a transpose of the last axis costs anything.
    """
    (scan,) = (x for x in walk.toposort(prune(simplify(normal_form([y])))) if x.op.name == "scan")
    loop, work = scan.attrs["loop"], collections.Counter()
    for x in walk.dependents(walk.body(loop), loop.carries + loop.sequences):
        if x in loop.carries:
            work["state", x.shape[0], *sorted(x.shape[1:])] += 1
        elif x.op.name == "dot":
            work["dot", x.inputs[1].shape] += 1
        elif x.op.product:  # a matrix that is kept transposed has the mirror image
            work[x.op.name, *sorted(sizes.estimate(y.dims) for y in x.inputs)] += 1
        elif x.inputs and (not x.op.view or x.attrs.get("order", [x.ndim - 1])[-1] != x.ndim - 1):
            work[x.op.name] += sizes.estimate(x.dims)
    return work


def results(writer, run):
    """The loss and its gradients, of which those for the inputs are in the plain layout."""
    inputs, outputs = writer.graph()
    loss, *gradients = run(inputs, outputs, writer.data(3, 4))
    for i, letters in enumerate(writer.cell.inputs):
        gradients[i] = np.einsum(f"t{writer.order(letters)}->t{letters}", gradients[i])
    return [loss, *gradients]


def compiled(fusion):
    def run(inputs, outputs, arrays):
        with config.override(backend="numpy", fusion=fusion):
            return K.function(inputs, outputs)(*arrays)

    return run


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("name", CELLS)
def test_the_spellings_of_a_cell_have_one_normal_form(name, batch):
    cell, rng = small(CELLS[name]), random.Random(f"{SEED} {name} {batch}")
    plain = work_of_step(Writer(cell, Spelling(), batch=batch).graph()[1][0])
    has_weights = any(key[0] == "dot" for key in plain)
    has_products = has_weights or any(key[0] == "matmul" for key in plain)
    drawn = [any_spelling(rng) for _ in range(COUNT // 6)]
    for spelling in [*(single_changes() if batch is None else ()), *drawn]:
        if not (has_weights or (has_products and batch is None)):  # any axis could be the batch
            spelling = spelling._replace(
                layout=spelling.layout.replace("batch last", "batch first").replace(
                    "heads first", "batch first"
                )
            )
        assert work_of_step(Writer(cell, spelling, batch=batch).graph()[1][0]) == plain, spelling


@pytest.mark.parametrize("name", CELLS)
def test_the_spellings_of_a_cell_agree_with_its_steps_written_out(name):
    cell, rng = small(CELLS[name]), random.Random(f"{SEED} {name}")
    plain = Writer(cell, Spelling(), dtype="float64", batch=3, steps=4)
    expected = results(
        plain,
        lambda xs, ys, arrays: reference.run(ys, dict(zip(xs, arrays, strict=True)), lambda x: x),
    )
    for i in range(COUNT // 6):
        spelling = any_spelling(rng)
        writer = Writer(
            cell, spelling, dtype="float64", batch=rng.choice([None, 3]), variables=plain.variables
        )
        for actual, wanted in zip(
            results(writer, compiled(fusion=i % 2 == 0)), expected, strict=True
        ):
            np.testing.assert_allclose(actual, wanted, 1e-10, 1e-13, err_msg=str(spelling))


@pytest.mark.parametrize("seed", range(2 * COUNT))
def test_any_product_of_two_values_of_a_step_keeps_its_value(seed):
    rng = random.Random(f"{SEED} {seed}")
    size = {c: rng.choice([1, 2, 3, 5]) for c in "bhkjmnp"}
    places = {c: rng.choice([(0, 1), (0, 2), (1, 2), (0, 1, 2), (0, 1, 2), ()]) for c in size}
    places["b"] = (0, 1, 2)
    parts = ([c for c in size if i in places[c]] for i in range(3))
    left, right, result = ("".join(rng.sample(part, len(part))) for part in parts)
    arrays = [normal(2, *map(size.get, own), seed=i) for i, own in enumerate((left, right))]
    free = rng.choice(["", "b", "bk"])
    xs = [
        K.placeholder((2, *(None if c in free else size[c] for c in own)), "float64")
        for own in (left, right)
    ]
    is_fixed = rng.random() < 1 / 3  # whether the second is the same at every step

    def step(_, x):
        b = xs[1][0] if is_fixed else x[1]
        return (), [product(form, f"{left},{right}->{result}", x[0], b) for form in FORMS]

    second = arrays[1][[0, 0]] if is_fixed else arrays[1]
    expected = np.einsum(f"t{left},t{right}->t{result}", arrays[0], second)
    ys = normal_form(K.scan(step, (), xs)[1])
    for y in compiled(fusion=False)(xs, ys, arrays):
        np.testing.assert_allclose(y, expected, 1e-12, 1e-12, strict=True)


def test_any_number_of_heads_has_a_step_of_bounded_size():
    def products(count):
        work = work_of_step(Writer(heads(count, 3), Spelling()).graph()[1][0])
        return sum(n for key, n in work.items() if key[0] in ("dot", "matmul")) - 1

    assert [products(count) for count in (16, 17, 64, 1000)] == [16, 17, 64, 1]
    cell = heads(1000, 2)
    plain = Writer(cell, Spelling(), dtype="float64")
    spelt = Writer(cell, Spelling("sum", "out by in"), dtype="float64", variables=plain.variables)
    for actual, wanted in zip(
        results(spelt, compiled(True)), results(plain, compiled(False)), strict=True
    ):
        np.testing.assert_allclose(actual, wanted, 1e-10, 1e-13)


@pytest.mark.parametrize("axis", [1, 2])
def test_stacked_states_keep_their_mask(axis):
    W = K.variable(normal(3, 3), "float64")

    @N.rnn_decorator(sequences="x", states=["both", "S"])
    def step(x, both, S):
        h, c = (both[(slice(None),) * axis + (i,)] for i in range(2))
        S = S / 2 + K.log(x)[:, :, None] * h[:, None]
        return K.stack([K.tanh((S @ c[..., None])[..., 0] @ W), c + h * K.sqrt(x)], axis), S

    def total(x, mask, rows):
        both = K.ones((rows, 2, 3) if axis == 1 else (rows, 3, 2), "float64")
        states = step(x=x, both=both, S=K.ones((rows, 3, 3), "float64"), mask=mask)
        return sum(K.sum(K.sin(y)) for y in states.final)

    data, lengths = abs(normal(3, 4, 3)), [4, 1, 2]
    mask = np.arange(4) < np.array(lengths)[:, None]
    padded = total(np.where(mask[..., None], data, -1), mask, 3)
    alone = sum(total(data[i : i + 1, :n], None, 1) for i, n in enumerate(lengths))
    work = work_of_step(padded)
    assert work["state", 3, 3] == 2
    for actual, wanted in zip(
        *K.eval([[y, K.gradients(y, W)] for y in (padded, alone)]), strict=True
    ):
        np.testing.assert_allclose(actual, wanted, 1e-10)


def test_a_product_that_only_an_unused_output_needs_is_not_joined_to_the_others():
    W, broken = K.variable(normal(4, 4)), K.variable(np.full((4, 4), np.inf))
    xs = K.variable(normal(3, 2, 4))
    h, _ = K.scan(lambda h, x: (K.tanh(h @ W + x), h @ broken), xs[0], xs)
    assert work_of_step(h)["dot", (4, 4)] == 1
    assert np.isfinite(K.gradients(K.sum(h), xs).eval()).all()


@pytest.mark.parametrize("gate", [K.sigmoid, lambda x: K.exp(x - K.maximum(x, 0))])
def test_a_gate_on_an_outer_product_goes_to_a_vector(gate):
    k, v, gain = (K.placeholder((None, None, n)) for n in (5, 6, 1))

    def work(written):
        def step(S, x):
            return S + written(x[0], x[1], gate(x[2])), None

        return work_of_step(K.scan(step, K.zeros((K.shape(k)[1], 5, 6)), (k, v, gain))[0])

    first = work(lambda k, v, gain: (gain * k)[:, :, None] * v[:, None])
    assert first == work(lambda k, v, gain: gain[..., None] * (k[:, :, None] @ v[:, None]))


@pytest.mark.parametrize("scaled", [lambda y, c: y * c, lambda y, c: y / (1 / c)])
def test_a_large_factor_does_not_make_an_outer_product_overflow(scaled):
    gain, k, v = (np.float32([[x]]) for x in ([np.exp(80)], [1e4, 1], [1e-4, 0]))

    def written(gain, k, v):
        return scaled(k[..., None] * v[..., None, :], gain[..., None])

    _, ys = K.scan(lambda _, x: ((), written(*x)), (), [K.variable(x) for x in (gain, k, v)])
    np.testing.assert_allclose(compiled(False)([], ys, []), written(gain, k, v), 1e-6)


def test_a_transpose_does_not_multiply_the_powers_of_an_outer_product():
    def step(h, x):
        y = h[:, :, None] * x[:, None]
        for _ in range(12):
            y = y * y
        return K.sum(y.mT, -1), None

    xs = K.placeholder((None, None, 4))
    assert len([*walk.with_bodies(walk.toposort(normal_form([K.scan(step, xs[0], xs)[0]])))]) < 50


def test_the_rows_of_a_masked_step_are_not_taken_for_heads():
    own = K.variable(normal(3, 4, 4), "float64")  # a matrix for each row

    @N.rnn_decorator(sequences="x", states="h")
    def step(x, h):
        gate, value = K.einsum("gbi,bij->gbj", K.stack([x, h]), own)
        return K.tanh(gate) * value

    mask = np.arange(4) < np.array([[4], [1], [2]])
    x = K.variable(np.where(mask[..., None], normal(3, 4, 4), np.nan), "float64")
    loss = K.sum(step(x=x, h=K.ones((3, 4), "float64"), mask=mask))
    both = (compiled(fusion)([], K.gradients(loss, own), []) for fusion in (True, False))
    np.testing.assert_allclose(*both, 1e-10, equal_nan=False)


def test_sizes_that_a_dropped_view_compared_are_still_checked():
    xs, start = K.placeholder((None, None, 4)), K.placeholder((4, None))
    W = K.variable(normal(4, 4))
    (h,) = normal_form([K.scan(lambda h, x: (K.tanh(W @ h + x.T), None), start, xs)[0]])
    with pytest.raises(ValueError, match="3.* 2|2.* 3"):
        K.function([xs, start], h)(normal(5, 3, 4), normal(4, 2))


@pytest.mark.parametrize("shown", [False, True])
def test_a_kernel_turns_a_narrow_matrix_unless_a_transpose_would_stay(shown):
    @N.rnn_decorator(sequences=["k", "v"], states=["S", "y"])
    def step(k, v, S):
        S = S / 2 + k[:, :, None] * K.tanh(v - K.einsum("bk,bkv->bv", k, S))[:, None]
        return S, K.sin(S) if shown else K.sum(S * S, -1)

    mask = np.arange(4) < np.array([[4], [1], [2]])
    k, v = (np.where(mask[..., None], normal(3, 4, n), np.nan) for n in (32, 3))
    given = [K.variable(x, "float64") for x in (k, v, normal(3, 32, 3))]
    history, ys = step(*given, mask=mask)
    loss = K.sum(K.cos(history)) + K.sum(ys)
    outputs = [history, ys, *K.gradients(loss, given)]
    loops = lower(outputs, Target(None, has_registers=True)).kernels
    shapes = {x.shape for scan in loops for x in scan.attrs["loop"].carries if x.ndim == 3}
    assert shapes == {(3, 32, 3) if shown else (3, 3, 32)}
    both = (compiled(fusion)([], outputs, []) for fusion in (True, False))
    for actual, wanted in zip(*both, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-10, 1e-12, equal_nan=False, strict=True)


def test_a_kernel_adds_up_a_batch_on_the_last_axis_after_its_steps():
    xs, w = K.placeholder((None, 5, None), "float64"), K.variable(normal(5, 1), "float64")
    h, _ = K.scan(lambda h, x: (K.tanh(w * h + x), None), xs[0], xs)
    gradient = K.gradients(K.sum(h), w)
    *_, backward = lower([gradient], Target(None, has_registers=True)).kernels
    assert [y.shape for y in backward.attrs["loop"].totals] == [(5, None)]
    both = (compiled(fusion)([xs], gradient, [normal(4, 5, 19)]) for fusion in (True, False))
    np.testing.assert_allclose(*both, 1e-10)
