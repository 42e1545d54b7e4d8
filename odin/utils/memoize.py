"""`cache_memory`: remember the results of a function or a method."""

import functools
import hashlib
import inspect
import operator
import pickle
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

_STRICT, _REQUEST = "__strict__", "__cache__"
_ATTRIBUTE = "_cache_memory"


def cache_memory(*names: Any, maxsize: int | None = None) -> Any:
    """Remember results: `@cache_memory`, or `@cache_memory("attribute", ..., maxsize=None)`.

    Positional, keyword and default forms of a call share an entry. Arrays and containers are keyed
    by their content. Every hit returns the same object, so do not change it in place.

    A method (whose first parameter is `self` or `cls`) has a cache for each instance, which goes
    when the instance does and is left out of its copies and pickles. `cache_clear()` on the
    decorated function empties them all.

    Args:
        names: Attributes of `self` to add to the key. With `"__strict__"` among them, only calls
            that pass `"__cache__"` or `__cache__=True` use the cache; the function sees neither.
        maxsize: How many results to keep, dropping the least recently used. None keeps all.
    """
    if maxsize is not None and (not isinstance(maxsize, int) or maxsize < 0):
        raise ValueError(f"cache_memory: maxsize must be None or an integer >= 0, not {maxsize!r}.")
    if len(names) == 1 and callable(names[0]):
        return _memoize(names[0], (), maxsize)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f"cache_memory takes a function or names of attributes, not {name!r}. "
                "Put @property, @classmethod and the like above @cache_memory."
            )
    return lambda function: _memoize(function, names, maxsize)


def _memoize(function: Callable[..., Any], names: tuple[str, ...], maxsize: int | None) -> Any:
    signature = inspect.signature(function)
    place = f"cache_memory on {getattr(function, '__qualname__', function)!r}"
    strict = _STRICT in names
    attributes = [name for name in names if name != _STRICT]
    first = next(iter(signature.parameters), "")
    is_method = first in ("self", "cls") or bool(first and attributes)
    if attributes and not is_method:
        raise TypeError(f"{place}: it has no `self` to read {attributes} from.")
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"{place}: a generator or coroutine runs only once. Return a value.")
    cache = _Cache(place, maxsize)

    @functools.wraps(function)
    def cached(*args: Any, **kwargs: Any) -> Any:
        if strict:
            given = tuple(arg for arg in args if not (isinstance(arg, str) and arg == _REQUEST))
            requested = kwargs.pop(_REQUEST, False) is not False or len(given) < len(args)
            args = given
            if not requested:
                return function(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        values = dict(call.arguments)
        owner = values.pop(first) if is_method else cache
        values.update({f"self.{name}": operator.attrgetter(name)(owner) for name in attributes})
        key = tuple(_key_of(value, place, name) for name, value in values.items())
        return cache.fetch(owner, key, lambda: function(*args, **kwargs))

    cached.cache_clear = cache.clear  # type: ignore[attr-defined]
    return cached


class _Generation:
    """Stands for one function's results until they are cleared; they are held weakly by it."""


class _Results:
    """What all cached methods remember for one owner."""

    def __init__(self, owner: object) -> None:
        self.owner = weakref.ref(owner)
        self.tables = weakref.WeakKeyDictionary[_Generation, Callable[[Hashable], list[Any]]]()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Cache:
    """The cache of one decorated function."""

    def __init__(self, place: str, maxsize: int | None) -> None:
        self.place, self.maxsize = place, maxsize
        self.generation = _Generation()
        self.by_identity: dict[int, dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, (self.place, self.maxsize)

    def clear(self) -> None:
        """Forget every result, for every instance."""
        self.generation = _Generation()

    def fetch(self, owner: object, key: Hashable, compute: Callable[[], Any]) -> Any:
        """The remembered result, or else `compute()`."""
        tables, generation = self._results(owner).tables, self.generation
        if generation not in tables:
            # It keeps a box for each key, so that it holds on to no argument of the call.
            tables[generation] = functools.lru_cache(self.maxsize)(lambda key: [])
        box = tables[generation](key)
        if not box:
            box.append(compute())
        return box[0]

    def _results(self, owner: object) -> _Results:
        if not type(owner).__weakrefoffset__:
            raise TypeError(
                f"{self.place}: {type(owner).__name__} does not support weak references. "
                "Add '__weakref__' to its __slots__."
            )
        # Kept on the owner where possible: then even a result that refers back to it can be freed.
        home = getattr(owner, "__dict__", None)
        if not isinstance(home, dict):
            if id(owner) not in self.by_identity:
                weakref.finalize(owner, self.by_identity.pop, id(owner), None)
            home = self.by_identity.setdefault(id(owner), {})
        results = home.get(_ATTRIBUTE)
        if results is None or results.owner() is not owner:  # A shallow copy starts afresh.
            results = home[_ATTRIBUTE] = _Results(owner)
        return results


def _key_of(value: object, place: str, name: str) -> Hashable:
    try:
        return _freeze(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"{place}: {name!r} (a {type(value).__name__}) can be neither hashed nor pickled, "
            "so it cannot be part of a key."
        ) from error


def _freeze(value: Any) -> Hashable:
    """A snapshot of a value's content, with its type: 1, 1.0 and True are different calls."""
    kind: Any = type(value)
    numpy = sys.modules.get("numpy")  # If it was never imported, this is no array.
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        array = numpy.asarray(value, order="C")
        content = _freeze(array.tolist()) if array.dtype.hasobject else _digest(array.ravel())
        return kind, array.dtype, array.shape, content, _freeze(getattr(value, "mask", None))
    if isinstance(value, float | complex):
        return kind, repr(value)  # NaN finds itself again, and -0.0 is not 0.0.
    if isinstance(value, list | tuple):
        return kind, tuple(map(_freeze, value))
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(_freeze, value))
    if isinstance(value, Mapping):
        items = map(_freeze, value.items())
        return kind, tuple(items) if isinstance(value, OrderedDict) else frozenset(items)
    try:
        hash(value)
    except TypeError:
        return kind, hashlib.sha256(pickle.dumps(value)).digest()
    return kind, value


def _digest(flat: Any) -> bytes:
    """A hash of a contiguous 1-D array's bytes, taken without copying them."""
    return hashlib.sha256(flat.view("u1") if flat.nbytes else b"").digest()
