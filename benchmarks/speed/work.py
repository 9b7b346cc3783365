"""What is timed, and what an engine must offer to be timed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from benchmarks.models import PRECISIONS, Model
from tokenplane_engine.frontends.measure import Workload

OURS = "Tokenplane"
GGUF = "Q4_K_M"
"""The weights that every engine reads from the same GGUF file."""
WEIGHTS = (*PRECISIONS, GGUF)

WORK = {
    "decode": Workload(title="Decode", prompt_tokens=1, output_tokens=32, decode_only=True),
    "prefill": Workload(title="Prefill of 512", prompt_tokens=512, output_tokens=1),
    "batch": Workload(title="8 requests", requests=8, prompt_tokens=32, output_tokens=32),
    # All of the prompt but its last token is whole blocks, so that the prefix cache leaves nothing to prefill.
    "long": Workload(title="Decode after 7,040", prompt_tokens=7041, output_tokens=64, decode_only=True),
}
SHORT_WORK = ("decode", "prefill", "batch")

Setting = dict[str, Any]
"""The options of an engine that a trial chooses among."""
Job = tuple[Workload, Setting]
Sample = dict[str, float]
"""One timing: its "rate" in tokens a second. Ours also has the machine's "limit", and its "share" of that."""
Timer = Callable[[list[Job]], list[Sample]]
"""It gives a sample for each job, or raises `ChildProcessError`."""


class Engine(Protocol):
    name: str
    kind: str
    """Either "ours", "earlier" or "peer"."""

    def weights_for(self, model: Model, weights: str) -> str | None:
        """Return the weights with which it competes in the rows of `weights`, or None if it does not."""

    def settings(self, weights: str, workload: Workload) -> list[Setting]:
        """Return the settings that are worth a trial. With none, it does not run this work."""

    def start(self, model: Model, weights: str, least_seconds: float) -> AbstractContextManager[Timer]:
        """Start the engine, which is in memory until the context ends. Shorter timings may be repeated."""


def file_settings(weights: str) -> list[Setting]:
    """Return the choices of GGUF file that llama.cpp and its relatives have for `weights`."""
    if weights == "16-bit":
        return [{"file_type": "F16"}, {"file_type": "BF16"}]
    return [{}]


def file_type(weights: str, setting: Setting) -> str:
    if weights == "16-bit":
        return setting["file_type"]
    return {"int8": "Q8_0", "int4": "Q4_0", GGUF: GGUF}[weights]
