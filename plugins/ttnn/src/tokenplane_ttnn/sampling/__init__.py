"""The kernels that turn logits into tokens, so that no row of logits crosses to the host.

ttnn's own `sampling` op has its own generator and sees only the best few columns, so it cannot keep the contract.
"""

from collections.abc import Callable
from typing import Any

from tokenplane import BufferSpec, Purpose, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.sampling.draw import sample
from tokenplane_ttnn.sampling.folding import MAX_WIDTH
from tokenplane_ttnn.sampling.inputs import Input, scatter
from tokenplane_ttnn.sampling.likeliest import log_probabilities, top_k
from tokenplane_ttnn.storage import Mirrored, Rows, Storage

IMPLEMENTATIONS: dict[type[kernels.Kernel], Callable[[Chip, Any], None]] = {
    kernels.Sample: sample,
    kernels.LogProbabilities: log_probabilities,
    kernels.Scatter: scatter,
    kernels.TopK: top_k,
}
STEERED_BY_HOST = (kernels.Sample, kernels.LogProbabilities, kernels.Scatter)
"""What these run depends on what their inputs hold at each launch, so no trace can record them."""


def supports(k: kernels.Kernel) -> bool:
    """Whether a kernel of a class in `IMPLEMENTATIONS` runs on the chip."""
    if isinstance(k, kernels.Scatter):
        return True
    assert isinstance(k, kernels.Sample | kernels.LogProbabilities | kernels.TopK)
    if not isinstance(k.x.handle, Rows) or k.x.shape[1] > MAX_WIDTH:
        return False
    if isinstance(k, kernels.Sample):
        tables = [table for table in (k.counts, k.biases) if table is not None]
        return isinstance(k.out.handle, Rows) and all(isinstance(table.handle, Input) for table in tables)
    if isinstance(k, kernels.TopK) and not isinstance(k.temperatures.handle, Mirrored):
        return False
    return all(isinstance(buffer.handle, Rows) for buffer in k.writes)


def make_storage(chip: Chip, spec: BufferSpec) -> Storage | None:
    """How to hold an input that has no bounds. None for any other buffer."""
    return Input(chip, spec) if spec.purpose is Purpose.INPUT and spec.bounds is None else None
