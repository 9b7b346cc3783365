"""What one step can hold."""

from collections.abc import Callable

import attrs


@attrs.frozen(kw_only=True)
class StepLimits:
    max_sequences: int
    max_rows: int
    """The most rows in a step. Where prefill and decode cannot share a step, the most in one chunk."""
    max_outputs: int
    alignment: int = 1
    ridge_rows: int = 8
    """The rows whose arithmetic takes as long as reading the weights once. A much smaller chunk wastes the device."""
    prefill_fits: Callable[[int, int], bool] | None = None
    """Tells whether so many chunks, padded to a length, fit a step. None if a step may mix prefill and decode."""
