"""Reports a job's progress on standard error: with a bar on a terminal, and otherwise with a line now and then."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import rich.console
import rich.progress

from tokenplane_engine.frontends.batch.records import Record

_LINE_SECONDS = 30.0


class Progress:
    """Counts the lines that are done, and those that failed."""

    def __init__(self, total: int) -> None:
        self.done = 0
        self._total = total
        self._failed = 0
        self._bar: rich.progress.Progress | None = None
        self._last_report = time.monotonic()

    def count(self, record: Record) -> None:
        """Count one more record, and update the display."""
        self.done += 1
        if record.error:
            self._failed += 1
            if self._failed == 1:  # At once, since a mistake in one line is often in all.
                _report(f"first failure: {record.error}")
        if self._bar is None:
            return
        self._bar.update(self._bar.task_ids[0], completed=self.done, description=f"{self._failed} failed")
        if self._bar.disable and time.monotonic() - self._last_report > _LINE_SECONDS:
            self._last_report = time.monotonic()
            _report(self._state())

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Show the progress during the `with` block."""
        if self.done:
            _report(f"resuming: {self._state()}")
        console = rich.console.Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            "lines, {task.description},",
            rich.progress.TimeRemainingColumn(),
            "left",
            console=console,
            disable=not console.is_interactive,
            refresh_per_second=2,
            speed_estimate_period=300,
        )
        self._bar.add_task(f"{self._failed} failed", total=self._total, completed=self.done)
        try:
            with contextlib.nullcontext() if self._bar.disable else self._bar:
                yield
        except KeyboardInterrupt:
            _report(f"stopped: {self._state()}. Run the same command to resume.")
            raise

    def summarize(self, output: Path) -> None:
        """Report that the job is complete."""
        _report(f"{output} is complete: {self._total - self._failed} answered, {self._failed} failed")

    def _state(self) -> str:
        return f"{self.done} of {self._total} lines done, {self._failed} failed"


def _report(text: str) -> None:
    """Print a message with its control characters escaped, since it may quote the input."""
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    print(escaped, file=sys.stderr, flush=True)
