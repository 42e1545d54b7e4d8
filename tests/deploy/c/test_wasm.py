"""The page of examples/web: its module, run by wasmtime, is the model."""

import json

import numpy as np
import pytest
import wasmtime

from examples.web import build
from odin import backend as K, config, deploy, nnet as N
from tests.deploy.c.building import layer_model


def test_the_character_model_in_webassembly(tmp_path):
    config.update(fusion=False)
    layer = N.Sequence([N.Embedding(7, 5), N.LSTM(21), N.Dense(7)])
    x, ids = K.placeholder((None, None), "int64"), np.array([[3, 0, 6, 6, 1]])
    expected = layer(x).eval({x: ids})[0]
    source = layer_model(layer, x.shape, "int64")
    inputs = {"ids" if name == "x" else name: source[name] for name in source.inputs}
    metadata = {"characters": "abcdefé", "prompt": "</script>"}
    outputs = {name: source[name] for name in source.outputs}
    deploy.export(tmp_path / "model", inputs, outputs, source.states, metadata)

    build.main([str(tmp_path / "model"), str(site := tmp_path / "site")])
    assert {path.name for path in site.iterdir()} == {"index.html", "model.json", "model.wasm"}
    assert json.loads((site / "model.json").read_text()) == metadata
    store = wasmtime.Store()
    module = wasmtime.Module(store.engine, (site / "model.wasm").read_bytes())
    exports = wasmtime.Instance(store, module, []).exports(store)
    for _ in range(2):
        exports["reset"](store)
        for i, wanted in zip(ids[0].tolist(), expected, strict=True):
            assert exports["step"](store, 7) == 0  # no such id, so the state stays
            at = exports["step"](store, i)
            logits = np.frombuffer(exports["memory"].read(store, at, at + 28), "<f4")
            np.testing.assert_allclose(logits, wanted, rtol=1e-5, atol=1e-7)


def test_another_model_is_refused(accumulator, tmp_path, capsys):
    with pytest.raises(SystemExit):
        build.main([str(accumulator()), str(tmp_path / "site")])
    assert "not a character model" in capsys.readouterr().err
