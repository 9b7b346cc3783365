"""Runs the rows on this checkout and on an earlier commit in turn, so that both meet the same load on the machine."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.host import driver
from benchmarks.host.model import save_model
from benchmarks.host.rows import ROWS
from benchmarks.release import RELEASE, extract

STEPS = 64
"""How many are measured in a round, by default."""

_ROOT = Path(__file__).resolve().parents[2]
_BUILD = _ROOT / "build" / "cuda"
_SOURCES = ("core/src", "engine/src", "plugins/cuda/src")


def measure_host(
    rounds: int, *, rows: Sequence[str] = tuple(ROWS), against: str | None = RELEASE, steps: int = STEPS
) -> dict[str, Any]:
    """For each row, the figures of every round of this checkout ("current") and of the commit `against` ("earlier")."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as workers:
        trees = {"current": _ROOT}
        if against:
            trees["earlier"] = extract(against, Path(folder) / "earlier", _SOURCES)
        save_model(Path(folder))
        asks = {version: workers.enter_context(_worker(tree, Path(folder), steps)) for version, tree in trees.items()}
        found: dict[str, Any] = {row: {version: [] for version in asks} for row in rows}
        for round in range(rounds):
            print(f"  round {round + 1} of {rounds}", file=sys.stderr)
            for row in found:
                for version, ask in asks.items():
                    found[row][version].append(ask("measure", row))
    return {"against": against, "rows": found}


def profile_host(rows: Sequence[str], steps: int) -> Iterator[str]:
    """For each row, cProfile's report on the engine's thread, over the steps that would be measured."""
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        with _worker(_ROOT, Path(folder), steps) as ask:
            for row in rows:
                yield f"{row}, over {steps} steps:\n{ask('profile', row)}"


@contextmanager
def _worker(tree: Path, model: Path, steps: int) -> Iterator[Callable[[str, str], Any]]:
    """Start a worker on the sources in `tree`, and give the function that asks it to measure or profile a row."""
    path = os.pathsep.join(str(tree / source) for source in _SOURCES)
    environment = {"TOKENPLANE_CUDA_CACHE": str(_BUILD / "kernels"), **os.environ, "PYTHONPATH": path}
    command = [sys.executable, "-m", "benchmarks.host.worker", *map(str, (tree, driver.build(_BUILD), model, steps))]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=_ROOT, env=environment, stdin=pipe, stdout=pipe, bufsize=0) as process:

        def ask(action: str, row: str) -> Any:
            assert process.stdin
            assert process.stdout
            process.stdin.write(f"{action} {row}\n".encode())
            if not (answer := process.stdout.readline()):
                raise RuntimeError(f"the engine of {tree} failed on the row {row}")
            return json.loads(answer)

        yield ask
