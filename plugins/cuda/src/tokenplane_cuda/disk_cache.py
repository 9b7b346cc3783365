"""Keeps cubins between runs. Whatever goes wrong with the folder costs only a recompile."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = 32


def default_folder() -> Path:
    if chosen := os.environ.get("TOKENPLANE_CUDA_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tokenplane" / "cuda"


class DiskCache:
    """A file is a digest of its key and cubin, then the cubin. So a torn, changed or renamed one is a miss."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> bytes | None:
        with suppress(OSError), (self._folder / f"{key}.cubin").open("rb") as file:
            # A cubin is code. Another user's is not run, unless that is root, as in a container's image.
            if not hasattr(os, "getuid") or os.fstat(file.fileno()).st_uid in (0, os.getuid()):
                digest, cubin = file.read(_DIGEST_BYTES), file.read()
                if digest == _digest(key, cubin):
                    return cubin
        return None

    def put(self, key: str, cubin: bytes) -> None:
        """The file appears whole or not at all, so processes may share the folder."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder, prefix="partial-") as partial:
                file = Path(partial) / "cubin"
                file.write_bytes(_digest(key, cubin) + cubin)
                file.replace(self._folder / f"{key}.cubin")


def _digest(key: str, cubin: bytes) -> bytes:
    return hashlib.sha256(key.encode() + cubin).digest()
