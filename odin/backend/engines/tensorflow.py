"""The TensorFlow engine: a segment is one graph function, traced once for all sizes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from odin.backend.actions import Bind, SizeOf
from odin.backend.engines import tensorflow_convolution as convolving
from odin.backend.engines.base import Engine, Runner, Segment, Translator, pick_device
from odin.graph import long_sums, walk
from odin.graph.passes import workarounds
from odin.graph.passes.rewrite import rule
from odin.graph.primitives import (
    convolution,
    elementwise,
    fourier,
    indexing,
    leaves,
    linalg,
    movement,
    products,
    reductions,
)
from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.scan import SCAN, Loop
from odin.graph.tensor import Tensor
from odin.utils.locks import ForkSafeLock
from odin.utils.notices import if_slow

_MAX_RANK = 5  # many kernels exist only up to this rank
_precision_lock = ForkSafeLock()


def _with_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` on the CPU: ops read sizes there, and would wait for those on a GPU."""

    @functools.wraps(function)
    def placed(*arguments: Any) -> Any:
        with tf.device("/CPU:0"):
            return function(*arguments)

    return placed


@_with_sizes
def _vector(sizes: Sequence[Any]) -> Any:
    """Python ints and int64 scalars as one vector."""
    return tf.convert_to_tensor(list(sizes), tf.int64)


def _shape(x: Any) -> list[Any]:
    """The sizes of `x`, as ints where they are known."""
    if x.shape.is_fully_defined():
        return list(x.shape)
    free = _with_sizes(tf.unstack)(tf.shape(x, tf.int64))
    return [free[axis] if size is None else size for axis, size in enumerate(x.shape)]


def _reshape(x: Any, dims: Sequence[Any]) -> Any:
    return tf.reshape(x, _vector(dims))


@_with_sizes
def _product(sizes: Sequence[Any]) -> Any:
    return functools.reduce(lambda a, b: a * b, sizes) if sizes else 1


def _broadcast(x: Any, *, dims: Sequence[Any]) -> Any:
    if len(dims) <= _MAX_RANK:
        return tf.broadcast_to(x, _vector(dims))
    have = [1] * (len(dims) - x.shape.rank) + _shape(x)
    times = tf.where(tf.equal(_vector(have), 1), _vector(dims), 1)
    return tf.tile(_reshape(x, have), times)


