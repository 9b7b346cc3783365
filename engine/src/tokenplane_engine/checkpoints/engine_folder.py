"""Reads and writes the record in an engine folder's `config.json`, and checks the folder's files against it."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import attrs
import msgspec

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks
from tokenplane_engine.checkpoints.builder_config import BuilderConfig
from tokenplane_engine.checkpoints.checksums import checksum, format_1_checksum
from tokenplane_engine.engine_format import ENGINE_KEY
from tokenplane_engine.files import check_type, read_json

FORMAT_VERSION = 2
DRAFT = "draft"
PACKED_INDEX = "packed.index"
PACKED_DATA = "packed.bin"
PACKED_FILES = (PACKED_INDEX, PACKED_DATA)


class CalibrationReport(msgspec.Struct, frozen=True):
    """What a calibrated build was given, and what it measured."""

    tokens: int
    held_out_tokens: int
    kl_divergence: float
    """The mean over the held-out tokens, from the unquantised model, in nats."""


class _Record(msgspec.Struct):
    """What `config.json` holds under `ENGINE_KEY`, beside the format's version."""

    fingerprint: str
    files: dict[str, str | None]
    quantization: str | None = None
    calibration: CalibrationReport | None = None
    base_fingerprint: str | None = None


@attrs.frozen(kw_only=True)
class EngineFolder:
    """A built engine, as its `config.json` describes it."""

    path: Path
    format_version: int
    builder: BuilderConfig
    quantization: str | None
    calibration: CalibrationReport | None
    files: Mapping[str, str | None]
    """The checksum of each file as it was built. Format 1 has None for all but the files of tensors."""
    fingerprint: str
    """The hash of `config.json`, which covers the checksums too."""
    base_fingerprint: str | None
    """For a draft, the fingerprint of the engine that it was built into."""

    @property
    def has_packed_weights(self) -> bool:
        """Whether it was built with them. They may have been deleted since."""
        return PACKED_DATA in self.files

    def verify(self, *, packed: bool = False, skip: Collection[str] = ()) -> None:
        """Check that the portable weights are as built, and with `packed` any packed ones too.

        The other files must be there, but may be edited. So must those in `skip`, which are checked later.
        """
        self._check_complete()
        checksum_of = format_1_checksum if self.format_version == 1 else checksum
        for name, expected in self.files.items():
            if name in skip:
                continue
            if name in PACKED_FILES and not (packed and (self.path / name).exists()):
                continue
            try:
                if holds_tensors(name) and checksum_of(self.path / name) != expected:
                    raise self.not_as_built(name)
            except OSError as error:
                raise InvalidInputError(f"cannot read {self.path / name}: {error.strerror}") from error
        self.check_not_replaced()

    def _check_complete(self) -> None:
        """Check that every file is there, apart from the packed weights, without which it still runs."""
        for name in self.files:
            try:
                if name not in PACKED_FILES and not (self.path / name).is_file():
                    raise _damaged(self.path, f"{name} is missing")
            except OSError as error:
                raise InvalidInputError(f"cannot read {self.path / name}: {error.strerror}") from error

    def check_not_replaced(self) -> None:
        """Checking the weights takes long enough for a build to replace the folder."""
        if read_engine(self.path) != self:
            raise InvalidInputError(f"the engine {self.path} was built again since it was opened: open it again")

    def not_as_built(self, name: str) -> InvalidInputError:
        """Return the error for a file that has changed."""
        self.check_not_replaced()
        return _damaged(self.path, f"{name} is not as it was built")

    def draft(self) -> "EngineFolder | None":
        """Return the EAGLE draft that was built into this engine, if there is one."""
        if not (self.path / DRAFT).exists():
            return None
        draft = read_engine(self.path / DRAFT)
        if draft is None or draft.base_fingerprint != self.fingerprint:
            raise InvalidInputError(
                f"{self.path / DRAFT} was not built into this engine: remove it, or build it with --eagle-draft"
            )
        return draft


def read_engine(folder: Path) -> EngineFolder | None:
    """Read an engine folder's record. Return None for an ordinary model folder."""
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
    try:
        record: _Record = check_type(f"{ENGINE_KEY} in config.json", about, _Record)
        builder = BuilderConfig.from_dict(raw.get("builder_config"))
    except TokenplaneError as error:
        raise _damaged(folder, str(error)) from None
    for name in record.files:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise _damaged(folder, f"config.json lists {name!r:.80}, which is outside the folder")
    return EngineFolder(
        path=folder,
        format_version=version,
        builder=builder,
        quantization=record.quantization,
        calibration=record.calibration,
        files=record.files,
        fingerprint=record.fingerprint,
        base_fingerprint=record.base_fingerprint,
    )


def seal(folder: Path, config: Mapping[str, Any], **about: Any) -> None:
    """Write `config.json`, which makes an engine of the files in `folder`."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    files = {name: checksum(folder / name) for name in names}
    raw = {**config, ENGINE_KEY: {"format_version": FORMAT_VERSION, **about, "files": files}}
    _write_config(folder, raw)


def add_to_seal(folder: Path, names: Iterable[str]) -> None:
    """Make more files part of the engine in `folder`."""
    raw = read_json(folder / "config.json")
    raw[ENGINE_KEY]["files"] |= {name: checksum(folder / name) for name in names}
    _write_config(folder, raw)


def _write_config(folder: Path, raw: dict[str, Any]) -> None:
    raw[ENGINE_KEY]["fingerprint"] = _fingerprint(json.loads(json.dumps(raw)))
    (folder / "config.json").write_text(json.dumps(raw, indent=2) + "\n", encoding="utf-8")


def holds_tensors(name: str) -> bool:
    return name.endswith(".safetensors") or name in PACKED_FILES


def _fingerprint(raw: Mapping[str, Any]) -> str:
    """Hash a configuration's values, and not its text, so that an editor's BOM or line ends change nothing."""
    record = {key: value for key, value in raw[ENGINE_KEY].items() if key != "fingerprint"}
    content = {**raw, ENGINE_KEY: record}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _damaged(folder: Path, reason: str) -> InvalidInputError:
    return InvalidInputError(
        f"the engine {folder} is damaged: {reason}. Copy the whole folder again, or build it again"
    )
