"""Computes a graph's logits with ONNX Runtime, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tokenplane import Array, InvalidInputError, host_threads
from tokenplane_engine.building.onnx import runtime_process
from tokenplane_engine.building.onnx.constants import ELEMENT_OF, Constant
from tokenplane_engine.building.onnx.graph import OnnxGraph
from tokenplane_engine.building.onnx.portable import portable_graph

_BASE_BYTES = 256 << 20
"""The memory allowed for ONNX Runtime itself."""
_THREAD_BYTES = 80 << 20
"""The memory allowed for each thread's stack and allocator arena."""


class CannotRunError(Exception):
    """The probe cannot run on this machine. This does not mean that the graph is faulty."""


def run_graph(
    graph: OnnxGraph, feeds: Mapping[str, Array], replaced: Mapping[str, Constant], activation_bytes: int
) -> Array:
    """Run the graph on `feeds`, and return its logits. `replaced` overrides some of its constants.

    A graph that needs more than `activation_bytes` of memory, beyond what its weights take, is refused.
    """
    model, weights = portable_graph(graph, feeds, replaced)
    threads = host_threads()
    largest_weight = max((weight.size for weight in weights.values()), default=0)
    working_bytes = 4 * 4 * largest_weight  # Four float32 copies of it.
    allowed = _BASE_BYTES + threads * _THREAD_BYTES + working_bytes + activation_bytes
    inputs = weights | {name: Constant.of(array) for name, array in feeds.items()}
    with tempfile.TemporaryDirectory(prefix="tokenplane-probe-") as folder_name:
        folder = Path(folder_name)
        job = {"inputs": _store_inputs(folder, inputs), "threads": threads, "bytes": allowed}
        (folder / "graph.onnx").write_bytes(model.SerializeToString())
        (folder / "job.json").write_text(json.dumps(job))
        process = _run_process(folder)
        if process.returncode == 0:
            return np.asarray(np.load(folder / "logits.npy"))
        if (folder / "error.txt").exists():
            cause = (folder / "error.txt").read_text("utf-8")[-400:]
        else:
            last_line = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
            cause = ": ".join([f"it ended with status {process.returncode}", *last_line])
    if process.returncode == runtime_process.CANNOT_RUN:
        raise CannotRunError(f"this ONNX Runtime cannot run it ({cause})")
    raise InvalidInputError(f"it fails in ONNX Runtime, where it may take {allowed / 1e6:,.0f} MB: {cause}")


def _store_inputs(folder: Path, inputs: Mapping[str, Constant]) -> dict[str, tuple[object, ...]]:
    """Write the inputs that are in no file yet to `folder`. Return where each input is, with its shape and type."""
    entries: dict[str, tuple[object, ...]] = {}
    for index, (name, constant) in enumerate(inputs.items()):
        path, offset = constant.location or (folder / f"{index}.bin", 0)
        if not constant.location:
            path.write_bytes(constant.load().tobytes())
        entries[name] = (str(path), offset, constant.shape, constant.dtype.itemsize, ELEMENT_OF[constant.dtype])
    return entries


def _run_process(folder: Path) -> subprocess.CompletedProcess[bytes]:
    """Run `runtime_process` on the job in `folder`, and wait for it to end."""
    # The child gets this process's import path, so it finds the same packages, and none in the working folder.
    start = "import runpy, sys; sys.path[:] = sys.argv[3:]; runpy.run_path(sys.argv[2], run_name='__main__')"
    import_path = [os.path.abspath(entry) for entry in sys.path]
    return subprocess.run(
        [sys.executable, "-I", "-c", start, str(folder), runtime_process.__file__, *import_path],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"},
    )
