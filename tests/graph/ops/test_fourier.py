"""`K.fft` against NumPy: on engines, in kernels and in C."""

import os

import numpy as np
import pytest

from odin import backend as K, config
from tests.deploy.c.building import CC, each_build, exported
from tests.helpers import Case, check_all, check_eager, normal

COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "0"))
# No pass, each radix, both layouts and the turn between them, odd sizes, and large prime factors.
SIZES = range(1, COUNT + 1) if COUNT else [1, 2, 11, 22, 105, 512]


def numpy_rfft(x, n=None):
    spectrum = np.fft.rfft(x, n)
    return spectrum.real, spectrum.imag


def numpy_irfft(real, imag, n=None):
    return np.fft.irfft(real + 1j * imag, n)


def cases():
    for n in None, 3, 8:
        yield Case(
            lambda x, n=n: K.fft.rfft(x, n),
            lambda x, n=n: numpy_rfft(x, n),
            [normal(2, 5)],
            order=2,
        )
        yield Case(
            lambda a, b, n=n: K.fft.irfft(a, b, n),
            lambda a, b, n=n: numpy_irfft(a, b, n),
            [normal(2, 4), normal(4)],
            order=2,
        )


def test_n_cuts_or_pads_and_may_be_free():
    check_all(list(cases()))
    x = K.placeholder((None,))
    again = K.function(
        [x], K.fft.irfft(*K.fft.rfft(x, 2 * K.shape(x)[0] + 1), K.shape(x)[0] * 2 + 1)
    )
    np.testing.assert_allclose(again([1, 2]), [1, 2, 0, 0, 0], atol=1e-6)


def test_arrays_and_integers():
    check_eager(Case(K.fft.rfft, lambda x: numpy_rfft(x.astype("float32")), [np.arange(6)]))


def test_the_imaginary_parts_that_no_signal_has_are_not_read():
    np.testing.assert_allclose(K.fft.irfft([4, 0, 0], [np.nan, 0, np.inf]), [1, 1, 1, 1])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: K.fft.rfft(np.ones(4), 0), "rfft: n must be at least 1, but is 0"),
        (lambda: K.fft.rfft(np.ones((2, 0))), r"is 0 for shape \(2, 0\)"),
        (lambda: K.fft.irfft([1], [0]), "irfft: n must be at least 1"),
        (lambda: K.fft.rfft(1.0), "but got a number"),
        (lambda: K.fft.irfft(np.ones(3), np.ones(4)), "do not broadcast"),
    ],
)
def test_mistakes(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize("n", [4, K.shape(K.placeholder((None,)))[0]])
def test_the_n_of_numpys_call_is_not_taken_for_imag(n):
    with pytest.raises(TypeError, match=r"irfft\(\*rfft\(x\), n\)"):
        K.fft.irfft(K.fft.rfft(np.ones(4)), n)
    assert K.fft.irfft([4, 0, 0], 0).tolist() == [1, 1, 1, 1]


def filtering(rfft, irfft, tanh, response, h, x):
    """A step whose state passes through a transform and back."""
    real, imag = rfft(h + x, 12)
    return tanh(irfft(real * response, imag + 0.1 * real, 7))


def filtered(xs, h, response):
    def step(h, x):
        h = filtering(K.fft.rfft, K.fft.irfft, K.tanh, response, h, x)
        return h, K.fft.rfft(h)[1]

    return K.scan(step, h, xs)


def filtered_by_numpy(xs, h, response):
    outputs = []
    for x in xs:
        h = filtering(numpy_rfft, numpy_irfft, np.tanh, response, h, x)
        outputs.append(numpy_rfft(h)[1])
    return h, np.stack(outputs)


STEP = Case(filtered, filtered_by_numpy, [normal(3, 2, 7), normal(2, 7), normal(7)], free=False)


def test_a_step_is_a_kernel_and_has_gradients():
    config.update(fusion=True)
    check_all([STEP])
    inputs = STEP.placeholders()
    assert "native kernel" in K.function(inputs, filtered(*inputs)[0]).explain()


def test_a_step_whose_transform_has_a_free_size_runs_on_the_engine():
    config.update(fusion=True)
    xs, values = K.placeholder((None, None, None)), normal(2, 1, 5, dtype="float32")
    run = K.function(
        [xs], K.scan(lambda h, x: (K.fft.rfft(h + x, K.shape(x)[1] * 2 - 1)[0], None), xs[0], xs)[0]
    )
    wanted = numpy_rfft(numpy_rfft(2 * values[0], 9)[0] + values[1], 9)[0]
    np.testing.assert_allclose(run(values), wanted, atol=1e-5)
    assert "uses rfft" in run.explain()


def test_each_kind_of_size_in_c_with_and_without_vectors():
    for first in range(0, len(SIZES), 8):
        arrays = {f"x{n}": normal(2, n, dtype="float32") for n in SIZES[first : first + 8]}
        inputs = {name: K.placeholder(x.shape) for name, x in arrays.items()}
        outputs, wanted = {}, {}
        for name, x in arrays.items():
            n = x.shape[1]
            outputs[f"f{n}"] = K.stack(K.fft.rfft(inputs[name])) / n**0.5
            wanted[f"f{n}"] = np.stack(numpy_rfft(x.astype("float64"))) / n**0.5
            outputs[f"i{n}"] = K.fft.irfft(inputs[name], inputs[name][::-1], n) * n**0.5
            wanted[f"i{n}"] = numpy_irfft(x.astype("float64"), x[::-1], n) * n**0.5
        builds = [CC, [*CC, "-DODIN_PLAIN"]]
        for ((status, found),) in each_build(exported(inputs, outputs), [arrays], builds):
            assert status == 0
            for name, y in wanted.items():
                np.testing.assert_allclose(found[name], y, rtol=0, atol=4e-6, err_msg=name)


@pytest.mark.parametrize(("n", "for_each_point"), [(512, 3), (4099, 11)])
def test_tables_grow_as_the_size_does(n, for_each_point, tmp_path):
    x = K.placeholder((n,))
    exported({"x": x}, {"y": K.stack(K.fft.rfft(x))}).to_c(tmp_path / "fft.c")
    numbers = (tmp_path / "fft.c").read_text().count("f,")
    assert n < numbers < n * for_each_point
