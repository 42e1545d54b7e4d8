"""Nested tuples, lists and dicts, taken apart and put together again."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def flatten(nest: Any) -> list[Any]:
    """Return the leaves of `nest` in order. `None` is an empty nest, not a leaf."""
    if nest is None:
        return []
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in flatten(item)]
    return [nest]


def unflatten(template: Any, leaves: Iterable[Any]) -> Any:
    """Arrange `leaves` in the structure of `template`."""
    return _fill(template, iter(leaves))


def _fill(template: Any, leaves: Iterator[Any]) -> Any:
    if template is None:
        return None
    if isinstance(template, dict):
        return {key: _fill(item, leaves) for key, item in template.items()}
    if isinstance(template, list | tuple):
        items = [_fill(item, leaves) for item in template]
        if hasattr(template, "_fields"):
            return type(template)(*items)
        return items if isinstance(template, list) else tuple(items)
    return next(leaves)


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Apply `function` to each leaf, keeping the structure."""
    return unflatten(nest, [function(leaf) for leaf in flatten(nest)])


def flatten_like(template: Any, nest: Any) -> list[Any]:
    """Return the parts of `nest` that stand where `template` has leaves, in the template's order.

    Lists and tuples match each other, and dicts match by key. Raises ValueError on a mismatch.
    """
    if template is None and nest is None:
        return []
    if isinstance(template, dict):
        if isinstance(nest, dict) and nest.keys() == template.keys():
            return [leaf for key in template for leaf in flatten_like(template[key], nest[key])]
    elif isinstance(template, list | tuple):
        if isinstance(nest, list | tuple) and len(nest) == len(template):
            pairs = zip(template, nest, strict=True)
            return [leaf for pair in pairs for leaf in flatten_like(*pair)]
    elif template is not None and not isinstance(nest, dict | list | tuple | None):
        return [nest]
    raise ValueError(f"expected {describe(template)}, got {describe(nest)}")


def describe(nest: Any) -> str:
    """Show the structure of `nest`, with `tensor` for each leaf."""
    return repr(map_leaves(lambda _: ..., nest)).replace("Ellipsis", "tensor")
