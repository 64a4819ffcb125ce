"""Signals that ask for a save and an exit."""

import os
import signal
import threading
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class StopRequest:
    """Inside `with`, `number` is the first such signal received. A second Ctrl-C exits at once."""

    def __init__(self) -> None:
        self.number: int | None = None
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            under_nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
            self._earlier = {number: signal.signal(number, self._handle) for number in set(SIGNALS) - under_nohup}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.number == number == signal.SIGINT:
            os._exit(128 + number)  # every file is whole at any instant, and workers follow their parent
        self.number = self.number or number
