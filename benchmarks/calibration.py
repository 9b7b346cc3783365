"""Compares calibrated int4 with plain int4, and with llama.cpp's files made with an importance matrix.

All get the same calibration text, and are measured on other text against transformers in float32.
It needs `llama-imatrix` and `llama-quantize` on PATH. What it makes is kept, and used again by the next run.
"""

import argparse
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import llama_cpp_peer
from benchmarks.goal import at_most, goal_list
from benchmarks.models import MODELS
from benchmarks.quality import LENGTH, Reference
from benchmarks.tables import table
from tokenplane import host_threads
from tokenplane_engine import build
from tokenplane_engine.building.calibration.own_text import write_windows
from tokenplane_engine.models.loading import fetch_model, open_tokenizer

_PEER_FORMATS = ("IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K_S", "Q4_K_M")
_SAME_SIZE = 1.02
"""A peer's file competes if it has at most so many times our bytes."""
_TARGET_OVER_PLAIN, _TARGET_OVER_PEER = 0.6, 1.0


class Result(NamedTuple):
    name: str
    nbytes: int
    divergence: float


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["135M", "1.7B"], choices=MODELS)
    parser.add_argument("--text", type=Path, help="the calibration text; by default, SmolLM2-135M writes it")
    parser.add_argument("--threads", type=int, default=host_threads())
    parser.add_argument("--cache", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    for tool in ("llama-imatrix", "llama-quantize"):
        if not shutil.which(tool):
            sys.exit(f"{tool} is not on PATH: install llama.cpp's tools")
    torch.set_num_threads(arguments.threads)
    text = arguments.text or _written_text(arguments.cache)
    for size in arguments.sizes:
        name = MODELS[size].split("/")[-1]
        results = _compare(fetch_model(MODELS[size]), text, arguments.cache / name, arguments.threads)
        print(_markdown(name, *results), flush=True)


def _written_text(cache: Path) -> Path:
    """Half of what `--calibration self` has the smallest model write, as a file that llama.cpp can read too."""
    path = cache / "calibration.txt"
    if not path.exists():
        folder = fetch_model(MODELS["135M"])
        windows = write_windows(folder, "int8", "cpu", LENGTH, lambda _: None)[::2]
        tokenizer = open_tokenizer(folder)
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text("\n\n".join(tokenizer.decode(window.tolist()) for window in windows), encoding="utf-8")
    return path


def _compare(folder: Path, text: Path, cache: Path, threads: int) -> tuple[Result, Result, list[Result]]:
    """Return the results of plain int4, of calibrated int4, and of the peer's files up to the first that is larger."""
    made = cache / f"calibration-{hashlib.sha256(text.read_bytes()).hexdigest()[:8]}"
    made.mkdir(parents=True, exist_ok=True)
    for name, calibration in (("plain", None), ("calibrated", text)):
        if not (made / name).exists():
            build(folder, made / name, quantization="int4", calibration=calibration, pack=False)
    source = llama_cpp_peer.gguf_file(folder, "16-bit", cache, "BF16")
    files = [_peer_file(source, format, text, made, threads) for format in _PEER_FORMATS]

    reference = Reference(folder)
    plain = _result("Tokenplane int4", reference.measure_tokenplane(made / "plain", threads))
    calibrated = _result("Tokenplane int4, calibrated", reference.measure_tokenplane(made / "calibrated", threads))
    peers = []
    for file in sorted(files, key=llama_cpp_peer.weight_bytes):
        peers.append(_result(f"llama.cpp {file.stem}", reference.measure_llama_cpp(file, threads)))
        if peers[-1].nbytes > _SAME_SIZE * calibrated.nbytes:
            break
    return plain, calibrated, peers


def _peer_file(source: Path, format: str, text: Path, folder: Path, threads: int) -> Path:
    """Have llama.cpp quantise `source`, with an importance matrix from the whole of `text`."""
    importance, path, partial = folder / "imatrix.gguf", folder / f"{format}.gguf", folder / "partial.gguf"
    if not importance.exists():
        options = ["-c", LENGTH, "-t", threads, "--process-output", "--parse-special", "--no-ppl"]
        _run("llama-imatrix", "-m", source, "-f", text, "-o", partial, *options)
        partial.rename(importance)
    if not path.exists():
        _run("llama-quantize", "--imatrix", importance, source, partial, format, threads)
        partial.rename(path)
    return path


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")


def _result(name: str, measured: dict[str, float]) -> Result:
    print(f"  {name}: {measured['kl']:.4f}", file=sys.stderr, flush=True)
    return Result(name, int(measured["bytes"]), measured["kl"])


def _markdown(title: str, plain: Result, calibrated: Result, peers: list[Result]) -> str:
    rows = [
        [
            each.name,
            f"{each.nbytes / 1e6:,.1f}",
            f"{each.divergence:.4f}",
            f"{calibrated.divergence / each.divergence:.2f}",
        ]
        for each in (calibrated, plain, *peers)
    ]
    targets = {plain: _TARGET_OVER_PLAIN}
    if same_size := [peer for peer in peers if peer.nbytes <= _SAME_SIZE * calibrated.nbytes]:
        targets[min(same_size, key=lambda peer: peer.divergence)] = _TARGET_OVER_PEER
    goals = [
        at_most(
            "Calibrated int4's divergence", target, {f"over {other.name}": calibrated.divergence / other.divergence}
        )
        for other, target in targets.items()
    ]
    figures = table(["Weights", "MB", "Mean KL", "Calibrated int4 over it"], rows)
    return f"### {title}\n\n{figures}\n\n{goal_list(goals)}\n"


if __name__ == "__main__":
    main()
