"""Runs one graph in ONNX Runtime. It is a separate program, so that a crash or a huge allocation ends only it.

Its argument is a folder with graph.onnx, and job.json, which says where each input is. It writes logits.npy there.
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

CANNOT_RUN = 3
"""The exit status where the graph may be sound, but this release of ONNX Runtime lacks something for it."""

_UNSUPPORTED_SIGNS = ("NOT_IMPLEMENTED", "official support for domain")
"""Words in an error of ONNX Runtime that mean `CANNOT_RUN`."""


def main(folder: Path) -> int:
    """Run the job in `folder`, and return the exit status."""
    import numpy as np
    import onnxruntime  # type: ignore[import-untyped]

    job = json.loads((folder / "job.json").read_text())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = job["threads"]
    # The graph runs as it is written and in its order, so that one widened weight is alive at a time.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = options.enable_mem_reuse = options.enable_cpu_mem_arena = False
    feeds: dict[str, Any] = {}
    for name, (path, offset, shape, width, element) in job["inputs"].items():
        dtype = f"u{width}"
        data = np.memmap(path, dtype, "r", offset, tuple(shape) or 1) if all(shape) else np.zeros(shape, dtype)
        aligned = np.require(np.asarray(data).reshape(shape), requirements="A")
        feeds[name] = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(aligned, element)
    _limit_memory(job["bytes"])
    try:
        graph = (folder / "graph.onnx").read_bytes()
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=0)
        (logits,) = session.run_with_ort_values(None, feeds)
    except Exception as error:  # The library raises nothing narrower.
        (folder / "error.txt").write_text(" ".join(str(error).split()) or type(error).__name__, "utf-8")
        return CANNOT_RUN if any(sign in str(error) for sign in _UNSUPPORTED_SIGNS) else 1
    np.save(folder / "logits.npy", logits.numpy())
    return 0


def _limit_memory(more: int) -> None:
    """Let this process allocate at most `more` further bytes.

    This only works on Linux, which says how much is in use and counts every allocation against the limit.
    """
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = data_pages * resource.getpagesize() + more
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
