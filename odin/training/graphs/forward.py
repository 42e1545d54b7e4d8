"""Calling a model on a batch: its placeholders, its masks, and targets that fit its output."""

import contextlib
import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

from odin import backend as K, nnet as N
from odin.graph import sizes
from odin.graph.padding import ranges
from odin.graph.padding.added import AddedPadding
from odin.graph.padding.given import call_checked
from odin.graph.primitives.elementwise import CHECK
from odin.graph.primitives.movement import narrow
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.nnet.core.masks import accepts_mask, clear, spread
from odin.training.argument_checks import accepts
from odin.training.data.batches import Field, Layout, Signature
from odin.utils import nest


class Feed:
    """The placeholders of one field: its values and, for padded sequences, their mask."""

    def __init__(self, field: Field) -> None:
        self.name = field.name
        self.value = K.placeholder((None, *field.shape), field.dtype, field.name)
        self.mask = None
        if field.ragged:
            self.mask = K.placeholder((None, None), "bool", f"the mask of {field.name}")
        self.placeholders = [self.value] if self.mask is None else [self.value, self.mask]

    def decides(self, size: Dim) -> bool:
        """Whether `size` depends on the length of this field's axis 1."""
        return any(s.axis == 1 and s.source in self.placeholders for s in sizes.symbols(size))


