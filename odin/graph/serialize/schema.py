"""What a saved graph may hold: the type of each attribute, and the limits."""

# Listed by hand, since files keep these names for ever.
OPS = frozenset(
    """
    abs add and arctan2 argmax argsort argument broadcast cast ceil check cholesky composite
    concatenate constant contract conv conv_filters conv_input cos cumprod cumsum custom
    custom_result debug_print divide dot equal erf exp expm1 flip floor floor_divide gather
    gradient_result identity iota irfft less less_equal log log1p loop_gradient lu matmul max
    maximum minimum mod multiply negative noise not or pad power prod quantized reshape result rfft
    round scan scatter_add sigmoid sign sin size slice solve sqrt stop_gradient subtract sum tanh
    transpose variable where xor
    """.split()  # noqa: SIM905
)
# An attribute's name decides its type, whatever the op.
ATTRIBUTES = {
    **dict.fromkeys(("axis", "batch", "groups", "index", "step"), "integer"),
    **dict.fromkeys(("axes", "dilation", "given", "order", "strides"), "integers"),
    **dict.fromkeys(("length", "size", "start"), "size"),
    **dict.fromkeys(("dtype", "kind", "label", "message"), "text"),
    **dict.fromkeys(("after", "before", "dims"), "shape"),
    "device": "device",
    "each_step": "flag",
    "key": "noise",
    "levels": "levels",
    "loop": "loop",
    "requirements": "requirements",
    "unit": "flag",
    "scale": "array",
    "value": "array",
}
LOOP_PARTS = ("carries", "sequences", "invariants", "nexts", "outputs", "totals")

MAX_NODES = 500_000  # counting a body again for each loop that runs it
MAX_RANK = 32
MAX_ELEMENTS = 2**40  # in the fixed axes of one tensor; also bounds integer attributes
MAX_LOOP_DEPTH = 8
MAX_ROLES = 32  # on one tensor, and in the lineage of one role
MAX_SIZE_DEGREE = 32  # factors in one term of a size
MAX_SIZE_DEPTH = 64  # of floordiv, max and min inside each other
MAX_SIZE_WORK = 5_000_000  # steps to multiply out and evaluate every shape of the graph
