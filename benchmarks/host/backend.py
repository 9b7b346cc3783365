"""The cuda backend, with plausible results in the buffers that the engine reads.

It adds work only when a buffer is allocated or a kernel is first routed. A step runs the plugin's own hooks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import tokenplane as tp
from benchmarks.host.driver import Driver
from benchmarks.host.rows import ORDINARY_TOKENS, VOCABULARY
from tokenplane_cuda import CudaBackend

_POOL_ROWS = 16_381  # Both are primes, so that a row of the batch meets all of a pool's rows in turn.
_POOL_ROWS_OF_LOGITS = 31


def _ids(width: int) -> tp.Array:
    """Rows of distinct tokens. As in text, the low ids come most often."""
    first = np.geomspace(256, ORDINARY_TOKENS - 1, _POOL_ROWS).astype(int)
    np.random.default_rng(0).shuffle(first)
    return (first[:, None] + 13 * np.arange(width)) % ORDINARY_TOKENS


def _probabilities(width: int) -> tp.Array:
    """They fall fast enough that no top-p draw needs a token beyond them."""
    return 0.3 * 0.7 ** np.arange(width)[None]


def _log_probabilities(width: int) -> tp.Array:
    return np.log(_probabilities(width))


def _logits(width: int) -> tp.Array:
    return 3 * np.random.default_rng(0).standard_normal((_POOL_ROWS_OF_LOGITS, width), np.float32)


# By name, because an earlier commit lacks some of these kernels.
_OUTPUTS: dict[str, dict[str, Callable[[int], tp.Array]]] = {
    "Argmax": {"out": _ids},
    "Sample": {"out": _ids},
    "TopK": {"out": _ids, "probabilities": _probabilities},
    "LogProbabilities": {"columns": _ids, "out": _log_probabilities},
}


def backend_over(driver: Driver) -> type[tp.Backend]:
    pools: dict[object, tp.Array] = {}

    def set_results(spec: tp.BufferSpec, storage: Any, make: Callable[[int], tp.Array]) -> None:
        layout, width = storage.layout, spec.shape[1] if len(spec.shape) > 1 else 1
        if (key := (make, width, spec.dtype)) not in pools:
            pools[key] = layout.pack(make(width).astype(spec.numpy_dtype).reshape(-1, *spec.shape[1:]))
        driver.set_results(storage.address, layout.nbytes, layout.row_bytes, pools[key])

    class Cuda(CudaBackend):
        contract_version = CudaBackend.contract_version

        @tp.hookimpl
        def allocate(self, spec: tp.BufferSpec) -> Any:
            storage = super().allocate(spec)
            if spec.purpose is tp.Purpose.ACTIVATION and spec.shape[1:] == (VOCABULARY,):
                set_results(spec, storage, _logits)
            return storage

        @tp.hookimpl
        def supports(self, kernel: tp.kernels.Kernel) -> bool:
            if isinstance(kernel, tp.kernels.Embedding):
                driver.set_embeddings(kernel.table.handle.address)
            for field, make in _OUTPUTS.get(type(kernel).__name__, {}).items():
                buffer = getattr(kernel, field)
                set_results(buffer.spec, buffer.handle, make)
            return super().supports(kernel)

    return Cuda
