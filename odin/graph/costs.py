"""The one model of what work costs on a processor. Passes and kernels compare their choices by it.

The unit is a multiply-add of a large product, of which a core does about 100 in a nanosecond.
"""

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
