"""The shape of the package: who may import whom, and what importing it does."""

import ast
import graphlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"_moved"},
    {"utils", "config"},
    {"graph"},
    {"native"},
    {"backend"},
    {"nnet", "frontends"},
    {"training", "deploy", "bridge"},
    {"cli", "__main__"},
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}
# The same inside a package, lowest first. "*" stands for each module that is not named.
INNER_LAYERS = {
    "native": [{"ir"}, {"lower"}, {"loop"}, {"cpu"}, {"cuda"}],
    "backend": [
        {"actions"},
        {"engines"},
        {"partition"},
        {"debug", "cpu"},
        {"compile"},
        {"gpu"},
        {"*"},
    ],
    "frontends": [{"specs", "pairs"}, {"core"}, {"*"}],
    "deploy": [{"interface", "names"}, {"exported", "imported"}, {"cutting"}, {"targets"}, {"*"}],
}
# Each library, and the start of the names of the modules that may import it.
ENGINE_USERS = {
    "tensorflow": ("odin.backend.engines.tensorflow", "odin.frontends.tensorflow"),
    "keras": ("odin.frontends.tensorflow",),
    "pytensor": ("odin.backend.engines.theano",),
    "jax": ("odin.backend.engines.jax",),
    "torch": ("odin.bridge", "odin.frontends.torch"),
    "onnx": ("odin.deploy.targets.onnx", "odin.frontends.onnx"),
    "cupy": ("odin.native.cuda", "odin.backend", "odin.bridge.autograd"),
    "nvmath": ("odin.native.cuda.graphs",),
}
IMPORTED_WHEN_NEEDED = {
    *ENGINE_USERS,
    *("scipy", "safetensors", "tqdm", "cloudpickle", "threadpoolctl", "platformdirs"),
    *("chardet", "filelock", "pandas", "matplotlib", "mpi4py"),
    "tensorboardX",
}


@pytest.fixture(scope="module")
def imports():
    """(module, name imported) for every import statement, those inside functions too."""
    pairs = []
    for path in (ROOT / "odin").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        module, package = ".".join(parts), ".".join(parts[:-1])
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                pairs += [(module, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                pairs += [(module, f"{base}.{alias.name}") for alias in node.names]
    assert ("odin.__main__", "odin.cli.main") in pairs
    return pairs


def test_a_layer_imports_only_from_earlier_ones(imports):
    upward = [
        (module, name)
        for module, name in imports
        if module != "odin.__init__"  # It offers save and load, which it imports on first use.
        if name.startswith("odin.") and name != "odin.__version__"
        if RANK[name.split(".")[1]] > RANK[module.split(".")[1]]
    ]
    assert upward == []


@pytest.mark.parametrize("package", INNER_LAYERS)
def test_a_part_of_a_package_imports_only_from_earlier_ones(imports, package):
    ranks = {name: rank for rank, layer in enumerate(INNER_LAYERS[package]) for name in layer}

    def rank(name):
        part = name.split(".")[2]
        return ranks[part if part in ranks else "*"]

    inside = [pair for pair in imports if all(name.startswith(f"odin.{package}.") for name in pair)]
    assert inside
    assert [(module, name) for module, name in inside if rank(name) > rank(module)] == []


@pytest.mark.parametrize("package", ["odin", *(f"odin.{name}" for name in INNER_LAYERS)])
def test_no_parts_of_a_package_import_each_other(imports, package):
    """Parts of one rank may use each other, but only one way."""
    needs = {}
    for pair in imports:
        if all(name.startswith(f"{package}.") for name in pair):
            user, used = (name.removeprefix(f"{package}.").split(".")[0] for name in pair)
            needs.setdefault(user, set()).update({used} - {user})
    assert needs
    graphlib.TopologicalSorter(needs).prepare()  # raises CycleError, which lists the circle


def test_only_its_own_modules_import_an_engine(imports):
    strays = [
        (module, name)
        for module, name in imports
        if not module.startswith(ENGINE_USERS.get(name.partition(".")[0], "odin"))
    ]
    assert strays == []


def test_importing_loads_nothing_heavy_and_writes_nothing(tmp_path):
    packages = [f"odin.{path.parent.name}" for path in ROOT.glob("odin/*/__init__.py")]
    folders = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")
    environment = os.environ | dict.fromkeys(folders, str(tmp_path))
    environment["ODIN"] = "no-such-engine"  # Nor does importing read the settings.
    code = f"import sys, odin.cli, {', '.join(packages)}; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True
    ).split()
    assert "odin.config" in loaded
    assert IMPORTED_WHEN_NEEDED.intersection(loaded) == set()
    assert os.listdir(tmp_path) == []


def test_importing_odin_alone_loads_no_numpy():
    code = "import sys, odin; print(*sys.modules)"
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_no_imports_go_round_in_a_circle():
    """Those inside functions count, and those for type checkers do not."""
    files = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.glob("odin/**/*.py")
    }
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    needs = {name: set() for name in files}
    for name, path in files.items():
        tree = ast.parse(path.read_bytes())
        tree.body = [x for x in tree.body if not ast.unparse(x).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                needs[name] |= {x if x in files else node.module for x in inner}
            elif isinstance(node, ast.Import):
                needs[name] |= {alias.name for alias in node.names}
    assert "odin.graph.tensor" in needs["odin.graph.walk"]
    graphlib.TopologicalSorter(needs).prepare()  # raises CycleError, which lists the circle
