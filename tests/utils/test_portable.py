import copy
import functools
import inspect
import math
import pickle
import shutil
import subprocess
import sys
import threading

import cloudpickle
import pytest

from odin.utils import functionable

LOCK = threading.Lock()


def affine(a, x, b=0):
    return a * x + b


def locked():
    with LOCK:
        return 7


def test_arguments_bind_as_in_partial():
    f = functionable(affine, 2, b=1)
    assert (f(3), f(x=3), f(3, b=5)) == (7, 7, 11)
    assert str(inspect.signature(f)) == "(x, *, b=1)"
    assert repr(f) == "functionable(affine, 2, b=1)"
    assert functionable(dict, func=1, self=2)() == {"func": 1, "self": 2}


def test_source_is_the_function_alone_and_survives_pickling():
    one, two = functionable(lambda x: x + 1), functionable(lambda x: lambda y: x * y)
    assert (one.source, two.source) == ("lambda x: x + 1", "lambda x: lambda y: x * y")
    assert functionable(two(1)).source == "lambda y: x * y"
    assert functionable(math.sqrt).source is None
    nested = functionable(functionable(functools.partial(affine, 2)), 3)
    loaded = pickle.loads(pickle.dumps(nested))
    assert (loaded(), loaded.source) == (6, "def affine(a, x, b=0):\n    return a * x + b\n")


def test_a_lambda_runs_in_a_process_that_lacks_its_files(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "tools.py").write_text("SCALE = 10\ndef scale(x):\n    return SCALE * x\n")
    (project / "model.py").write_text(
        "import math, tools\ndef helper(x):\n    return tools.scale(math.sqrt(x))\n"
    )
    (project / "main.py").write_text(
        "import pickle, sys\nfrom model import helper\nfrom odin.utils import functionable\n"
        "OFFSET = 1\nf = functionable(lambda x, y: helper(x) + y + OFFSET, y=2)\n"
        "sys.stdout.buffer.write(pickle.dumps(f))\n"
    )
    data = subprocess.check_output([sys.executable, project / "main.py"])
    shutil.rmtree(project)
    assert pickle.loads(data)(16) == 43


def test_installed_and_unpicklable_code_goes_by_name():
    for function in (shutil.which, pytest.approx, locked):
        assert pickle.loads(pickle.dumps(functionable(function))).func is function
    assert not cloudpickle.list_registry_pickle_by_value()


def test_a_deep_copy_shares_the_function_but_not_the_arguments():
    f = functionable(affine, [1])
    twin = copy.deepcopy(f)
    f.args[0].append(2)
    assert twin.func is affine
    assert twin(2, []) == [1, 1]


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="needs a function"):
        functionable(3)
    with pytest.raises(TypeError, match=r"'c'.*affine\(a, x, b=0\)"):
        functionable(affine, c=1)
    with pytest.raises(pickle.PicklingError, match="affine uses something.*lock"):
        pickle.dumps(functionable(affine, LOCK))
