"""Time several callables in turns, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

ROUNDS, SECONDS_A_ROUND, SETTLING_SECONDS = 7, 0.08, 0.1


def in_turns(calls: Mapping[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """The median seconds that each call takes."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(SETTLING_SECONDS)  # the other side's idle threads spin for a while
            call()
            own: list[float] = []
            while sum(own[:1000]) < SECONDS_A_ROUND and len(own) < 1000:
                start = time.perf_counter()
                call()
                own.append(time.perf_counter() - start)
            times[name].append(statistics.median(own))
    return {name: statistics.median(own) for name, own in times.items()}


def assert_agree(
    ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], what: str, error: float = 2e-3
) -> None:
    """Refuse to time two things that do not compute the same values and gradients."""
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=error * np.abs(b).max(), err_msg=what)


def row(label: str, odin: float, peer: str, peer_value: float, unit: str, **more: object) -> dict:
    """One line of results. A figure that stands alone has "" for its `peer`."""
    return {
        "label": label,
        "odin": odin,
        "peer": peer,
        "peer_value": peer_value,
        "unit": unit,
    } | more
