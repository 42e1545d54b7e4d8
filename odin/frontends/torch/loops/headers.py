"""Learn the items that a loop's header has yet to give, without changing what the program does."""

import ast
import copy
import functools
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from odin.frontends.torch.loops import source
from odin.frontends.torch.loops.following import Loop

_OF_LISTS = {type(iter([0])), type(reversed([0]))}
_COPIED = {*_OF_LISTS, *map(type, map(iter, [(), range(0), np.zeros(0)]))}
_MOST, _SOME = 1 << 20, 1 << 12  # items to look at; the latter if the loop may end early
_REVERSIBLE = (tuple, torch.Tensor, np.ndarray)
# All that a helper may call. These give views and sizes, so they may as well run early.
_FUNCTIONS = {"range", "len", "zip", "enumerate", "reversed", "tuple", "min", "max", "isinstance"}
_METHODS = "size dim unbind split chunk select narrow transpose permute movedim squeeze unsqueeze"
_ATTRIBUTES = {"shape", "ndim", "T", "Tensor", *_METHODS.split()}
_SYNTAX = (
    *(ast.For, ast.If, ast.IfExp, ast.Assign, ast.Expr, ast.Return, ast.Yield, ast.YieldFrom),
    *(ast.Call, ast.keyword, ast.Starred, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple),
    *(ast.Name, ast.Constant, ast.Compare, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Dict),
    *(ast.GeneratorExp, ast.ListComp, ast.comprehension),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.cmpop, ast.boolop),
)


def foreseen(loop: Loop) -> tuple[Iterator[Any], list[Any] | None]:
    """An iterator for the header of `loop`, and its `coming_items`."""
    iterator = iter(loop.iterable)
    items = coming_items(iterator, loop)
    if items is not None or not _may_run_early(iterator, loop):
        return iterator, items
    items = []
    try:
        items.extend(iterator)
    except Exception as error:
        return _raising_after(items, error), None
    return iter(tuple(items)), items


def _raising_after(items: list[Any], error: Exception) -> Iterator[Any]:
    yield from items
    raise error


def coming_items(iterator: Iterator[Any], loop: Loop) -> list[Any] | None:
    """The items that `iterator` would give next, if a copy of it tells. It stays where it is."""
    try:
        return list(itertools.islice(_copied(iterator), _SOME if loop.site.may_leave else _MOST))
    except TypeError:
        return None


def iterated_lists(iterator: Iterator[Any]) -> list[Any]:
    """The lists that `iterator` runs over. The body might change them."""
    if type(iterator) in _OF_LISTS:
        return list(iterator.__reduce__()[1])
    return [x for part in _parts(iterator) for x in iterated_lists(part)]


def _parts(iterator: Any) -> list[Any]:
    if type(iterator) not in (zip, enumerate):
        return []
    return [x for x in iterator.__reduce__()[1] if not isinstance(x, int)]


def _copied(iterator: Any) -> Any:
    kind = type(iterator)
    if kind is zip:
        return zip(*map(_copied, _parts(iterator)), strict=False)
    if kind is enumerate:
        inner, start = iterator.__reduce__()[1]
        return enumerate(_copied(inner), start)
    if kind in _COPIED or _is_reversed_sequence(iterator):
        return copy.copy(iterator)
    raise TypeError(f"a {kind.__name__} cannot be copied")


def _is_reversed_sequence(iterator: Any) -> bool:
    return type(iterator) is reversed and isinstance(iterator.__reduce__()[1][0], _REVERSIBLE)


def _may_run_early(iterator: Any, loop: Loop) -> bool:
    """Whether `iterator` may be run to its end before the first step of `loop`.

    A generator may, if it only cuts up tensors, and reads nothing that the body could change.
    """
    if loop.site.may_leave:  # what is left of the iterator may be used afterwards
        return False
    if parts := _parts(iterator):
        return all(_may_run_early(x, loop) for x in parts)
    if type(iterator) is not types.GeneratorType:
        return type(iterator) in _COPIED - _OF_LISTS or _is_reversed_sequence(iterator)
    if inspect.getgeneratorstate(iterator) != inspect.GEN_CREATED:
        return False
    frame: Any = iterator.gi_frame
    code = iterator.gi_code
    if not loop.site.assigned.isdisjoint(code.co_freevars):
        return False
    tree = _helper(code)
    if tree is None:
        return False
    given = {name: x for name, x in frame.f_locals.items() if name != ".0"}
    given |= {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
    if ".0" in frame.f_locals and not _may_run_early(frame.f_locals[".0"], loop):
        return False
    return _only_cuts(tree, given)


@functools.lru_cache(256)
def _helper(code: types.CodeType) -> list[ast.AST] | None:
    """The nodes in the body of a generator, if they are all of the plainest kinds."""
    node = source.definition(code, {})
    if node is None:
        return None
    body = node.body if isinstance(node, ast.FunctionDef) else [node]
    nodes = [x for part in body for x in ast.walk(part)]
    for x in nodes:
        is_written = isinstance(x, ast.Attribute | ast.Subscript) and type(x.ctx) is not ast.Load
        if is_written or not isinstance(x, _SYNTAX):
            return None
        if isinstance(x, ast.Call):
            is_function = isinstance(x.func, ast.Name) and x.func.id in _FUNCTIONS
            if not is_function and getattr(x.func, "attr", None) not in _ATTRIBUTES:
                return None
    # Arithmetic is for sizes. On a tensor it would read values that the body may yet write.
    yielded = [x.value for x in nodes if isinstance(x, ast.Yield | ast.Assign) and x.value]
    yielded += [x.elt for x in nodes if isinstance(x, ast.GeneratorExp | ast.ListComp)]
    return None if any(map(_computes_on_parts, yielded)) else nodes


def _computes_on_parts(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare):
        leaves = [x for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)]
        return not all(isinstance(x, ast.Constant) or _is_size(x) for x in leaves)
    if isinstance(node, ast.Subscript):
        return _computes_on_parts(node.value)
    if isinstance(node, ast.Call):
        return _computes_on_parts(node.func)
    return any(map(_computes_on_parts, ast.iter_child_nodes(node)))


def _is_size(node: ast.AST) -> bool:
    return any(word in ast.unparse(node) for word in (".shape", ".size(", "len("))


def _only_cuts(nodes: list[ast.AST], given: dict[str, Any]) -> bool:
    """Whether the values that a helper starts from are tensors and settings."""
    owners = set()
    for x in nodes:
        if isinstance(x, ast.Attribute) and x.attr not in _ATTRIBUTES:
            owner = getattr(x.value, "id", "")
            held = getattr(given.get(owner), "__dict__", {})
            if not isinstance(held.get(x.attr), bool | str):
                return False
            owners.add(x.value)
    used = {x.id for x in nodes if isinstance(x, ast.Name) and x not in owners}
    return all(_is_steady(given[name]) for name in used if name in given)


def _is_steady(x: Any) -> bool:
    if type(x) is tuple:
        return all(map(_is_steady, x))
    return x is None or x is torch or isinstance(x, torch.Tensor | int | str)
