"""Repositories on the Hugging Face hub, and their copies in its cache."""

import contextlib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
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
        """Every file comes from the commit of the first, which the folder is named after."""
        import huggingface_hub

        for file in (file for file in self.files if any(fnmatchcase(file, pattern) for pattern in patterns)):
            with _explained(self._name):
                commit = self._folder.name if self._folder else None
                path = huggingface_hub.hf_hub_download(self._name, file, revision=commit)
            self._folder = Path(path).parents[file.count("/")]


def cached_snapshot(name: str) -> Path | None:
    # The hub's own look-up imports its HTTP stack, which takes longer than loading a small model.
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    try:
        return repository / "snapshots" / (repository / "refs/main").read_text().strip()
    except OSError:
        return None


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
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise TokenplaneError(f"{name} is not a folder, is not in the cache, and did not download: {cause}") from error
