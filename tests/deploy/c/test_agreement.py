"""Every primitive, the gallery and generated programs: through C, and in one native call."""

import os

import numpy as np
import pytest

from examples.cells import GALLERY
from odin import backend as K, config, nnet as N
from odin.backend import small_calls
from odin.graph.dtypes import DTYPES
from odin.graph.primitives.definition import PRIMITIVES
from odin.utils import nest
from tests.deploy.c.building import (
    CC,
    SECOND_CC,
    each_build,
    exported,
    layer_model,
    numbered,
    run,
    runs,
)
from tests.graph.loops import programs
from tests.graph.loops.test_generated import COUNT, generated
from tests.graph.primitive_cases import TABLE, cases_of
from tests.helpers import TOLERANCES, assert_same, normal

REFUSED = {"noise": "noise: C has no generator", "debug_print": "debug_print: take it out"}


def model_of(cases):
    """One model for all `cases`, its arrays, and the case and the expected value of each output."""
    inputs, arrays, outputs, wanted = [], [], [], []
    for case in cases:
        xs = case.placeholders()
        inputs, arrays = inputs + xs, arrays + list(case.inputs)
        outputs += nest.flatten(case.op(*xs))
        with np.errstate(all="ignore"):
            wanted += [(case, np.asarray(y)) for y in nest.flatten(case.reference(*case.inputs))]
    with config.override(fusion=False):  # it is not run, so it needs no kernels
        model = exported(numbered("x", inputs), numbered("y", outputs))
    return model, numbered("x", arrays), wanted


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_primitive_that_is_not_refused(dtype):
    names = [name for name in PRIMITIVES if name not in REFUSED and dtype in TABLE[name][0]]
    model, arrays, wanted = model_of(case for name in names for case in cases_of(name, dtype))
    both, failures = each_build(model, [arrays], [CC, [*CC, "-DODIN_PLAIN"]]), []
    results = [y for ((_, outputs),) in both for y in outputs.values()]
    for result, (case, expected) in zip(results, wanted * 2, strict=True):
        narrow = "float32" in (dtype, expected.dtype)
        try:
            assert_same(result, expected, TOLERANCES["float32" if narrow else "float64"][0])
        except AssertionError as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n\n".join(failures)


def test_the_other_primitives_are_refused_together_by_name(tmp_path):
    model, arrays, _ = model_of(case for name in REFUSED for case in cases_of(name, "float32"))
    with pytest.raises(ValueError, match="no file was made") as error:
        model.to_c(tmp_path / "model.c", {name: x.shape for name, x in arrays.items()})
    assert [text for text in REFUSED.values() if text not in str(error.value)] == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", GALLERY)
def test_a_cell_of_the_gallery_streams_as_the_live_layer_runs(name):
    config.update(fusion=False)
    features, layer = GALLERY[name].features, N.RNN(GALLERY[name].make())
    x, tensor = normal(2, 6, *features, dtype="float32"), K.placeholder((None, None, *features))
    y = layer(tensor)
    for seed, variable in enumerate(layer.variables):
        variable.set_value(variable.get_value() + 0.3 * normal(*variable.shape, seed=seed))
    expected, model = y.eval({tensor: x}), layer_model(layer, tensor.shape)
    assert np.abs(expected).max() > 0
    # A single step is written out, and several are a loop. The suite gives a cell one way.
    ways = [(1, CC), (3, SECOND_CC)]
    for steps, compiler in ways if SECOND_CC is CC else [ways[list(GALLERY).index(name) % 2]]:
        found = runs(model, [{"x": part} for part in np.split(x, 6 // steps, 1)], compiler=compiler)
        assert_same(np.concatenate([y["y"] for _, y in found], 1), expected, 2e-5)


@pytest.mark.parametrize("streams", [False, True], ids=["to_c", "one call"])
def test_generated_programs_and_their_gradients(streams, monkeypatch):
    monkeypatch.setenv("CC", os.environ.get("CC", "cc -O0"))
    monkeypatch.setattr(small_calls, "MOST_FOR_ONE_KERNEL", np.inf)
    left_out, count = [], COUNT // (24 if streams else 12)

    @generated(count, programs.any_program)
    def check(program):
        try:
            expected = programs.expectations(program)
        except programs.IllConditionedError:
            left_out.append(program)
            return
        # A stream takes a fixed single step for a frame, and so refuses its backward loop.
        free = program.free or (streams and program.time == 1)
        inputs, outputs = programs.graph(program, programs.looped, program.dtype, free)
        with config.override(fusion=streams):  # a gradient looks ahead, so each call stands alone
            model = exported(numbered("x", inputs), numbered("y", outputs), time={})
        arrays, flags = numbered("x", programs.data(program)), ["-DODIN_PLAIN"] * (program.seed % 2)
        results = model.stream()(**arrays) if streams else run(model, arrays, *flags)
        for result, (wanted, allowed) in zip(results.values(), expected, strict=True):
            assert result.dtype == program.dtype and result.shape == wanted.shape
            assert (np.abs(result - wanted) <= allowed).all()

    check()
    assert len(left_out) <= round(0.03 * count), left_out
