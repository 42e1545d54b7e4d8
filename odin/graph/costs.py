"""The one model of what work costs on a processor. Passes and kernels compare their choices by it.

The unit is a multiply-add of a large product, of which a core does about 100 in a nanosecond.
"""

import math

from odin.graph.sizes import Dim

ELEMENT_WORK = 8  # an element-wise result

# A loop kernel's threads.
STEP_WORK = 256  # that even the smallest step takes
FORK_WORK = 1 << 17  # sharing out one product
FEW_ROWS = 6  # a product of fewer waits for its weights, and takes as long

# The instructions of a short step.
VECTOR_WORK = 14  # one that need not wait
WAITING_WORK = 70  # one that waits for the one before
RELOAD_WORK = 250  # reading a state that was just written to memory
TRANSPOSE_WORK = 100  # filling a vector with an element of each row
CALL_WORK = 600  # one lane of a function that has no vector form
BUILD_WORK = 1 << 19  # a call's share of compiling one more kernel
LEAST_GAIN = 0.15  # of a call's time; less is within the error of these figures
CALLS = {"sin", "cos", "erf", "floor", "ceil", "round", "power", "arctan2", "mod", "floor_divide"}
INSTRUCTIONS = {"divide": 4, "sqrt": 5, "identity": 0}  # any other operation takes one
INSTRUCTIONS |= dict.fromkeys(("exp", "expm1", "sigmoid", "tanh", "log", "log1p", *CALLS), 20)

# Large states.
CACHED_STATE = 1 << 14  # bytes that stay in the first cache, beside a copy and small operands
CACHED_HISTORY = 9 << 16  # bytes that stay in the second cache
SAVED_BYTE_WORK = 20  # writing a byte of a step's history to memory, and reading it back
MOVED_BYTE_WORK = 30  # handing a byte of its inputs or outputs to a loop that recomputes
RECOMPUTE_WORK = 20_000  # running the least step of a row a second time, in chunks
PARTIAL_VECTOR = 1.75  # whole vectors that take as long as one with unused lanes

# The forms of a step.
LANES = 16  # of a vector
SPARE_NODES = 600  # that a rewrite may add to a step: a hundred take about a second to build
STRAIGHT_OPERATIONS = 480  # of a row's step that is quicker in straight code than with products
GRADIENT_STEPS = 4  # as long as the step of a gradient, which repeats the cheap part of its own
PRODUCT_WORK = 600  # a row's share of starting a product with packed weights
SEARCHED_NODES = 20_000  # that a proof may visit, in about a second
SWEEPS_A_SCATTER = 3  # of a state that is not changed in place: to clear, to add and to copy
FREE_SLOTS = 4096  # a guess at the length of such a state, if only a call knows it
SHORT_CALL = 64  # rows times steps


def takes_numbers(count: Dim) -> bool:
    """Whether `count` elements that were just written are quicker one by one than as a vector."""
    return isinstance(count, int) and (count - 1) * WAITING_WORK <= RELOAD_WORK


def is_worth_joining(shape: tuple[int | None, ...]) -> bool:
    """Whether a product fewer in each step pays for copying each of these matrices in each call."""
    elements = math.prod(size or 0 for size in shape[-2:])
    return all(shape) and elements * ELEMENT_WORK < SHORT_CALL * PRODUCT_WORK


def gains_by_unrolling(length: int, scale: int = 1) -> bool:
    """Whether entering a loop costs more than the overlap that its steps lose if written out."""
    return length * WAITING_WORK <= scale * (STEP_WORK + RELOAD_WORK + WAITING_WORK)


def gains_in_place(count: Dim, slots: Dim, width: int) -> bool:
    """Whether to visit `count` positions beats a sweep of all `slots`, each of `width` elements.

    Any two positions may be the same, so each is compared with each.
    """
    if not isinstance(count, int) or not count:
        return False
    others = (slots if isinstance(slots, int) else FREE_SLOTS) - count
    each = width * ELEMENT_WORK
    return count * (RELOAD_WORK + count * each) < SWEEPS_A_SCATTER * others * each


def gains_by_summing_late(terms: int | None) -> bool:
    """Whether to keep a total for each of a line's `terms` beats adding its lanes in each step."""
    return terms is None or (not takes_numbers(terms) and terms <= 4 * LANES)


def gains_by_turning(height: int | None, width: int | None) -> bool:
    """Whether a sweep of a matrix takes clearly fewer vectors if it is transposed."""

    def vectors(lines: int, length: int) -> float:
        return lines * (length // LANES + (length % LANES > 0) * PARTIAL_VECTOR)

    if not height or not width or height < LANES:
        return False
    return vectors(width, height) < (1 - 2 * LEAST_GAIN) * vectors(height, width)
