"""Run a list of actions in order, with as little Python between them as possible."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from odin.graph import walk
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

SizeOf: TypeAlias = Callable[[Dim], int]
Bind: TypeAlias = Callable[[SizeOf], Callable[..., Any]]


@dataclass(frozen=True)
class Action:
    """One call. `bind` gives its function for one shape signature.

    The function returns a sequence of `outputs`; if `single`, just the one. A action that is
    `cheap` holds no memory to speak of, so it runs once per signature if its inputs are fixed.
    """

    bind: Bind
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    single: bool = False
    cheap: bool = False


def numpy_action(
    node: Tensor, inputs: Sequence[Hashable], output: Hashable, rules: Mapping[Any, Any] = {}
) -> Action:
    """The action that computes `node` with its NumPy implementation, unless `rules` has another."""
    compute: Callable[..., Any] | None = rules.get(node.op, node.op.compute)
    assert compute is not None

    def bind(size_of: SizeOf) -> Callable[..., Any]:
        if not node.attrs:
            return compute
        return functools.partial(compute, **walk.map_sizes(node.attrs, size_of))

    return Action(bind, inputs, [output], single=True, cheap=node.op.view or not node.inputs)


def schedule(
    actions: Sequence[Action], inputs: Sequence[Hashable], outputs: Sequence[Hashable]
) -> Bind:
    """Join `actions` into one function from `inputs` to the list of `outputs`.

    It is straight-line Python over numbered names, which frees each value after its last use.
    Steps that nothing needs are left out.
    """
    needed, kept = set(outputs), []
    for action in reversed(actions):
        if not needed.isdisjoint(action.outputs):
            needed.update(action.inputs)
            kept.append(action)
    actions = kept[::-1]
    names = {key: f"v{i}" for i, key in enumerate(inputs)}
    parameters = ", ".join(f"v{i}" for i in range(len(inputs)))
    last_use = {
        key: i for i, action in enumerate(actions) for key in (*action.outputs, *action.inputs)
    }
    last_use |= dict.fromkeys(outputs, len(actions))
    fixed: set[Hashable] = set()
    once, each_call = [], []
    for i, action in enumerate(actions):
        call = f"f[{i}]({', '.join(names[key] for key in action.inputs)})"
        names |= {key: f"v{i}_{j}" for j, key in enumerate(action.outputs)}
        targets = ", ".join(names[key] for key in action.outputs)
        line = f"{targets} = {call}" if action.single else f"[{targets}] = {call}"
        if action.cheap and fixed.issuperset(action.inputs):
            fixed.update(action.outputs)
            once.append(line)
            continue
        each_call.append(line)
        used = dict.fromkeys((*action.inputs, *action.outputs))
        if dead := [names[key] for key in used if last_use[key] == i and key not in fixed]:
            each_call.append(f"del {', '.join(dead)}")
    each_call.append(f"return [{', '.join(names[key] for key in outputs)}]")
    inner = [f"def run({parameters}):", *(f" {line}" for line in each_call)]
    source = "\n ".join(["def bind(f):", *once, *inner, "return run"])
    namespace: dict[str, Any] = {}
    exec(compile(source, "<odin schedule>", "exec"), namespace)
    return lambda size_of: namespace["bind"]([action.bind(size_of) for action in actions])
