"""Child processes in which every library has one core, and the peers have their best allocator."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

# With these, glibc keeps the pages of large arrays, which the peers allocate anew at each call.
BEST_FOR_PEERS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


@contextlib.contextmanager
def on_one_core(**environment: str) -> Iterator[ProcessPoolExecutor]:
    """A pool of one process. It is pinned from its start, as libraries count cores on import."""
    cores = os.sched_getaffinity(0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, BEST_FOR_PEERS, OMP_NUM_THREADS="1", **environment):
            os.sched_setaffinity(0, {max(cores)})
            try:
                pool.submit(os.getpid).result()  # starts the process
            finally:
                os.sched_setaffinity(0, cores)
        yield pool


def least_seconds(
    calls: Mapping[str, Callable[[], object]], rounds: int = 5, seconds_a_round: float = 0.15
) -> dict[str, float]:
    """The least processor time of each call, taken in turns. On one core, that is its duration.

    A call that is longer than a round sits out the rounds that it has used up.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(1, rounds + 1):
        for name, call in calls.items():
            while sum(times[name]) < turn * seconds_a_round:
                start = time.process_time()
                call()
                times[name].append(time.process_time() - start)
    return {name: min(own) for name, own in times.items()}
