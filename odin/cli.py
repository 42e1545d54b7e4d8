"""The `odin` command."""

import argparse
import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any

import odin
from odin import config
from odin.config.file import write_setting
from odin.config.settings import KEYS, parse_key
from odin.config.sources import FILE_NAME, nearest_file

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 0, or 1 after an error."""
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, OSError, ImportError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        lines = re.sub(r"\n(?!- )", " ", message)  # only the items of a list keep their own
        print("odin: error:", lines, file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="odin", description="ODIN's settings and saved files.")
    parser.add_argument("--version", action="version", version=f"odin {odin.__version__}")
    commands = parser.add_subparsers(title="commands", required=True)

    info = commands.add_parser("info", help="show the settings, engines, compiler, GPUs and cuDNN")
    info.add_argument("--json", action="store_true", help="print one JSON object")
    info.set_defaults(run=_info)

    check = commands.add_parser("check", help="compare kernels with engine loops on the device")
    check.set_defaults(run=_check)

    actions = commands.add_parser("config", help=f"edit {FILE_NAME}").add_subparsers(required=True)
    edit = actions.add_parser("set", help=f"set a key in the nearest {FILE_NAME}, or in a new one")
    edit.add_argument("key", metavar="KEY", help=", ".join(KEYS))
    edit.add_argument("value", metavar="VALUE")
    edit.set_defaults(run=_set)

    inspect = commands.add_parser("inspect", help="describe saved weights or an exported model")
    inspect.add_argument("file", metavar="FILE")
    inspect.set_defaults(run=_inspect)

    convert = commands.add_parser("convert", help="write a trained model as C, ONNX or ODIN's file")
    convert.add_argument(
        "model", metavar="MODEL", help="ODIN's file, an .onnx or .keras file, or a SavedModel"
    )
    convert.add_argument(
        "output", metavar="OUT", help="NAME.c (with NAME.h), NAME.onnx or NAME.safetensors"
    )
    options: list[tuple[str, str, Callable[[str], Any], str]] = [
        ("--shape", "INPUT=SIZES", _sizes, "the shape of an input with free axes, as in x=1,1,8"),
        ("--state", "INPUT=OUTPUT", str, "an input that the output feeds in the next run"),
        ("--constant", "INPUT=VALUE", json.loads, "an input's one value, in JSON, as in sr=16000"),
        ("--time", "INPUT=AXIS", int, "the free axis along which each run continues the last"),
    ]
    for option, form, parse, meaning in options:
        pair = functools.partial(_pair, form, parse)
        convert.add_argument(
            option, action="append", default=[], type=pair, metavar=form, help=meaning
        )
    convert.add_argument("--no-time", action="store_true", help="carry only the listed states")
    convert.add_argument("--int8", action="store_true", help="round the large weights to int8")
    convert.add_argument("--delay", action="store_true", help="let C look ahead, and answer late")
    convert.set_defaults(run=_convert)
    return parser


def _pair(form: str, parse: Callable[[str], Any], text: str) -> tuple[str, Any]:
    name, _, value = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if name:
            return name, parse(value)
    raise argparse.ArgumentTypeError(f"{text!r} is not of the form {form}; see --help")


def _sizes(text: str) -> tuple[int, ...]:
    shape = tuple(map(int, text.split(","))) if text else ()
    if min(shape, default=0) < 0:
        raise ValueError(text)
    return shape


def _convert(arguments: argparse.Namespace) -> None:
    from odin.deploy.converting import Options, convert

    def by_input(option: str) -> dict[str, Any]:
        pairs = getattr(arguments, option)
        if len(dict(pairs)) < len(pairs):
            raise ValueError(f"--{option} names an input twice; give it once for each")
        return dict(pairs)

    if arguments.time and arguments.no_time:
        raise ValueError("--time and --no-time contradict each other; give one of them")
    time = by_input("time") if arguments.time or arguments.no_time else None
    named = by_input("shape"), by_input("constant"), by_input("state")
    options = Options(*named, time, int8=arguments.int8, delay=arguments.delay)
    try:
        print(convert(arguments.model, arguments.output, options))
    except (TypeError, IndexError, NotImplementedError) as error:  # an unknown input, or op
        raise ValueError(str(error)) from None


def _check(arguments: argparse.Namespace) -> None:
    from odin.backend.self_test import check

    check()


def _set(arguments: argparse.Namespace) -> None:
    key = parse_key(arguments.key)
    path = nearest_file() or os.path.abspath(FILE_NAME)
    print(f"{path}: {write_setting(path, key, arguments.value)}")
    try:
        value, source = config.get(key), config.source(key)
    except config.ConfigError as error:
        print(f"odin: warning: the configuration still has an error: {error}", file=sys.stderr)
        return
    if os.path.realpath(source) != os.path.realpath(path):
        stronger = "the variable ODIN" if source == "ODIN" else source
        print(f"odin: warning: {stronger} overrides this, with {key} = {value}", file=sys.stderr)


def _inspect(arguments: argparse.Namespace) -> None:
    from odin.deploy import describe_file

    print(describe_file(arguments.file))


def _info(arguments: argparse.Namespace) -> None:
    report = _report()
    print(json.dumps(report, indent=2) if arguments.json else _format(report))
    if report["errors"]:
        raise ValueError(" ".join(report["errors"]))


def _report() -> dict[str, Any]:
    """Everything that `odin info` shows. A part that fails is left empty and joins `errors`."""
    from odin.backend.engines import ENGINES, load_engine
    from odin.backend.gpu.cudnn import cudnn_available, cudnn_version
    from odin.native.cpu.compiler import cache_folder, find_compiler

    settings, gpus, errors = {}, [], []
    try:
        values = dataclasses.asdict(config.current())
        settings = {key: {"value": values[key], "source": config.source(key)} for key in KEYS}
        gpus = load_engine(values["backend"]).gpus()  # The other engines are never imported.
    except (config.ConfigError, ImportError, RuntimeError) as error:
        errors.append(str(error))
    compiler = find_compiler()
    return {
        "version": odin.__version__,
        "python": platform.python_version(),
        "settings": settings,
        "engines": {name: _installed_version(library) for name, library in ENGINES.items()},
        "compiler": compiler and {"command": compiler.command, "version": compiler.version},
        "cache": str(cache_folder()),
        "gpus": gpus,
        "cudnn": {"version": cudnn_version(), "available": cudnn_available()},
        "errors": errors,
    }


def _installed_version(library: str) -> str | None:
    """A library's version, read without importing it; None if it is not installed."""
    if importlib.util.find_spec(library) is None:
        return None
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:  # It has another name, like tensorflow-cpu.
        providers = importlib.metadata.packages_distributions().get(library)
        return importlib.metadata.version(providers[0]) if providers else "unknown version"


def _format(report: dict[str, Any]) -> str:
    compiler, cudnn = report["compiler"], report["cudnn"]
    cudnn_number = ".".join(map(str, cudnn["version"])) if cudnn["version"] else "not found"
    sections = {
        "Settings": {
            key: f"{_spell(setting['value']):<12}({setting['source']})"
            for key, setting in report["settings"].items()
        },
        "Engines": {
            name: version or f"not installed (pip install 'odin-nn[{name}]')"
            for name, version in report["engines"].items()
        },
        "Machine": {
            "C compiler": f"{shlex.join(compiler['command'])}: {compiler['version']}"
            if compiler
            else "not found, so loops run on the engine",
            "Build cache": report["cache"],
            "GPUs": ", ".join(report["gpus"]) or "none that the configured engine can use",
            "cuDNN": f"{cudnn_number} ({'available' if cudnn['available'] else 'not in use'})",
        },
    }
    lines = [f"ODIN {report['version']} on Python {report['python']}"]
    for title, rows in sections.items():
        if rows:
            width = max(map(len, rows))
            lines += ["", title, *(f"  {name:<{width}}  {text}" for name, text in rows.items())]
    return "\n".join(lines)


def _spell(value: object) -> str:
    return "unset" if value is None else str(value).lower()
