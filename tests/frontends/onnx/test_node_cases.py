"""ONNX's own node tests, from the installed package: each is right, or is refused by name."""

import os
import re
import warnings
from collections import defaultdict

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from odin import config, deploy
from odin.frontends.onnx.functions import inner_nodes
from odin.frontends.onnx.ops import BY_DEFINITION, RULES

COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "24"))
CODES = [TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64]
CODES.append(TensorProto.BOOL)


def ops_of(nodes):
    return {op for node in nodes for op in (node.op_type, *ops_of(inner_nodes(node)))}


def has_own_dtypes(case):
    values = [*case.model.graph.input, *case.model.graph.output]
    return all(x.type.tensor_type.elem_type in CODES for x in values)


def is_random(case):
    return any(op.startswith(("Random", "Bernoulli")) for op in ops_of(case.model.graph.node))


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases() if not is_random(case)]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def imported(model, arrays, frees_axes):
    """The tests pass sizes and axes as inputs. As few inputs as will do become constants."""
    short = [name for name, x in arrays.items() if x.ndim <= 1]
    integers = [name for name in short if arrays[name].dtype.kind != "f"]
    choices = dict.fromkeys([(), tuple(integers), tuple(short)])
    for names in choices:
        constants = {name: arrays[name] for name in names}
        # A first axis is freed unless it is 1, since only a fixed 1 broadcasts.
        shapes = {
            name: (None, *x.shape[1:])
            for name, x in list(arrays.items())[:1]
            if frees_axes and x.ndim and x.shape[0] != 1 and name not in constants
        }
        try:
            return deploy.from_onnx(model, shapes=shapes, constants=constants)
        except NotImplementedError as error:
            refusal = error
    raise refusal


def outcome(case, frees_axes=False):
    graph, ((given, wanted), *_) = case.model.graph, case.data_sets
    try:
        if not has_own_dtypes(case):
            deploy.from_onnx(case.model)
            return "accepted with a foreign dtype"
        arrays = {x.name: as_array(value) for x, value in zip(graph.input, given, strict=False)}
        model = imported(case.model, arrays, frees_axes)
    except NotImplementedError as error:
        named = set(re.findall(r"^- (?:\S+\.)?(\w+) \(", str(error), re.MULTILINE))
        is_named = named and named <= {"input", "output", *ops_of(graph.node)}
        return "refused" if is_named else f"refused without a name: {error}"
    if case.name.startswith("test_dft_inverse"):  # it has NumPy's 2e-7 where the true value is 0
        wanted = [as_array(y).round(6) for y in wanted]
    results = model(**{name: arrays[name] for name in model.inputs})
    assert list(results) == [y.name for y in graph.output]
    for result, expected in zip(results.values(), map(as_array, wanted), strict=True):
        np.testing.assert_allclose(result, expected, case.rtol, case.atol, strict=True)
    return "right"


def outcomes(cases, **options):
    names = defaultdict(list)
    with config.override(fusion=False):
        for case in cases:
            try:
                names[outcome(case, **options)].append(case.name)
            except Exception as error:
                names[f"{type(error).__name__}: {error}"].append(case.name)
    return names


def test_none_is_wrong_and_the_others_are_refused_by_name(cases):
    found = outcomes(cases)
    right = set(found.pop("right"))
    assert list(found) == ["refused"], found
    own = sum(map(has_own_dtypes, cases))
    print(f"{len(right)} of the {own} with ODIN's dtypes are right")
    assert len(right) >= 0.85 * own >= 1000
    used = ops_of(node for case in cases if case.name in right for node in case.model.graph.node)
    untested = {*RULES, *BY_DEFINITION} - used
    tested_elsewhere = "Sequence|Random|Erfc"
    assert [op for op in untested if not re.search(tested_elsewhere, op)] == []


def test_a_free_first_axis_changes_no_result(cases):
    sample = [case for case in cases if has_own_dtypes(case)][:: max(1, 200 // COUNT)]
    assert outcomes(sample, frees_axes=True).keys() == {"right", "refused"}
