"""What a long job needs: a progress bar on standard error for a person at a terminal, and less garbage collection."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, ProgressColumn


@contextmanager
def progress_bar(*columns: str | ProgressColumn) -> Iterator[Progress]:
    console, usual = Console(stderr=True), gc.get_threshold()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_interactive)
    # These jobs keep many objects and make few cycles, so looking for cycles as often as usual is wasted.
    gc.set_threshold(200_000)
    try:
        with bar:
            yield bar
    finally:
        gc.set_threshold(*usual)
