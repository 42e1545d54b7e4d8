"""The table from an op's name to its rule, and what rules share.

A rule takes the node's inputs in order, with None for one that is left out, and its attributes by
name. So an input that was an attribute in an older opset needs only that name. A rule that has the
parameter `version` or `outputs` gets the op's version, or the number of the node's outputs.
An attribute that it lacks is refused. It returns one result, or a sequence of them.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from odin.frontends.core.folding import known_array, known_sizes
from odin.frontends.core.report import refuse_unless
from odin.frontends.onnx.files import dtype_of
from odin.graph.dtypes import DTYPES
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor

Rule = Callable[..., Any]
Choice = TypeVar("Choice")
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Enter the rule of the ops `names`."""

    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return enter


def passing_on(helper: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Say of a rule that its `**options` are the keyword-only parameters of `helper`."""

    def declare(function: Any) -> Any:
        own, others = (inspect.signature(f).parameters.values() for f in (function, helper))
        parameters = [p for p in own if p.kind is not p.VAR_KEYWORD]
        parameters += [p for p in others if p.kind is p.KEYWORD_ONLY]
        function.__signature__ = inspect.Signature(parameters)
        return function

    return declare


def integers(value: Any, what: str) -> list[int]:
    """The numbers in an attribute, or in an input that must be constant."""
    array = known_array(value, what) if isinstance(value, Tensor) else value
    return list(array) if isinstance(array, list) else array.ravel().tolist()


def dims_in(value: Any, what: str) -> Dims:
    """As `integers`, but they may be free sizes."""
    if isinstance(value, Tensor):
        return known_sizes(value, what)
    return tuple(value) if isinstance(value, list) else (value,)


def chosen(choices: Mapping[Any, Choice], key: Any, what: str) -> Choice:
    """What the value `key` of the attribute `what` stands for."""
    refuse_unless(key in choices, f"{what}={key!r} is not supported")
    return choices[key]


def own_dtype(code: int) -> str:
    """The dtype that an attribute names."""
    dtype = dtype_of(code)
    refuse_unless(dtype in DTYPES, f"ODIN has no dtype {dtype}")
    return dtype


def expect(condition: Any, problem: str) -> None:
    """Say that the node is against ONNX's own rules, unless `condition` holds."""
    if not condition:
        raise ValueError(problem)
