"""Compares calibrated int4 with plain int4, and with llama.cpp's files made with an importance matrix.

All get the same calibration text, and are measured on other text against transformers in float32.
It needs `llama-imatrix` and `llama-quantize` on PATH. What it makes is kept, and used again by the next run.
"""

import argparse
import hashlib
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
import transformers

from benchmarks import llama_cpp_peer
from benchmarks.models import MODELS
from benchmarks.quality import _LENGTH, _PASSAGE, _LogitsTap
from tokenplane import Array, host_threads
from tokenplane_engine import LLM, SamplingParams, build
from tokenplane_engine.frontends.measure import Workload
from tokenplane_engine.models.loading import fetch_model, read_model

_TEXT = Path(__file__).with_name("calibration_text.txt")
"""SmolLM2-1.7B-Instruct wrote it from 32 openings. It shares nothing with the texts that are measured."""
_PEER_FORMATS = ("IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K_S", "Q4_K_M")
_SAME_SIZE = 1.02
"""A peer's file competes if it has at most so many times our bytes."""
_TARGET_OVER_PLAIN, _TARGET_OVER_PEER = 0.6, 1.0


class Result(NamedTuple):
    name: str
    nbytes: int
    divergence: float


class Reference:
    """The unquantised model's predictions for the texts of `quality.py`."""

    def __init__(self, folder: Path) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        texts = [_PASSAGE.read_text(), *(topics[name] for name in ("exceptions", "execmodel", "import"))]
        self.samples = [tokenizer(text).input_ids[:_LENGTH] for text in texts]
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            self._truth = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in self.samples]).log_softmax(-1)

    def divergence(self, logits: list[Array]) -> float:
        found = torch.from_numpy(np.concatenate(logits)).log_softmax(-1)
        return float((self._truth.exp() * (self._truth - found)).sum(dtype=torch.float64) / len(found))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["135M", "1.7B"], choices=MODELS)
    parser.add_argument("--text", type=Path, default=_TEXT, help="the calibration text")
    parser.add_argument("--threads", type=int, default=host_threads())
    parser.add_argument("--cache", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    for tool in ("llama-imatrix", "llama-quantize"):
        if not shutil.which(tool):
            sys.exit(f"{tool} is not on PATH: install llama.cpp's tools")
    torch.set_num_threads(arguments.threads)
    for size in arguments.sizes:
        name = MODELS[size].split("/")[-1]
        results = _compare(fetch_model(MODELS[size]), arguments.text, arguments.cache / name, arguments.threads)
        print(_markdown(name, *results), flush=True)


def _compare(folder: Path, text: Path, cache: Path, threads: int) -> tuple[Result, Result, list[Result]]:
    """Return the results of plain int4, of calibrated int4, and of the peer's files up to the first that is larger."""
    made = cache / f"calibration-{hashlib.sha256(text.read_bytes()).hexdigest()[:8]}"
    made.mkdir(parents=True, exist_ok=True)
    for name, calibration in (("plain", None), ("calibrated", text)):
        if not (made / name).exists():
            build(folder, made / name, quantization="int4", calibration=calibration)
    source = llama_cpp_peer.gguf_file(folder, "16-bit", cache, "BF16")
    files = [_peer_file(source, format, text, made, threads) for format in _PEER_FORMATS]

    reference = Reference(folder)
    plain = _measure_engine("Tokenplane int4", made / "plain", reference, threads)
    calibrated = _measure_engine("Tokenplane int4, calibrated", made / "calibrated", reference, threads)
    peers = []
    for file in sorted(files, key=llama_cpp_peer.weight_bytes):
        peers.append(_measure_peer(file, reference, threads))
        if peers[-1].nbytes > _SAME_SIZE * calibrated.nbytes:
            break
    return plain, calibrated, peers


def _peer_file(source: Path, format: str, text: Path, folder: Path, threads: int) -> Path:
    """Have llama.cpp quantise `source`, with an importance matrix from the whole of `text`."""
    importance, path, partial = folder / "imatrix.gguf", folder / f"{format}.gguf", folder / "partial.gguf"
    if not importance.exists():
        options = ["-c", _LENGTH, "-t", threads, "--process-output", "--no-ppl"]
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


def _measure_engine(name: str, engine: Path, reference: Reference, threads: int) -> Result:
    tap = _LogitsTap()
    with LLM(engine, backend="cpu", threads=threads, extensions=[tap]) as llm:
        for ids in reference.samples:
            llm.generate([ids], SamplingParams(temperature=0, repetition_penalty=1, max_tokens=1, prompt_logprobs=0))
    nbytes = sum(tensor.nbytes for tensor in set(read_model(engine).tensors.values()))
    return _noted(Result(name, nbytes, reference.divergence(tap.rows)))


def _measure_peer(file: Path, reference: Reference, threads: int) -> Result:
    workload = Workload(title="", prompt_tokens=_LENGTH, output_tokens=1)
    # Without flash attention it keeps float32 sums, which is its more exact setting.
    with closing(llama_cpp_peer.LlamaCpp(file, workload, threads, flash_attention=False, unified=False)) as peer:
        divergence = reference.divergence([peer.logits(ids)[:-1] for ids in reference.samples])
    return _noted(Result(f"llama.cpp {file.stem}", llama_cpp_peer.weight_bytes(file), divergence))


def _noted(result: Result) -> Result:
    print(f"  {result.name}: {result.divergence:.4f}", file=sys.stderr, flush=True)
    return result


def _markdown(title: str, plain: Result, calibrated: Result, peers: list[Result]) -> str:
    same_size = [peer for peer in peers if peer.nbytes <= _SAME_SIZE * calibrated.nbytes]
    targets = {plain: _TARGET_OVER_PLAIN}
    if same_size:
        targets[min(same_size, key=lambda peer: peer.divergence)] = _TARGET_OVER_PEER
    lines = [f"### {title}", "", "| Weights | MB | Mean KL | Calibrated int4 over it | Target |", "|---" * 5 + "|"]
    for result in (calibrated, plain, *peers):
        ratio = calibrated.divergence / result.divergence
        target = ""
        if result in targets:
            target = f"{targets[result]} (missed)" if ratio > targets[result] else f"{targets[result]}"
        lines.append(
            f"| {result.name} | {result.nbytes / 1e6:,.1f} | {result.divergence:.4f} | {ratio:.2f} | {target} |"
        )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main()
