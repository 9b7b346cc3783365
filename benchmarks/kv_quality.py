"""What each dtype of the KV cache costs: mean KL divergence from the model as transformers runs it in float32."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.tables import table
from tokenplane_engine.inspection.forecast import forecast

_DTYPES = ("float16", "int8")


def measure_kv_quality(folder: Path, threads: int) -> dict[str, dict[str, float]]:
    """For each dtype of the cache, with unquantised weights: the divergence in nats, and the bytes of a token."""
    from benchmarks.quality import Reference  # Its torch is not needed to write a report.

    reference = Reference(folder)
    return {
        dtype: {
            "kl": reference.measure_tokenplane(folder, threads, kv_cache_dtype=dtype)["kl"],
            "bytes": forecast(folder, backend="cpu", kv_cache_dtype=dtype)["kv_bytes_per_token"],
        }
        for dtype in _DTYPES
    }


def kv_quality_tables(found: dict[str, dict[str, float]]) -> Iterator[str]:
    rows = ([dtype, f"{cell['kl']:.2g}", f"{cell['bytes']:,}"] for dtype, cell in found.items())
    yield table(["KV cache", "Mean KL", "Bytes a token"], rows)
