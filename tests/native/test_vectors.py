"""Every element-wise primitive in C against NumPy: edge values, tails, and accuracy in ulp."""

import numpy as np
import pytest
from scipy import special

from odin import backend as K, config
from odin.graph import walk
from odin.graph.dtypes import DTYPES
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.definition import PRIMITIVES
from odin.native.cpu.c_printer import OPS
from odin.native.cpu.maps import MapKernel
from odin.native.cpu.runtime import Resources

ELEMENTWISE = {PRIMITIVES[name] for name in OPS}
EDGES = {
    "f": [0, -0.0, 1, -1, 0.5, 1.5, -2.5, 7, -3, 1e-30, 1e-42, 88.5, -100, 1e30,
          np.inf, -np.inf, np.nan],
    "i": [0, 1, -1, 2, 3, -7, 11, 2**31 - 1, -(2**31)],
    "b": [False, True, True],
}  # fmt: skip


def run_in_c(outputs, inputs, arrays):
    kernel, resources = MapKernel(outputs, set(inputs)), Resources(2)
    resources.load([kernel])
    given = dict(zip(inputs, arrays, strict=True))
    return kernel.bind(int, resources)(*[given[x] for x in kernel.operands])


def accepted(op, *operands, **attributes):
    try:
        return [op(*operands, **attributes)]
    except (TypeError, ValueError):
        return []


def test_the_generator_knows_every_element_wise_primitive():
    removed_by_passes = {e.CHECK, e.STOP_GRADIENT}
    assert {op for op in PRIMITIVES.values() if op.elementwise} - removed_by_passes == ELEMENTWISE


@pytest.mark.parametrize("dtype", DTYPES)
def test_edge_values_match_numpy(target, dtype):
    edges = np.array(EDGES[np.dtype(dtype).kind], dtype)
    left, right = (grid.ravel() for grid in np.meshgrid(edges, edges))
    a, b = (K.placeholder(left.shape, dtype) for _ in "ab")
    plain = sorted(ELEMENTWISE - {e.CAST, e.WHERE, e.IDENTITY, e.POWER}, key=repr)
    outputs = [y for op in plain for y in accepted(op, a) + accepted(op, a, b)]
    outputs += [e.WHERE(e.EQUAL(a, b), a, b), *(e.CAST(a, dtype=to) for to in ("bool", "float32"))]
    if dtype != "bool":
        small = K.clip(a, -9, 9)
        outputs += [e.CAST(K.where(K.equal(a, a), small, 0), dtype="int32")]
        outputs += [e.POWER(a, b if dtype.startswith("f") else K.abs(small))]
    with config.override(fusion=False):
        expected = K.function([a, b], outputs)(left, right)
    constants = [x for x in walk.toposort(outputs) if "value" in x.attrs]
    arrays = [left, right, *(x.attrs["value"] for x in constants)]
    for y, result, wanted in zip(
        outputs, run_in_c(outputs, [a, b, *constants], arrays), expected, strict=True
    ):
        assert result.dtype == wanted.dtype
        if wanted.dtype.kind == "f":
            kind = np.finfo(wanted.dtype)
            np.testing.assert_allclose(result, wanted, 4 * kind.eps, kind.tiny, err_msg=repr(y))
        else:
            np.testing.assert_array_equal(result, wanted, err_msg=repr(y))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_within_four_ulp(target, dtype):
    rng, limit = np.random.default_rng(0), 87 if dtype == "float32" else 700
    magnitudes = np.exp(rng.uniform(-40, np.log(limit), 50_001))
    values = np.concatenate([magnitudes, -magnitudes, rng.uniform(-limit, limit, 50_000)])
    signed = values.astype(dtype)
    positive, above = np.exp(signed), np.maximum(signed, -0.999)
    x, p, q = (K.placeholder(signed.shape, dtype) for _ in "xpq")
    wide = signed.astype(np.longdouble)
    references = {
        e.EXP(x): np.exp(wide),
        e.EXPM1(x): np.expm1(wide),
        e.TANH(x): np.tanh(wide),
        e.SIGMOID(x): special.expit(wide),
        e.LOG(p): np.log(positive.astype(np.longdouble)),
        e.SQRT(p): np.sqrt(positive.astype(np.longdouble)),
        e.LOG1P(q): np.log1p(above.astype(np.longdouble)),
    }
    results = run_in_c(list(references), [x, p, q], [signed, positive, above])
    for (y, exact), result in zip(references.items(), results, strict=True):
        errors = np.abs(result - exact) / np.spacing(np.abs(exact).astype(dtype))
        assert errors.max() <= 4, y


def test_float32_powers_are_rounded_well_and_exact_ones_are_exact(target):
    rng = np.random.default_rng(0)
    bases = np.exp(rng.uniform(-88, 88, 20_000) * rng.uniform(0.05, 1, 20_000) ** 4)
    exponents = rng.uniform(-105, 90, 20_000) / np.log(bases)
    whole = [grid.ravel() for grid in np.meshgrid(np.arange(-12.0, 13), np.arange(7.0))]
    pairs = zip((bases, exponents), whole, strict=True)
    left, right = (np.concatenate(pair, dtype="float32") for pair in pairs)
    a, b = (K.placeholder(left.shape, "float32") for _ in "ab")
    (result,) = run_in_c([e.POWER(a, b)], [a, b], [left, right])
    with np.errstate(over="ignore"):
        wanted = np.power(left, right, dtype="float64").astype("float32")
    np.testing.assert_allclose(result, wanted, np.finfo("float32").eps, np.finfo("float32").tiny)
    np.testing.assert_array_equal(result[len(bases) :], wanted[len(bases) :])
