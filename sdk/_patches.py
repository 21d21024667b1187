"""Switching the shim on in a process. Outside a run, each hook only passes its call along."""

import threading

_lock = threading.RLock()
_installed = False


def install() -> None:
    """Guard the calls of runs that reach this process from outside. Entering a run does this by itself."""
    global _installed
    if _installed:
        return
    from killcord._gate.adapters import httpx
    from killcord._runs import propagation, tracing

    with _lock:
        if not _installed:
            tracing.install()
            propagation.install()
            httpx.install()
            _installed = True
