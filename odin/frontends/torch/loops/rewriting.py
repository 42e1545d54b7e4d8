"""Make a private copy of a function's code, whose calls and loops go through hooks.

    f(x)                hooks.follow(f)(x)
    items[i]            hooks.item(items, i)
    for t in header:    with hooks.Loop(site, header, lambda: (h, t, x)) as loop:
        h = h + x[t]        for t in loop.steps:
                                try:
                                    h = h + x[t]
                                except BaseException:
                                    if not loop.abandons():
                                        raise

The body stays in its function, so all that Python does with it is as before. The lambda makes cells
of the body's variables, through which the hooks read and write them.
"""

import ast
import dataclasses
import types
from typing import Any

from odin.frontends.torch.loops import source
from odin.frontends.torch.places import line

HOOK_NAMES = ("follow", "item", "slice", "iter", "Loop", "steps", "abandons", "leave")
_HOOKS, _SITE = "<odin hooks>", "<odin site {}>"  # constants, which the objects then replace
_LOOP = """
with HOOKS.Loop(SITE, HEADER, lambda: NAMES) as LOOP:
    for TARGET in LOOP.steps:
        try:
            pass
        except:
            if not LOOP.abandons():
                raise
"""


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A loop in the source."""

    place: str
    names: frozenset[str]  # of the variables and attributes that its body mentions
    variables: frozenset[str]
    assigned: frozenset[str]  # the variables that it sets
    is_while: bool
    may_leave: bool  # by `break` or `return`
    compares: bool  # whether it asks if a variable that it sets `is` some object


def rewritten(code: types.CodeType, scope: dict[str, Any], hooks: Any) -> types.CodeType | None:
    """The copy of `code`, or None if its source is not to be had."""
    node = source.definition(code, scope)
    if node is None:
        return None
    rewriter = _Rewriter(code)
    try:
        if isinstance(node, ast.Lambda):
            node.body = rewriter.visit(node.body)
        elif isinstance(node, ast.FunctionDef):
            node.body = rewriter.block(node.body)
        return _filled(source.compiled(node, code), {_HOOKS: hooks, **rewriter.sites})
    except (SyntaxError, RecursionError):  # it is nested more deeply than Python allows
        return None


def _filled(code: types.CodeType, objects: dict[str, Any]) -> types.CodeType:
    def fill(x: Any) -> Any:
        if isinstance(x, types.CodeType):
            return _filled(x, objects)
        return objects.get(x, x) if isinstance(x, str) else x

    return code.replace(co_consts=tuple(map(fill, code.co_consts)))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: types.CodeType) -> None:
        self.sites: dict[str, Site] = {}
        self._code = code
        self._loops: list[str | None] = []  # the variables of those around, innermost last

    def _leave_alone(self, node: ast.AST) -> ast.AST:
        """What may outlive the call stays as it is written. It is followed when it is called."""
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _leave_alone
    visit_Lambda = _leave_alone

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        self._follow_header(node.generators[0])  # which alone is evaluated at once
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.ifs = list(map(self.visit, node.ifs))
        self._follow_header(node)
        return node

    def _follow_header(self, node: ast.comprehension) -> None:
        node.iter = self.visit(
            ast.copy_location(_call(ast.Constant(_HOOKS), "iter", node.iter), node.iter)
        )

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = ast.copy_location(_call(ast.Constant(_HOOKS), "follow", node.func), node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        is_key = isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str)
        if is_key or isinstance(node.slice, ast.Tuple) or not isinstance(node.ctx, ast.Load):
            return node
        index: ast.expr = node.slice
        if isinstance(index, ast.Slice):
            bounds = [x or ast.Constant(None) for x in (index.lower, index.upper, index.step)]
            index = _call(ast.Constant(_HOOKS), "slice", *bounds)
        return ast.copy_location(_call(ast.Constant(_HOOKS), "item", node.value, index), node)

    def visit_While(self, node: ast.While) -> Any:
        if node.orelse:
            self._loops.append(None)
            node.test, node.body = self.visit(node.test), self.block(node.body)
            self._loops.pop()
            node.orelse = self.block(node.orelse)
            return node
        leave = ast.copy_location(ast.If(node.test, [ast.Pass()], [ast.Break()]), node.test)
        target = ast.Name(self._variable("step"), ast.Store())
        loop = ast.For(target, ast.Constant(None), [leave, *node.body], [])
        return self.visit_For(ast.copy_location(loop, node), is_while=True)

    def visit_For(self, node: ast.For, is_while: bool = False) -> Any:
        inside = [x for part in (node.target, *node.body) for x in ast.walk(part)]
        variables = sorted({x.id for x in inside if isinstance(x, ast.Name)})
        names = {*variables, *(x.attr for x in inside if isinstance(x, ast.Attribute))}
        private = tuple(name for name in names if name.startswith("__"))
        names.update(name for name in self._code.co_names if name.endswith(private))
        may_leave = any(isinstance(x, ast.Break | ast.Return) for x in inside)
        key, variable = _SITE.format(len(self.sites)), self._variable("loop")
        place = line(self._code, node.lineno)
        stored = frozenset(
            x.id for x in inside if isinstance(x, ast.Name) and type(x.ctx) is ast.Store
        )
        compares = any(not stored.isdisjoint(_identified(x)) for x in inside)
        self.sites[key] = Site(
            place, frozenset(names), frozenset(variables), stored, is_while, may_leave, compares
        )
        template: Any = ast.parse(_LOOP.replace("LOOP", variable)).body[0]
        for part in ast.walk(template):
            ast.copy_location(part, node.iter if hasattr(node.iter, "lineno") else node)
        start = template.items[0].context_expr
        start.func.value = ast.Constant(_HOOKS)
        start.args[:2] = ast.Constant(key), self.visit(node.iter)
        start.args[2].body = ast.Tuple([ast.Name(x, ast.Load()) for x in variables], ast.Load())
        loop = template.body[0]
        loop.target, loop.orelse = node.target, self.block(node.orelse)
        self._loops.append(variable)
        loop.body[0].body = self.block(node.body)
        self._loops.pop()
        return [template, ast.copy_location(ast.Delete([ast.Name(variable, ast.Del())]), node)]

    def visit_Break(self, node: ast.Break) -> Any:
        return [*self._leaving(self._loops[-1:], node), node]

    def visit_Return(self, node: ast.Return) -> Any:
        return [*self._leaving(self._loops, node), self.generic_visit(node)]

    def _leaving(self, variables: list[str | None], node: ast.stmt) -> list[ast.stmt]:
        calls = [_call(ast.Name(name, ast.Load()), "leave") for name in variables if name]
        return [ast.copy_location(ast.Expr(call), node) for call in calls]

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """The rewritten statements."""
        block = ast.Module(statements, [])
        self.generic_visit(block)
        return block.body

    def _variable(self, name: str) -> str:
        return f"_odin_{name}_{len(self.sites)}"


def _identified(node: ast.AST) -> list[str]:
    """The variables that `node` compares by `is`, unless that is with a constant such as None."""
    if not isinstance(node, ast.Compare) or not isinstance(node.ops[0], ast.Is | ast.IsNot):
        return []
    sides = [node.left, *node.comparators]
    has_constant = any(isinstance(x, ast.Constant) for x in sides)
    return [x.id for x in sides if isinstance(x, ast.Name) and not has_constant]


def _call(owner: ast.expr, method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(owner, method, ast.Load()), list(args), [])
