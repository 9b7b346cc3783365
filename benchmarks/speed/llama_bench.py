"""Any build or fork of llama.cpp as an engine of the comparison, through its `llama-bench` program."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import attrs

from benchmarks.models import Model
from benchmarks.speed.own_engines import GgufMaker
from benchmarks.speed.work import Job, Sample, Setting, Timer, file_settings, file_type
from tokenplane_engine.frontends.measure import Workload, counted_tokens

FORM = "NAME=PATH [ARGUMENTS] [-- BATCHED_ARGUMENTS]"

_BATCHED = "llama-batched-bench"
_BATCHED_ROW = re.compile(r"^\|(?: *[\d.]+ *\|){8} *([\d.]+) *\| *[\d.]+ *\|$", re.MULTILINE)
"""A row of that program's table. The last column but one is the seconds in all."""


@attrs.frozen(kw_only=True)
class LlamaBench:
    name: str
    program: Path
    arguments: list[str]
    batched_arguments: list[str]
    """For the `llama-batched-bench` beside it, which spells some options differently."""
    threads: int
    gguf: GgufMaker
    kind = "peer"

    @classmethod
    def parse(cls, text: str, threads: int, gguf: GgufMaker) -> "LlamaBench":
        """Read `FORM`. Without "--", both programs get the same arguments."""
        name, _, command = text.partition("=")
        words = shlex.split(command)
        if not name or not words:
            raise ValueError(f"{text!r} is not of the form {FORM}")
        if not (program := shutil.which(Path(words[0]).expanduser())):
            raise ValueError(f"{words[0]} is not a program that can be run")
        arguments = batched = words[1:]
        if "--" in words:
            arguments, batched = words[1 : words.index("--")], words[words.index("--") + 1 :]
        path = Path(program).absolute()
        return cls(name=name, program=path, arguments=arguments, batched_arguments=batched, threads=threads, gguf=gguf)

    def weights_for(self, model: Model, weights: str) -> str | None:
        return weights

    def settings(self, weights: str, workload: Workload) -> list[Setting]:
        if workload.requests > 1 and not self.program.with_name(_BATCHED).exists():
            return []
        return file_settings(weights)

    @contextmanager
    def start(self, model: Model, weights: str, least_seconds: float) -> Iterator[Timer]:
        """Each run of the program loads the model anew, and does its own warm-up."""

        def timer(jobs: list[Job]) -> list[Sample]:
            by_file: dict[Path, list[Workload]] = {}
            files = [self.gguf(model, file_type(weights, setting)) for _, setting in jobs]
            for file, (workload, _) in zip(files, jobs, strict=True):
                by_file.setdefault(file, []).append(workload)
            rates = {file: self._rates(file, workloads) for file, workloads in by_file.items()}
            return [{"rate": rates[file][workload]} for file, (workload, _) in zip(files, jobs, strict=True)]

        yield timer

    def _rates(self, file: Path, workloads: list[Workload]) -> dict[Workload, float]:
        rates, short = {}, []
        for workload in workloads:
            if workload.requests > 1:
                rates[workload] = self._batch(file, workload)
            elif workload.decode_only and workload.prompt_tokens > 1:
                rates[workload] = self._long_decode(file, workload)
            else:
                short.append(workload)
        if short:
            rates |= self._short(file, short)
        return rates

    def _short(self, file: Path, workloads: list[Workload]) -> dict[Workload, float]:
        """Time prefill and decode with one load of the model."""
        tests = {each: (0, each.output_tokens) if each.decode_only else (each.prompt_tokens, 0) for each in workloads}
        prompts, outputs = (",".join(map(str, counts)) for counts in zip(*tests.values(), strict=True))
        found = self._bench(file, "-p", prompts, "-n", outputs)
        rates = {(test["n_prompt"], test["n_gen"]): float(test["avg_ts"]) for test in found}
        return {workload: rates[test] for workload, test in tests.items()}

    def _long_decode(self, file: Path, workload: Workload) -> float:
        depth, outputs = workload.prompt_tokens - 1, workload.output_tokens
        usage = subprocess.run([self.program, "--help"], capture_output=True, text=True, errors="replace").stdout
        if "--n-depth" in usage:
            (test,) = self._bench(file, "-p", 0, "-n", outputs, "-d", depth)
        else:  # ik_llama.cpp has another option for it.
            (test,) = self._bench(file, "-p", 0, "-n", 0, "-gp", f"{depth},{outputs}")
        return float(test["avg_ts"])

    def _batch(self, file: Path, workload: Workload) -> float:
        steps = workload.output_tokens - 1  # The prefill gives the first token.
        context = workload.requests * (workload.prompt_tokens + workload.output_tokens)
        options = ["-m", file, "-t", self.threads, "-tb", self.threads, "-c", context]
        options += ["-npp", workload.prompt_tokens, "-ntg", steps, "-npl", workload.requests]
        done = _run([self.program.with_name(_BATCHED), *options, *self.batched_arguments])
        if not (row := _BATCHED_ROW.search(f"{done.stdout}\n{done.stderr}")):
            raise ChildProcessError(f"{_BATCHED} printed no row of results")
        return counted_tokens(workload) / float(row[1])

    def _bench(self, file: Path, *options: object) -> list[dict[str, float]]:
        done = _run([self.program, "-m", file, "-t", self.threads, "-r", 1, "-o", "json", *options, *self.arguments])
        try:
            return json.loads(done.stdout)
        except ValueError:
            raise ChildProcessError(f"{self.program} printed no JSON, but: {done.stdout[-300:]}") from None


def _run(command: list[object]) -> subprocess.CompletedProcess[str]:
    words = list(map(str, command))
    with tempfile.TemporaryDirectory() as folder:  # Some builds write a log where they run.
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ChildProcessError(f"{shlex.join(words)} ended with status {done.returncode}: {done.stderr[-300:]}")
    return done
