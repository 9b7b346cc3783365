"""Repositories on the Hugging Face hub, and their copies in its cache."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path

from tokenplane import InvalidInputError, TokenplaneError


class Repository:
    """Downloads file by file, since `snapshot_download` lists the files by commit, which some mirrors cannot do."""

    def __init__(self, name: str, *, subfolders: bool = True) -> None:
        import huggingface_hub

        self._name = name
        self._folder: Path | None = None
        with _explained(name):
            self.files = [file for file in huggingface_hub.list_repo_files(name) if subfolders or "/" not in file]

    @property
    def folder(self) -> Path:
        assert self._folder, "nothing has been downloaded"
        return self._folder

    def download(self, patterns: Sequence[str]) -> None:
        """Download the files that match, and record in the cache each plain name that the repository lacks.

        Every file comes from the commit of the first, which the folder is named after.
        """
        import huggingface_hub

        for file in self._matching(patterns):
            with _explained(self._name):
                commit = self._folder.name if self._folder else None
                path = huggingface_hub.hf_hub_download(self._name, file, revision=commit)
            self._folder = Path(path).parents[file.count("/")]
        for file in _plain_names(patterns):
            if self._folder and file not in self.files:
                _record_absence(self._folder, file)

    def complete(self, snapshot: Path, patterns: Sequence[str]) -> None:
        """Download the files that a cached `snapshot` lacks, from its own commit, or record their absence.

        That commit may be older than the list of files, so the hub is asked about each name.
        """
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        candidates = dict.fromkeys(self._matching(patterns) + _plain_names(patterns))
        for file in unknown_files(snapshot, list(candidates)):
            with _explained(self._name):
                try:
                    huggingface_hub.hf_hub_download(self._name, file, revision=snapshot.name)
                except LocalEntryNotFoundError as error:
                    # The hub did not answer, or a mirror answered 404 without saying what it had not found.
                    status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                    if status != HTTPStatus.NOT_FOUND or file in self.files:
                        raise
                    _record_absence(snapshot, file)
                except EntryNotFoundError:
                    _record_absence(snapshot, file)

    def _matching(self, patterns: Sequence[str]) -> list[str]:
        return [file for file in self.files if any(fnmatchcase(file, pattern) for pattern in patterns)]


def cached_snapshot(name: str) -> Path | None:
    # The hub's own look-up imports its HTTP stack, which takes longer than loading a small model.
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    try:
        return repository / "snapshots" / (repository / "refs/main").read_text().strip()
    except OSError:
        return None


def unknown_files(snapshot: Path, files: Sequence[str]) -> list[str]:
    """Those of `files` that a cached snapshot neither holds nor knows to be absent from the repository."""
    missing = [file for file in files if not (snapshot / file).exists() and not _absence(snapshot, file).exists()]
    try:  # `hf download` leaves a list of all the commit's files.
        listed = json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())["files"]
        return [file for file in missing if file in listed]
    except (OSError, ValueError, KeyError, TypeError):
        return missing


def cause_of(error: BaseException | None) -> str:
    """The first line of an error of the hub's library."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _plain_names(patterns: Sequence[str]) -> list[str]:
    return [pattern for pattern in patterns if "*" not in pattern]


def _absence(snapshot: Path, file: str) -> Path:
    """The empty file by which the hub's cache records that a commit lacks `file`."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / file


def _record_absence(snapshot: Path, file: str) -> None:
    record = _absence(snapshot, file)
    with contextlib.suppress(OSError):  # With a read-only cache, the hub is asked again next time.
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise TokenplaneError(f"{name} is gated: accept its licence on the hub, then run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise InvalidInputError(
            f"{name} is neither a folder nor a model on the hub: check the name, or run `hf auth login`"
        ) from error
    except Exception as error:
        cause = cause_of(error)
        raise TokenplaneError(f"{name} is not a folder, is not in the cache, and did not download: {cause}") from error
