"""Runs jobs that die, each in a fork of this process so that it starts at once: `MODE MODEL INPUT FOLDER`."""

import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

from tests.support.batch_files import config, echo
from tokenplane import TokenplaneError
from tokenplane_engine.frontends.batch import job, output


def in_fork(function):
    """Its exit code, which is negative for a signal."""
    if not (child := os.fork()):
        code = 2
        try:
            function()
            code = 0
        except TokenplaneError as error:
            print(error, flush=True)
            code = 1
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill_at(count, wanted):
    """Sends this process SIGKILL at that line, of those that it runs in frames that are `wanted`."""
    lines = itertools.count(1)

    def trace(frame, event, _):
        if event == "line" and next(lines) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if wanted(frame.f_code) else None

    sys.settrace(trace)


def every_line(model, source, folder, step=1):
    """A kill at each line that handles the files, in a new job and in one that resumes after a torn record."""
    torn = folder / "torn"
    job.run_job(config(model), source, torn, echo)
    torn.write_bytes(torn.read_bytes()[:-9])
    for kind in ("new", "resumed"):
        for count in itertools.count(1, step):
            target = folder / f"{kind}-{count}.jsonl"
            if kind == "resumed":
                shutil.copy(torn, target)
                shutil.copy(f"{torn}.job", f"{target}.job")

            def run(count=count, target=target):
                kill_at(count, lambda code: code.co_filename == output.__file__)
                job.run_job(config(model), source, target, echo)

            if (code := in_fork(run)) == 0:
                break
            assert code == -signal.SIGKILL


def some_lines(model, source, folder):
    every_line(model, source, folder, step=4)


def again_and_again(model, source, folder):
    """The engine's job is killed a few records further each time, with requests in flight, until it ends."""
    for count in itertools.count(1, 11):

        def run(count=count):
            kill_at(count, lambda code: code is output.OutputFile.append.__code__)
            job.run_job(config(model, max_num_seqs=2), source, folder / "out.jsonl")

        if (code := in_fork(run)) == 0:
            return
        assert code == -signal.SIGKILL
        print("killed", flush=True)


def growing_disk(model, source, folder):
    """The kernel refuses to write past a limit, which is raised until the engine's job ends."""
    target = folder / "out.jsonl"
    for limit in itertools.chain([0, 10, 100], itertools.count(1000, 3456)):

        def run(limit=limit):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            job.run_job(config(model), source, target)

        if (code := in_fork(run)) == 0:
            return
        assert code == 1
        assert not target.exists() or target.read_bytes().endswith(b"}\n")


if __name__ == "__main__":
    model, source, folder = map(Path, sys.argv[2:])
    if "line" not in sys.argv[1]:
        job.run_job(config(model), source, folder / "first")  # So that no fork has anything left to import.
    globals()[sys.argv[1]](model, source, folder)
