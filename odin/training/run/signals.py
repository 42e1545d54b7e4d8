"""Holding Ctrl-C and SIGTERM back until training can stop cleanly."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupts:
    """Inside the block the first signal is only noted, in `received`. A repeat acts at once."""

    def __init__(self, active: bool) -> None:
        self.received = 0
        self.forced = False
        self._active = active and threading.current_thread() is threading.main_thread()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if self._active else ():
            # None is a handler that was installed outside Python, and could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Launchers and schedulers often send SIGTERM twice; only a person's Ctrl-C means "now".
        if self.received and number == signal.SIGINT:
            self.forced = True
            raise KeyboardInterrupt
        self.received = number

    def deliver(self) -> None:
        """Do what the signal would have done: raise KeyboardInterrupt, exit, or call a handler."""
        if callable(handler := self._previous.get(self.received)):
            handler(self.received, None)
        elif self.received:
            raise SystemExit(128 + self.received)
