"""Compare ops with NumPy references: values directly, derivatives by float64 finite differences.

Everything runs on the engine that the settings name, so use it under the `engine` or `mode`
fixture. Many cases share one compiled function, since compiling is what takes the time.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from odin import backend as K
from odin.utils import nest

# For values, first derivatives and second derivatives. In float64 the differences set the limit.
TOLERANCES = {"float32": (1e-5, 1e-4, 1e-3), "float64": (1e-12, 1e-7, 1e-5)}


@dataclass
class Case:
    """`op` on tensors must equal `reference` on `inputs`, in values, shapes and dtypes.

    Both may return nests. `order` is the highest derivative checked, for each float input; use 0
    at kinks and with values that are not finite. With `free`, every axis of a size other than 1
    is left free in the placeholders.
    """

    op: Callable
    reference: Callable
    inputs: Sequence[np.ndarray]
    _: KW_ONLY
    name: str = "case"
    order: int = 1
    free: bool = True

    def placeholders(self):
        return [
            K.placeholder([None if self.free and n != 1 else n for n in x.shape], x.dtype)
            for x in self.inputs
        ]


def normal(*shape, dtype="float64", seed=0):
    """Reproducible normal values."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def check(op, reference, *inputs, **options):
    """Check one `Case`."""
    check_all([Case(op, reference, [np.asarray(x) for x in inputs], **options)])


def check_all(cases):
    """Check `cases` through one compiled function, and report every one that fails."""
    placeholders, arrays, outputs, wanted = [], [], [], []
    for case in cases:
        xs = case.placeholders()
        placeholders += xs
        arrays += case.inputs
        try:
            for what, tensor, expected, order in _comparisons(case, xs):
                outputs.append(tensor)
                wanted.append((f"{case.name}: {what}", expected, _tolerance(case, expected, order)))
        except Exception as error:
            error.add_note(f"while building {case.name}")
            raise
    results = K.function(placeholders, outputs)(*arrays)
    failures = []
    for tensor, result, (label, expected, tolerance) in zip(outputs, results, wanted, strict=True):
        try:
            assert_same(result, expected, tolerance)
            declared = zip(tensor.shape, result.shape, strict=True)
            assert tensor.dtype == result.dtype and all(a in (None, b) for a, b in declared), tensor
        except AssertionError as error:
            failures.append(f"{label}: {error}")
    assert not failures, "\n\n".join(failures)


def check_eager(case):
    """Check that `case.op`, given the arrays themselves, returns the reference's arrays."""
    results = nest.flatten(case.op(*case.inputs))
    for result, expected in zip(results, _expected(case, case.inputs), strict=True):
        assert isinstance(result, np.ndarray), f"{case.name} returned {result!r}"
        assert_same(result, expected, _tolerance(case, expected, 0))


def assert_same(actual, expected, tolerance=0.0):
    """Equal shapes, dtypes and values. Only floats get the (relative and absolute) `tolerance`."""
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def _tolerance(case, expected, order):
    dtypes = {x.dtype.name for x in (*case.inputs, expected)}
    return TOLERANCES["float32" if "float32" in dtypes else "float64"][order]


def _expected(case, inputs):
    with np.errstate(all="ignore"):
        return [np.asarray(y) for y in nest.flatten(case.reference(*inputs))]


def _comparisons(case, xs):
    """(what, tensor, its expected value, order of derivative) for everything that `case` asks."""
    ys, values = nest.flatten(case.op(*xs)), _expected(case, case.inputs)
    for i, (y, value) in enumerate(zip(ys, values, strict=True)):
        yield f"result {i}", y, value, 0
    floats = [i for i, x in enumerate(case.inputs) if x.dtype.kind == "f"]
    weights = {i: normal(*y.shape, seed=i + 1) for i, y in enumerate(values) if y.dtype.kind == "f"}
    if not (case.order and floats and weights):
        return

    def loss(results, total):
        # The square makes the cotangents depend on the inputs, so that second derivatives
        # exercise the gradient rules of linear ops too.
        terms = [(results[i] + 1) * results[i] if case.order > 1 else results[i] for i in weights]
        first, *rest = (total(y * w) for y, w in zip(terms, weights.values(), strict=True))
        return sum(rest, first)

    def exact(point):
        return loss(_expected(case, point), np.sum)

    point = [x.astype("float64") if i in floats else x for i, x in enumerate(case.inputs)]
    firsts = K.gradients(loss(ys, K.sum), [xs[i] for i in floats])
    for i, g in zip(floats, firsts, strict=True):
        yield f"gradient {i}", g, _differences(exact, point, i, 1e-6).astype(g.dtype), 1
    if case.order < 2:
        return
    direction = {i: normal(*point[i].shape, seed=100 + i) for i in floats}

    def slope(at, step=3e-5):
        ahead, behind = (
            [x + h * direction[i] if i in floats else x for i, x in enumerate(at)]
            for h in (step, -step)
        )
        return (exact(ahead) - exact(behind)) / (2 * step)

    along = sum(K.sum(g * direction[i]) for i, g in zip(floats, firsts, strict=True))
    for i, g in zip(floats, K.gradients(along, [xs[i] for i in floats]), strict=True):
        yield f"second derivative {i}", g, _differences(slope, point, i, 2e-4).astype(g.dtype), 2


def _differences(function, point, i, step):
    """The gradient of `function` for `point[i]`, by central differences."""
    moved = [np.array(x) for x in point]
    gradient = np.zeros(point[i].shape)
    for index in np.ndindex(gradient.shape):
        for sign in (1, -1):
            moved[i][index] = point[i][index] + sign * step
            gradient[index] += sign * function(moved) / (2 * step)
        moved[i][index] = point[i][index]
    return gradient
