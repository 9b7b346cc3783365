"""What an engine folder's `config.json` says of the folder, and the check that the folder is still so."""

import hashlib
import json
import mmap
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import attrs
import numpy as np

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks
from tokenplane_engine.building.config import BuilderConfig
from tokenplane_engine.loading.files import read_json

FORMAT_VERSION = 1
KEY = "tokenplane_engine"
DRAFT = "draft"

_BLOCK, _WINDOW = 1 << 16, 1 << 24


@attrs.frozen(kw_only=True)
class EngineFolder:
    path: Path
    builder: BuilderConfig
    quantization: str | None
    files: Mapping[str, str | None]
    """The checksum of each file of tensors. Text files have none: they may be edited."""
    fingerprint: str
    base_fingerprint: str | None
    """Of the engine that a draft was built into."""

    def verify(self) -> None:
        for name, expected in self.files.items():
            try:
                if not (self.path / name).is_file():
                    raise _damaged(self.path, f"{name} is missing")
                if expected and checksum(self.path / name) != expected:
                    raise _damaged(self.path, f"{name} is not as it was built")
            except OSError as error:
                raise InvalidInputError(f"cannot read {self.path / name}: {error.strerror}") from error

    def draft(self) -> "EngineFolder | None":
        if not (self.path / DRAFT).exists():
            return None
        draft = read_engine(self.path / DRAFT) if (self.path / DRAFT / "config.json").exists() else None
        if draft is None or draft.base_fingerprint != self.fingerprint:
            raise InvalidInputError(
                f"{self.path / DRAFT} was not built into this engine: remove it, or build it with --eagle-draft"
            )
        return draft


def read_engine(folder: Path) -> EngineFolder | None:
    """None if it is an ordinary model folder."""
    if not (folder / "config.json").is_file():
        return None
    raw = read_json(folder / "config.json")
    if KEY not in raw:
        return None
    about = raw[KEY]
    version = about.get("format_version") if isinstance(about, dict) else None
    if checks.is_integer(version) and version > FORMAT_VERSION:
        raise UnsupportedError(
            f"the engine {folder} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade Tokenplane, or build the engine again"
        )
    if version != FORMAT_VERSION or about.get("fingerprint") != _fingerprint(raw):
        raise _damaged(folder, "config.json is not as it was built")
    files = about.get("files")
    if not isinstance(files, dict) or any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in files):
        raise _damaged(folder, "config.json does not list its files")
    try:
        builder = BuilderConfig.from_dict(raw.get("builder_config"))
    except TokenplaneError as error:
        raise _damaged(folder, str(error)) from None
    return EngineFolder(
        path=folder,
        builder=builder,
        quantization=about.get("quantization"),
        files=files,
        fingerprint=about["fingerprint"],
        base_fingerprint=about.get("base_fingerprint"),
    )


def seal(folder: Path, config: Mapping[str, Any], **about: Any) -> None:
    """Write `config.json`, which makes an engine of the files in `folder`."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    files = {name: checksum(folder / name) if name.endswith(".safetensors") else None for name in names}
    raw = {**config, KEY: {"format_version": FORMAT_VERSION, **about, "files": files}}
    raw[KEY]["fingerprint"] = _fingerprint(json.loads(json.dumps(raw)))
    (folder / "config.json").write_text(json.dumps(raw, indent=2) + "\n", encoding="utf-8")


def checksum(path: Path) -> str:
    """The SHA-256 of the sum of each 64 KiB block's 64-bit words, and then of the bytes that are left.

    It finds damage, not forgery, and at the speed of memory: a hash of every byte would double the time to start.
    """
    size, digest = path.stat().st_size, hashlib.sha256()
    whole = size - size % _BLOCK
    with path.open("rb") as file:
        for start in range(0, whole, _WINDOW):
            window = mmap.mmap(file.fileno(), min(_WINDOW, whole - start), access=mmap.ACCESS_READ, offset=start)
            digest.update(np.frombuffer(window, "<u8").reshape(-1, _BLOCK // 8).sum(axis=1).astype("<u8").tobytes())
        file.seek(whole)
        digest.update(file.read())
    return digest.hexdigest()


def _fingerprint(raw: Mapping[str, Any]) -> str:
    """Of the values, so that an editor's BOM or line ends change nothing."""
    content = {**raw, KEY: {key: value for key, value in raw[KEY].items() if key != "fingerprint"}}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _damaged(folder: Path, reason: str) -> InvalidInputError:
    return InvalidInputError(
        f"the engine {folder} is damaged: {reason}. Copy the whole folder again, or build it again"
    )
