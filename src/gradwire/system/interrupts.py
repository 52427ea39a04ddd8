"""Remembers Ctrl-C and SIGTERM, so that a run stops even if its KeyboardInterrupt was discarded.

Python discards an exception in a finalizer or a weak reference's callback. Compiled modules, such
as NumPy's and SciPy's, discard one at some points while they load.
"""

import signal
from typing import NoReturn

_interrupted = False


def _interrupt(*_: object) -> NoReturn:
    global _interrupted
    _interrupted = True
    raise KeyboardInterrupt


def handle_interrupts() -> None:
    """Makes Ctrl-C and SIGTERM raise KeyboardInterrupt, and remembers that they did."""
    signal.signal(signal.SIGTERM, _interrupt)
    # A shell's background job must go on ignoring Ctrl-C.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)


def raise_if_interrupted() -> None:
    """Raises KeyboardInterrupt again if either signal has arrived since `handle_interrupts`."""
    if _interrupted:
        raise KeyboardInterrupt
