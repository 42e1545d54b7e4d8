"""The syntax tree of a function that is running, if its file still holds that very function."""

import ast
import copy
import dis
import functools
import itertools
import linecache
import sys
import traceback
import types
import warnings
from collections.abc import Iterator
from typing import Any

from odin.frontends.torch.places import is_cells

Definition = ast.FunctionDef | ast.Lambda | ast.GeneratorExp

_UNNAMED = {ast.Lambda: "<lambda>", ast.GeneratorExp: "<genexpr>"}
_TELLING = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare}
_OPERATORS = ("BINARY_OP", "IS_OP", "CONTAINS_OP", "UNARY_NEGATIVE", "UNARY_INVERT")


def definition(code: types.CodeType, scope: dict[str, Any]) -> Definition | None:
    """A copy of the tree that `code` was compiled from. `scope` holds its globals."""
    text = "".join(linecache.getlines(code.co_filename, scope))
    if code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        text = sys.orig_argv[sys.orig_argv.index("-c") + 1]
    try:
        for node in _defined_at(_parsed(text), code):
            asserts = [x for x in ast.walk(node) if isinstance(x, ast.Assert)]
            lines = {n for x in asserts for n in range(x.lineno, (x.end_lineno or 0) + 1)}
            if _operations(compiled(node, code), lines) == _operations(code, lines):
                return copy.deepcopy(node)
    except (SyntaxError, ValueError, RecursionError):  # as when the file has been edited since
        pass
    return None


def compiled(node: Definition, like: types.CodeType) -> types.CodeType:
    """The code of `node`, with the free variables and the names of `like`."""
    outer = like.co_qualname.split(".")
    classes = [a for a, b in itertools.pairwise(outer) if a.isidentifier() and b != "<locals>"]
    owner = classes[-1] if classes else "_"  # it gives private names their prefix
    scope = "pass" if owner in like.co_freevars else f"global {owner}"
    module: Any = ast.parse(f"def f({', '.join(like.co_freevars)}):\n {scope}\n class {owner}: 0")
    module.body[0].body[-1].body = [node if isinstance(node, ast.FunctionDef) else ast.Expr(node)]
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        code = compile(
            ast.fix_missing_locations(module), like.co_filename, "exec", dont_inherit=True
        )
    for _ in ("function", "class", "definition"):
        code = [x for x in code.co_consts if isinstance(x, types.CodeType)][-1]
    return _renamed(code, code.co_qualname, like.co_qualname)


def is_in_a_check() -> bool:
    """Whether the cell's innermost line is the test of an `assert`, or of an `if` that raises."""
    frame, number = next(x for x in traceback.walk_stack(sys._getframe()) if _is_users(x[0]))
    text = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    try:
        tree = _parsed(text)
    except SyntaxError:  # the file has been edited since
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert | ast.If):
            raises = isinstance(node, ast.Assert) or isinstance(node.body[-1], ast.Raise)
            if raises and node.lineno <= number <= (node.test.end_lineno or 0):
                return True
    return False


def _is_users(frame: types.FrameType) -> bool:
    """The outermost frame stands in where there is no code of the user's."""
    return is_cells(frame.f_code.co_filename) or frame.f_back is None


@functools.lru_cache(8)
def _parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python has shown them at the import
        return ast.parse(text)


def _defined_at(node: ast.AST, code: types.CodeType) -> Iterator[Definition]:
    """The functions with the name of `code` that start on its first line."""
    for child in ast.iter_child_nodes(node):
        starts = [child, *getattr(child, "decorator_list", ())]
        first = min(getattr(x, "lineno", 0) for x in starts)
        if not first <= code.co_firstlineno <= getattr(child, "end_lineno", sys.maxsize):
            continue
        is_named = getattr(child, "name", _UNNAMED.get(type(child))) == code.co_name
        if isinstance(child, Definition) and is_named and first == code.co_firstlineno:
            yield child
        yield from _defined_at(child, code)


def _renamed(code: types.CodeType, prefix: str, name: str) -> types.CodeType:
    constants = [
        _renamed(x, prefix, name) if isinstance(x, types.CodeType) else x for x in code.co_consts
    ]
    qualified = name + code.co_qualname.removeprefix(prefix)
    return code.replace(co_qualname=qualified, co_consts=tuple(constants))


def _operations(code: types.CodeType, skipped: set[int]) -> set[Any]:
    """What `code` does at which place, outside the lines `skipped`.

    Bytes would not do. They depend on the imports of the file, and pytest rewrites asserts.
    """
    count = code.co_argcount + code.co_kwonlyargcount
    found: set[Any] = {(code.co_varnames[:count], code.co_freevars)}
    for step in dis.get_instructions(code):
        at = step.positions
        if at is None or not at.lineno or at.lineno in skipped or at.col_offset is None:
            continue
        if isinstance(step.argval, types.CodeType):
            found |= _operations(step.argval, skipped)
        elif step.opname == "KW_NAMES":
            found.add((at.lineno, code.co_consts[step.arg or 0]))
        elif step.opcode in _TELLING or step.opname in _OPERATORS:
            value = step.argval if isinstance(step.argval, frozenset) else repr(step.argval)
            found.add((at.end_lineno, at.end_col_offset, value))
    return found
