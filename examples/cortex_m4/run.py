"""Build a model for a Cortex-M4, run it in QEMU, and compare it with the stream in Python.

    python examples/cortex_m4/run.py MODEL --shape x=1,128 [--input x=FILE] [--int8]

MODEL is ODIN's file. An input's FILE is a .npy array of frames, or a .wav file. Inputs without one
are random. It fails if the results differ, or if the C allocates, computes in double or takes 1 KB
of stack.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.io import wavfile

from odin import deploy

HERE = Path(__file__).resolve().parent
PACKAGES = "gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm"
COMPILER = shlex.split(
    "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
)
FLAGS = shlex.split("-O2 -Wall -Wextra -nostartfiles --specs=nano.specs -Wl,--gc-sections")
# Each instruction takes 1 ns of the emulator's time, and the board's clock ticks every 40 ns.
EMULATOR = shlex.split("qemu-system-arm -M mps2-an386 -icount shift=0 -semihosting -nodefaults")
INSTRUCTIONS_A_TICK = 40
STACK_LIMIT, TOLERANCE = 1024, 1e-4  # bytes; a share of an output's largest value
# The processor has no doubles, so any arithmetic on them is a call of one of these.
DOUBLE = r"__aeabi_(c?d\w+|\w+2d)"
ALLOCATION = r"_?(malloc|calloc|realloc|free|sbrk)(_r)?"
C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}
C_TYPES |= {"int32": "int32_t", "int64": "int64_t"}


class Report(NamedTuple):
    """Bytes, and the most that any frame takes. `error` is a share of an output's largest value."""

    flash: int
    ram: int
    stack: int
    instructions: int
    error: float
    symbols: list[str]

    def failures(self, most_flash=2**22):
        found = [f"it links {x}" for x in self.symbols if re.fullmatch(f"{DOUBLE}|{ALLOCATION}", x)]
        if self.flash > most_flash:
            found.append(f"it takes more than {most_flash:,} bytes of flash")
        if self.stack >= STACK_LIMIT:
            found.append(f"it takes {STACK_LIMIT} bytes of stack or more")
        if not self.error <= TOLERANCE:
            found.append("its results are not those of the stream in Python")
        return found


