"""Convolution on each engine and in loops, against PyTorch."""

import numpy as np
import pytest
import torch

from odin import backend as K, config, deploy, nnet as N
from odin.backend.compile.lowering import lower
from odin.backend.compile.passes import Target
from odin.backend.engines import load_engine
from odin.graph import walk
from odin.graph.primitives.convolution import CONVOLUTIONS
from odin.graph.primitives.scan import SCAN
from odin.native.loop import coverage
from tests.helpers import normal

# The input, the filters, then strides, pad, dilation and groups.
FORMS = [
    ((2, 9, 3), (3, 3, 4), 2, "causal", 2, 1),
    ((2, 7, 6, 2), (2, 3, 2, 3), (1, 2), "same", (2, 1), 1),
    ((2, 8, 7, 2), (2, 1, 2, 3), 3, "valid", 1, 1),
    ((2, 4, 5, 3, 2), (2, 3, 1, 2, 2), (2, 1, 1), "same", 1, 1),
    ((1, 4, 3, 3, 2), (2, 2, 2, 2, 2), 1, "same", 2, 1),
    ((2, 8, 5), (3, 1, 5), 2, "same", 1, 5),
    ((2, 5, 6, 3), (3, 2, 1, 6), 1, "valid", 1, 3),
    ((2, 5, 6, 3), (2, 2, 1, 3), (2, 1), "causal", (1, 2), 3),
    ((2, 5, 6, 4), (3, 2, 2, 6), 2, "same", 1, 2),
    ((2, 5, 4, 20), (2, 3, 2, 30), 1, "same", 1, 10),
]


