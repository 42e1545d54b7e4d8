"""Attention and the weighted cross-entropy have PyTorch's values and gradients."""

import pickle

import numpy as np
import pytest
import torch

import odin
from odin import backend as K, config, nnet as N
from tests.helpers import normal

MASK = np.arange(5) < np.array([[5], [2], [1]])
MEMORY_MASK = np.arange(4) < np.array([[1], [4], [3]])


@pytest.mark.parametrize(("causal", "cross"), [(False, False), (True, False), (False, True)])
def test_attention(engine, causal, cross):
    arrays = [normal(3, 5, 6), normal(3, 4, 2)][: 1 + cross]
    masks = [MASK, MEMORY_MASK][: 1 + cross]
    layer, slopes = N.MultiHeadAttention(2, causal), normal(3, 5, 6, seed=1)
    with config.override(floatx="float64"):
        xs = [K.placeholder((None, None, x.shape[-1])) for x in arrays]
        y = layer(*xs, mask=MASK, memory_mask=MEMORY_MASK if cross else None)
    layer.set_weights([normal(*v.shape, seed=i) for i, v in enumerate(layer.variables)])
    padded = [np.where(m[..., None], x, np.nan) for x, m in zip(arrays, masks, strict=True)]
    ours = K.function(xs, [y, *K.gradients(K.sum(y * slopes), xs + layer.parameters)])(*padded)

    leaves = [torch.tensor(x, requires_grad=True) for x in arrays + layer.get_weights()]
    x, memory = (leaf.transpose(0, 1) for leaf in (leaves[0], leaves[int(cross)]))
    Wq, bq, Wk, bk, Wv, bv, Wo, bo = leaves[-8:]
    y, _ = torch.nn.functional.multi_head_attention_forward(
        *(x, memory, memory, 6, 2, None, torch.cat([bq, bk, bv]), None, None, False, 0, Wo.T, bo),
        key_padding_mask=torch.tensor(~masks[-1]),
        attn_mask=torch.ones(5, 5, dtype=bool).triu(1) if causal else None,
        use_separate_proj_weight=True,
        q_proj_weight=Wq.T,
        k_proj_weight=Wk.T,
        v_proj_weight=Wv.T,
    )
    y = y.transpose(0, 1) * torch.tensor(MASK[..., None])
    theirs = [y.detach(), *torch.autograd.grad((y * torch.tensor(slopes)).sum(), leaves)]
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), atol=1e-9)


@pytest.mark.parametrize(("steps", "window"), [(5, 9), (41, 3)])
def test_attention_to_a_window(engine, steps, window):
    data, slopes = normal(2, steps, 6), normal(2, steps, 6, seed=1)
    mask, layer = normal(2, steps) > -1, N.MultiHeadAttention(2, causal=True, window=window)
    with config.override(floatx="float64"):
        x = K.placeholder((None, None, 6))
        y = layer(x, mask=mask)
    layer.set_weights([normal(*v.shape, seed=i) for i, v in enumerate(layer.variables)])
    function = K.function([x], [y, *K.gradients(K.sum(y * slopes), [x, *layer.parameters])])

    leaves = [torch.tensor(array, requires_grad=True) for array in [data, *layer.get_weights()]]
    pairs = zip(leaves[1:7:2], leaves[2:7:2], strict=True)
    parts = ((leaves[0] @ W + b).unflatten(-1, (2, 3)).transpose(1, 2) for W, b in pairs)
    distance = np.arange(steps)[:, None] - np.arange(steps)
    seen = (distance >= 0) & (distance < window) & mask[:, None, None] | (distance == 0)
    heads = torch.nn.functional.scaled_dot_product_attention(*parts, torch.tensor(seen))
    y = (heads.transpose(1, 2).flatten(2) @ leaves[7] + leaves[8]) * torch.tensor(mask[..., None])
    theirs = [y.detach(), *torch.autograd.grad((y * torch.tensor(slopes)).sum(), leaves)]
    ours = function(np.where(mask[..., None], data, np.nan))
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), atol=1e-9)


def test_a_window_needs_memory_in_proportion_to_the_length():
    layer, x = N.MultiHeadAttention(1, causal=True, window=4), K.placeholder((None, None, 2))
    y, data = layer(x), normal(1, 100_000, 2, dtype="float32")  # all pairs would take 40 GB
    whole, _ = K.eval([y, K.gradients(K.sum(y), x)], {x: data})
    np.testing.assert_allclose(whole[:, -1], y.eval({x: data[:, -4:]})[:, -1], atol=1e-5)


def test_attention_in_a_sequence_with_an_empty_row_and_after_saving(tmp_path):
    x, mask = normal(3, 5, 4), MASK & [[True], [True], [False]]
    model = N.Sequence([N.MultiHeadAttention(2, causal=True), N.LayerNorm(), N.Dense(1)])
    y = model(x, mask=mask)
    assert all(np.isfinite(g).all() for g in K.eval(K.gradients(K.sum(y), model.parameters)))
    odin.save(tmp_path / "model", model)
    odin.load(tmp_path / "model", again := N.Layer.from_config(model.get_config()))
    for other in (again, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(other(x[1:2, :2]).eval(), y.eval()[1:2, :2], atol=1e-5)


def test_mistakes_in_attention():
    with pytest.raises(ValueError, match="3 heads can share"):
        N.MultiHeadAttention(3)(normal(1, 2, 4))
    with pytest.raises(ValueError, match="memory must be"):
        N.MultiHeadAttention(2)(normal(1, 2, 4), normal(2, 4))
    with pytest.raises(ValueError, match="needs causal=True"):
        N.MultiHeadAttention(2, window=3)
    with pytest.raises(ValueError, match="same length"):
        N.MultiHeadAttention(2, True, window=3)(normal(1, 2, 4), normal(1, 3, 4))


@pytest.mark.parametrize("class_weights", [None, [0.2, 3.0, 0.0, 1.0]])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_cross_entropy(engine, class_weights, smoothing):
    logits, labels = normal(3, 5, 4), np.where(MASK, np.arange(15).reshape(3, 5) % 4, -100)
    x = K.placeholder((None, None, 4), "float64")
    loss = N.losses.cross_entropy(x, labels, MASK, class_weights, smoothing)
    ours = K.eval([loss, K.gradients(loss, x)], {x: np.where(MASK[..., None], logits, np.nan)})
    leaf = torch.tensor(logits, requires_grad=True)
    theirs = torch.nn.functional.cross_entropy(
        leaf.transpose(1, 2),
        torch.tensor(labels),
        class_weights and torch.tensor(class_weights, dtype=torch.float64),
        label_smoothing=smoothing,
    )
    assert ours[0] == pytest.approx(theirs.item(), rel=1e-12)
    np.testing.assert_allclose(ours[1], torch.autograd.grad(theirs, leaf)[0].numpy(), atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"class_weights": [1, 2]},
        {"class_weights": [1, -1, 1]},
        {"class_weights": {0: 1.0}},
        {"label_smoothing": 1.5},
    ],
)
def test_mistakes_in_cross_entropy(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        N.losses.cross_entropy(normal(2, 3), [0, 1], **options)