def command(*words, folder):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, input="")
    if done.returncode:
        raise ValueError(f"{words[0]} failed with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def check_tools():
    if all(map(shutil.which, (COMPILER[0], EMULATOR[0]))):
        library = command(*COMPILER, "-print-file-name=libm.a", folder=HERE).strip()
        if Path(library).is_absolute():
            return
    raise ValueError(
        f"it needs a cross compiler and an emulator. On Debian: apt install {PACKAGES}"
    )


def layout(frame):
    """The dtype of a C struct with the arrays of `frame`. With a first byte, it is never empty."""
    return np.dtype([("", "u1"), *(("", x.dtype, x.shape) for x in frame.values())], align=True)


def arrays_header(inputs, outputs):
    """The two structs of main.c, for frames like these."""
    lines, arguments = [], ["state"]
    for name, frame in {"inputs": inputs, "outputs": outputs}.items():
        members = [f"{C_TYPES[x.dtype.name]} a{i}[{x.size}];" for i, x in enumerate(frame.values())]
        lines.append(f"static struct {{ char first; {' '.join(members)} }} {name};")
        arguments += [f"{name}.a{i}" for i in range(len(frame))]
    return "\n".join([*lines, f"#define RUN(state) model_run({', '.join(arguments)})\n"])


def in_python(model, frames, has_states, delay):
    """For each frame, the outputs that C gives too. Those that are not ready yet are zeros."""
    run, hidden = model.stream(delay=delay) if has_states else model, model.states.values()
    outputs = [{name: y for name, y in run(**x).items() if name not in hidden} for x in frames]
    for early in outputs:
        for name, y in early.items():
            missing = np.subtract(outputs[-1][name].shape, y.shape)
            early[name] = np.pad(y, [(n, 0) for n in missing]) if missing.any() else y
    return outputs


def largest_error(found, expected):
    found, expected = np.array(found, "float64"), np.array(expected, "float64")
    differs = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    size = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    return np.abs(found[differs] - expected[differs]).max(initial=0) / size


def emulate(model, frames, folder, delay=False):
    """Build `model` in `folder`, and run it on `frames`: a dict of its inputs for each run."""
    model.to_c(folder / "model.c", {name: x.shape for name, x in frames[0].items()}, delay=delay)
    header = (folder / "model.h").read_text()
    expected = in_python(model, frames, "model_STATE0_SIZE" in header, delay)
    if [str(y.size) for y in expected[-1].values()] != re.findall(r"OUTPUT\d+_SIZE (\d+)", header):
        raise ValueError(f"{len(frames)} frames do not outlast the model's delay; give more")
    (folder / "arrays.h").write_text(arrays_header(frames[0], expected[0]))
    sources = [HERE / "board.c", HERE / "main.c", "model.c", "-T", HERE / "board.ld"]
    command(*COMPILER, *FLAGS, "-I.", *sources, "-lm", "-o", "model.elf", folder=folder)

    np.array([(0, *x.values()) for x in frames], layout(frames[0])).tofile(folder / "frames")
    command(*EMULATOR, "-display", "none", "-kernel", "model.elf", folder=folder)
    costs = [(name, "<u4") for name in ("status", "ticks", "stack")]
    results = np.fromfile(folder / "results", [*costs, ("outputs", layout(expected[0]))])
    if len(results) != len(frames) or results["status"].any():
        raise ValueError("the model failed a check on the board, though it passed in Python")
    found = [results["outputs"][field] for field in results["outputs"].dtype.names[1:]]
    errors = map(largest_error, found, zip(*(y.values() for y in expected), strict=True))

    sections = command("arm-none-eabi-size", "-A", "model.elf", folder=folder)
    size = {name: int(n) for name, n in re.findall(r"^\.(\w+) +(\d+)", sections, re.MULTILINE)}
    return Report(
        flash=size["text"] + size.get("data", 0),
        ram=size["bss"] + size.get("data", 0),
        stack=results["stack"].max(),
        instructions=results["ticks"].max() * INSTRUCTIONS_A_TICK,
        error=np.max([0, *errors]),
        symbols=command("arm-none-eabi-nm", "-j", "model.elf", folder=folder).split(),
    )


def read_frames(path, shape):
    if Path(path).suffix.lower() != ".wav":
        return np.load(path)
    _, samples = wavfile.read(path)
    if samples.ndim > 1 or samples.dtype != "int16":
        raise ValueError(f"{path} must have one channel of 16 bits")
    count = len(samples) // np.prod(shape)
    return (samples[: count * np.prod(shape)] / 32768).reshape(count, *shape)


def frames_for(model, shapes, files, count):
    """Frames from `files`, and random ones for the other inputs: `count`, if there is no file."""
    names = [name for name in model.inputs if name not in model.states]
    if unknown := (shapes.keys() | files.keys()) - set(names):
        raise ValueError(f"the model has no input {unknown.pop()!r}; it has {names}")
    rng, arrays = np.random.default_rng(0), {}
    for name in sorted(names, key=lambda name: name not in files):
        shape, dtype = shapes.get(name, model.inputs[name].shape), model.inputs[name].dtype
        if None in shape:
            raise ValueError(f"input {name!r} has free axes, {shape}: give --shape {name}=SIZES")
        if name in files:
            array = read_frames(files[name], shape)
            if array.shape[1:] != shape or not len(array):
                raise ValueError(f"{files[name]} must hold one frame or more of the shape {shape}")
            count = len(array)
        elif dtype.startswith("float"):
            array = rng.normal(0, 0.1, (count, *shape))
        else:
            array = rng.integers(2, size=(count, *shape))
        arrays[name] = array.astype(dtype)
    count = min(map(len, arrays.values()), default=count)
    return [{name: arrays[name][t, ...] for name in names} for t in range(count)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "model", nargs="?", help="ODIN's file; without one, it only seeks its tools"
    )
    parser.add_argument("--shape", action="append", default=[], metavar="INPUT=SIZES")
    parser.add_argument("--input", action="append", default=[], metavar="INPUT=FILE")
    parser.add_argument("--frames", type=int, default=100, help="if all are random (default: 100)")
    parser.add_argument("--int8", action="store_true", help="quantize the model first")
    parser.add_argument("--delay", action="store_true", help="let it look ahead, and answer late")
    parser.add_argument("--flash", type=int, default=2**22, metavar="BYTES", help="the most to use")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="build in this new folder")
    options = parser.parse_args(arguments)
    if options.frames < 1 or not all("=" in x for x in options.shape + options.input):
        parser.error("--frames must be 1 or more, --shape like x=1,1,8 and --input like x=a.npy")
    try:
        check_tools()
        if options.model is None:
            return
        model = deploy.Model(options.model)
        model = model.quantize() if options.int8 else model
        pairs = (x.rsplit("=", 1) for x in options.shape)
        shapes = {name: tuple(map(int, sizes.split(","))) for name, sizes in pairs}
        files = dict(x.split("=", 1) for x in options.input)
        frames = frames_for(model, shapes, files, options.frames)
        if options.keep:
            options.keep.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as folder:
            report = emulate(model, frames, options.keep or Path(folder), options.delay)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"{len(frames)} frames of {options.model} on an emulated Cortex-M4")
    print(f"  flash    {report.flash:>11,} bytes, with start-up code and libm")
    print(f"  RAM      {report.ram:>11,} bytes: state, scratch, and one frame in and out")
    print(f"  stack    {report.stack:>11,} bytes")
    print(f"  a frame  {report.instructions:>11,} instructions at most")
    print(f"  error    {report.error:>11.1e} of the largest output, beside the stream in Python")
    if failures := report.failures(options.flash):
        parser.exit(1, "".join(f"error: {failure}\n" for failure in failures))
    print("no allocation, and no arithmetic in double")


if __name__ == "__main__":
    main()
