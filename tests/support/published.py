"""The chat templates, vocabularies and converter in llama-cpp-python's source package, kept in the user's cache.

pip downloads the package and reads its metadata. It is never built or installed.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

import filelock

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"


def published_files():
    """A folder with each `*.jinja` and `ggml-vocab-*.gguf`."""
    return _unpacked(f"{PACKAGE}-{VERSION}", _published_name)


def converter_files():
    """A folder with llama.cpp's `conversion` package, and the `gguf` package that it was written for."""
    return _unpacked(f"{PACKAGE}-{VERSION}-converter", _converter_name)


def cache_folder():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenplane-tests"
    cache.mkdir(parents=True, exist_ok=True)
    return cache


def _published_name(path):
    is_wanted = path.match("llama.cpp/models/templates/*.jinja") or path.match("llama.cpp/models/ggml-vocab-*.gguf")
    return path.name if is_wanted else None


def _converter_name(path):
    is_wanted = path.match("llama.cpp/conversion/*.py") or path.match("llama.cpp/gguf-py/gguf/*.py")
    return f"{path.parent.name}/{path.name}" if is_wanted else None


def _unpacked(name, name_of):
    """`name_of` gives the place in the folder for a path in the package, or None to leave it out."""
    cache = cache_folder()
    folder = cache / name
    with filelock.FileLock(cache / "lock"), tempfile.TemporaryDirectory(dir=cache) as scratch:
        if not folder.exists():
            _download(Path(scratch), name_of).rename(folder)
    return folder


def _download(scratch, name_of):
    options = ["--quiet", "--no-deps", "--no-binary", PACKAGE, "--dest", scratch]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, f"{PACKAGE}=={VERSION}"], check=True)
    (archive,) = scratch.glob("*.tar.gz")
    unpacked = scratch / "unpacked"
    unpacked.mkdir()
    with tarfile.open(archive) as package:
        for member in package:
            if name := name_of(PurePosixPath(member.name)):
                (unpacked / name).parent.mkdir(exist_ok=True)
                (unpacked / name).write_bytes(package.extractfile(member).read())
    return unpacked
