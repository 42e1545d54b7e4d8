"""The release's files and programs give what they gave then. `write.py` made the fixtures."""

import inspect
import json
import pickle
import runpy
import shutil
import sys
import zipfile

import pytest

import odin
from odin import nnet as N
from tests.release import cases
from tests.release.cases import FIXTURES

BY_VALUE = "pickles_py{}{}".format(*sys.version_info)
CASES = cases.PICKLED | cases.BY_VALUE


def stored(archive, name):
    return zipfile.Path(FIXTURES / f"{archive}.zip", name).read_bytes()


def recorded(file, name):
    return json.loads((FIXTURES / f"{file}.json").read_bytes())[name]


def assert_same(actual, expected):
    actual = cases.plain(actual)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-6)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", CASES)
def test_a_pickle_loads_and_works(name):
    archive = "pickles" if name in cases.PICKLED else BY_VALUE
    assert_same(CASES[name][1](pickle.loads(stored(archive, name))), recorded(archive, name))


def test_every_released_layer_has_a_case():
    names = (line.split()[2] for line in (FIXTURES / "names.txt").read_text().splitlines())
    values = (getattr(N, name.removeprefix("odin.nnet."), None) for name in names)
    layers = {v.__name__ for v in values if inspect.isclass(v) and issubclass(v, N.Layer)}
    assert len(layers) == 31 and layers <= set(cases.LAYERS)


@pytest.mark.parametrize("name", cases.LAYERS)
@pytest.mark.parametrize("source", ["config", "pickled layer's config", "constructor"])
def test_weights_load_into_a_new_layer(tmp_path, name, source):
    if source == "config":
        layer = N.Layer.from_config(recorded("configs", name), cases.CUSTOM)
    elif source == "constructor":
        layer = cases.LAYERS[name]()
    else:
        config = pickle.loads(stored("pickles", name)).get_config()
        layer = N.Layer.from_config(config, cases.CUSTOM)
    (tmp_path / "weights").write_bytes(stored("weights", name))
    odin.load(tmp_path / "weights", layer)
    assert_same(cases.use_layer(layer), recorded("pickles", name))


def test_a_checkpoint_resumes(tmp_path):
    shutil.copy(FIXTURES / "checkpoint.safetensors", tmp_path)
    trainer = cases.trainer()
    trainer.model.set_weights([0 * w for w in trainer.model.get_weights()])
    assert_same(cases.fit(trainer, checkpoint=tmp_path), recorded("pickles", "Trainer"))


@pytest.mark.parametrize("name", ["exported", "imported"])
def test_a_model_runs(name):
    load, use = CASES[name]
    assert_same(use(load()), recorded("pickles", name))


def words(text):
    for word in text.split():
        try:
            yield float(word)
        except ValueError:
            yield word


@pytest.mark.parametrize(
    "program", sorted(FIXTURES.with_name("programs").glob("*.py")), ids=lambda path: path.stem
)
def test_a_program_prints_the_same(program, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(program))
    expected = (FIXTURES / f"{program.stem}.out").read_text("utf-8")
    assert_same(list(words(capsys.readouterr().out)), list(words(expected)))
