"""The public surface: each package lists it by hand, and docs/api.md describes all of it."""

import ast
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest

from odin import nnet as N, training as T
from tests.release import surface

ROOT = Path(__file__).parents[1]
PACKAGES = sorted(ROOT.glob("odin/**/__init__.py"))
PUBLIC = [
    "odin",
    *(f"odin.{name}" for name in ("backend", "config", "deploy", "nnet", "training", "utils")),
    *("odin.nnet.init", "odin.nnet.losses", "odin.nnet.roles", "odin.training.schedules"),
    "odin.backend.fft",
    "odin.backend.linalg",
    "odin.bridge",
]
# The text under each heading that names a module, up to the next such heading.
_, *_pieces = re.split(
    r"^#+ `(odin[\w.]*)`.*$", (ROOT / "docs/api.md").read_text("utf-8"), flags=re.MULTILINE
)
SECTIONS = dict(zip(_pieces[::2], _pieces[1::2], strict=True))

each_module = pytest.mark.parametrize("name", PUBLIC)


def load(name):
    package, _, last = name.rpartition(".")
    return getattr(importlib.import_module(package), last) if package else __import__(name)


def exports(name):
    module = load(name)
    return {key: getattr(module, key) for key in module.__all__}


def test_these_are_all_the_public_modules():
    inner = [
        f"{name}.{key}"
        for name in PUBLIC
        for key, value in exports(name).items()
        if inspect.ismodule(value)
    ]
    assert sorted(["odin", *inner]) == sorted(PUBLIC) == sorted(SECTIONS)


@pytest.mark.parametrize("path", PACKAGES, ids=lambda path: path.parent.name)
def test_every_package_lists_its_exports_by_hand(path):
    (listed,) = [
        ast.literal_eval(node.value)
        for node in ast.parse(path.read_bytes()).body
        if re.match(r"__all__\b", ast.unparse(node))
    ]
    assert len(listed) == len(set(listed))


@each_module
def test_nothing_is_public_by_accident(name):
    module = load(name)
    is_package = hasattr(module, "__path__")

    def offered(value):
        home = getattr(value, "__module__", "")  # a module has none
        return home.startswith("odin") if is_package else home == module.__name__

    found = {key for key, value in vars(module).items() if key[0] != "_" and offered(value)}
    assert found - set(module.__all__) == set()


@each_module
def test_every_export_has_a_docstring_of_its_own(name):
    bare = [key for key, value in exports(name).items() if not value.__doc__]
    for key, cls in exports(name).items():
        if inspect.isclass(cls):
            members = [m for m, value in vars(cls).items() if m[0] != "_" and is_code(value)]
            bare += [f"{key}.{m}" for m in members if not inspect.getdoc(getattr(cls, m))]
    assert bare == []


def is_code(value):
    if isinstance(value, property):  # a generated one, such as Tensor.sum, only raises an error
        return "<locals>" not in value.fget.__qualname__
    return inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)


@each_module
def test_every_export_is_in_its_section_of_the_reference(name):
    spans = re.findall(r"`([^`\n]+)`", SECTIONS[name])
    mentioned = set(re.findall(r"\w+", " ".join(spans)))
    missing = set(exports(name)) - mentioned
    assert {key for key in missing if f"{name}.{key}" not in SECTIONS} == set()


@pytest.mark.parametrize(
    ("text", "known"),
    [
        *(pytest.param(SECTIONS[name], exports(name), id=name) for name in SECTIONS),
        *(
            pytest.param((ROOT / "docs" / page).read_text("utf-8"), vars(N) | vars(T), id=page)
            for page in ("layers.md", "losses.md", "roles.md", "optimizers.md", "checkpoints.md")
        ),
    ],
)
def test_the_signatures_in_tables_are_the_real_ones(text, known):
    wrong = []
    for cell in re.findall(r"^\| (.*?) \|", text, re.MULTILINE):
        for names, listed in re.findall(r"`([\w ]+)(?:` `)?\((\w[^`]*)\)`", cell):
            (shown,) = ast.parse(f"def f({listed}): ...").body
            for key in set(names.split()) & set(known):
                wrong += [key] * (not agrees(shown.args, inspect.signature(known[key])))
    assert wrong == []


def agrees(shown, real):
    """Whether the `shown` arguments lead the `real` ones, with the defaults that they show."""
    names = [argument.arg for argument in shown.args]
    defaults = [
        *zip(names[::-1], shown.defaults[::-1], strict=False),
        *zip((argument.arg for argument in shown.kwonlyargs), shown.kw_defaults, strict=True),
    ]
    return list(real.parameters)[: len(names)] == names and all(
        key in real.parameters and real.parameters[key].default == ast.literal_eval(value)
        for key, value in defaults
    )


def with_methods(value):
    """A public class or function, and each function of a class that ODIN's source defines."""
    yield value
    for key, member in inspect.getmembers_static(value) if inspect.isclass(value) else ():
        function = getattr(member, "fget", getattr(member, "__func__", member))
        is_public = not key.startswith("_") or key in ("__init__", "__call__")
        is_written = inspect.isfunction(function) and function.__code__.co_filename.endswith(".py")
        if is_public and is_written and function.__module__.startswith("odin."):
            yield function


CALLABLES = {name: value for name, value in surface.public_objects() if callable(value)}


@pytest.mark.parametrize("name", CALLABLES)
def test_source_and_type_hints_can_be_read(name):
    value = CALLABLES[name]
    assert re.search(rf"\b(class|def) {value.__name__}\b", inspect.getsource(value))
    for part in with_methods(value):
        assert typing.get_type_hints(part).keys() >= inspect.get_annotations(part).keys()
