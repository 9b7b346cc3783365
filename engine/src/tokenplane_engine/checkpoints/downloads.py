"""Downloads several files of one commit side by side.

The library's `snapshot_download` does so too, but after Ctrl-C or a failed file it waits for every download that has
begun, which for shards of 5 GB takes minutes. Here they stop at their next chunk.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from tokenplane import TokenplaneError

MAX_DOWNLOADS = 8
"""The most files that download at once."""
_CLEANUP_SECONDS = 3.0
"""How long stopped downloads get to delete their partial files. One that has stalled is then left behind."""


class DownloadError(TokenplaneError):
    """One file did not download. Its `__cause__` is the library's error."""


class _StoppedError(Exception):
    """Ends a download from within its progress bar."""


def download_files(name: str, commit: str, files: Sequence[str]) -> None:
    """Download `files` into the hub's cache. The first failure stops the others, and finished files are kept."""
    import huggingface_hub

    waiting = deque(files)
    outcomes: queue.SimpleQueue[tuple[str, BaseException | None]] = queue.SimpleQueue()
    stop = threading.Event()

    def work() -> None:
        progress_bar = _stopping_progress_bar(stop)
        while not stop.is_set():
            try:
                file = waiting.popleft()
            except IndexError:
                return
            try:
                huggingface_hub.hf_hub_download(name, file, revision=commit, tqdm_class=progress_bar)
                outcomes.put((file, None))
            except BaseException as error:
                outcomes.put((file, error))
                stop.set()

    threads = []
    try:
        for _ in range(min(len(files), MAX_DOWNLOADS)):
            # A daemon, so that a stalled connection cannot keep the process from exiting.
            thread = threading.Thread(target=work, name="tokenplane-download", daemon=True)
            thread.start()
            threads.append(thread)
        for _ in files:
            file, error = outcomes.get()
            if error is not None:
                raise DownloadError(f"{file}: {first_line(error)}") from error
    finally:
        stop.set()
        deadline = time.monotonic() + _CLEANUP_SECONDS
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))


def first_line(error: BaseException) -> str:
    """Return the first line of an error of the hub's library, whose messages are long."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _stopping_progress_bar(stop: threading.Event) -> Any:
    """Return a progress bar class that ends the calling thread's download once `stop` is set."""
    from huggingface_hub.utils.tqdm import tqdm

    downloader = threading.current_thread()

    class ProgressBar(tqdm):
        def update(self, n: float | None = 1) -> Any:
            # Xet transfers report from threads of their own, which must not get our exception.
            if stop.is_set() and threading.current_thread() is downloader:
                raise _StoppedError
            return super().update(n)

    return ProgressBar
