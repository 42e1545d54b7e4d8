"""A strict stand-in for CuPy 14 and for nvmath's cuBLAS, on the host, with two "devices".

It has only what ODIN uses, under the real signatures. As CuPy's do, its arrays refuse to become
NumPy's or to meet them, and to be used while another device is current. New memory holds NaN.
Streams are not concurrent, but work that a real capture could not record is refused in one.
"""

import collections
import ctypes
import importlib.machinery
import operator
import os
import threading
import types
import weakref

import numpy as np
import scipy.special

from tests.cuda import emulator
from tests.cuda.emulator import Fault

IS_REAL = bool(os.environ.get("ODIN_TEST_GPU"))  # then the tests use CuPy itself
A100 = {
    "MaxThreadsPerBlock": 1024,
    "MaxThreadsPerMultiProcessor": 2048,
    "MaxSharedMemoryPerBlockOptin": 163 << 10,
    "MultiProcessorCount": 108,
    "L2CacheSize": 40 << 20,
}
H100 = A100 | {"MaxSharedMemoryPerBlockOptin": 227 << 10, "MultiProcessorCount": 132}
# So small that modest tests have several rows in a block, and weights that fit only in part.
TINY = A100 | {"MaxThreadsPerBlock": 64, "MaxThreadsPerMultiProcessor": 128}
TINY |= {"MaxSharedMemoryPerBlockOptin": 24 << 10, "MultiProcessorCount": 2}
_DEFAULT_SHARED_BYTES = 48 << 10


class Log:
    """What has happened in a test. Transfers are listed by their bytes."""

    def __init__(self):
        self.limits, self.edit, self.sources = TINY, lambda source: source, []
        self.clear()

    def clear(self):
        self.uploads, self.downloads = [], []
        self.launches = collections.Counter()


class _State(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], [None]


log, _state = Log(), _State()


def _outside_capture(what):
    if get_current_stream().recorded is not None:
        raise Fault(f"{what} in a stream capture")


# Arrays
def _allocate(shape, dtype):
    _outside_capture("the pool is used")
    dtype = np.dtype(dtype)
    size = int(np.prod(shape, dtype=int)) * dtype.itemsize
    memory = np.full(size + 512, 255, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 512)


class _Memory:
    """An allocation, which the emulator knows of for as long as an array refers to it."""

    def __init__(self, array):
        self.device, self.owner = _state.devices[-1], array
        low, high = np.lib.array_utils.byte_bounds(array)
        if array.size:
            _live[high] += 1
            emulator.machine().emulator_add(low, high - low, min(array.itemsize, 4))
            weakref.finalize(self, _forget, low, high).atexit = False


_live = collections.Counter()  # DLPack can import the same memory twice


def _forget(low, high):
    _live[high] -= 1
    if not _live[high]:
        del _live[high]
        emulator.machine().emulator_remove(low, high - low)


def _new(values, order="C"):
    """With the order "K", Fortran's is kept."""
    values = np.asarray(values)
    transposed = order == "K" and not values.flags.c_contiguous and values.flags.f_contiguous
    array = _allocate(values.shape[:: -1 if transposed else 1], values.dtype)
    array = array.T if transposed else array
    array[...] = values
    return ndarray(array, _Memory(array))


def _operand(x):
    """What NumPy gets in place of an argument."""
    if isinstance(x, np.ndarray):
        raise TypeError(f"Unsupported type {type(x)}")
    if isinstance(x, ndarray):
        if x.device.id != _state.devices[-1]:
            raise ValueError(f"the array is on device {x.device.id}, which is not the current one")
        return x._values
    return type(x)(map(_operand, x)) if type(x) in (tuple, list) else x


def _computed(function, *args, **options):
    with np.errstate(all="ignore"):
        return _new(function(*_operand(args), **options))


def _operator(function, reflected=False):
    if reflected:
        return lambda a, b: _computed(function, b, a)
    return lambda *operands: _computed(function, *operands)


