"""Runs a batch job, resuming from wherever its output ends."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from pathlib import Path

import attrs

from tokenplane import InvalidInputError, TokenplaneError
from tokenplane_engine.frontends.batch.answers import answer
from tokenplane_engine.frontends.batch.entries import Entry, read_entries
from tokenplane_engine.frontends.batch.files import DigestedFile, changed, digest_files, stamp_files
from tokenplane_engine.frontends.batch.identity import Identity, identify, name_backend
from tokenplane_engine.frontends.batch.input_file import InputFile
from tokenplane_engine.frontends.batch.output import OutputFile
from tokenplane_engine.frontends.batch.progress import Progress
from tokenplane_engine.frontends.batch.records import Record
from tokenplane_engine.frontends.service import Service, ServiceConfig


@attrs.frozen(kw_only=True)
class Work:
    """Describes what is left of a job. It can be sent to another process."""

    config: ServiceConfig
    identity: Identity
    files: dict[str, DigestedFile]
    input: InputFile
    done: int
    total: int

    def entries(self) -> Generator[Entry, None, None]:
        """Yield the entries that have no record yet."""
        with closing(read_entries(self.input)) as entries:  # From the start, since an earlier line may own an id.
            yield from itertools.islice(entries, self.done, None)

    def open_service(self) -> Service:
        """Start an engine on the same files that the job began with. Once open, it does not read them again."""
        before = stamp_files(self.config, self.files)
        with ExitStack() as guard:
            service = guard.enter_context(Service(self.config))
            service.adapters.freeze()
            for name, stamp in stamp_files(self.config, self.files).items():
                if stamp != before[name]:
                    raise changed(name)
            guard.pop_all()
        return service

    def answer(self, service: Service, entries: Iterable[Entry]) -> Generator[Record, None, None]:
        """Yield the record of each of `entries`, in order."""
        is_given = any(self.config.settings.get(name) for name in ("num_blocks", "kv_cache_memory_bytes", "kv_cache"))
        return answer(service, self.identity.job, entries, cache_is_given=is_given)


Answerer = Callable[[Work], Generator[Record, None, None]]
"""A function that yields the record of each remaining entry, in order."""


def answer_here(work: Work) -> Generator[Record, None, None]:
    """Answer the remaining entries on an engine in this process."""
    with work.open_service() as service, closing(work.entries()) as entries:
        yield from work.answer(service, entries)


def run_job(config: ServiceConfig, source: Path, target: Path, answerer: Answerer = answer_here) -> None:
    """Answer the requests in `source` into `target`, skipping those that an earlier run has answered."""
    config = name_backend(config)
    file = InputFile.find(source)
    if os.path.exists(target) and source.samefile(target):
        raise InvalidInputError(f"{target} is the input: name another output")
    with OutputFile(target) as output:
        total, digest = file.survey()
        files = digest_files(config, ignored={output.path, source.resolve()})
        identity = output.begin(identify(digest, config, files))
        progress = Progress(total)
        with closing(file.lines()) as lines:
            for record in output.resume(identity.job, (number for number, _ in lines)):
                progress.count(record)
        if progress.done < total:
            work = Work(config=config, identity=identity, files=files, input=file, done=progress.done, total=total)
            with progress.shown(), closing(answerer(work)) as records:
                for record in records:
                    output.append(record)
                    progress.count(record)
            if progress.done != total:
                raise TokenplaneError(f"the job ended after {progress.done} of {total} lines: run it again to resume")
    progress.summarize(target)
