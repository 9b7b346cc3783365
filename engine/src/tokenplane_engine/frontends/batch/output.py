"""Writes a job's output, and the job file beside it.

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


class OutputFile:
    """Appends records to the output file, which it locks against other jobs.

    If it created the file, and the job fails before the first record, it removes the file again.
    """

    def __init__(self, path: Path) -> None:
        self._given_path = path
        self.path = Path(os.path.realpath(path))
        self._job_file = Path(f"{self.path}.job")
        self._is_new = not os.path.lexists(self.path)
        if os.path.exists(path) and not os.path.isfile(path):
            raise InvalidInputError(f"{path} is not a regular file, which a job needs so that it can resume")
        with contextlib.ExitStack() as guard:
            with self._os_errors("open"):
                self._file = guard.enter_context(self.path.open("a+b", buffering=0))
                self._lock()
                self._size = self._file.seek(0, os.SEEK_END)
                self._earlier = self._read_job_file()
            guard.pop_all()
        self._last_sync = time.monotonic()

    def begin(self, identity: Identity) -> Identity:
        """Write the job file, or check that it is this job's. Returns the identity that the job file holds."""
        if self._earlier is None:
            with self._os_errors("write", self._job_file):
                self._write_job_file(identity)
            return identity
        differences = list(identity.differences(self._earlier))
        if differences:
            raise self._refusal(f"was begun with {' and '.join(differences)}", "run it as it was begun, ")
        return self._earlier

    def resume(self, job: str, lines: Iterable[int]) -> Iterator[Record]:
        """Yield the records that are done, checked against the numbers of the input's `lines`.

        A last record that a crash cut short is removed, so the file is then ready for the next one.
        """
        expected_lines = iter(lines)
        valid_bytes = 0
        number = 0
        with self._os_errors("resume"), open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            while valid_bytes < self._size:
                number += 1
                line = next(expected_lines, None)
                if line is None:
                    raise self._differs_at(number)
                start = record_start(job, line)
                data = file.readline(len(start))
                if data == start:  # Only then is the rest worth reading, for a foreign line may be of any length.
                    data += file.readline()
                record = read_record(data) if data.startswith(start) and data.endswith(b"\n") else None
                if record:
                    valid_bytes += len(data)
                    yield record
                elif _is_torn(data, start) and _rest_is_zeros(file):
                    self._file.truncate(valid_bytes)
                    self._size = valid_bytes
                else:
                    raise self._differs_at(number)

    def append(self, record: Record) -> None:
        """Write one record. If that fails, cut the file back to its last whole record."""
        with self._os_errors("write", remedy=": mend that, then run the same command to resume"):
            try:
                rest = memoryview(record.data)
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                with contextlib.suppress(OSError):
                    self._file.truncate(self._size)
                raise
            self._size += len(record.data)
            if time.monotonic() - self._last_sync > _SYNC_SECONDS:
                self._sync()

    def __enter__(self) -> "OutputFile":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._file:
            if not failure:
                with self._os_errors("write"):
                    self._sync()
            elif self._is_new and not self._size:
                for path in (self._job_file, self.path):
                    with contextlib.suppress(OSError):
                        path.unlink()

    def _lock(self) -> None:
        """Lock the file against other jobs. The kernel holds the lock, so it ends however the process ends."""
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._is_in_place():
                return
        raise TokenplaneError(f"another job is writing {self._given_path}: wait for it, or name another output")

    def _is_in_place(self) -> bool:
        return self.path.exists() and os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())

    def _sync(self) -> None:
        if not self._is_in_place():
            raise TokenplaneError(f"{self._given_path} was moved or deleted while the job was writing it")
        os.fsync(self._file.fileno())
        self._last_sync = time.monotonic()

    def _read_job_file(self) -> Identity | None:
        """Return the identity of the job that began the output, or None if there is no record to resume from."""
        data = b""
        if self._job_file.is_file():
            with self._job_file.open("rb") as file:
                data = file.read(_MAX_JOB_FILE_BYTES)
        elif os.path.lexists(self._job_file):
            data = b"?"  # Something else has that name, and it is refused below like any foreign file.
        if not self._size:
            if data.startswith(_JOB_FILE_START) or _is_torn(data, _JOB_FILE_START):
                return None
            if self._is_new:
                self.path.unlink()
            raise InvalidInputError(f"{self._job_file} exists, and is no job file: move it, or name another output")
        if not data:
            raise self._refusal(f"exists, and no job file {self._job_file.name} shows it to be a job's output")
        try:
            fields = json.loads(data)
            version = fields.pop(_VERSION_KEY)
            if version != FORMAT_VERSION:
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
            folder = os.open(self.path.parent, os.O_RDONLY)
            guard.callback(os.close, folder)
            os.fsync(folder)

    def _differs_at(self, line: int) -> InvalidInputError:
        return self._refusal(f"differs from what its job wrote, at line {line}", "cut it before that line, ")

    def _refusal(self, cause: str, remedy: str = "") -> InvalidInputError:
        return InvalidInputError(
            f"{self._given_path} {cause}: {remedy}name another output, or delete it to start again"
        )

    @contextlib.contextmanager
    def _os_errors(self, action: str, path: Path | None = None, remedy: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TokenplaneError(f"cannot {action} {path or self._given_path} ({error.strerror}){remedy}") from error


def _is_torn(data: bytes, start: bytes) -> bool:
    """Return whether `data` is a line with that start, cut short. After a power cut, zeros may stand for the rest."""
    return b"\n" not in data and start.startswith(data.rstrip(b"\0")[: len(start)])


def _rest_is_zeros(file: IO[bytes]) -> bool:
    while piece := file.read(1 << 16):
        if piece.strip(b"\0"):
            return False
    return True
