"""A job's output, and the job file beside it.

The output is its own journal: it holds one record for each entry, in order, so its whole lines are what is done.
The job file holds the job's `Identity`. It reaches the disk before the first record, and then never changes.
"""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import attrs

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine.frontends.batch.identity import Identity
from tokenplane_engine.frontends.batch.records import Record, read_record, record_start

FORMAT_VERSION = 1
_VERSION_KEY = "tokenplane_batch_format"
_JOB_FILE_START = f'{{"{_VERSION_KEY}":'.encode()
_MAX_JOB_FILE_BYTES = 16 << 20
_SYNC_SECONDS = 5.0


class Output:
    """Holds the file against other jobs. If it made the file, and the job fails with no record, it removes it."""

    def __init__(self, path: Path) -> None:
        self._shown = path
        self.path = Path(os.path.realpath(path))
        self._job_file = Path(f"{self.path}.job")
        self._made = not os.path.lexists(self.path)
        if os.path.exists(path) and not os.path.isfile(path):
            raise InvalidInputError(f"{path} is not a regular file, which a job needs so that it can resume")
        with contextlib.ExitStack() as guard:
            with self._failing_as("open"):
                self._file = guard.enter_context(self.path.open("a+b", buffering=0))
                self._lock()
                self._size = self._file.seek(0, os.SEEK_END)
                self._earlier = self._read_job_file()
            guard.pop_all()
        self._synced = time.monotonic()

    def begin(self, identity: Identity) -> Identity:
        """Write the job file, or check that it is this job's. Returns the identity that the job file holds."""
        if self._earlier is None:
            with self._failing_as("write", self._job_file):
                self._write_job_file(identity)
            return identity
        if differences := list(identity.differences(self._earlier)):
            raise self._refusal(f"was begun with {' and '.join(differences)}", "run it as it was begun, ")
        return self._earlier

    def resume(self, job: str, lines: Iterable[int]) -> Iterator[Record]:
        """The records that are done, checked against the input's `lines`. Then it is ready for the next."""
        whole, expected = 0, iter(lines)
        with self._failing_as("resume"), open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            number = 0
            while whole < self._size:
                number += 1
                start = record_start(job, line) if (line := next(expected, None)) else None
                data = file.readline(len(start or b""))
                data += file.readline() if data == start else b""
                if data.endswith(b"\n") and start and data.startswith(start) and (record := read_record(data)):
                    whole += len(data)
                    yield record
                elif start and _is_torn(data, start) and not any(piece.strip(b"\0") for piece in _pieces(file)):
                    self._file.truncate(whole)
                    self._size = whole
                else:
                    raise self._refusal(
                        f"differs from what its job wrote, at line {number}", "cut it before that line, "
                    )

    def append(self, record: Record) -> None:
        with self._failing_as("write", remedy=": mend that, then run the same command to resume"):
            try:
                rest = memoryview(record.data)
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                with contextlib.suppress(OSError):
                    self._file.truncate(self._size)
                raise
            self._size += len(record.data)
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                self._sync()

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._file:
            if not failure:
                with self._failing_as("write"):
                    self._sync()
            elif self._made and not self._size:
                for path in (self._job_file, self.path):
                    with contextlib.suppress(OSError):
                        path.unlink()

    def _lock(self) -> None:
        """The kernel holds the lock, so it ends with the process however that ends."""
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._in_place():
                return
        raise TokenplaneError(f"another job is writing {self._shown}: wait for it, or name another output")

    def _in_place(self) -> bool:
        return self.path.exists() and os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())

    def _sync(self) -> None:
        if not self._in_place():
            raise TokenplaneError(f"{self._shown} was moved or deleted while the job was writing it")
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _read_job_file(self) -> Identity | None:
        """None if there is no record, and so nothing to resume."""
        data = b""
        if self._job_file.is_file():
            with self._job_file.open("rb") as file:
                data = file.read(_MAX_JOB_FILE_BYTES)
        elif os.path.lexists(self._job_file):
            data = b"?"
        if not self._size:
            if data.startswith(_JOB_FILE_START) or _is_torn(data, _JOB_FILE_START):
                return None
            if self._made:
                self.path.unlink()
            raise InvalidInputError(f"{self._job_file} exists, and is no job file: move it, or name another output")
        if not data:
            raise self._refusal(f"exists, and no job file {self._job_file.name} shows it to be a job's output")
        try:
            fields = json.loads(data)
            if (version := fields.pop(_VERSION_KEY)) != FORMAT_VERSION:
                raise UnsupportedError(
                    f"{self._job_file} has format {version!r:.20}, and this release reads format {FORMAT_VERSION}: "
                    "resume with the release that began the job"
                )
            return Identity(**fields)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._refusal(f"cannot be resumed, because {self._job_file.name} is damaged") from None

    def _write_job_file(self, identity: Identity) -> None:
        with self._job_file.open("w", encoding="ascii") as file:
            print(json.dumps({_VERSION_KEY: FORMAT_VERSION, **attrs.asdict(identity)}), file=file, flush=True)
            os.fsync(file.fileno())
        with contextlib.suppress(OSError), contextlib.ExitStack() as guard:  # Not every file system syncs a folder.
            guard.callback(os.close, folder := os.open(self.path.parent, os.O_RDONLY))
            os.fsync(folder)

    def _refusal(self, cause: str, remedy: str = "") -> InvalidInputError:
        return InvalidInputError(f"{self._shown} {cause}: {remedy}name another output, or delete it to start again")

    @contextlib.contextmanager
    def _failing_as(self, action: str, path: Path | None = None, remedy: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TokenplaneError(f"cannot {action} {path or self._shown} ({error.strerror}){remedy}") from error


def _is_torn(data: bytes, start: bytes) -> bool:
    """Whether it is a line with that start, cut short. After a power cut, zeros may stand for the rest."""
    return b"\n" not in data and start.startswith(data.rstrip(b"\0")[: len(start)])


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(1 << 16), b"")
