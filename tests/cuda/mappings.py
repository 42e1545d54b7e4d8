"""Make a loop take one of the three mappings, wherever it can."""

import contextlib
from unittest import mock

NAMES = {
    "elements": "a thread for each element",
    "blocks": "block",
    "graph": "step by step in a graph",
}


@contextlib.contextmanager
def forced(mapping):
    from odin.native.cuda import elements, mappings

    with contextlib.ExitStack() as stack:
        if mapping != "elements":
            stack.enter_context(mock.patch.object(elements, "is_elementwise", lambda loop: False))
            stack.enter_context(mock.patch.object(mappings, "_beyond_elements", lambda known: None))

        def is_wide(self, loop):
            return mapping == "graph" and mappings._has_fixed_steps(loop)

        stack.enter_context(mock.patch.object(mappings.Mappings, "_is_wide", is_wide))
        yield


def taken(account):
    """The mapping of each outer loop in what `explain()` gave."""
    lines = [x for x in account.splitlines() if x.startswith("loop ") and ": inside " not in x]
    assert all("CUDA kernel" in line for line in lines), account
    return [next(key for key, words in NAMES.items() if words in line) for line in lines]