class Forward:
    """The model's output for batches of one signature.

    The model's `mask` is the user's own if there is one, and else that of the first padded input.

    Attributes:
        placeholders: in the order of a batch's arrays.
        output: what the model returned: a tensor or a nest of them.
        masks: for each tensor of `output`, its `(batch, time)` mask or None.
    """

    def __init__(self, model: N.Layer, signature: Signature, masked: bool = True) -> None:
        """Without `masked`, the model gets no mask for the padding that Trainer adds."""
        self._model, self._layout, self._masked = model, signature.targets, masked
        self.feeds = [Feed(field) for field in signature.fields]
        self.placeholders = [x for feed in self.feeds for x in feed.placeholders]
        start, end = signature.inputs.size, signature.inputs.size + signature.targets.size
        self._inputs, self._targets = self.feeds[:start], self.feeds[start:end]
        self._padded = [feed for feed in self._inputs if feed.mask is not None]
        own = self.feeds[end].value if len(self.feeds) > end + signature.weighted else None
        self._own_mask = own if signature.time_mask else None
        self._weights = None if signature.time_mask else own  # for the loss alone
        self.has_weights = signature.weighted
        if self.has_weights:
            weights = K.cast(self.feeds[-1].value, "floatx")
            valid = (weights >= 0) & K.isfinite(weights)
            weights = CHECK(
                weights, valid, message="weights must be finite, and 0 or more.", size=0
            )
            if self._weights is not None and min(self._weights.ndim, weights.ndim) > 1:
                weights = _resized(weights, self._weights.dims[1])
            self._weights = _product(self._weights, weights)
        self._mask: Any = self._padded[0].mask if self._padded else None
        self._covered = self._padded[:1]  # the fields along whose time axis `_mask` runs
        if self._own_mask is not None:
            self._mask, self._covered = self._own_mask, [self.feeds[0], self.feeds[end]]
        ragged = [*self._padded, *self._covered]
        masks = {feed.value: feed.mask for feed in ragged if feed.mask is not None}
        self._added = AddedPadding(masks) if masks else None
        self._unaware: list[Feed] = []  # the padded inputs whose own mask the model does not get
        self.output = self._aligned(signature.inputs)
        self.masks = [self._mask_of(leaf) for leaf in nest.flatten(self.output)]

    def is_harmless(self, figures: Sequence[Tensor]) -> bool:
        """Whether the graph shows that padding changes no row's output, and none of `figures`.

        Those are scalars made from the output, the targets and masks. If it may change one, feed
        only rows of one length, without padding.
        """
        if self._added is None:
            return True
        outputs = nest.flatten(self.output)
        statistics = [new for _, new in N.ComputationGraph([*outputs, *figures]).updates]
        unmasked = [(x, None) for x in [*figures, *statistics]]
        return self._added.is_harmless([*zip(outputs, self.masks, strict=True), *unmasked])

    def _aligned(self, layout: Layout) -> Any:
        """The output. It fails if the model takes two inputs to be as long, and a row's are not."""
        mask = self._mask if self._masked else self._own_mask
        output = self._call(layout, mask)
        if not (pairs := self._same_lengths(output)):
            return output
        with contextlib.suppress(TypeError, ValueError):  # it may not run without its mask
            unmasked = self._call(layout, None)
            if not self._same_lengths(unmasked):  # only the mask of another input tied them
                return unmasked
        output = self._call(layout, mask)
        for a, b in pairs:
            message = (
                f"the sequences in {a.name} and {b.name} differ in length, but the model joins "
                "them step by step, or uses one mask for both. For an argument `other`, give its "
                "call a parameter `other_mask`."
            )
            same = K.equal(a.mask, b.mask)
            output = nest.map_leaves(
                functools.partial(_checked, valid=same, message=message), output
            )
        return output

    def _same_lengths(self, output: Any) -> list[tuple[Feed, Feed]]:
        """The inputs that `output` needs to be as long, of which the model lacks one's mask."""
        if self._added is None or self._own_mask is not None or not self._unaware:
            return []
        feeds = {feed.value: feed for feed in self._padded}
        equal = self._added.equal_lengths(nest.flatten(output))
        pairs = [(feeds[a], feeds[b]) for a, b in equal.items()]
        return [pair for pair in pairs if any(feed in self._unaware for feed in pair)]

    def _call(self, layout: Layout, mask: Any) -> Any:
        model = self._model
        parameters = list(inspect.signature(model.call).parameters)
        options: dict[str, Any] = {}
        self._unaware = [feed for feed in self._padded if feed not in self._covered]
        if isinstance(model, N.Seq2Seq) and self._own_mask is None:
            feeds = dict(zip(layout.keys or parameters, self._inputs, strict=False))
            mask = self._mask = tuple(feeds[name].mask for name in parameters if name in feeds)
        if mask is not None and accepts_mask(model):
            options["mask"] = mask
        if isinstance(model, N.MultiHeadAttention) and self._inputs[0] not in self._covered:
            options.pop("mask", None)  # It is the memory's, and x has no padding.
        for name, feed in zip(layout.keys or parameters, self._inputs, strict=False):
            if self._masked and f"{name}_mask" in parameters and feed.mask is not None:
                options[f"{name}_mask"] = feed.mask
                self._unaware = [other for other in self._unaware if other is not feed]
        values = [feed.value for feed in self._inputs]
        if self._own_mask is None or accepts_mask(model):
            output = _applied(model, layout.pack(values), options)
        else:
            values[0] = clear(values[0], self._own_mask, self._inputs[0].name)
            message = (
                f"{type(model).__name__}.call takes no mask, and the padding of this batch would "
                "reach a valid result. Use N.GlobalPool in a Sequence, or give call a parameter "
                "`mask`, and use it. To weight only the loss, pass `weights`; in a stream, give "
                "call a parameter `mask` and leave it unused."
            )
            output = call_checked(
                lambda x: _applied(model, layout.pack(nest.flatten(x)), options),
                values if len(values) > 1 else values[0],
                mask,
                self._mask_after,
                message,
            )
        leaves = nest.flatten(output)
        if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise TypeError(f"the model must return a tensor, or several; got {output!r:.60}")
        return output

    def _mask_after(self, output: Any, mask: Tensor) -> Tensor | None:
        """The user's mask as it is for `output`, or None if no part of that has a time axis."""
        times = [_time(leaf) for leaf in nest.flatten(output) if isinstance(leaf, Tensor)]
        is_timed = any(feed.decides(size) for feed in self._covered for size in times)
        return self._model.output_mask(mask) if is_timed else None

    def _mask_of(self, output: Tensor) -> Tensor | None:
        """An output has a time axis if the size of its axis 1 comes from that of a sequence."""
        mask: Tensor | None = None
        if any(feed.decides(_time(output)) for feed in self._covered):
            mask = self._model.output_mask(self._mask)
            if mask is None or self._own_mask is not None:
                return mask
        return None if self._added is None else self._added.mask_for(output, mask)

    @functools.cached_property
    def pairs(self) -> list[tuple[Tensor, Tensor | None]]:
        """For each target, the output that it belongs to, and that output's mask."""
        pairs = list(zip(nest.flatten(self.output), self.masks, strict=True))
        if isinstance(self.output, dict) and set(self._layout.keys or ()) == set(self.output):
            by_key = dict(zip(self.output, pairs, strict=False))
            return [by_key[key] for key in self._layout.keys or ()]
        return pairs if len(pairs) == len(self._targets) else pairs[:1] * len(self._targets)

    @functools.cached_property
    def fitted(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each target, as long as its output, and its mask without the weights."""
        return [
            self._fit(feed, *pair) for feed, pair in zip(self._targets, self.pairs, strict=True)
        ]

    def targets(self) -> tuple[Any, Tensor | None]:
        """The targets, as long as the output, and the mask that the loss gets."""
        mask = next((mask for _, mask in self.fitted if mask is not None), None)
        for (output, _), (target, _) in zip(self.pairs, self.fitted, strict=True):
            if mask is None and self.has_weights and leading(output, target) > 1:
                mask = K.ones(target.dims[:2], "bool")  # as it would be with unequal lengths
        return self._layout.pack([target for target, _ in self.fitted]), self.weighted(mask)

    def own_targets(self) -> tuple[Any, Tensor | None, Any]:
        """The targets at their own length, the output's mask, and the mask of each target."""
        mask = next((mask for mask in self.masks if mask is not None), None)
        if mask is None and self.has_weights and (output := self.pairs[0][0]).ndim > 2:
            mask = K.ones(output.dims[:2], "bool")
        masks = [
            self.weighted(K.ones(feed.value.dims[:2], "bool") if feed.mask is None else feed.mask)
            for feed in self._targets
        ]
        pack = self._layout.pack
        return pack([feed.value for feed in self._targets]), self.weighted(mask), pack(masks)

    def weighted(self, mask: Tensor | None, axes: float = math.inf) -> Any:
        """`mask` times the user's weights, if there are any with at most so many `axes`."""
        weights = self._weights
        if weights is None or weights.ndim > axes:
            return mask
        if mask is not None and min(mask.ndim, weights.ndim) > 1:
            weights = self._as_long(weights, mask.dims[1], ranges.FINITE)
        return _product(mask, weights)

    def _as_long(self, x: Tensor, steps: Dim, fill: ranges.Range) -> Tensor:
        """`x`, cut or padded to `steps`. Beyond each row's own steps it holds `fill`."""
        resized = _resized(x, steps)
        return resized if self._added is None else self._added.include(resized, fill)

    def _fit(self, feed: Feed, output: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """One target and its mask. Padding is the trainer's doing, so it also undoes it."""
        if feed.mask is None and (mask is None or not self._padded or feed.value.ndim < 2):
            return feed.value, mask
        if output.ndim < 2:
            raise ValueError(
                f"{feed.name} holds sequences, but the output's shape is {output.shape}"
            )
        steps = output.dims[1]
        given = K.shape(feed.value)[1] if feed.mask is None else K.sum(feed.mask, axis=1)
        if mask is None:
            assert feed.mask is not None
            mask, agree = _resized(feed.mask, steps), given <= K.shape(output)[1]
        elif feed.mask is None or self._own_mask is not None:
            agree = lengths_of(mask) <= given
        else:
            agree = K.equal(lengths_of(mask), given)
        message = (
            f"a sequence in {feed.name} differs in length from the model's output for it. "
            "Each step of the output needs one target, unless the loss and every metric have the "
            "parameters mask and target_mask, as N.losses.ctc has."
        )
        target = self._as_long(
            feed.value, steps, ranges.FINITE if feed.mask is None else ranges.ZERO
        )
        mask = _checked(mask, agree, message)
        return target, mask if self._added is None else self._added.include(mask, ranges.ZERO)


def _applied(model: N.Layer, packed: Any, options: dict[str, Any]) -> Any:
    """Several inputs are separate arguments if `call` has room for them, and else one."""
    parameters = list(inspect.signature(model.call).parameters)
    if isinstance(packed, dict) and parameters[0] in packed:
        others = {name: x for name, x in packed.items() if name != parameters[0]}
        return model(packed[parameters[0]], **others, **options)
    separate = isinstance(packed, tuple) and "mask" not in parameters[: len(packed)]
    if separate and accepts(model.call, *packed, **options):
        return model(*packed, **options)
    try:
        return model(packed, **options)
    except (TypeError, ValueError, AttributeError) as error:
        if isinstance(packed, dict | tuple):
            error.add_note(
                f"The model got a {type(packed).__name__} of inputs as its argument "
                f"{parameters[0]!r}. To give it one input and a mask, pass "
                f'{{"{parameters[0]}": data, "mask": mask}}.'
            )
        raise


def leading(output: Tensor, target: Tensor) -> int:
    """How many axes count elements: those that both start with, short of the output's features."""
    pairs = enumerate(zip(output.shape[1:-1], target.shape[1:], strict=False), 1)
    differing = (axis for axis, (a, b) in pairs if a != b and None not in (a, b))
    return next(differing, max(min(output.ndim - 1, target.ndim), 1))


def _product(mask: Tensor | None, weights: Tensor) -> Tensor:
    """Both cover leading axes."""
    if mask is None:
        return weights
    short, long = sorted([mask, weights], key=lambda x: x.ndim)
    return K.cast(spread(short, long, "weights"), "floatx") * long


def lengths_of(mask: Tensor) -> Tensor:
    """For each row of a `(batch, time)` mask, the number of steps up to its last valid one."""
    later = K.cumsum(K.flip(K.cast(K.not_equal(mask, 0), "int64"), 1), axis=1)
    lengths: Tensor = K.sum(later > 0, axis=1)
    return lengths


def _time(output: Tensor) -> Dim:
    return output.dims[1] if output.ndim > 1 else 1


def _checked(x: Tensor, valid: Tensor, message: str) -> Tensor:
    return CHECK(x, K.broadcast_to(K.all(valid), x.dims), message=message, size=0)


def _resized(x: Tensor, steps: Dim) -> Tensor:
    """`x`, cut or padded with zeros to `steps` on axis 1."""
    missing = sizes.maximum(steps - x.dims[1], 0)
    widths: Sequence[Any] = [(0, 0), (0, missing), *[(0, 0)] * (x.ndim - 2)]
    resized: Tensor = narrow(K.pad(x, widths), 1, 0, steps)
    return resized
