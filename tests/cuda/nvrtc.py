"""Build CUDA for a real architecture with NVIDIA's NVRTC, which needs no GPU."""

import ctypes
import functools
import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

ARCHITECTURES = ("sm_80", "sm_90")
BUILDS_ALL = bool(os.environ.get("ODIN_TEST_NVRTC"))


class Usage(NamedTuple):
    """What `ptxas -v` says of one kernel."""

    registers: int
    spilled_bytes: int


@functools.cache
def _library():
    (folder,) = importlib.util.find_spec("nvidia.cu13").submodule_search_locations
    ctypes.CDLL(str(next(Path(folder).glob("lib/libnvrtc-builtins.so.*"))), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(Path(folder, "lib/libnvrtc.so.13")))


def _compile(source, *more):
    """The log, and the size of the cubin. The options are ODIN's and those that CuPy adds."""
    from odin.native.cuda.device import OPTIONS

    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    words = [*OPTIONS, "--std=c++17", "-ftz=true", *more]
    options = (ctypes.c_char_p * len(words))(*map(str.encode, words))
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, 0, 0)
    failed = nvrtc.nvrtcCompileProgram(program, len(words), options)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, log.value.decode()
    return log.value.decode(), size.value


@functools.cache
def check(source):
    """NVRTC's front end must take `source`. With ODIN_TEST_NVRTC=1 it is built to the end."""
    if not BUILDS_ALL:
        _compile(source, "-arch=sm_80", "--fdevice-syntax-only")
        return
    for architecture in ARCHITECTURES:
        build(source, architecture)


@functools.cache
def build(source, architecture):
    """The `Usage` of each kernel."""
    log, size = _compile(source, f"-arch={architecture}", "--ptxas-options=-v")
    # A kernel may ask for all the shared memory of a block, so the compiler must add none.
    assert size and "bytes smem" not in log, log
    found = {}
    for part in log.split("Compiling entry function '")[1:]:
        found[part.partition("'")[0]] = Usage(
            int(re.search(r"Used (\d+) registers", part)[1]),
            sum(map(int, re.findall(r"(\d+) bytes spill", part))),
        )
    assert len(found) == source.count("__global__"), log
    return found