def in_torch(x, w, strides=1, pad="same", dilation=1, groups=1):
    rank = x.ndim - 2
    strides, dilation = (np.broadcast_to(v, rank).tolist() for v in (strides, dilation))
    widths = []
    for n, size, stride, gap in zip(x.shape[1:-1], w.shape, strides, dilation, strict=False):
        extra = (size - 1) * gap
        same = max(extra - (n - 1) % stride, 0)
        pairs = {"valid": [0, 0], "same": [same // 2, same - same // 2], "causal": [extra, 0]}
        widths = pairs[pad] + widths
    x, w = torch.nn.functional.pad(x.movedim(-1, 1), widths), w.permute(-1, -2, *range(rank))
    convolve = getattr(torch.nn.functional, f"conv{rank}d")
    return convolve(x, w, None, strides, 0, dilation, groups).movedim(1, -1)


def with_derivatives(y, xs, order):
    results = newest = [y]
    for _ in range(order):
        if isinstance(y, torch.Tensor):
            newest = torch.autograd.grad(sum(v.sin().sum() for v in newest), xs, create_graph=True)
        else:
            newest = K.gradients(sum(K.sum(K.sin(v)) for v in newest), xs)
        results = [*results, *newest]
    return [v.detach().numpy() if isinstance(v, torch.Tensor) else v for v in results]


def leaves(*arrays):
    return [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]


@pytest.mark.parametrize(("dtype", "order", "error"), [("float32", 1, 1e-4), ("float64", 2, 1e-9)])
def test_values_and_derivatives_agree_with_pytorch(engine, dtype, order, error):
    inputs, arrays, outputs, expected = [], [], [], []
    for shape, filters, *options in FORMS:
        x, w = normal(*shape, dtype=dtype), normal(*filters, dtype=dtype) / 3
        free = (None,) * (len(shape) - 1) + shape[-1:]
        xs, given = [K.placeholder(free, dtype), K.placeholder(filters, dtype)], leaves(x, w)
        inputs, arrays = inputs + xs, [*arrays, x, w]
        outputs += with_derivatives(K.conv(*xs, *options), xs, order)
        expected += with_derivatives(in_torch(*given, *options), given, order)
    for result, wanted in zip(K.function(inputs, outputs)(*arrays), expected, strict=True):
        assert result.dtype == dtype
        np.testing.assert_allclose(result, wanted, error, error)


def transposed_in_torch(x, w, strides, pad, dilation, groups):
    rank = x.ndim - 2
    strides, dilation = (np.broadcast_to(v, rank).tolist() for v in (strides, dilation))
    by_input = torch.cat([part.permute(-2, -1, *range(rank)) for part in w.chunk(groups, -1)])
    spread = getattr(torch.nn.functional, f"conv_transpose{rank}d")
    y = spread(x.movedim(-1, 1), by_input, None, strides, 0, 0, groups, dilation)
    widths = []
    for n, made, stride in zip(x.shape[1:-1], y.shape[2:], strides, strict=True):
        extra = 0 if pad == "valid" else made - n * stride
        before = max(extra, 0) // 2 if pad == "same" else 0
        widths = [-before, before - extra, *widths]
    return torch.nn.functional.pad(y, widths).movedim(1, -1)


def test_a_transposed_convolution_agrees_with_pytorch(engine):
    inputs, arrays, outputs, expected = [], [], [], []
    for shape, filters, *options in [*FORMS, ((2, 4, 3), (2, 3, 2), 3, "same", 1, 1)]:
        x, w = normal(*shape, dtype="float32"), normal(*filters, dtype="float32") / 3
        free = (None,) * (len(shape) - 1) + shape[-1:]
        xs, given = [K.placeholder(free), K.placeholder(filters)], leaves(x, w)
        inputs, arrays = inputs + xs, [*arrays, x, w]
        outputs += with_derivatives(K.conv_transpose(*xs, *options), xs, 1)
        expected += with_derivatives(transposed_in_torch(*given, *options), given, 1)
    for result, wanted in zip(K.function(inputs, outputs)(*arrays), expected, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-4, 1e-4)


@pytest.mark.parametrize("steps", [None, 1])
def test_a_transposed_convolution_is_never_cut_into_wrong_chunks(tmp_path, steps):
    layer, x = N.ConvTranspose(2, 4, 2, "causal"), K.placeholder((1, steps, 3))
    deploy.export(tmp_path / "graph", {"x": x}, {"y": layer(x)})
    deploy.export_layer(tmp_path / "layer", layer, x.shape)
    data = np.random.default_rng(0).normal(size=(1, 4, 3))
    with config.override(fusion=False):
        models = [deploy.Model(tmp_path / name) for name in ("graph", "layer")]
    if steps is not None:  # the graph does not show that this axis is time
        fixed = models.pop(0)
        for use in (fixed.stream, lambda: fixed.to_c(tmp_path / "m.c")):
            with pytest.raises(ValueError, match="convolution"):
                use()
    for stream in (model.stream() for model in models):
        pieces = [stream(x=chunk)["y"] for chunk in np.split(data, 4, 1)]
        np.testing.assert_allclose(np.concatenate(pieces, 1), layer(data).eval(), atol=1e-5)


def test_the_primitives_own_code_agrees_with_pytorch():
    for shape, filters, *options in FORMS:
        arrays = normal(*shape), normal(*filters)
        xs, given = [K.constant(x, "float64") for x in arrays], leaves(*arrays)
        outputs = with_derivatives(K.conv(*xs, *options), xs, 1)
        values = {}
        for node in walk.toposort(outputs):
            values[node] = node.op.compute(*(values[x] for x in node.inputs), **node.attrs)
        expected = with_derivatives(in_torch(*given, *options), given, 1)
        for y, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(values[y], wanted, atol=1e-10)
        np.testing.assert_allclose(K.conv(*arrays, *options), expected[0], atol=1e-10)


def test_free_and_empty_axes(engine):
    x, w = K.placeholder((None,) * 4), K.placeholder((3, 2, None, None))
    kinds = [(w, 1), (K.reshape(w, (3, 2, 2, 2)), 1), (K.reshape(w, (3, 2, 1, 4)), 2)]
    ys = [K.conv(K.reshape(x, (*K.shape(x)[:3], 2)), v, 2, "same", groups=n) for v, n in kinds]
    function = K.function([x, w], [with_derivatives(y, [x, w], 1) for y in ys])
    for shape in (0, 3, 3), (2, 0, 3), (2, 3, 0), (1, 1, 1):
        for y, to_x, to_w in function(np.ones((*shape, 2)), np.ones((3, 2, 2, 2))):
            assert y.shape[:3] == (shape[0], (shape[1] + 1) // 2, (shape[2] + 1) // 2)
            assert to_x.shape == (*shape, 2) and to_w.any() == bool(y.size)
    y = K.conv(x, w, pad="same")
    for have, made in (0, 2), (2, 0):
        arrays = np.ones((2, 3, 3, have)), np.ones((3, 2, have, made))
        results = K.function([x, w], with_derivatives(y, [x, w], 1))(*arrays)
        assert results[0].shape == (2, 3, 3, made) and not any(v.any() for v in results)


def test_any_number_of_spatial_axes(engine):
    x, w = K.variable(normal(2, 3, 2, 2, 2, 2)), K.variable(normal(2, 1, 2, 1, 2, 3))
    y, *gradients = K.eval(with_derivatives(K.conv(x, w), [x, w], 1))
    np.testing.assert_allclose(y, K.conv(x.get_value(), w.get_value()), atol=1e-5)
    for v, g in zip((x, w), gradients, strict=True):  # it is linear in each
        np.testing.assert_allclose((v.get_value() * g).sum(), (y * np.cos(y)).sum(), atol=1e-4)


@pytest.mark.parametrize("groups", [1, 2])
def test_the_gradient_of_the_filters_is_a_long_sum(engine, groups):
    x, w = K.placeholder((None, None, 2)), K.variable(np.ones((3, 2 // groups, 2)))
    function = K.function([x], K.gradients(K.sum(K.conv(x, w, 2, groups=groups)), w))
    for batch, length in (2048, 513), (2, 1_000_002):
        total = function(np.full((batch, length, 2), 0.1, "float32"))
        np.testing.assert_allclose(total, batch * ((length - 1) // 2) * 0.1, rtol=3e-5)
    ramp = np.arange(9003.0)[None, :, None] % 7 * np.ones(2)
    expected = [ramp[0, k : 9001 + k : 2, 0].sum() for k in range(3)]
    assert function(ramp)[:, 0, 0].tolist() == expected


@pytest.mark.parametrize("groups", [1, 2, 10, 20])
def test_a_masked_recurrence_agrees_with_pytorch(mode, groups, monkeypatch):
    monkeypatch.setattr("odin.graph.costs.SPARE_NODES", 50)  # so ten groups share one product
    arrays = normal(3, 4, 5, 3, 10), normal(3, 2, 20 // groups, 20) / 5
    mask = np.array([[1, 1, 1, 1], [1, 0, 1, 0], [0, 1, 1, 1]], bool)
    x, w = K.placeholder((None, None, None, 3, 10), "float64"), K.variable(arrays[1], "float64")

    @N.rnn_decorator(sequences="x", states="h")
    def step(x, h):
        return K.tanh(K.conv(K.concatenate([x, h], -1), w, pad="same", groups=groups))[..., ::2]

    final = step(x, K.zeros_like(x[:, 0]), mask=mask).final[0]
    function = K.function([x], with_derivatives(final, [x, w], 1))
    given, h = leaves(*arrays), torch.zeros(3, 5, 3, 10, dtype=torch.float64)
    for t in range(4):
        new = in_torch(torch.cat([given[0][:, t], h], -1), given[1], groups=groups).tanh()
        h = torch.where(torch.tensor(mask[:, t, None, None, None]), new[..., ::2], h)
    results = function(np.where(mask[..., None, None, None], arrays[0], np.nan))
    for result, wanted in zip(results, with_derivatives(h, given, 1), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-10)
    assert "weaker guard" not in function.explain()
    assert function.explain().count("rows split") == 2 * mode.fusion


def conv_cell_gradient(pad="same"):
    x, w = K.placeholder((None, None, None, 2)), K.variable(normal(1, 5, 3))

    def step(h, v):
        return K.tanh(K.conv(K.concatenate([v, h], -1), w, pad=pad)), None

    return K.gradients(K.sum(K.scan(step, K.zeros((*K.shape(x)[1:3], 3)), x)[0]), w)


@pytest.mark.parametrize("pad", ["same", "valid"])
def test_a_kernel_packs_the_filters_and_takes_the_inputs_half_out_of_the_steps(pad):
    lowered = lower([conv_cell_gradient(pad)], Target(None))
    forward, _ = lowered.kernels.values()
    assert sorted(x.shape for x in forward.packed) == [(2, 3), (3, 3)]
    assert ["threads; 1 product per step" in line for line in lowered.report] == [True, True]


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_an_engine_loop_keeps_one_of_its_own_convolutions_in_each_step(backend):
    lowered = lower([conv_cell_gradient()], Target("off", load_engine(backend).convolves))
    assert ["; 1 product per step" in line for line in lowered.report] == [True, True]
    bodies = [walk.body(x.attrs["loop"]) for x in walk.toposort(lowered.outputs) if x.op is SCAN]
    found = [[x.op.name for x in body if x.op in CONVOLUTIONS or x.op.product] for body in bodies]
    assert found == [["conv"], ["conv_input"]]


def test_a_step_that_is_too_long_for_a_kernel_does_not_blame_its_convolution(monkeypatch):
    monkeypatch.setattr(coverage, "_MOST_NODES", 3)
    report = lower([conv_cell_gradient()], Target(None, lambda node: True)).report
    assert ["more than 3 operations" in line for line in report] == [True, True]


def test_a_grouped_layer_is_exported(tmp_path):
    layer, x = N.Conv(6, 3, pad="same", groups=2), K.placeholder((None, None, 4))
    deploy.export(tmp_path / "m.odin", {"x": x}, {"y": layer(x)})
    assert layer.W.shape == (3, 2, 6)
    expected = in_torch(*leaves(normal(2, 5, 4), layer.W.get_value()), groups=2).detach()
    result = deploy.Model(tmp_path / "m.odin")(x=normal(2, 5, 4))["y"]
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: K.conv(x, np.ones((3, 4, 6)), groups=2), "take 8 in their 2 groups"),
        (lambda x: K.conv(x, np.ones((3, 2, 5)), groups=2), "5 outputs, which do not divide"),
        (lambda x: K.conv(x, np.ones((3, 4, 6)), groups=0), "groups must be a positive"),
        (lambda x: N.Conv(5, 3, groups=2), "5 filters do not divide into 2 groups"),
        (lambda x: N.Conv(6, 3, groups=3)(x), "4 channels .* do not divide into 3 groups"),
    ],
)
def test_groups_that_do_not_fit_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 5, 4)))
