import itertools

import pytest

from odin import backend as K, deploy, nnet as N


@N.rnn_decorator(sequences="x", states="h")
def accumulate(x, h, gain):
    return h + gain * x


@pytest.fixture
def accumulator(tmp_path):
    """Exports ``h = h + gain * x`` over (batch, time, 1), and returns the file's path."""
    numbers = itertools.count()

    def export(gain=1.0, width=1, **options):
        x, h = K.placeholder((None, None, 1), name="x"), K.placeholder((None, width), name="h")
        run = accumulate(x, h, K.variable(gain, name="gain", role=N.roles.WEIGHT))
        inner = run[0][..., :1] * 1
        inner.name = "inner"
        path = tmp_path / f"accumulator{next(numbers)}.safetensors"
        outputs = {"y": inner + 0, "last": run.final[0]}
        deploy.export(path, {"x": x, "h": h}, outputs, states={"h": "last"}, **options)
        return path

    return export
