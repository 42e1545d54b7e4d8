"""PyTorch's own samples of its ops, as they are and at edge values, through the bridge's rules."""

import math
import random
import warnings
from unittest import mock

import numpy as np
import torch

from odin.bridge.autograd import Operation
from odin.frontends.torch.aten import COMPLEX, OPS
from odin.frontends.torch.dtypes import DTYPE_NAMES, placeholder
from odin.frontends.torch.program import Step
from odin.frontends.torch.recording import Recorder
from odin.frontends.torch.replay import Replay
from odin.frontends.torch.tracer import plain_ops
from odin.utils import nest

# The import would also freeze the flags of `torch.backends`, for all other tests.
with warnings.catch_warnings(), mock.patch("torch.backends.disable_global_flags"):
    warnings.simplefilter("ignore")  # PyTorch's test modules use what it has deprecated
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_methods_invocations import op_db  # noqa: F401
    from torch.testing._internal.opinfo import core

# For each op PyTorch searches the stack for a test of its own, which takes minutes in all once the
# other engines' modules are loaded.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None


def _seed_the_cpu(seed=common_utils.SEED):
    """PyTorch seeds for each sample, and formats the stack each time for the GPUs' generators."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


common_utils.set_rng_seed = _seed_the_cpu

FLOATS = [0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 3.0, -3.0, 6.0, 0.1, 1e-10, 30.0, -30.0, 1e8, -1e8]
PARTS = [0.0, 1.0, -1.0, 0.5, -3.0, 1e-10, 30.0, -30.0]  # of complex numbers
NOT_FINITE = [math.nan, math.inf, -math.inf]
# Not the least integer, whose division by -1 ends PyTorch's process.
INTEGERS = [0, 1, -1, 2, -3, 7, 2**31 - 1, 1 - 2**31, 2**53 + 1, 2**63 - 1, 1 - 2**63]
DTYPES = torch.float64, torch.float32, torch.int64, torch.int32, torch.bool


class RefusedError(Exception):
    def __init__(self, lacks_rule=False):
        self.lacks_rule = lacks_rule


def edge_values(dtype, finite):
    if dtype.is_complex:
        return torch.tensor([complex(a, b) for a in PARTS for b in PARTS], dtype=dtype)
    if dtype.is_floating_point:
        return torch.tensor(FLOATS + ([] if finite else NOT_FINITE), dtype=dtype)
    if dtype is torch.bool:
        return torch.tensor([False, True])
    limits = torch.iinfo(dtype)
    return torch.tensor([x for x in INTEGERS if limits.min <= x <= limits.max], dtype=dtype)


def at_edges(x, finite):
    """`x` with edge values in about a third of its places, and at times in all of a row."""
    values = edge_values(x.dtype, finite)
    drawn = values[torch.randint(len(values), x.shape)]
    y = torch.where(torch.rand(x.shape) < 0.3, drawn, x.detach())
    if y.ndim and y.numel() and random.random() < 0.4:
        y.view(-1, y.shape[-1])[0] = random.choice([0, 0, values[-1]])
    return y.requires_grad_(x.requires_grad)


def grid(count, dtype, finite):
    """Vectors that hold every combination of `count` edge values."""
    return [
        x.flatten() for x in torch.meshgrid([edge_values(dtype, finite)] * count, indexing="ij")
    ]


def samples(op, dtype):
    """For each sample: a function of its tensors, and these."""
    tracks = (dtype.is_floating_point or dtype.is_complex) and op.supports_autograd
    for sample in op.sample_inputs("cpu", dtype, requires_grad=tracks):
        given = [sample.input, list(sample.args), sample.kwargs]
        tensors = [x for x in nest.flatten(given) if torch.is_tensor(x)]

        def function(*tensors, given=given):
            rest = iter(tensors)
            x, args, kwargs = nest.map_leaves(
                lambda y: next(rest) if torch.is_tensor(y) else y, given
            )
            return op.op(x, *args, **kwargs)

        function.options = sample.kwargs
        if all(x.layout is torch.strided and x.dtype in DTYPE_NAMES for x in tensors):
            yield function, tensors


def own_copies(function, tensors):
    """Contiguous leaves with the values of a sample's tensors. Refused if PyTorch raises."""
    copies = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
    copies = [y.requires_grad_(x.requires_grad) for x, y in zip(tensors, copies, strict=True)]
    try:
        function(*[x.clone() for x in copies])
    except (RuntimeError, AssertionError) as error:  # it needs a GPU, or the sample's own memory
        raise RefusedError(lacks_rule=True) from error
    return copies


def results_of(function, tensors):
    return [y for y in nest.flatten(function(*tensors)) if torch.is_tensor(y)]


def translated(function, tensors):
    """The names of the ops in `function`, and a function that runs their rules."""
    inputs = [x.clone() for x in tensors]
    recorder = Recorder(inputs)
    with plain_ops():
        program = recorder.run(lambda: results_of(function, inputs))
    names = {step.name for step in recorder.steps if isinstance(step, Step)}
    if recorder.problems or recorder.outside or recorder.draws:
        raise RefusedError(lacks_rule=recorder.draws or not names <= {*OPS, *COMPLEX})
    placeholders = [placeholder(tuple(x.shape), DTYPE_NAMES[x.dtype]) for x in tensors]
    replay = Replay(dict(enumerate(placeholders)))
    try:
        replay.run(recorder.steps)
        outputs = list(map(replay.tensor, program.results))
    except NotImplementedError as error:
        raise RefusedError from error
    operation = Operation(placeholders, [*outputs, *(x.where for x in replay.failures)])

    def run(*tensors):
        results = operation(tensors)
        for failure, failed in zip(replay.failures, results[len(outputs) :], strict=True):
            if failed.any():
                raise failure.error(failure.message)
        return results[: len(outputs)]

    return names, run
