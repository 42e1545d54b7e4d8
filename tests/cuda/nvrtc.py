"""Build CUDA for a real architecture with NVIDIA's NVRTC, which needs no GPU."""

import ctypes
import functools
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    """What `ptxas -v` says of one kernel."""

    registers: int
    spilled_bytes: int
    static_shared_bytes: int


@functools.cache
def _library():
    (folder,) = importlib.util.find_spec("nvidia.cu13").submodule_search_locations
    ctypes.CDLL(str(next(Path(folder).glob("lib/libnvrtc-builtins.so.*"))), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(Path(folder, "lib/libnvrtc.so.13")))


def build(source, architecture):
    """The `Usage` of each kernel, built with ODIN's options and those that CuPy adds."""
    from odin.native.cuda.device import OPTIONS

    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    words = [*OPTIONS, "--std=c++17", "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
    options = (ctypes.c_char_p * len(words))(*map(str.encode, words))
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, 0, 0)
    failed = nvrtc.nvrtcCompileProgram(program, len(words), options)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, buffer := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    log = buffer.value.decode()
    assert not failed and size.value, log
    found = {}
    for part in log.split("Compiling entry function '")[1:]:
        shared = re.search(r"(\d+) bytes smem", part)
        found[part.partition("'")[0]] = Usage(
            int(re.search(r"Used (\d+) registers", part)[1]),
            sum(map(int, re.findall(r"(\d+) bytes spill", part))),
            int(shared[1]) if shared else 0,
        )
    assert len(found) == source.count("__global__"), log
    return found
