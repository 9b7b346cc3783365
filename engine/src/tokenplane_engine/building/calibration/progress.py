"""Reports a long task on standard error: with a bar on a terminal, and otherwise with a line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

_LINE_SECONDS = 30.0


@contextlib.contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that counts some of `total` as done."""
    console = rich.console.Console(stderr=True)
    bar = rich.progress.Progress(console=console, disable=not console.is_interactive, speed_estimate_period=3600)
    task = bar.add_task(title, total=total)
    last_line = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal last_line
        bar.advance(task, amount)
        if bar.disable and time.monotonic() - last_line > _LINE_SECONDS:
            last_line = time.monotonic()
            print(f"{title}: {bar.tasks[0].percentage:.0f}%", file=sys.stderr, flush=True)

    with contextlib.nullcontext() if bar.disable else bar:
        yield advance
