"""What the benchmark runs, and what we aim for."""

from typing import Any, NamedTuple

VOCABULARY = 128_256
ORDINARY_TOKENS = 128_000
"""The rest are special."""
DEVICE_MS = 5
"""What a step takes on the simulated device: about the time that an H100 needs to read an 8B model."""

_GREEDY = {"temperature": 0}


class Row(NamedTuple):
    title: str
    batch: int
    sampling: dict[str, Any]
    is_streamed: bool = False
    has_turnover: bool = False
    """Requests of varied lengths wait in a queue, so that some end and others start in most steps."""
    device_ms: float = 0
    """Above 0, the row measures how busy the simulated device is. Otherwise it measures the host's time."""


ROWS = {
    "greedy-1": Row("Greedy, batch 1", 1, _GREEDY),
    "greedy-64": Row("Greedy, batch 64", 64, _GREEDY),
    "greedy-256": Row("Greedy, batch 256", 256, _GREEDY),
    "top-p": Row("Top-p, batch 256", 256, {"temperature": 0.8, "top_p": 0.95}),
    "penalties": Row(
        "Penalties and 5 log-probabilities, batch 64",
        64,
        _GREEDY | {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "logprobs": 5},
    ),
    "streamed": Row("Greedy and streamed, batch 256", 256, _GREEDY, is_streamed=True),
    "turnover": Row("Greedy with turnover, batch 256", 256, _GREEDY, has_turnover=True),
    "busy": Row("Greedy, batch 256", 256, _GREEDY, device_ms=DEVICE_MS),
    "turnover-busy": Row("Greedy with turnover, batch 256", 256, _GREEDY, has_turnover=True, device_ms=DEVICE_MS),
}

SHARE_OF_RELEASE = {"greedy-256": 0.2}
"""The most host time that we aim for, as a share of the release's."""
TIMES_GREEDY = {"top-p": 1.25, "penalties": 1.5}
"""The same, as a multiple of the greedy row of the same batch."""
BUSY_SHARE = {"busy": 0.95}
"""The least that we aim for."""
