"""Say what is going on when something takes long."""

import contextlib
import sys
import threading
from collections.abc import Iterator

_PATIENCE = 4.0  # seconds


@contextlib.contextmanager
def if_slow(activity: str) -> Iterator[None]:
    """Write one line about `activity` to standard error, if the block is still running by then."""
    timer = threading.Timer(_PATIENCE, lambda: print(f"odin: {activity}", file=sys.stderr))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
