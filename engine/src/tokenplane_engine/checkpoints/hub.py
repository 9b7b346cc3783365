"""One commit of a repository on the Hugging Face hub."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine.checkpoints.downloads import DownloadError, download_files, first_line
from tokenplane_engine.checkpoints.hub_cache import DEFAULT_REVISION, record_absence, snapshot_folder


class Repository:
    """Lists a revision's files, and downloads them into the hub's cache. They all come from one commit."""

    def __init__(self, name: str, revision: str | None, *, subfolders: bool = True) -> None:
        self._name = name
        self._revision = revision or DEFAULT_REVISION
        self._subfolders = subfolders
        self._is_pinned = False
        self.commit, self.files = self._list(self._revision)

    @property
    def folder(self) -> Path:
        """The folder that the files download into."""
        return snapshot_folder(self._name, self.commit)

    def pin(self, commit: str) -> None:
        """Take every file from `commit`, wherever the revision points by now."""
        if commit != self.commit:
            self.commit, self.files = self._list(commit)
        self._is_pinned = True

    def download(self, patterns: Sequence[str]) -> None:
        """Download the files that match, and record in the cache each plain name that the repository lacks."""
        if not self._is_pinned:
            self._pin_by_first_file(patterns)
        missing = [file for file in self._matching(patterns) if not (self.folder / file).exists()]
        with self._explained_errors(self._revision):
            download_files(self._name, self.commit, missing)
        for pattern in patterns:
            if "*" not in pattern and pattern not in self.files:
                record_absence(self.folder, pattern)

    @contextlib.contextmanager
    def stream(self, file: str) -> Iterator[tuple[BinaryIO, int]]:
        """Open a file on the hub, and give it with its size. Little more than what is read is transferred."""
        import huggingface_hub
        from huggingface_hub import constants, utils

        url = huggingface_hub.hf_hub_url(self._name, file, revision=self.commit)
        with self._explained_errors(self._revision):
            size = huggingface_hub.get_hf_file_metadata(url).size or 0
            with huggingface_hub.get_session().stream(
                "GET",
                url,
                headers=utils.build_hf_headers(),  # type: ignore[attr-defined]
                follow_redirects=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response:
                utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
                yield io.BufferedReader(_ChunkReader(response.iter_bytes())), size

    def _pin_by_first_file(self, patterns: Sequence[str]) -> None:
        """Download one file by the revision's name, which makes the library record the revision's commit."""
        import huggingface_hub

        files = self._matching(patterns)
        if not files:
            return
        with self._explained_errors(self._revision):
            path = huggingface_hub.hf_hub_download(self._name, files[0], revision=self._revision)
        snapshot = Path(path).parents[files[0].count("/")]
        self.pin(snapshot.name)  # A branch may have moved since its files were listed.

    def _list(self, revision: str) -> tuple[str, list[str]]:
        """Ask the hub for a revision's commit and the names of its files."""
        import huggingface_hub

        with self._explained_errors(revision):
            info = huggingface_hub.model_info(self._name, revision=revision)
            if not (info.sha and info.sha.isalnum()):  # It becomes the name of a folder.
                raise ValueError(f"the hub gave {info.sha!r:.60} as the commit")
        files = [sibling.rfilename for sibling in info.siblings or ()]
        return info.sha, [file for file in files if self._subfolders or "/" not in file]

    def _matching(self, patterns: Sequence[str]) -> list[str]:
        """Return the files that match, in the order of the patterns."""
        matches = [file for pattern in patterns for file in self.files if file == pattern or fnmatchcase(file, pattern)]
        return list(dict.fromkeys(matches))

    @contextlib.contextmanager
    def _explained_errors(self, revision: str) -> Iterator[None]:
        try:
            yield
        except (InvalidInputError, UnsupportedError):  # These are about a file's content.
            raise
        except Exception as error:
            raise _explain(error, self._name, revision) from error


class _ChunkReader(io.RawIOBase):
    """Reads the chunks of a response as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._unread = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        self._position += count
        return count


def _explain(error: Exception, name: str, revision: str) -> TokenplaneError:
    """Turn an error of the hub's library into one that says what to do."""
    from huggingface_hub import errors

    original = error.__cause__ if isinstance(error, DownloadError) else error
    if isinstance(original, errors.GatedRepoError):
        return TokenplaneError(f"{name} is gated: accept its licence on the hub, then run `hf auth login`")
    if isinstance(original, errors.RepositoryNotFoundError):
        return InvalidInputError(
            f"{name} is neither a folder nor a model on the hub: check the name, or run `hf auth login`"
        )
    # A mirror answers 404 without saying what it has not found.
    is_not_found = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND
    if isinstance(original, errors.RevisionNotFoundError) or (is_not_found and revision != DEFAULT_REVISION):
        return InvalidInputError(
            f"the hub has no revision {revision!r} of {name}: give one of the repository's branches, tags or commits"
        )
    what = name if revision == DEFAULT_REVISION else f"{name} at {revision}"
    return TokenplaneError(f"{what} is not a folder, is not in the cache, and did not download: {first_line(error)}")
