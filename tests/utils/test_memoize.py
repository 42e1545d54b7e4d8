import copy
import dataclasses
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

from odin.utils import cache_memory, functionable


@cache_memory
def fresh(a, b=2, *rest, **options):
    """A new object for each real call, so that `is` tells a hit from a miss."""
    return object()


@dataclasses.dataclass
class Scaler:
    scale: object

    @cache_memory("scale")
    def apply(self, x):
        return [self.scale * x]

    @cache_memory
    def itself(self):
        return [self]

    @classmethod
    @cache_memory
    def named(cls):
        return [cls.__name__]


class Slotted:
    __slots__ = ("__weakref__",)

    @cache_memory
    def apply(self, x):
        return [x]


def test_forms_of_a_call_share_an_entry():
    assert fresh(1) is fresh(1, 2) is fresh(a=1) is fresh(b=2, a=1)
    assert fresh(1, x=1, y=2) is fresh(1, y=2, x=1)
    assert fresh(1) is not fresh(1, 3)
    assert fresh.__name__ == "fresh"


def test_different_values_never_share_an_entry():
    def values():
        zeros = np.zeros(4, "int32")
        return [
            *(1, 1.0, True, "1", 0.0, -0.0, float("nan"), np.float32(1), None),
            *([1], (1,), {1}, {1: 1}, [1.0], {"a": [zeros]}, Scaler(1), Scaler(2)),
            *(zeros, zeros.view("float32"), zeros.reshape(2, 2), zeros[:0], np.array(0, "int32")),
            *(np.ma.array(zeros, mask=[0, 0, 0, 1]), np.ma.array(zeros, mask=[1, 0, 0, 0])),
            *(np.array([[1], "a"], object), np.array(["2020"], "datetime64[D]")),
        ]

    results = [*map(fresh, values())]
    assert len(set(results)) == len(results)
    assert [*map(fresh, values())] == results


def test_arrays_are_keyed_by_content():
    x = np.arange(10_000.0).reshape(100, 100)
    before = fresh(x)
    assert fresh(np.asfortranarray(x)) is before
    assert fresh(x.T) is not before
    x[50, 50] = -1
    assert fresh(x) is not before


def test_attributes_and_the_instance_are_part_of_the_key():
    scaler = Scaler(2)
    first = scaler.apply(3)
    assert Scaler(2).apply(3) is not first
    scaler.scale = 5
    assert scaler.apply(3) == [15]
    scaler.scale = 2
    assert scaler.apply(x=3) is first
    assert Scaler.named() is scaler.named()


@pytest.mark.parametrize("make", [lambda: Scaler(2), Slotted])
def test_self_is_not_kept_alive(make):
    owner = make()
    assert owner.apply(1) is owner.apply(1)
    reference = weakref.ref(owner)
    del owner
    assert reference() is None


def test_a_result_that_refers_to_self_does_not_keep_it_alive():
    reference = weakref.ref(Scaler(2).itself()[0])
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_has_its_own_cache(clone):
    scaler = Scaler(2)
    result = scaler.itself()
    twin = clone(scaler)
    assert twin.itself()[0] is twin
    assert scaler.itself() is result


def test_cache_clear_frees_the_results():
    scaler = Scaler(np.ones(2))
    reference = weakref.ref(scaler.apply(1)[0])
    assert reference() is not None
    Scaler.apply.cache_clear()
    assert reference() is None


def test_maxsize_drops_the_least_recently_used():
    calls = []
    record = cache_memory(maxsize=2)(lambda x: calls.append(x))
    for x in "abacab":
        record(x)
    assert calls == list("abcb")


def test_strict_caches_only_on_request():
    @cache_memory("__strict__")
    def echo(*args, **kwargs):
        return [args, kwargs]

    result = echo(1, "__cache__")
    assert result == [(1,), {}]
    assert echo("__cache__", 1) is echo(1, __cache__=True) is result
    assert echo(1) is not result
    assert echo(1, __cache__=False) is not result
    assert echo(np.ones(2), "__cache__") is echo(np.ones(2), "__cache__")


def test_a_recursive_cached_function_can_be_sent_elsewhere():
    @cache_memory
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert pickle.loads(pickle.dumps(functionable(fibonacci, 50)))() == 12_586_269_025


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="maxsize"):
        cache_memory(maxsize=-1)
    with pytest.raises(TypeError, match="above @cache_memory"):
        cache_memory(property(len))
    with pytest.raises(TypeError, match="no `self`"):
        cache_memory("scale")(lambda: 0)
    with pytest.raises(TypeError, match="runs only once"):
        cache_memory(lambda: (yield))
    with pytest.raises(TypeError, match="'a' .*neither hashed nor pickled"):
        fresh(Scaler(threading.Lock()))
    with pytest.raises(TypeError, match="__weakref__"):
        Slotted.apply(3, 1)
