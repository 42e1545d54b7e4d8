"""Copy a graph with other tensors in place of some, and their sizes in place of the old ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from odin.graph import sizes
from odin.graph.ops.coerce import as_size
from odin.graph.primitives.leaves import ARGUMENT, PLACEHOLDER, VARIABLE
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim, Symbol
from odin.graph.tensor import Tensor
from odin.graph.walk import free_sizes, map_body, map_sizes, remake, toposort, transform


def substitute(
    outputs: Sequence[Tensor],
    replacements: Mapping[Tensor, Tensor],
    on_copy: Callable[[Tensor, Tensor], None] | None = None,
) -> list[Tensor]:
    """Copy a graph with some tensors replaced by others of the same shape and dtype.

    Sizes read from a placeholder that is replaced or cut off are read from the replacement. Nodes
    that do not change are shared; copies keep their labels, and are reported as `on_copy(old,
    new)`. Replacements are used as they are, so one may be built on the tensor that it replaces.
    """
    values: dict[Symbol, Dim] = {}
    staying = set(toposort(outputs, replacements)).difference(replacements)
    staying.update(toposort(replacements.values()))
    for old, new in replacements.items():
        for before, after in zip(old.dims, new.dims, strict=True):
            for symbol in sizes.symbols(before):
                leaves = symbol.source is old or symbol.source not in staying
                if leaves and sizes.of_atom(symbol) == before != after:
                    values[symbol] = after
        if old.op is PLACEHOLDER and "symbol" in old.tags:
            values[old.tags["symbol"]] = as_size(new)
    known = dict(replacements)

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        attrs = node.attrs
        if values and node.op not in (PLACEHOLDER, VARIABLE):
            attrs = _substitute_attributes(node, values, lambda xs: transform(xs, visit, known))
        copy = remake(node, inputs) if attrs is node.attrs else node.op(*inputs, **attrs)
        if copy is not node and node.op is not ARGUMENT:
            copy.name, copy.roles, copy.tags = node.name, node.roles, dict(node.tags)
            if on_copy is not None:
                on_copy(node, copy)
        return copy

    return transform(outputs, visit, known)


def _substitute_attributes(
    node: Tensor, values: Mapping[Symbol, Dim], copy: Callable[[Sequence[Tensor]], list[Tensor]]
) -> dict[str, Any]:
    """The attributes of `node` with `values` for symbols; the same object if nothing changes."""
    attrs = map_sizes(node.attrs, lambda size: sizes.substitute(size, values))
    if "loop" in attrs:
        return attrs | {"loop": map_body(attrs["loop"], copy)}
    if "requirements" in attrs:
        stated: tuple[Requirement, ...] = attrs["requirements"]
        attrs["requirements"] = tuple(requirement.substitute(values) for requirement in stated)
    changed = (free_sizes(node) or "requirements" in attrs) and attrs != node.attrs
    return attrs if changed else node.attrs