class ndarray:  # noqa: N801
    __hash__ = None

    def __init__(self, values, memory):
        self._values, self._memory = values, memory
        for name in ("shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides"):
            setattr(self, name, getattr(values, name))
        self.flags = types.SimpleNamespace(c_contiguous=values.flags.c_contiguous)
        self.data = types.SimpleNamespace(ptr=values.ctypes.data if values.size else 0)
        self.device = Device(memory.device)

    def _view(self, values):
        is_view = not values.size or np.may_share_memory(values, self._values)
        return ndarray(values, self._memory) if is_view else _computed(lambda _: values, self)

    real = property(lambda self: self._view(self._values.real))
    imag = property(lambda self: self._view(self._values.imag))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if method != "__call__" or options or ufunc.__name__ not in _UFUNCS.split():
            return NotImplemented
        return getattr(cupy, ufunc.__name__)(*inputs)

    def __array_function__(self, function, kinds, args, options):
        if function.__name__ not in ("where", "concatenate", "broadcast_to", "flip"):
            return NotImplemented
        return getattr(cupy, function.__name__)(*args, **options)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if any(stride < 0 for stride in self.strides):
            raise Fault("no consumer of DLPack takes negative strides")
        if np.lib.NumpyVersion(np.__version__) < "2.1.0":  # it cannot export what is read-only
            return np.require(self._values, requirements="W").__dlpack__()
        return self._values.__dlpack__(max_version=max_version)

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()

    def get(self):
        _outside_capture("a download")
        log.downloads.append(self.nbytes)
        return self._values.copy()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        assert all(isinstance(x, int | slice | None | type(...)) for x in key)
        return self._view(self._values[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        _outside_capture("a copy")
        _operand(self)[key] = _operand(value)

    def reshape(self, *shape):
        return self._view(self._values.reshape(*shape))

    def transpose(self, *axes):
        return self._view(self._values.transpose(*axes))

    def diagonal(self, offset=0, axis1=0, axis2=1):
        return self._view(self._values.diagonal(offset, axis1, axis2))

    T = property(lambda self: self._view(self._values.T))
    mT = property(lambda self: self._view(self._values.mT))

    def copy(self, order="C"):
        assert order == "C"
        return _computed(np.asarray, self)

    def astype(self, dtype, *, copy=True):
        with np.errstate(all="ignore"):
            return _new(_operand(self).astype(dtype), "K") if copy or dtype != self.dtype else self

    def take(self, indices, axis=None):
        return _computed(np.take, self, indices, axis)

    def sum(self, axis=None, dtype=None, *, keepdims=False):
        return _computed(np.sum, self, axis, dtype, keepdims=keepdims)

    def prod(self, axis=None, dtype=None, *, keepdims=False):
        return _computed(np.prod, self, axis, dtype, keepdims=keepdims)

    def max(self, axis=None, *, keepdims=False):
        return _computed(np.max, self, axis, keepdims=keepdims)

    def all(self, axis=None):
        return _computed(np.all, self, axis)

    def argmax(self, axis=None, *, keepdims=False):
        return _computed(np.argmax, self, axis, keepdims=keepdims)

    def cumsum(self, axis=None, dtype=None):
        return _computed(np.cumsum, self, axis, dtype)

    def cumprod(self, axis=None, dtype=None):
        return _computed(np.cumprod, self, axis, dtype)

    def argsort(self, axis=-1, kind=None):
        assert kind in (None, "stable")
        return _computed(np.argsort, self, axis, "stable")


_OPERATORS = "add sub mul truediv floordiv mod matmul and or eq ne lt le gt ge neg abs"
for _name in _OPERATORS.split():
    _function = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", _operator(_function))
    if _name in ("add", "sub", "mul", "truediv"):
        setattr(ndarray, f"__r{_name}__", _operator(_function, reflected=True))

# Not floor_divide and remainder: CuPy's have other values than NumPy's.
_UFUNCS = """add subtract multiply divide power maximum minimum negative sign absolute exp expm1 log
    log1p sqrt sin cos arctan2 tanh floor ceil rint less less_equal equal bitwise_and bitwise_or
    bitwise_xor invert fmod matmul"""


def asarray(a):
    if isinstance(a, ndarray):
        return a if a.device.id == _state.devices[-1] else _new(a._values)
    if not isinstance(a, np.ndarray | np.generic):
        raise TypeError(f"the stand-in uploads only NumPy's arrays, not {type(a)}")
    log.uploads.append(a.nbytes)
    return _new(a, "K")


def empty(shape, dtype=float):
    array = _allocate(shape, dtype)
    return ndarray(array, _Memory(array))


class _Exported:
    """A capsule, in the form that NumPy takes."""

    def __init__(self, capsule):
        self._capsule = capsule

    def __dlpack__(self, **options):
        return self._capsule

    def __dlpack_device__(self):
        return 1, 0


def from_dlpack(array):
    """A capsule or an array. Tests let a library's CPUs play its GPUs."""
    if not hasattr(array, "__dlpack_device__"):
        array = _Exported(array)
    elif type(array).__module__.startswith("tensorflow"):
        raise RuntimeError("tf.Tensor does not support DLPack export with a non-None stream")
    values = np.from_dlpack(array)
    return ndarray(values, _Memory(values))


_arrivals = np.random.default_rng(0)


def _add_at(a, indices, b):
    """Atomic additions land in any order."""
    a, indices, b = _operand((a, indices, b))
    order = _arrivals.permutation(len(indices))
    with np.errstate(all="ignore"):
        np.add.at(a, indices[order], b[order])


# Devices and streams
class Device:
    def __init__(self, device):
        assert device in (0, 1)
        self.id = device

    attributes = property(lambda self: log.limits)

    def __enter__(self):
        _state.devices.append(self.id)
        return self

    def __exit__(self, *error):
        _state.devices.pop()

    def synchronize(self):
        _outside_capture("a wait")


_streams = weakref.WeakValueDictionary()  # by pointer


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.recorded = 0 if null else id(self), None
        _streams[self.ptr] = self

    def __enter__(self):
        _state.streams.append(self)
        return self

    def __exit__(self, *error):
        _state.streams.pop()

    def enqueue(self, work):
        work() if self.recorded is None else self.recorded.append(work)

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self.recorded = []

    def end_capture(self):
        recorded, self.recorded = self.recorded, None

        def launch():
            log.launches["graph"] += 1
            for work in recorded:
                work()

        return types.SimpleNamespace(launch=launch)

    def record(self):
        return "an event"

    def wait_event(self, event):
        assert event == "an event"


_NULL = Stream(null=True)


def get_current_stream():
    return _state.streams[-1] or _NULL


# Kernels
class CompileException(Exception):  # noqa: N818
    pass


def _argument(x):
    """Its bytes. A launch keeps no array alive."""
    if isinstance(x, ndarray):
        return np.uint64(_operand(x).ctypes.data).tobytes()
    if not isinstance(x, np.ndarray | np.generic) or x.size != 1:
        raise TypeError(f"{x!r} is neither an array of CuPy's nor one value of a stated type")
    return x.tobytes()


class RawKernel:
    def __init__(self, code, name):
        self._code, self._name, self._device = code, name, _state.devices[-1]
        self._shared_bytes = _DEFAULT_SHARED_BYTES

    @property
    def max_dynamic_shared_size_bytes(self):
        return self._shared_bytes

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size):
        if size > log.limits["MaxSharedMemoryPerBlockOptin"]:
            raise Fault(f"{self._name} asks for {size} bytes of shared memory")
        self._shared_bytes = size

    def __call__(self, grid, block, args, *, shared_mem=0):
        (blocks,), (threads,), limits = grid, block, log.limits
        assert type(args) is tuple and all(type(x) is int for x in (blocks, threads, shared_mem))
        if shared_mem > min(self._shared_bytes, limits["MaxSharedMemoryPerBlockOptin"]):
            raise Fault(f"{self._name} may not have {shared_mem} bytes of shared memory")
        if (
            blocks < 1
            or threads > limits["MaxThreadsPerBlock"]
            or self._device != _state.devices[-1]
        ):
            raise Fault(f"{self._name}: a bad launch")
        kernel, arguments = _emulated(self._code, self._name), list(map(_argument, args))

        def work():
            log.launches[self._name] += 1
            kernel.run(blocks, threads, shared_mem, arguments)

        get_current_stream().enqueue(work)


_kernels = {}


def _emulated(code, name):
    if (code, name) not in _kernels:
        _kernels[code, name] = emulator.Kernel(code, name)
    return _kernels[code, name]


class RawModule:
    def __init__(self, *, code, options=()):
        assert type(options) is tuple
        self._code = log.edit(code)
        log.sources.append(self._code)

    def get_function(self, name):
        return RawKernel(self._code, name)


# cuBLAS, whose matrices go by columns
_handles = {}


def _create():
    _outside_capture("cublasCreate")
    _handles[len(_handles) + 1] = _NULL
    return len(_handles)


def _set_stream(handle, stream_id):
    _handles[handle] = _streams[stream_id]


def _set_workspace(handle, workspace, workspace_size_in_bytes):
    assert workspace % 256 == 0


def _gemm(dtype):
    def matrix(pointer, rows, columns, leading):
        if leading < max(1, rows):
            raise Fault("cuBLAS got a leading dimension that is too small")
        if not rows * columns:
            return np.zeros((rows, columns), dtype)
        size = np.dtype(dtype).itemsize
        length = ((columns - 1) * leading + rows) * size
        if not emulator.machine().emulator_holds(pointer, length):
            raise Fault("cuBLAS got memory out of bounds")
        memory = (ctypes.c_char * length).from_address(pointer)
        return np.ndarray((rows, columns), dtype, memory, strides=(size, leading * size))

    def gemm(handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        factors = [
            np.frombuffer(ctypes.string_at(x, 8 if dtype is np.float64 else 4), dtype)
            for x in (alpha, beta)
        ]
        assert (transa, transb, *factors) == (0, 0, 1, 0)

        def work():
            log.launches["gemm"] += 1
            with np.errstate(all="ignore"):
                matrix(c, m, n, ldc)[...] = matrix(a, m, k, lda) @ matrix(b, k, n, ldb)

        _handles[handle].enqueue(work)

    return gemm


def _module(name, **members):
    module = MODULES[name] = types.ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))
    return module


