"""What the rules of several kinds share."""

from collections.abc import Callable
from typing import Any

from odin import backend as K
from odin.graph.tensor import Tensor

Rule = Callable[..., Any]
# Where PyTorch would raise, the type of its error, and the reason.
Check = tuple[Tensor, type[Exception], str]


def require(condition: Any, what: str) -> None:
    """Refuse a use of an op unless `condition` holds."""
    if not condition:
        raise NotImplementedError(f"the bridge has no rule for {what}")


def table(rules: dict[str, Rule], same_names: str = "") -> dict[str, Rule]:
    """`rules` with one name to a key, and the ops of `K` that have the same names and meanings."""
    named = {name: rule for names, rule in rules.items() for name in names.split()}
    return named | {name: getattr(K, name) for name in same_names.split()}


def is_one(factor: Any) -> bool:
    """Whether `factor` is the number 1, and no tensor."""
    return isinstance(factor, int | float) and factor == 1


def scaled(x: Any, factor: Any) -> Any:
    """`x * factor`, with no product for a factor of 1."""
    return x if is_one(factor) else x * factor


def affine(x: Tensor, weight: Any, bias: Any, trailing: int = 0) -> Tensor:
    """`x * weight + bias`, whose axes come before the last `trailing` of `x`."""
    x = x if weight is None else x * K.reshape(weight, weight.dims + (1,) * trailing)
    return x if bias is None else x + K.reshape(bias, bias.dims + (1,) * trailing)
