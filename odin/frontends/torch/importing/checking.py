"""Make sure that a graph is the module at other sizes than those of its recording."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from odin import backend as K, config
from odin.frontends.torch.importing.interface import Hints, Interface, as_real
from odin.frontends.torch.importing.noise import Quiet, is_noisy
from odin.frontends.torch.importing.sizes import Claim
from odin.frontends.torch.places import as_text
from odin.graph import sizes, walk
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim, Symbol
from odin.graph.streaming.axes import equations, linked
from odin.graph.tensor import Tensor

MOST_ELEMENTS = 2**23  # in an input that is only made for a trial
_DRAWS = 3  # a spike may come a step early by rounding alone, but not in each of them
_TOLERANCE = 1e-3
_NUDGE = 1e-5  # a change of the inputs that shows how much the module magnifies rounding
_NEAR = 256  # a claim is tried at each size up to this, and at a few beyond
_MOST_PROBED = 2**18  # as `MOST_ELEMENTS`, for trials of which there may be many
_BRANCHES = (
    "it branches on a free size, and goes the other way for {}. "
    "Do without the branch, or fix the axis in `shapes`"
)


class Checker:
    """Compares `outputs` with the module. If that `draws`, they are those of a `QuietReplay`."""

    def __init__(
        self, interface: Interface, outputs: Mapping[str, Tensor], hints: Hints, draws: bool
    ) -> None:
        self._interface = interface
        self._mode = Quiet if draws else contextlib.nullcontext
        self._only_shapes = is_noisy(outputs.values())  # as with dropout inside an LSTM
        self.requirements: list[Requirement] = []
        self.short_cuts: list[Hints] = []  # sizes at which the module goes another way, and agrees
        self._cleared: list[Hints] = []  # at which no value differs
        with config.override(backend="numpy", device="cpu", fusion=False):
            self._function = K.function([*interface.placeholders.values()], [*outputs.values()])
        equal = equations(walk.toposort(outputs.values()))
        groups = sorted((linked(sizes.of_atom(s), equal) for s in interface.symbols), key=len)
        # Each size in terms of those that the graph leaves independent.
        self._links: dict[Symbol, Dim] = {}
        for group in reversed(groups):
            if next(iter(group)) not in self._links:
                self._links = group | self._links
        free = {s for size in self._links.values() for s in sizes.symbols(size)}
        self._hints = {s: hints[s] for s in interface.symbols if s in free}

    def _all(self, hints: Hints) -> Hints:
        return {symbol: sizes.evaluate(size, hints) for symbol, size in self._links.items()}

    def _agrees(self, hints: Hints, squeezes: bool = False) -> bool | None:
        """Whether the two agree at these sizes. None if the module itself raises there.

        With `squeezes`, axes of size 1 do not count.
        """
        verdict = None
        for draw in range(_DRAWS):
            tensors = self._interface.examples(self._all(hints), only_ones=draw > 0)
            try:
                theirs = self._arrays(tensors)
            except Exception:  # whatever it is, it is the module's own
                continue
            verdict = False
            with contextlib.suppress(ValueError, IndexError), np.errstate(all="ignore"):
                ours = self._function(*[as_real(x).numpy(force=True) for x in tensors])
                if _shapes_of(ours, squeezes) != _shapes_of(theirs, squeezes):
                    return False
                ours = [x.reshape(y.shape) for x, y in zip(ours, theirs, strict=True)]
                if self._only_shapes or all(map(_is_close, ours, theirs, theirs)):
                    return True
                nudged = [x * (1 + _NUDGE) if x.is_floating_point() else x for x in tensors]
                if all(map(_is_close, ours, theirs, self._arrays(nudged))):
                    return True
        return verdict

    def _arrays(self, tensors: Any, calls: int = 1) -> list[np.ndarray]:
        with self._mode():
            results = self._interface.plain_call(tensors, calls).values()
        return [as_real(y).numpy(force=True) for y in results]

    def repeats(self) -> bool:
        """Whether a second call of the module gives what the first gave."""
        tensors = self._interface.examples(self._all(self._hints))
        first = self._arrays(tensors)
        return all(map(_is_close, self._arrays(tensors, calls=2), first, first))

    def disagreement(self, lengths: Sequence[Dim], horizon: int) -> str | None:
        """Shapes at which the two differ, if any are found.

        Loops run over the `lengths`. They are tried beyond the step `horizon`.
        """
        looped = {s for n in lengths for s in sizes.symbols(sizes.substitute(n, self._links))}
        other = {s: 3 * n if s in looped else n + 2 for s, n in self._hints.items()}
        far = {s: n * (horizon // n + 3) if s in looped else 2 for s, n in self._hints.items()}
        is_too_large = self._interface.elements(self._all(far)) > MOST_ELEMENTS
        doubled = {s: 2 * n for s, n in self._hints.items()}
        near = {s: n + 1 for s, n in self._hints.items()}
        for hints in (
            far if looped and not is_too_large else other,
            other,
            doubled,
            near,
            self._hints,
        ):
            if (verdict := self._agrees(hints)) is not None:
                break
        if verdict is False:
            return self._shapes(hints)
        # At a size of 1, PyTorch may drop an axis or broadcast along it.
        ones = [self._hints | {symbol: 1} for symbol in self._hints]
        ones += [dict.fromkeys(self._hints, 1)] if len(ones) > 1 else []
        return next(map(self._shapes, filter(self._differs_in_values, ones)), None)

    def _differs_in_values(self, hints: Hints) -> bool:
        """As `not _agrees`, but the graph may raise, or keep an axis that `squeeze()` drops."""
        if hints in self._cleared:
            return False
        if self._agrees(hints, squeezes=True) is False and (results := self._results(hints)):
            ours, theirs = results
            if len(ours) == len(theirs):  # a loop without steps may have left None
                return True
        self._cleared.append(hints)
        return False

    def _results(self, hints: Hints) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
        """Those of the graph and of the module, unless either of them raises."""
        tensors = self._interface.examples(self._all(hints))
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            for requirement in self.requirements:
                requirement.substitute(self._all(hints)).settled()
            ours = self._function(*[as_real(x).numpy(force=True) for x in tensors])
            return ours, self._arrays(tensors)
        return None

    def _shapes(self, hints: Hints) -> str:
        known = self._all(hints)
        shapes = {
            name: tuple(sizes.evaluate(size, known) for size in x.dims)
            for name, x in self._interface.placeholders.items()
        }
        return str(shapes)

    def settle_squeeze(self, size: Dim, place: str) -> None:
        """PyTorch drops an axis if this `size` is 1. Rule that out if it changes any value."""
        claim = Claim(size - 1, "nonzero").substitute(self._links)
        hints = next(self._other_side(claim), None)
        rest = self._hints.keys() - sizes.symbols(claim.size)
        distance = sizes.maximum(size - 1, 1 - size)
        if hints is not None and not self._differs_in_values(hints):
            if not self._differs_in_values({**hints, **dict.fromkeys(rest, 1)}):
                return
            distance += sizes.product(map(sizes.of_atom, rest)) - 1
        message = (
            f"PyTorch would drop a free axis of size 1 at {as_text(place)}, and give other "
            "values. Name only fixed axes in `squeeze`"
        )
        self.requirements.append(Requirement(1, distance, False, message))

    def linked(self, fixed: Hints) -> dict[Symbol, Dim]:
        """Each free size, once some are `fixed`."""
        return {symbol: sizes.substitute(size, fixed) for symbol, size in self._links.items()}

    def hints(self, fixed: Hints) -> Hints:
        """The same as numbers, with those of the recording for the rest."""
        return self._all({**self._hints, **fixed})

    def probe(self, claim: Claim, fixed: Hints) -> None:
        """Raise NotImplementedError if the two differ at the first sizes where `claim` is false."""
        other = next(self._other_side(claim.substitute(self.linked(fixed))), None)
        if other is None:
            return
        hints = {**other, **fixed}
        is_small = self._interface.elements(self._all(hints)) <= _MOST_PROBED
        if is_small and self._differs_in_values(hints):
            raise NotImplementedError(_BRANCHES.format(self._shapes(hints)))

    def settle(self, claim: Claim, place: str) -> None:
        """Add to `requirements` if need be. Raises NotImplementedError if that will not do."""
        self.requirements += filter(None, [self._requirement(claim, place)])

    def _requirement(self, claim: Claim, place: str) -> Requirement | None:
        """What a call must meet for the module's branch at `place` to go the recorded way.

        None if the other way does the same.
        """
        linked_claim = claim.substitute(self._links)
        if linked_claim.holds():
            return None
        message = f"the model does not take inputs of these sizes: see {as_text(place)}"
        distance = sizes.maximum(claim.size, -claim.size)
        others = list(self._other_side(linked_claim))
        is_in_reach = others and self._interface.elements(self._all(others[0])) <= MOST_ELEMENTS
        verdict = self._agrees(others[0]) if is_in_reach else None
        if verdict is None:  # the module raises there too, or it is too large to try
            if claim.kind == "nonzero":
                return Requirement(1, distance, False, message)
            return Requirement(0, claim.size, claim.kind == "zero", message)
        symbols = sizes.symbols(linked_claim.size)
        if len(others) == len(symbols) == 1:  # a short cut for one size, which can be tried
            if verdict:
                short_cut = {s: others[0][s] for s in symbols}
                self.short_cuts += [] if short_cut in self.short_cuts else [short_cut]
                return None
            if claim.kind == "nonzero" and self._results(others[0]) is None:
                return Requirement(1, distance, False, message)  # the graph raises there anyway
            rest = self._hints.keys() - symbols
            if claim.kind == "nonzero" and self._agrees({**others[0], **dict.fromkeys(rest, 1)}):
                count = sizes.product(map(sizes.of_atom, rest))  # it is right for a single row
                return Requirement(count - 1, distance * count, False, message)
        raise NotImplementedError(_BRANCHES.format(self._shapes(others[0])))

    def _other_side(self, claim: Claim) -> Iterator[Hints]:
        """Sizes at which `claim` is false. Each differs from the hints in one place."""
        if claim.holds():
            return
        bounds = [abs(c) + d for c in sizes.terms_of(claim.size).values() for d in (-1, 0, 1)]
        tried = sorted({*range(1, _NEAR), *bounds, *(2**n for n in range(32))} - {0})
        for symbol in [s for s in self._hints if s in sizes.symbols(claim.size)]:
            for size in tried:
                hints = self._hints | {symbol: size}
                if not claim.substitute(hints).holds():
                    yield hints


def _shapes_of(arrays: Sequence[np.ndarray], squeezes: bool) -> list[tuple[int, ...]]:
    return [(x.squeeze() if squeezes else x).shape for x in arrays]


def _is_close(ours: np.ndarray, theirs: np.ndarray, nudged: np.ndarray) -> bool:
    """To rounding, wherever PyTorch's result is finite."""
    if theirs.dtype.kind != "f":
        return bool((ours == theirs).all())
    finite = np.isfinite(theirs) & np.isfinite(nudged)
    ours, theirs, nudged = ours[finite], theirs[finite], nudged[finite]
    allowed = _TOLERANCE * abs(theirs).max(initial=_TOLERANCE)
    return bool((abs(ours - theirs) <= allowed + 10 * abs(nudged - theirs).max(initial=0)).all())
