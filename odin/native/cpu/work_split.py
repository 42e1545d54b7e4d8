"""How a call of a loop kernel is divided among threads: by rows, or by the columns of products.

By rows, threads never wait for each other, but each reads all the weights and has its own part of
every total. By columns, one task runs the loop and forks each large product.
"""

import math
from typing import NamedTuple

import numpy as np

from odin.graph.costs import ELEMENT_WORK, FEW_ROWS, FORK_WORK, STEP_WORK
from odin.graph.primitives.scan import SCAN
from odin.native.cpu.runtime import Resources
from odin.native.loop.body import Body, SizeOf

_MOST_COPIES = 1 << 26  # bytes, for the parts of totals beyond the first task's


class WorkSplit(NamedTuple):
    """At most one of these is above 1."""

    tasks: int
    product_threads: int


def divide(body: Body, size_of: SizeOf, batch: int, length: int, resources: Resources) -> WorkSplit:
    """The quicker way to run `length` steps of `batch` rows, among those that spare memory."""
    own, products = step_work(body, size_of)
    tasks = max(1, min(batch, resources.tasks(batch * length * (own + sum(products)))))
    shared = (y for y in body.loop.totals if y not in body.rows)
    copy = sum(math.prod(map(size_of, y.dims)) * np.dtype(y.dtype).itemsize for y in shared)
    tasks = min(tasks, 1 + _MOST_COPIES // max(copy, 1))
    share = -(-batch // tasks)
    by_rows = share * own + max(share, FEW_ROWS) * sum(products)
    by_columns = batch * own
    for work in (max(batch, FEW_ROWS) * work for work in products):
        threads = resources.tasks(work)
        by_columns += work // threads + FORK_WORK * (threads > 1)
    is_better = tasks == 1 or by_columns < by_rows
    return WorkSplit(1, resources.threads) if is_better else WorkSplit(tasks, 1)


def step_work(body: Body, size_of: SizeOf) -> tuple[int, list[int]]:
    """The cost of one step of one row: apart from the shared products, and of each of those."""
    own, products = STEP_WORK, []
    for node in body.order:
        if node.op is SCAN:
            steps, inner = size_of(node.attrs["length"]), step_work(body.inner[node], size_of)
            own += steps * inner[0]
            products += [steps * work for work in inner[1]]
        elif node.op.product:
            work = math.prod(map(size_of, body.local(node.inputs[0]))) * size_of(node.dims[-1])
            if node in body.products:
                products.append(work)
            else:
                own += work
        elif node.inputs and not node.op.view:
            own += math.prod(map(size_of, body.local(node))) * ELEMENT_WORK
    return own, products
