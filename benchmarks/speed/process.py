"""An object in a process of its own. Each call to it is a line of JSON, and so is each answer.

An earlier commit's process imports this module too, so it imports nothing of Tokenplane's.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Call = Callable[..., Any]
"""It takes the name of a method, and the method's arguments as keywords."""


@contextmanager
def started(
    module: str, python: Sequence[str] = (sys.executable,), environment: Mapping[str, str] | None = None
) -> Iterator[Call]:
    """Run `module`, which calls `serve`. If the process dies, a call raises `ChildProcessError`."""
    pipe, root = subprocess.PIPE, Path(__file__).resolve().parents[2]
    with subprocess.Popen([*python, "-m", module], cwd=root, env=environment, stdin=pipe, stdout=pipe) as process:
        questions, answers = process.stdin, process.stdout
        assert questions
        assert answers

        def call(method: str, **arguments: Any) -> Any:
            with suppress(BrokenPipeError):
                questions.write(json.dumps([method, arguments]).encode() + b"\n")
                questions.flush()
            if not (answer := answers.readline()):
                raise ChildProcessError(f"its process ended with status {process.wait()} in `{method}`")
            return json.loads(answer)

        try:
            yield call
        finally:
            process.kill()
            with suppress(BrokenPipeError):
                questions.close()


def serve(target: object) -> None:
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # What a library prints must not be taken for an answer.
        for line in sys.stdin:
            method, arguments = json.loads(line)
            print(json.dumps(getattr(target, method)(**arguments)), file=answers, flush=True)
