"""16 streaming clients on `tokenplane serve`, beside the same work offline and on llama.cpp's server."""

import http.client
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from benchmarks import llama_cpp_peer
from tokenplane_engine import LLM
from tokenplane_engine.frontends import measure
from tokenplane_engine.frontends.measure import WORKLOADS, Workload
from tokenplane_engine.models.loading import open_tokenizer

BATCH = WORKLOADS["batch"]
SHORT = Workload(title="16 requests of 8 in, 128 out", requests=16, prompt_tokens=8, output_tokens=128)
"""Nearly every token is an event to send, so a server costs most here. The peers do not run it."""
_TRIAL = attrs.evolve(BATCH, prompt_tokens=32, output_tokens=16)
_SETTINGS = [
    ["--flash-attn", flash, unified] for flash in ("on", "off") for unified in ("--kv-unified", "--no-kv-unified")
]

Timer = Callable[[list[list[int]]], float]


def find_llama_server() -> str | None:
    return os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")


def measure_serving(folder: Path, cache: Path, precision: str, threads: int, rounds: int) -> dict[str, Any]:
    """By workload and engine: tokens a second in each round. Engines take turns, on new prompts each round."""
    quantization = None if precision == "16-bit" else precision
    prompts = _prompt_maker(folder)
    ours = [sys.executable, "-m", "tokenplane_engine", "serve", str(folder), "--served-model-name", "model"]
    ours += ["--backend", "cpu", "--threads", str(threads), *(["--quantization", quantization] if quantization else [])]
    gguf, result = llama_cpp_peer.gguf_file(folder, precision, cache), {}
    with ExitStack() as stack:
        timers: dict[Workload, dict[str, Timer]] = {BATCH: {}, SHORT: {}}
        if program := find_llama_server():
            theirs = _llama_server_command(program, gguf, threads)
            setting = max(_SETTINGS, key=lambda setting: _trial([*theirs, *setting], prompts(_TRIAL)))
            result["setting"] = " ".join(setting)
            timers[BATCH]["llama-server"] = partial(_clients, stack.enter_context(_server([*theirs, *setting])), BATCH)
        libraries = [
            partial(llama_cpp_peer.LlamaCpp, gguf, threads=threads, flash_attention=flash, unified=unified)
            for flash, unified in [(True, False), (False, False), (True, True)]
        ]
        best = max(libraries, key=lambda make: _library_trial(make(_TRIAL), prompts(_TRIAL)))
        library = stack.enter_context(closing(best(BATCH)))
        library.warm_up()
        timers[BATCH]["llama.cpp"] = library.tokens_per_second
        llm = stack.enter_context(LLM(folder, backend="cpu", threads=threads, quantization=quantization))
        port = stack.enter_context(_server(ours))
        for workload, own in timers.items():
            own["offline"] = partial(measure.tokens_per_second, llm, workload)
            own["served"] = partial(_clients, port, workload)
        measure.tokens_per_second(llm, _TRIAL, prompts(_TRIAL))
        _clients(port, _TRIAL, prompts(_TRIAL))
        for workload, own in timers.items():
            rates: dict[str, list[float]] = {engine: [] for engine in own}
            for index in range(rounds):
                batch = prompts(workload)
                for engine in list(own)[:: -1 if index % 2 else 1]:
                    rates[engine].append(own[engine](batch))
            result.setdefault("rates", {})[workload.title] = rates
            medians = {engine: round(statistics.median(its)) for engine, its in rates.items()}
            print(f"  {precision}, {workload.title}: {medians}", file=sys.stderr)
    return result


def _prompt_maker(folder: Path) -> Callable[[Workload], list[list[int]]]:
    """Random words of a text. After any random tokens the model may write bad UTF-8, which llama-server fails on."""
    words = open_tokenizer(folder).encode((Path(__file__).parents[1] / "tests/data/passage.txt").read_text())
    rng = np.random.default_rng()
    return lambda workload: rng.choice(words, (workload.requests, workload.prompt_tokens)).tolist()


def _llama_server_command(program: str, gguf: Path, threads: int) -> list[str]:
    """A slot for each client, and none of the caches that distinct prompts could only pay for."""
    context = BATCH.requests * 256
    options = {"--threads": threads, "--threads-batch": threads, "--parallel": BATCH.requests, "--ctx-size": context}
    options |= {"--threads-http": 2 * BATCH.requests, "--cache-ram": 0, "--model": gguf}
    return [program, *(str(word) for pair in options.items() for word in pair), "--offline", "--log-disable"]


def _trial(command: list[str], prompts: list[list[int]]) -> float:
    with _server(command) as port:
        return _clients(port, _TRIAL, prompts)


def _library_trial(peer: llama_cpp_peer.LlamaCpp, prompts: list[list[int]]) -> float:
    with closing(peer):
        peer.warm_up()
        return peer.tokens_per_second(prompts)


@contextmanager
def _server(command: list[str]) -> Iterator[int]:
    """Its port on loopback, once it is healthy."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    quiet = subprocess.DEVNULL
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, env=environment) as process:
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    raise RuntimeError(f"this ended with status {process.returncode}: {' '.join(command)}")
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def _is_healthy(port: int) -> bool:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


def _clients(port: int, workload: Workload, prompts: list[list[int]]) -> float:
    """From before the first connection to the last event."""
    body = {"model": "model", "temperature": 0, "max_tokens": workload.output_tokens, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}

    def client(prompt: list[int]) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            data, headers = json.dumps(body | {"prompt": prompt}), {"content-type": "application/json"}
            connection.request("POST", "/v1/completions", data, headers)
            events = connection.getresponse().read().strip().split(b"\n\n")
        usage = json.loads(events[-2].removeprefix(b"data: ")).get("usage") if len(events) > 1 else None
        if not usage or (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), workload.output_tokens):
            raise RuntimeError(f"the server did other work than was asked: {events[-2:]}")

    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        list(pool.map(client, prompts))
        return measure.counted_tokens(workload) / (time.perf_counter() - start)
