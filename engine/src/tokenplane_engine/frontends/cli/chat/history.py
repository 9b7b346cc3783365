"""Keeps what the user types between runs, in a file that only its owner can read."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit.history import FileHistory

from tokenplane_engine.frontends.cli.answering import note

_RECALLED_ENTRIES = 1000


def history_path() -> Path:
    """Return the file's place, by the XDG Base Directory Specification, which ignores a relative path."""
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    return Path(state, "tokenplane", "chat_history")


class PrivateHistory(FileHistory):
    """A history file of mode 600. If it cannot be used, the chat says so once and goes on without it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        self._is_usable = True
        self._stored: list[str] = []
        try:
            self._make_private()
            self._stored = list(itertools.islice(super().load_history_strings(), _RECALLED_ENTRIES))
        except OSError as error:
            self._give_up(error)

    def load_history_strings(self) -> Iterable[str]:
        return self._stored

    def store_string(self, string: str) -> None:
        if not self._is_usable:
            return
        try:
            self._make_private()  # The user may have deleted the file meanwhile.
            super().store_string(string)
        except OSError as error:
            self._give_up(error)

    def _make_private(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.touch(mode=0o600)
        if self._path.is_file():  # And not a link to /dev/null, whose mode is not ours to change.
            self._path.chmod(0o600)

    def _give_up(self, error: OSError) -> None:
        self._is_usable = False
        note(f"warning: the history is not kept: cannot use {self._path}: {error.strerror}")
