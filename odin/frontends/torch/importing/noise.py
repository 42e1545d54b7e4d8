"""One number in place of each random draw, so that a noisy module and its graph can be compared."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from odin import backend as K
from odin.frontends.torch.aten.creation import DRAWS
from odin.frontends.torch.importing.stepwise import ModuleReplay
from odin.graph import walk
from odin.graph.primitives.leaves import NOISE
from odin.graph.tensor import Tensor

_DRAWN = 0.5


def is_noisy(outputs: Iterable[Tensor]) -> bool:
    """Whether the graph draws random numbers."""
    return any(x.op is NOISE for x in walk.with_bodies(walk.toposort(outputs)))


class QuietReplay(ModuleReplay):
    """Builds such a graph."""

    def _rule(self, name: str, is_complex: bool) -> Callable[..., Any]:
        rule = super()._rule(name, is_complex)
        if name not in DRAWS:
            return rule
        return lambda *args, **options: K.full(rule(*args, **options).dims, _DRAWN)


class Quiet(TorchDispatchMode):
    """A block in which PyTorch does the same."""

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        is_draw = op.overloadpacket.__name__.removesuffix("_") in DRAWS
        return result.fill_(_DRAWN) if is_draw else result
