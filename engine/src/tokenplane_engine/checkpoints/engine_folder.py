"""What an engine folder's `config.json` says of the folder, and the check that the folder is still so."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import attrs

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks
from tokenplane_engine.checkpoints.builder_config import BuilderConfig
from tokenplane_engine.checkpoints.checksums import checksum, format_1_checksum
from tokenplane_engine.engine_format import ENGINE_KEY
from tokenplane_engine.files import read_json

FORMAT_VERSION = 2
DRAFT = "draft"


@attrs.frozen(kw_only=True)
class EngineFolder:
    path: Path
    format_version: int
    builder: BuilderConfig
    quantization: str | None
    files: Mapping[str, str | None]
    """The checksum of each file as it was built. Format 1 has None for all but the files of tensors."""
    fingerprint: str
    base_fingerprint: str | None
    """Of the engine that a draft was built into."""

    def verify(self) -> None:
        """Check that every file is there, and that no tensor has changed. The other files may be edited."""
        checksum_of = format_1_checksum if self.format_version == 1 else checksum
        for name, expected in self.files.items():
            try:
                if not (self.path / name).is_file():
                    raise _damaged(self.path, f"{name} is missing")
                if holds_tensors(name) and checksum_of(self.path / name) != expected:
                    raise _damaged(self.path, f"{name} is not as it was built")
            except OSError as error:
                raise InvalidInputError(f"cannot read {self.path / name}: {error.strerror}") from error
        if read_engine(self.path) != self:  # The check takes long enough for a build to replace the folder.
            raise InvalidInputError(f"the engine {self.path} was built again while it was opening: try again")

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
    if ENGINE_KEY not in raw:
        return None
    about = raw[ENGINE_KEY]
    version = about.get("format_version") if isinstance(about, dict) else None
    if checks.is_integer(version) and version > FORMAT_VERSION:
        raise UnsupportedError(
            f"the engine {folder} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade Tokenplane, or delete the engine and build it again"
        )
    if version not in (1, FORMAT_VERSION) or about.get("fingerprint") != _fingerprint(raw):
        raise InvalidInputError(
            f"the engine {folder} is damaged: config.json is not as it was built. "
            "Undo the edit, or delete the folder and build it again"
        )
    files = about.get("files")
    if not isinstance(files, dict) or any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in files):
        raise _damaged(folder, "config.json does not list its files")
    try:
        builder = BuilderConfig.from_dict(raw.get("builder_config"))
    except TokenplaneError as error:
        raise _damaged(folder, str(error)) from None
    return EngineFolder(
        path=folder,
        format_version=version,
        builder=builder,
        quantization=about.get("quantization"),
        files=files,
        fingerprint=about["fingerprint"],
        base_fingerprint=about.get("base_fingerprint"),
    )


def seal(folder: Path, config: Mapping[str, Any], **about: Any) -> None:
    """Write `config.json`, which makes an engine of the files in `folder`."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    files = {name: checksum(folder / name) for name in names}
    raw = {**config, ENGINE_KEY: {"format_version": FORMAT_VERSION, **about, "files": files}}
    raw[ENGINE_KEY]["fingerprint"] = _fingerprint(json.loads(json.dumps(raw)))
    (folder / "config.json").write_text(json.dumps(raw, indent=2) + "\n", encoding="utf-8")


def holds_tensors(name: str) -> bool:
    return name.endswith(".safetensors")


def _fingerprint(raw: Mapping[str, Any]) -> str:
    """Of the values, so that an editor's BOM or line ends change nothing."""
    content = {**raw, ENGINE_KEY: {key: value for key, value in raw[ENGINE_KEY].items() if key != "fingerprint"}}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _damaged(folder: Path, reason: str) -> InvalidInputError:
    return InvalidInputError(
        f"the engine {folder} is damaged: {reason}. Copy the whole folder again, or build it again"
    )
