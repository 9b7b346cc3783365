"""Memory against a sequence's length, for one model with a sliding window and without it."""

import json
import subprocess
import sys
from pathlib import Path

WINDOW = 256
LENGTHS = (2048, 4096, 8192, 16384)

_GROWTH = """
from tokenplane_engine import LLM, SamplingParams

def resident():
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmRSS"))

llm = LLM({model!r}, backend="cpu", threads={threads}, quantization="int8")
before = resident()
llm.generate([list(range({length} - 64))], SamplingParams(max_tokens=64, ignore_eos=True))
print(resident() - before)
"""


def measure_windows(folder: Path, cache: Path, threads: int) -> dict[str, dict[int, int]]:
    """The resident bytes that one sequence of each length adds to a new engine with default settings."""
    found: dict[str, dict[int, int]] = {}
    for title, window in (("windowed", WINDOW), ("full", None)):
        model = _with_window(folder, cache / f"window-{window}", window)
        found[title] = {}
        for length in LENGTHS:
            script = _GROWTH.format(model=str(model), threads=threads, length=length)
            found[title][length] = int(subprocess.check_output([sys.executable, "-c", script]))
    return found


def _with_window(source: Path, folder: Path, window: int | None) -> Path:
    """Make a Mistral of a Llama's weights. It was not trained with a window, which changes nothing about its memory."""
    folder.mkdir(exist_ok=True)
    for weights in source.glob("model*.safetensors*"):
        (folder / weights.name).unlink(missing_ok=True)
        (folder / weights.name).symlink_to(weights.resolve())
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "mistral", "sliding_window": window, "max_position_embeddings": max(LENGTHS)}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