MODULES = {}
cupy = _module(
    "cupy",
    __version__="stand-in",
    **{name: _operator(getattr(np, name)) for name in _UFUNCS.split()},
    ndarray=ndarray,
    asarray=asarray,
    empty=empty,
    from_dlpack=from_dlpack,
    RawModule=RawModule,
    zeros=lambda shape, dtype=float: _new(np.zeros(shape, dtype)),
    zeros_like=lambda a: _computed(np.zeros_like, a),
    arange=lambda start, *, dtype=None: _new(np.arange(start, dtype=dtype)),
    where=lambda condition, x, y: _computed(np.where, condition, x, y),
    concatenate=lambda tup, axis=0: _computed(np.concatenate, tup, axis),
    stack=lambda tup, axis=0: _computed(np.stack, tup, axis),
    fft=_module(
        "cupy.fft",
        rfft=lambda a: _computed(np.fft.rfft, a),
        irfft=lambda a, n=None: _computed(np.fft.irfft, a, n),
    ),
    take_along_axis=lambda a, indices, axis: _computed(np.take_along_axis, a, indices, axis),
    broadcast_to=lambda array, shape: array._view(np.broadcast_to(array._values, shape)),
    flip=lambda a, axis=None: a._view(np.flip(a._values, axis)),
    copyto=lambda dst, src: dst.__setitem__(..., src),
    cuda=_module(
        "cupy.cuda",
        Device=Device,
        Stream=Stream,
        get_current_stream=get_current_stream,
        is_available=lambda: True,
        compiler=_module("cupy.cuda.compiler", CompileException=CompileException),
        nvrtc=_module("cupy.cuda.nvrtc", getVersion=lambda: (0, 0)),
        runtime=_module(
            "cupy.cuda.runtime",
            getDeviceCount=lambda: 2,
            getDeviceProperties=lambda device: {"name": b"an emulator"},
            driverGetVersion=lambda: 0,
        ),
    ),
)
cupy.add.at = _add_at
_module("cupyx.scipy.special", erf=_operator(scipy.special.erf))
_module(
    "nvmath.bindings",
    cublas=_module(
        "nvmath.bindings.cublas",
        create=_create,
        set_stream=_set_stream,
        set_workspace=_set_workspace,
        sgemm=_gemm(np.float32),
        dgemm=_gemm(np.float64),
    ),
)
