"""`functionable`: a function with bound arguments that can be pickled, even if it is a lambda."""

import ast
import copy
import functools
import inspect
import pickle
import site
import sys
import sysconfig
import textwrap
import threading
from collections.abc import Callable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

# cloudpickle keeps one list, for the whole process, of the modules that it pickles by value.
_registry_lock = threading.RLock()


class functionable:  # noqa: N801 (used like a function, as functools.partial is)
    """`functionable(func, *args, **kwargs)`: like `functools.partial`, but it pickles by value.

    The pickle holds the function with the globals, helpers and modules of your own project that it
    uses, so another process can run it without their files. Installed libraries go by name, and
    so does your code if it holds something unpicklable, such as a lock. Like any pickle, load it
    only if you trust it, and on the same version of Python.

    Attributes:
        func, args, keywords: As in `functools.partial`. A call's positional arguments follow the
            bound ones, and its keywords replace them.
        source: The text of the function, or None if Python does not have it.
    """

    def __init__(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not callable(func):
            raise TypeError(f"functionable needs a function, not {func!r}.")
        self.source: str | None = func.source if isinstance(func, functionable) else _source(func)
        self.func, self.args, self.keywords = func, args, kwargs
        try:
            signature = inspect.signature(func)
        except (TypeError, ValueError):  # Some built-in functions have none to check against.
            return
        try:
            signature.bind_partial(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"functionable: {error}, for {_name(func)}{signature}.") from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*self.args, *args, **(self.keywords | kwargs))

    def __getattr__(self, name: str) -> inspect.Signature:
        # Not a property, which `inspect` would take for the signature of the class too.
        if name != "__signature__":
            raise AttributeError(f"'functionable' object has no attribute {name!r}")
        return inspect.signature(functools.partial(self.func, *self.args, **self.keywords))

    def __repr__(self) -> str:
        keywords = (f"{key}={value!r}" for key, value in self.keywords.items())
        return f"functionable({', '.join([_name(self.func), *map(repr, self.args), *keywords])})"

    def __getstate__(self) -> bytes:
        import cloudpickle

        with _registry_lock:
            registered = cloudpickle.list_registry_pickle_by_value()
            modules = [m for m in _project_modules(self.func) if m.__name__ not in registered]
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            try:
                return cloudpickle.dumps(vars(self))
            except (pickle.PicklingError, TypeError):
                pass  # What cannot go by value may still go by name, below.
            finally:
                for module in modules:
                    cloudpickle.unregister_pickle_by_value(module)
        try:
            return cloudpickle.dumps(vars(self))
        except (pickle.PicklingError, TypeError) as error:
            raise pickle.PicklingError(
                f"functionable: {_name(self.func)} uses something that cannot be pickled "
                f"({error}). Create that inside the function, or pass it in the call."
            ) from error

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def __deepcopy__(self, memo: dict[int, Any]) -> "functionable":
        # A copy within this process shares the function's globals, as a copied partial does.
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def _name(func: object) -> str:
    return getattr(func, "__name__", type(func).__name__)


def _project_modules(func: Any) -> list[ModuleType]:
    """The loaded modules imported from the same folder as `func`, unless that holds libraries."""
    while isinstance(func, functionable | functools.partial):
        func = func.func
    home = sys.modules.get(getattr(func, "__module__", None) or "__main__")
    root = _import_root(home) or Path.cwd().resolve()  # A notebook imports from its folder.
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    if any(root == Path(folder).resolve() for folder in libraries):
        return []
    return [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] != "odin"
        and _import_root(module) == root
        and module.__name__ == name
    ]


def _import_root(module: object) -> Path | None:
    """The folder on the import path that a Python module came from."""
    # Read from the dict, since lazy modules import things when asked for an attribute.
    names = vars(module) if type(module) is ModuleType else {}
    file, name = names.get("__file__"), getattr(names.get("__spec__"), "name", "")
    return _folder_above(file, name) if isinstance(file, str) and file.endswith(".py") else None


@functools.cache
def _folder_above(file: str, module_name: str) -> Path:
    path = Path(file).absolute()
    depth = module_name.count(".") + (path.name == "__init__.py")
    return path.parents[min(depth, len(path.parents) - 1)].resolve()


def _source(func: Any) -> str | None:
    while isinstance(func, functools.partial):
        func = func.func
    try:
        if _name(func) == "<lambda>":
            return _lambda_source(inspect.unwrap(func).__code__)
        return textwrap.dedent(inspect.getsource(func))
    except (OSError, TypeError, SyntaxError):
        return None


def _lambda_source(code: CodeType) -> str | None:
    """Just the lambda, where `inspect` would give its whole line, with any others on it."""
    text = "".join(inspect.findsource(code)[0])
    starts = [(line, column) for line, _, column, end in code.co_positions() if column or end]
    around = [
        node
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
        if all(
            (node.body.lineno, node.body.col_offset) <= start
            and start <= (node.end_lineno, node.end_col_offset)
            for start in starts
        )
    ]
    return ast.get_source_segment(text, around[-1]) if around else None  # The innermost.