def _on_vectors(rule: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Apply an element-wise rule to operands of a rank that it cannot broadcast."""
    shapes = (tf.shape(x, tf.int64) for x in operands)
    rank = max(x.shape.rank for x in operands)
    dims = tf.unstack(functools.reduce(tf.broadcast_dynamic_shape, shapes), rank)
    return _reshape(rule(*(tf.reshape(_broadcast(x, dims=dims), [-1]) for x in operands)), dims)


def _flip(x: Any, *, axis: int) -> Any:
    if x.shape.rank <= _MAX_RANK:
        return tf.reverse(x, [axis])
    return tf.gather(x, tf.range(_shape(x)[axis] - 1, -1, -1), axis=axis)


def _slice(x: Any, *, axis: int, start: Any, step: int, size: Any) -> Any:
    # A strided slice, like its gradient, takes up to forty times as long as a gather.
    if step > 1 or x.shape.rank > _MAX_RANK:
        return tf.gather(x, start + step * tf.range(size, dtype=tf.int64), axis=axis)
    before, after = [0] * axis, [0] * (x.shape.rank - axis - 1)
    sizes = [size if i == axis else -1 for i in range(x.shape.rank)]
    return tf.slice(x, _vector([*before, start, *after]), _vector(sizes))


def _pad(x: Any, *, axis: int, start: Any, step: int, size: Any) -> Any:
    dims = _shape(x)

    def zeros(count: Any) -> Any:
        return tf.zeros(_vector([*dims[:axis], count, *dims[axis + 1 :]]), x.dtype)

    if step == 1:
        return tf.concat([zeros(start), x, zeros(size - start - dims[axis])], axis)
    offsets = tf.range(size, dtype=tf.int64) - start
    is_taken = (offsets >= 0) & tf.equal(offsets % step, 0) & (offsets // step < dims[axis])
    places = tf.where(is_taken, offsets // step + 1, 0)
    return tf.gather(tf.concat([zeros(1), x], axis), places, axis=axis)


def _interleaved(parts: Sequence[Any], axis: int) -> Any:
    """One element of each of `parts` in turn, along `axis`."""
    dims = _shape(parts[0])
    dims[axis] *= len(parts)
    return _reshape(tf.stack(parts, axis + 1), dims)


def _is_plain(where: Tensor) -> bool:
    """Whether the operands of `where` have its shape, but for single numbers to choose from."""
    condition, *choices = map(movement.unbroadcast, where.inputs)
    return condition.dims == where.dims and all(x.dims in ((), where.dims) for x in choices)


def _plain_where(condition: Any, a: Any, b: Any) -> Any:
    """`Select`, which does not broadcast, is three times as fast as `tf.where`."""
    a, b = (x if x.shape.rank else tf.fill(tf.shape(condition, tf.int64), x) for x in (a, b))
    return tf.raw_ops.Select(condition=condition, x=a, y=b)


def _argsort(x: Any, *, axis: int) -> Any:
    """`top_k` is stable, but has no place for NaN: sort integers that are ordered as `x` is."""
    if x.dtype.is_floating:
        integer = tf.int32 if x.dtype == tf.float32 else tf.int64
        bits, top = tf.bitcast(x, integer), tf.constant(integer.max, integer)
        keys = _plain_where(bits < 0, -tf.bitwise.bitwise_and(bits, top), bits)
        x = _plain_where(tf.math.is_nan(x), top, keys)
    order = list(range(x.shape.rank))
    order[axis], order[-1] = order[-1], order[axis]
    descending = tf.transpose(tf.bitwise.invert(x), order)
    positions = tf.math.top_k(descending, tf.shape(x)[axis]).indices
    return tf.transpose(tf.cast(positions, tf.int64), order)


@rule(reductions.SUM)
def _negation_after_sum(node: Tensor) -> Tensor | None:
    """As in the gradient of a mean that is subtracted. Like the sum, it never gives -0."""
    (x,) = node.inputs
    return 0 - walk.remake(node, x.inputs) if x.op is elementwise.NEGATIVE else None


def _widened(x: Any, terms: Any) -> Any:
    return tf.cast(x, long_sums.accumulator(x.dtype.name, terms))


def _sum_in_order(rows: Any, groups: Any, count: Any) -> Any:
    """`unsorted_segment_sum`, but a GPU adds the terms in the same order every time."""
    order = _argsort(groups, axis=0)
    return tf.sparse.segment_sum(rows, order, tf.gather(groups, order), num_segments=count)


def _add_rows(terms: Any, rows: Any, *, size: Any, most_terms: Any, on_gpu: bool = False) -> Any:
    wide = _widened(terms, most_terms)
    needs_order = on_gpu and terms.dtype.is_floating
    if wide is not terms or needs_order:
        # Only the rows that are written, since a table can be far larger.
        rows, groups = tf.unique(rows)
        add = _sum_in_order if needs_order else tf.math.unsorted_segment_sum
        terms = tf.cast(add(wide, groups, tf.size(rows)), terms.dtype)
    return tf.math.unsorted_segment_sum(terms, rows, tf.cast(size, tf.int64))


def _rows(x: Any) -> Any:
    if x.shape.rank == 2:
        return x
    if x.shape[-1]:
        return tf.reshape(x, [-1, x.shape[-1]])
    *leading, last = _shape(x)
    return _reshape(x, [_product(leading), last])


def _in_pieces(a: Any, b: Any, length: int) -> Any:
    """`a.mT @ b`, as the sum of products of `length` terms."""
    *batch, terms, _ = _shape(b)
    count = terms // length
    whole = count * length
    left, right = (
        _reshape(x[..., :whole, :], [*batch, count, length, _shape(x)[-1]]) for x in (a, b)
    )
    pieces = tf.matmul(left, right, transpose_a=True)
    total = tf.cast(tf.reduce_sum(_widened(pieces, count), -3), a.dtype)
    return total + tf.matmul(a[..., whole:, :], b[..., whole:, :], transpose_a=True)


def _matmul(a: Any, b: Any, piece_length: int = 0) -> Any:
    """A product that reads a transposed operand in place."""

    def source(x: Any) -> tuple[Any, bool]:
        rank = x.shape.rank
        if x.op.type == "Transpose" and x.graph is tf.compat.v1.get_default_graph():
            original, order = x.op.inputs
            if list(tf.get_static_value(order)) == [*range(rank - 2), rank - 1, rank - 2]:
                return original, True
        return x, False

    a, transpose_a = source(a)
    if piece_length:
        return _in_pieces(a if transpose_a else tf.linalg.matrix_transpose(a), b, piece_length)
    b, transpose_b = source(b)
    return tf.matmul(a, b, transpose_a, transpose_b)


def _dot(x: Any, matrix: Any, piece_length: int = 0) -> Any:
    result = _matmul(_rows(x), matrix, piece_length)
    return result if x.shape.rank == 2 else _reshape(result, [*_shape(x)[:-1], _shape(result)[1]])


def _on_host(primitive: Primitive) -> Callable[..., Any]:
    """The NumPy code, where TensorFlow's own raises or logs for a matrix that has no answer."""

    def rule(a: Any) -> Any:
        return tf.numpy_function(primitive.compute, [a], a.dtype, stateful=False)

    return rule


def _solve(a: Any, b: Any, *, kind: str, unit: bool) -> Any:
    diagonal = tf.linalg.diag_part(a)
    good = tf.abs(diagonal) > 0
    ones = tf.ones_like(diagonal)
    a = tf.linalg.set_diag(a, ones if unit else tf.where(good, diagonal, ones))
    x = tf.linalg.triangular_solve(a, b, lower=kind == "lower")
    if unit:
        return _copy(x)
    *leading, n, k = _shape(x)
    flat = _reshape(x, [_product(leading), n * k])
    sound = tf.reshape(tf.reduce_all(good, -1), [-1, 1])
    return _reshape(tf.where(sound, flat, tf.constant(np.nan, x.dtype)), [*leading, n, k])


def _rfft(x: Any) -> Any:
    *leading, n = _shape(x)
    spectrum = tf.signal.rfft(_rows(x))
    parts = tf.stack([tf.math.real(spectrum), tf.math.imag(spectrum)], 1)
    return _reshape(parts, [*leading, 2, n // 2 + 1])


def _irfft(spectrum: Any, *, size: Any) -> Any:
    *leading, _, bins = _shape(spectrum)
    real, imag = tf.unstack(_reshape(spectrum, [_product(leading), 2, bins]), 2, axis=1)
    signal = tf.signal.irfft(tf.complex(real, imag), [tf.cast(size, tf.int32)])
    return _reshape(signal, [*leading, size])


def _copy(x: Any) -> Any:
    """An op with nothing to do passes its input on, which may be the caller's own memory."""
    return tf.raw_ops.DeepCopy(x=x)


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *, axes: _copy(reduce(x, axes, keepdims=True))


def _bitwise(on_booleans: Callable[..., Any], on_integers: Callable[..., Any]) -> Any:
    return lambda *xs: (on_booleans if xs[0].dtype == tf.bool else on_integers)(*xs)


_WORKAROUNDS = (
    workarounds.floor_division,
    workarounds.argmax_by_max,
    workarounds.gather_of_rows,
    workarounds.scatter_to_rows,
    workarounds.wide_cumsum,
    _negation_after_sum,
    workarounds.short_sums_first,
    workarounds.wide_sum_of_rows,
    convolving.of_images,
)


class _Translator(Translator):
    rules: ClassVar[Mapping[Primitive, Callable[..., Any]]] = {
        leaves.CONSTANT: tf.constant,
        leaves.SIZE: lambda *, size: tf.convert_to_tensor(size, tf.int64),
        leaves.IOTA: lambda *, size: tf.range(size, dtype=tf.int64),
        elementwise.ADD: tf.add,
        elementwise.SUBTRACT: tf.subtract,
        elementwise.MULTIPLY: tf.multiply,
        elementwise.DIVIDE: tf.realdiv,
        workarounds.QUOTIENT: tf.truncatediv,
        workarounds.FMOD: tf.truncatemod,
        elementwise.POWER: tf.pow,
        elementwise.MAXIMUM: tf.maximum,
        elementwise.MINIMUM: tf.minimum,
        elementwise.NEGATIVE: tf.negative,
        elementwise.SIGN: tf.sign,
        elementwise.ABS: tf.abs,
        elementwise.EXP: tf.exp,
        elementwise.EXPM1: tf.math.expm1,
        elementwise.LOG: tf.math.log,
        elementwise.LOG1P: tf.math.log1p,
        elementwise.SQRT: tf.sqrt,
        elementwise.SIN: tf.sin,
        elementwise.COS: tf.cos,
        elementwise.ARCTAN2: tf.atan2,
        elementwise.TANH: tf.tanh,
        elementwise.SIGMOID: tf.sigmoid,
        elementwise.ERF: lambda x: tf.math.erf(tf.clip_by_value(x, -8, 8)),  # its erf(inf) is NaN
        elementwise.FLOOR: tf.floor,
        elementwise.CEIL: tf.math.ceil,
        elementwise.ROUND: tf.math.rint,
        elementwise.LESS: tf.less,
        elementwise.LESS_EQUAL: tf.less_equal,
        elementwise.EQUAL: tf.equal,
        elementwise.AND: _bitwise(tf.logical_and, tf.bitwise.bitwise_and),
        elementwise.OR: _bitwise(tf.logical_or, tf.bitwise.bitwise_or),
        elementwise.XOR: _bitwise(tf.not_equal, tf.bitwise.bitwise_xor),
        elementwise.NOT: _bitwise(tf.logical_not, tf.bitwise.invert),
        elementwise.WHERE: tf.where,
        elementwise.CAST: lambda x, *, dtype: _copy(x) if x.dtype == dtype else tf.cast(x, dtype),
        movement.BROADCAST: _broadcast,
        movement.RESHAPE: _reshape,
        movement.TRANSPOSE: lambda x, *, order: tf.transpose(x, order),
        movement.SLICE: _slice,
        movement.PAD: _pad,
        movement.FLIP: _flip,
        movement.CONCAT: lambda *xs, axis: tf.concat(xs, axis) if len(xs) > 1 else _copy(*xs),
        reductions.SUM: _reduction(tf.reduce_sum),
        reductions.PROD: _reduction(tf.reduce_prod),
        reductions.MAX: _reduction(tf.reduce_max),
        reductions.CUMSUM: tf.cumsum,
        reductions.CUMPROD: tf.math.cumprod,
        reductions.ARGSORT: _argsort,
        indexing.GATHER: lambda table, rows, *, batch: tf.gather(table, rows),
        workarounds.ADD_ROWS: _add_rows,
        convolution.CONV: convolving.output,
        convolution.CONV_INPUT: convolving.to_input,
        convolution.CONV_FILTERS: convolving.to_filters,
        fourier.RFFT: _rfft,
        fourier.IRFFT: _irfft,
        linalg.CHOLESKY: _on_host(linalg.CHOLESKY),
        linalg.LU: _on_host(linalg.LU),
        linalg.SOLVE: _solve,
        products.DOT: _dot,
        products.CONTRACT: lambda a, b, *piece: _matmul(tf.transpose(_rows(a)), _rows(b), *piece),
        products.MATMUL: _matmul,
    }

    def __init__(
        self, segment: Segment, sizes: Sequence[Any], pieces: Mapping[Tensor, int]
    ) -> None:
        super().__init__(segment, sizes)
        self.pieces = pieces  # the `piece_length` of each product
        self.spread: dict[Any, list[tuple[Tensor, Any]]] = {}  # each pad of a sum, and its operand

    def value(self, node: Tensor, operands: list[Any]) -> Any:
        if node.op is elementwise.WHERE and _is_plain(node):
            result = _plain_where(*operands)
        elif node.op is elementwise.ADD and all(x.ref() in self.spread for x in operands):
            result = self.add_pads(*operands)
        elif node.op.elementwise and node.ndim > _MAX_RANK and len(operands) > 1:
            result = _on_vectors(self.rules[node.op], operands)
        elif node.op.product:
            result = self.rules[node.op](*operands, self.pieces[node])
        else:
            result = super().value(node, operands)
        if node.op is not SCAN:
            result.set_shape(node.shape)
        if node.op is movement.PAD and node.attrs["step"] > 1:
            self.spread[result.ref()] = [(node, operands[0])]
        return result

    def add_pads(self, a: Any, b: Any) -> Any:
        """`a + b`, in one pass if their pads fill each other's gaps, as those of pooling do."""
        pads = self.spread[a.ref()] + self.spread[b.ref()]
        first, step = pads[0][0], len(pads)
        axis, dims = first.attrs["axis"], first.inputs[0].dims
        parts = {
            pad.attrs["start"]: x
            for pad, x in pads
            if pad.inputs[0].dims == dims and pad.attrs | {"start": 0} == first.attrs | {"start": 0}
        }
        if first.attrs["step"] != step or parts.keys() != set(range(step)):
            total = a + b
            self.spread[total.ref()] = pads
            return total
        total = _interleaved([parts[start] for start in range(step)], axis)
        if first.dims[axis] == dims[axis] * step:
            return total
        return _pad(total, axis=axis, start=0, step=1, size=_shape(a)[axis])

    def scan(
        self, loop: Loop, length: Any, states: list[Any], sequences: list[Any], fixed: list[Any]
    ) -> list[Any]:
        steps = tf.cast(length, tf.int32)
        # These are the lists behind tf.TensorArray, which cannot take a shape at run time and so
        # fails after zero steps.
        kinds = [
            {"element_shape": tf.cast(_vector(self.shape(x)), tf.int32), "element_dtype": x.dtype}
            for x in loop.outputs
        ]
        lists = [tf.raw_ops.TensorListReserve(num_elements=steps, **kind) for kind in kinds]

        def end(carries: list[Any]) -> Any:
            if loop.limit is None:
                return steps
            limits = tf.clip_by_value(loop.limit_in(carries), 0, tf.cast(steps, tf.int64))
            return tf.reduce_max(tf.cast(limits, tf.int32))

        def step(count: Any, carries: list[Any], stacks: list[Any]) -> list[Any]:
            time = end(carries) - 1 - count if loop.reverse else count
            elements = [tf.gather(x, time) for x in sequences]
            nexts, outputs = self.step(loop, [*carries, *elements, *fixed])
            stacks = [
                tf.raw_ops.TensorListSetItem(input_handle=stack, index=time, item=x)
                for stack, x in zip(stacks, outputs, strict=True)
            ]
            return [count + 1, nexts, stacks]

        scalar = tf.TensorShape([])
        shapes = [
            tf.TensorShape(x.shape).most_specific_compatible_shape(y.shape)
            for x, y in zip(loop.nexts, states, strict=True)
        ]
        _, finals, lists = tf.while_loop(
            lambda count, carries, _: count < end(carries),
            step,
            [tf.constant(0), states, lists],
            shape_invariants=[scalar, shapes, [scalar] * len(lists)],
        )
        pairs = zip(lists, kinds, strict=True)
        return [*finals, *(tf.raw_ops.TensorListStack(input_handle=x, **kind) for x, kind in pairs)]


class _GpuTranslator(_Translator):
    rules: ClassVar = {
        **_Translator.rules,
        workarounds.ADD_ROWS: functools.partial(_add_rows, on_gpu=True),
    }


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """Keep a GPU from rounding the operands of float32 products to 10 bits."""
    with _precision_lock:  # the switch is the whole process's
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)


def _call_options() -> bytes:
    """Options for one call, in place of the process's own."""
    options = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    # Grappler changes results: it turns x * 0 into 0 although x may be NaN.
    options.graph_options.rewrite_options.disable_meta_optimizer = True
    serialized: bytes = options.SerializeToString()
    return serialized


def _piece_length(product: Tensor, size_of: SizeOf) -> int:
    _, rows, terms, columns = products.extents(product, size_of)
    return long_sums.piece_length(product.dtype, rows, terms, columns)


def _devices(kind: str) -> list[str]:
    return [device.name for device in tf.config.list_logical_devices(kind.upper())]


class TensorFlowEngine(Engine):
    """Runs segments with `tf.function`, and loops with `tf.while_loop`."""

    def compile(self, segment: Segment, device: str) -> Bind:
        place = pick_device(device, _devices)
        segment = segment.rewritten(_WORKAROUNDS)
        translator = _Translator if device == "cpu" else _GpuTranslator

        multiplied = [x for x in walk.with_bodies(segment.nodes) if x.op.product]
        signature = [tf.TensorSpec([len(segment.sizes)], tf.int64)]
        signature += [tf.TensorSpec(x.shape, x.dtype) for x in segment.inputs]

        @functools.cache
        def trace(*piece_lengths: int) -> Callable[..., Any]:
            """A graph serves all sizes that cut its products alike."""
            pieces = dict(zip(multiplied, piece_lengths, strict=True))

            def outputs(sizes: Any, *inputs: Any) -> list[Any]:
                with tf.device(place):
                    known = _with_sizes(tf.unstack)(sizes)
                    return translator(segment, known, pieces).outputs(inputs)

            with if_slow("translating a large graph for the engine."):
                traced = tf.function(outputs, autograph=False).get_concrete_function(*signature)
            traced.add_to_graph()
            return functools.partial(
                tf.raw_ops.PartitionedCall,
                f=traced,
                Tout=[tf.as_dtype(x.dtype) for x in segment.outputs],
                config_proto=_call_options(),
            )

        def bind(size_of: SizeOf) -> Runner:
            call = trace(*(_piece_length(x, size_of) for x in multiplied))
            with tf.device(pick_device("cpu", _devices)):
                sizes = tf.constant([size_of(size) for size in segment.sizes], tf.int64)

            def run(*inputs: Any) -> Any:
                with tf.device(place):
                    arrays = [x if isinstance(x, tf.Tensor) else np.asarray(x) for x in inputs]
                    return call(args=[sizes, *arrays])

            return run if device == "cpu" else _full_precision()(run)

        return bind

    def convolves(self, node: Tensor) -> bool:
        return convolving.covers(node)

    def gpus(self) -> list[str]:
        return [f"gpu:{index}" for index in range(len(_devices("gpu")))]

    def upload(self, value: Any, device: str) -> Any:
        with tf.device(pick_device(device, _devices)):
            return tf.identity(value if isinstance(value, tf.Tensor) else np.asarray(value))

    # An op with no GPU kernel leaves its result on the host, and int32 always lives there.
    def shares(self, value: Any, device: str) -> bool:
        if not isinstance(value, tf.Tensor) or value.dtype == tf.int32 or 0 in value.shape:
            return False
        return bool(value.backing_device.endswith(pick_device(device, _devices)))

    def to_dlpack(self, value: Any) -> Any:
        return tf.experimental.dlpack.to_dlpack(value)

    def from_dlpack(self, array: Any) -> Any:
        if array.dtype == np.int32 or not array.size:
            return array.get()
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


ENGINE = TensorFlowEngine()
