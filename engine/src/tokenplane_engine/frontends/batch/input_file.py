"""Reads the lines of an input file as people save it: in any Unicode encoding, with a BOM, with any line ends."""

import hashlib
import io
import json
import os
import stat
from collections.abc import Generator
from pathlib import Path

import attrs

from tokenplane import InvalidInputError

MAX_LINE_BYTES = 16 << 20


@attrs.frozen(kw_only=True)
class InputFile:
    """Identifies a file as it was when it was found. Reading it fails once it has changed."""

    path: Path
    stamp: tuple[int, ...]

    @classmethod
    def find(cls, path: Path) -> "InputFile":
        """Return the file at `path`, which must be a regular file."""
        try:
            status = path.stat()
        except OSError as error:
            raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
        if not stat.S_ISREG(status.st_mode):
            raise InvalidInputError(f"{path} is not a regular file, which a job needs because it reads its input twice")
        return cls(path=path.absolute(), stamp=_stamp(status))

    def lines(self) -> Generator[tuple[int, bytes | None], None, None]:
        """Yield the number of each line that is not blank, and its text in UTF-8, or None if it is too long."""
        try:
            with self.path.open("rb") as file:
                encoding = json.detect_encoding(file.read(4))
                file.seek(0)
                # A bad byte passes through, so that it spoils only its own line.
                errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
                with io.TextIOWrapper(file, encoding, errors) as text:
                    number = 0
                    while True:
                        line = _read_line(text)
                        if _stamp(os.fstat(file.fileno())) != self.stamp:
                            raise InvalidInputError(f"{self.path} changed while the job was reading it")
                        if line == "":
                            return
                        number += 1
                        if line is None:
                            yield number, None
                            continue
                        data = line.lstrip("\ufeff").strip().encode("utf-8", errors)  # `cat` keeps BOMs.
                        if data:
                            yield number, data if len(data) <= MAX_LINE_BYTES else None
        except OSError as error:
            raise InvalidInputError(f"cannot read {self.path}: {error.strerror}") from error
        except UnicodeError as error:
            raise InvalidInputError(f"{self.path} is not Unicode text ({error}): save it as UTF-8") from error

    def survey(self) -> tuple[int, str]:
        """Return the number of lines, and a digest of them that the encoding and the line ends do not affect."""
        count = 0
        digest = hashlib.sha256()
        for number, data in self.lines():
            count += 1
            digest.update(b"%d %b\n" % (number, data or b""))
        return count, digest.hexdigest()


def _read_line(text: io.TextIOBase) -> str | None:
    """Return the next line, or "" at the end. Skip a line that is too long, piece by piece, and return None."""
    line = text.readline(MAX_LINE_BYTES + 1)
    if len(line) <= MAX_LINE_BYTES or line.endswith("\n"):
        return line
    while line and not line.endswith("\n"):
        line = text.readline(1 << 16)
    return None


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
