"""Signal handlers that last for a block."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handling(number: signal.Signals, handler: Any) -> Iterator[None]:
    """Give a signal this handler, and afterwards its former one."""
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
