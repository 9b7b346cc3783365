"""Which of the suite's tests `make test` leaves to `make test-full`. `tokenplane conform` does not read this file."""

import pytest

from tokenplane_conformance.running.plugin import CASE

GENERAL_FORMATS = ("affine", "codebook", "float8", "reordered")


@pytest.hookimpl(tryfirst=True)  # Before -m.
def pytest_collection_modifyitems(items):
    for item in items:
        case = item.stash.get(CASE, None)
        if case and _can_wait(case, item.callspec.params["rig"]):
            item.add_marker(pytest.mark.slow)


def _can_wait(case, backend):
    if backend == "torch" or case.id.startswith("sharding/test_models.py"):
        return not case.essential
    if case.feature == "encoder":
        is_long = case.parameters.get("dimension") == "length" or case.function == "test_several_dimensions_at_once"
        return backend == "cpu" and is_long
    return _has_a_general_format(case) and _general_format_can_wait(case, backend)


def _has_a_general_format(case):
    """Quantised experts are in the feature set `experts`, so only their ids tell."""
    return any(name == case.feature or name in case.id for name in GENERAL_FORMATS)


def _general_format_can_wait(case, backend):
    if backend in ("reference", "cuda"):  # The first only widens such a weight, and cuda has its own tests.
        return not case.essential
    return case.family == "envelope" and case.function != "test_a_format_of_real_files"
