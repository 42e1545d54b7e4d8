"""Write the fixtures. They stand for users' files, so only the release, d2abe47, may write them.

With that commit unpacked in a folder, run this from the project's root on each version of Python:

    PYTHONPATH=FOLDER:. python -P tests/release/write.py

A file that exists is kept.
"""

import inspect
import json
import os
import pickle
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import odin
from odin import backend as K, config
from odin.config.settings import WORDS
from tests.release import cases, surface
from tests.release.cases import FIXTURES

RELEASE = Path(odin.__file__).parents[1]


def text(lines):
    return lambda path: path.write_text("".join(f"{line}\n" for line in lines()), "utf-8")


def table(entries):
    """A JSON object with one entry on each line."""
    rows = (f"{json.dumps(key)}: {json.dumps(cases.plain(value))}" for key, value in entries)
    return "{\n" + ",\n".join(rows) + "\n}\n"


def settings():
    words = {key: list(known) for key, known in WORDS.items()}
    for key, more in {"device": ["gpu:1"], "seed": ["0"], "threads": ["1"]}.items():
        words[key] += more
    return [surface.setting(key, word) for key in words for word in words[key]]


def names():
    """The name under which the release pickles each public class and function."""
    for public, value in surface.public_objects():
        if callable(value):
            yield f"{value.__module__} {value.__qualname__} {public}"


def without_paths(value):
    """Take this machine's folders out of the release's closures, which go by value."""
    if inspect.isfunction(value) and Path(value.__code__.co_filename).is_relative_to(RELEASE):
        value.__globals__["__file__"] = Path(value.__code__.co_filename).name
        value.__code__ = renamed(value.__code__)
        for cell in value.__closure__ or ():
            without_paths(cell.cell_contents)
    without = vars(type(value)).values() if isinstance(value, odin.nnet.Layer) else ()
    for method in without:
        without_paths(method)
    return value


def renamed(code):
    inner = tuple(renamed(c) if inspect.iscode(c) else c for c in code.co_consts)
    return code.replace(co_filename=Path(code.co_filename).name, co_consts=inner)


def archive(path, files):
    with zipfile.ZipFile(path, "w") as file:
        for name, data in files.items():
            assert str(RELEASE).encode() not in data and str(Path.cwd()).encode() not in data, name
            file.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def pickles(chosen):
    def write(path):
        files, results = {}, {}
        for name, (make, use) in chosen.items():
            K.set_seed(0)
            files[name] = cases.dumps(name, without_paths(make()))
            results[name] = use(pickle.loads(files[name]))
        archive(path, files)
        path.with_suffix(".json").write_text(table(results.items()), "utf-8")

    return write


def weights(path):
    files = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, make in cases.LAYERS.items():
            odin.save(Path(folder, name), cases.built(make()))
            files[name] = Path(folder, name).read_bytes()
    archive(path, files)


def configs(path):
    entries = ((name, make().get_config()) for name, make in cases.LAYERS.items())
    path.write_text(table(entries), "utf-8")


def checkpoint(path):
    """The run that the case "Trainer" makes, after the first of its two epochs."""
    with tempfile.TemporaryDirectory() as folder:
        cases.fit(cases.trainer(), 1, checkpoint=folder)
        path.write_bytes(Path(folder, path.name).read_bytes())


def printed(program):
    def write(path):
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"PYTHONPATH": str(RELEASE)}
            command = [sys.executable, program]
            path.write_bytes(subprocess.check_output(command, cwd=folder, env=environment))

    return write


if __name__ == "__main__":
    if Path(__file__).resolve().is_relative_to(RELEASE):
        sys.exit("This is the working tree's ODIN. Put the release first on PYTHONPATH.")
    config.update(backend="numpy", threads=1)
    writers = {
        "api.txt": text(surface.lines),
        "settings.txt": text(settings),
        "names.txt": text(names),
        "exported.safetensors": cases.export,
        "checkpoint.safetensors": checkpoint,
        "weights.zip": weights,
        "configs.json": configs,
        "pickles.zip": pickles(cases.PICKLED),
        "pickles_py{}{}.zip".format(*sys.version_info): pickles(cases.BY_VALUE),
    }
    for program in sorted(Path(__file__).resolve().with_name("programs").glob("*.py")):
        writers[f"{program.stem}.out"] = printed(program)
    for name, write in writers.items():
        if not (FIXTURES / name).exists():
            K.set_seed(0)
            write(FIXTURES / name)
