"""`RNN`, `GRU` and `LSTM`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from odin import backend as K
from odin.frontends.core.recurrent import Activation, gru_step, lstm_step, rnn_step, run_cell
from odin.frontends.core.report import refuse_unless
from odin.frontends.onnx.ops.indexing import checked_lengths
from odin.frontends.onnx.ops.table import RULES, chosen, expect, passing_on, rule
from odin.graph.primitives.elementwise import require
from odin.graph.requirements import Requirement
from odin.graph.tensor import Tensor

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS = "Relu Tanh Sigmoid LeakyRelu HardSigmoid Elu Softsign Softplus"
# The step of one direction, from its number, its weights and biases, and its activations.
MakeStep = Callable[[int, Tensor, Tensor, list[Any], list[Activation]], Callable[..., Any]]


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Any:
    """Each function that has an `alpha` or a `beta` takes the next one that is listed."""
    rules = {name.lower(): RULES[name] for name in _ACTIVATIONS.split()}
    listed = {"alpha": list(alphas), "beta": list(betas)}
    functions = []
    for name in names:
        function = chosen(rules, name.lower(), "activations")
        keys = [key for key in inspect.signature(function).parameters if key in listed]
        refuse_unless(
            all(listed[key] for key in keys), f"its {name} needs an explicit alpha or beta"
        )
        functions.append(functools.partial(function, **{key: listed[key].pop(0) for key in keys}))
    return functions


def _shaped(x: Tensor, what: str, *dims: Any) -> Tensor:
    expect(x.ndim == len(dims), f"its {what} must have {len(dims)} axes")
    message = f"the {what} of a recurrent layer must have shape {{}}, but has {{}}"
    pairs = zip(x.dims, dims, strict=True)
    return require(x, *(Requirement(a, b, True, message, (dims, x.dims)) for a, b in pairs))


def _layer(
    name: str,
    make_step: MakeStep,
    gates: int,
    usual: list[str],
    inputs: Sequence[Any],
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Tensor]:
    """The outputs of all steps and the last states. `usual` names the default activations."""
    X, W, R, B, lengths, *initial = inputs
    reverses = chosen(_DIRECTIONS, direction, "direction")
    count = len(reverses)
    X = K.swapaxes(X, 0, 1) if layout else X
    steps, batch, features = X.dims
    units = hidden_size or R.shape[-1]
    refuse_unless(units, "its number of units must be fixed")
    W = _shaped(W, "W", count, gates * units, features)
    R = _shaped(R, "R", count, gates * units, units)
    B = None if B is None else _shaped(B, "B", count, 2 * gates * units)
    for i, x in enumerate(initial):
        x = K.swapaxes(x, 0, 1) if layout and x is not None else x
        initial[i] = None if x is None else _shaped(x, "first state", count, batch, units)
    mask = None
    if lengths is not None:
        lengths = checked_lengths(_shaped(lengths, "sequence_lens", batch), steps)
        mask = K.arange(steps)[:, None] < lengths
    functions = _activations(activations or usual * count, activation_alpha, activation_beta)
    expect(len(functions) >= len(usual) * count, "it lists too few activations")

    runs = []
    for i, reverse in enumerate(reverses):
        biases = [None, None] if B is None else K.split(B[i], 2)
        own = functions[i * len(usual) :][: len(usual)]
        step = make_step(i, W[i].T, R[i].T, biases, own)
        states = [K.zeros((batch, units), X.dtype) if x is None else x[i] for x in initial]
        ys, finals = run_cell(step, X, states, name=name, reverse=reverse, mask=mask)
        if lengths is not None:  # ONNX leaves an empty row's states open. ONNX Runtime gives zeros.
            finals = [K.where(lengths[:, None] > 0, x, 0) for x in finals]
        runs.append([ys, *finals])
    all_ys, *all_finals = zip(*runs, strict=True)
    Y = K.stack(all_ys, 1)
    last = [K.stack(finals, 1 if layout else 0) for finals in all_finals]
    return [K.transpose(Y, (2, 0, 1, 3)) if layout else Y, *last]


def _both(biases: list[Any]) -> Any:
    return None if biases[0] is None else biases[0] + biases[1]


def _padded(inputs: Sequence[Any], count: int) -> list[Any]:
    return [*inputs, *[None] * (count - len(inputs))]


@rule("RNN")
@passing_on(_layer)
def _rnn(*inputs: Any, **options: Any) -> list[Tensor]:
    def make_step(_: int, W: Tensor, U: Tensor, biases: list[Any], functions: Any) -> Any:
        return functools.partial(rnn_step, W=W, U=U, b=_both(biases), activation=functions[0])

    return _layer("rnn", make_step, 1, ["Tanh"], _padded(inputs, 6), **options)


@rule("GRU")
@passing_on(_layer)
def _gru(*inputs: Any, linear_before_reset: int = 0, **options: Any) -> list[Tensor]:
    def make_step(_: int, W: Tensor, U: Tensor, biases: list[Any], functions: Any) -> Any:
        gate, candidate = functions
        form: Any = {"order": "urc", "reset_after": bool(linear_before_reset)}
        return lambda x, h: gru_step(x, h, W, U, *biases, gate=gate, candidate=candidate, **form)

    return _layer("gru", make_step, 3, ["Sigmoid", "Tanh"], _padded(inputs, 6), **options)


@rule("LSTM")
@passing_on(_layer)
def _lstm(*inputs: Any, input_forget: int = 0, **options: Any) -> list[Tensor]:
    refuse_unless(not input_forget, "input_forget=1 is not supported")
    *others, P = _padded(inputs, 8)

    def make_step(i: int, W: Tensor, U: Tensor, biases: list[Any], functions: Any) -> Any:
        named = dict(zip(("gate", "candidate", "output"), functions, strict=True))
        peepholes = None if P is None else dict(zip("iof", K.split(P[i], 3), strict=True))
        b = _both(biases)
        return lambda x, h, c: lstm_step(
            x, h, c, W, U, b, order="iofg", peepholes=peepholes, **named
        )

    return _layer("lstm", make_step, 4, ["Sigmoid", "Tanh", "Tanh"], others, **options)
