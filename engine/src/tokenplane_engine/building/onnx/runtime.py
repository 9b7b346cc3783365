"""Has ONNX Runtime compute a graph's logits, in a process of its own."""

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
from tokenplane_engine.building.onnx.graph import Graph
from tokenplane_engine.building.onnx.portable import portable_graph

_THREAD_BYTES = 80 << 20
"""A thread's stack and its allocator's arena."""


class CannotRunError(Exception):
    """The graph may well be sound."""


def run_graph(
    graph: Graph, feeds: Mapping[str, Array], replaced: Mapping[str, Constant], activation_bytes: int
) -> Array:
    """A graph that asks for more than `activation_bytes`, beyond what its weights take, is refused."""
    model, mapped = portable_graph(graph, feeds, replaced)
    threads, largest = host_threads(), max((constant.size for constant in mapped.values()), default=0)
    with tempfile.TemporaryDirectory(prefix="tokenplane-probe-") as name:
        folder, inputs = Path(name), {}
        for index, (value, constant) in enumerate((mapped | {n: Constant.of(a) for n, a in feeds.items()}).items()):
            path, offset = constant.place or (folder / f"{index}.bin", 0)
            if not constant.place:
                path.write_bytes(constant.load().tobytes())
            inputs[value] = (str(path), offset, constant.shape, constant.dtype.itemsize, ELEMENT_OF[constant.dtype])
        allowed = (256 << 20) + threads * _THREAD_BYTES + 4 * 4 * largest + activation_bytes
        (folder / "graph.onnx").write_bytes(model.SerializeToString())
        (folder / "job.json").write_text(json.dumps({"inputs": inputs, "threads": threads, "bytes": allowed}))
        # With -c and this path, the child finds packages where we do, and none in the working folder.
        start = "import runpy, sys; sys.path[:] = sys.argv[3:]; runpy.run_path(sys.argv[2], run_name='__main__')"
        search = [os.path.abspath(entry) for entry in sys.path]
        done = subprocess.run(
            [sys.executable, "-I", "-c", start, name, runtime_process.__file__, *search],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"},
        )
        if done.returncode == 0:
            return np.asarray(np.load(folder / "logits.npy"))
        if (folder / "error.txt").exists():
            cause = (folder / "error.txt").read_text("utf-8")[-400:]
        else:
            last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
            cause = ": ".join([f"it ended with status {done.returncode}", *last_words])
    if done.returncode == runtime_process.CANNOT_RUN:
        raise CannotRunError(f"this ONNX Runtime cannot run it ({cause})")
    raise InvalidInputError(f"it fails in ONNX Runtime, where it may take {allowed / 1e6:,.0f} MB: {cause}")
