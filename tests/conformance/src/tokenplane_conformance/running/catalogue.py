"""The names by which tests are grouped and counted. pytest loads this in every run, so it imports next to nothing."""

from pathlib import Path

SUITE = Path(__file__).resolve().parent.parent / "suite"

FAMILIES = {
    "allocation": "Cache allocation",
    "page_tables": "Page-table resolution",
    "kernels": "Kernel launch",
    "traces": "Trace capture",
    "l2": "L2 policy",
    "models": "Whole models",
    "sharding": "Several chips",
    "envelope": "Real sizes",
}
"""The folders of the suite."""
FEATURES = (
    "dense", "int8", "int4", "affine", "codebook", "float8", "reordered", "lora", "tree", "recurrent", "experts",
    "head_linear", "softcap", "sinks", "sampling", "int8_kv", "packed", "tensor_parallel", "encoder",
)  # fmt: skip
"""A test belongs to the feature set that it is marked with, and else to the first."""
STATUSES = ("passed", "failed", "unsupported", "fell_back", "partial", "not_run")
ENVELOPES = ("whole", "small")
DIMENSION_SECONDS = 60.0


def selects(selector: str, test_id: str) -> bool:
    """Whether `selector` is a test's id, or that of its function, its file or its folder."""
    selector = selector.replace("\\", "/").rstrip("/")
    return test_id == selector or test_id.startswith((f"{selector}/", f"{selector}::", f"{selector}["))
