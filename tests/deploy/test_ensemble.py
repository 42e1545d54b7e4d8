import numpy as np
import pytest

from odin import backend as K, deploy

ONE = np.ones((1, 1, 1), "float32")


@pytest.fixture
def paths(accumulator):
    return [accumulator(gain) for gain in (1.0, 2.0, 6.0)]


@pytest.mark.parametrize(
    ("method", "expected"),
    [("mean", 3), ("max", 6), ("min", 1), (lambda values: np.median(values, axis=0), 2)],
)
def test_methods(paths, method, expected):
    result = deploy.Ensemble(paths, method)(x=ONE)["y"]
    np.testing.assert_array_equal(result, expected * ONE, strict=True)


def test_a_list_gives_each_member_its_own(paths):
    ensemble = deploy.Ensemble(paths)
    assert ensemble(x=[6 * ONE, 3 * ONE, ONE], h=ONE[0])["y"].item() == 7
    with pytest.raises(ValueError, match="list of 2 values.*3 members"):
        ensemble(x=[ONE, ONE])
    with pytest.raises(TypeError, match="unknown input 'z'"):
        ensemble(x=ONE, z=ONE)


def test_states_are_kept_per_member_even_if_a_call_fails(paths):
    stream = deploy.Ensemble(paths, "max").stream(h=[[[10]], [[0]], [[0]]])
    assert stream(x=ONE)["y"].item() == 11
    with pytest.raises(ValueError):
        stream(x=[9 * ONE, ONE, np.ones((1, 1, 2))])
    assert stream(x=ONE)["y"].item() == 12  # from [12, 4, 12]; a shared state would give 17


def test_members_may_differ_in_their_states(accumulator):
    ensemble = deploy.Ensemble([accumulator(1.0, width=2), deploy.Model(accumulator(3.0, width=4))])
    results = ensemble(x=ONE)
    assert [state.shape for state in results["last"]] == [(1, 2), (1, 4)]
    assert ensemble(x=ONE, h=results["last"])["y"].item() == 4
    with pytest.raises(ValueError, match="cannot combine 'y'"):
        ensemble(x=[ONE, np.ones((1, 2, 1))])


def test_named_tensors_and_descriptions(paths):
    ensemble = deploy.Ensemble(paths)
    inner, y = ensemble.get("inner", "y")
    assert y.eval({inner: [ONE, ONE, 4 * ONE]}).item() == 2
    assert inner.eval({"x": ONE, "h": ONE[0]}).item() == 4
    assert ensemble["gain"].eval() == 3 and "other" not in ensemble
    with pytest.raises(ValueError, match="not a tensor of this ensemble"):
        y.eval({ensemble.models[0]["inner"]: ONE})
    assert "member 2\ninputs" in ensemble.describe(0)
    assert ensemble.metadata == [{}] * 3


def test_bad_ensembles(paths, tmp_path):
    deploy.export(tmp_path / "other", {}, {"z": K.ones(())})
    for arguments, error, message in [
        ((paths[0],), TypeError, "list of paths"),
        (([],), ValueError, "at least one"),
        ((paths, "median"), ValueError, "'median'; use 'mean'"),
        (([paths[0], tmp_path / "other"],), ValueError, r"member 0 .* lacks the outputs \['z'\]"),
    ]:
        with pytest.raises(error, match=message):
            deploy.Ensemble(*arguments)
