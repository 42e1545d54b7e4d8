"""The graph that every engine runs. Internal: users reach it through `K` and `N`."""

# These two register themselves: the operators of tensors, and the gradients of loops.
from odin.graph.ops import operators
from odin.graph.passes import normal_form

__all__ = ["normal_form", "operators"]
