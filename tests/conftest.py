"""Settings for every test, and the option `--quick`, which `make check` uses."""

import signal
from fnmatch import fnmatchcase

import hypothesis
import pytest

NOT_QUICK = [
    # These use a real model or published vocabularies.
    "*real_model*",
    "*smollm2*",
    "*/test_published.py::*",
    # These wait for a server's timeouts.
    "tests/engine/frontends/server/test_life.py::*",
    "tests/engine/frontends/server/test_neighbours.py::*",
    # These try many random inputs in each case.
    "tests/feature_mixes/*",
    "tests/fuzz/*",
    # These run much of the conformance suite, or of a benchmark, in each case.
    "*_conforms*",
    "tests/conformance_selftest/test_authoring.py::*",
    "tests/conformance_selftest/test_command.py::*",
    "tests/conformance_selftest/test_native_verdicts.py::*",
    "*::test_a_sound_backend_earns_*",
    "tests/plugins/cuda/test_engine.py::*",
    "tests/plugins/cuda/test_gpu_*",
    "tests/plugins/cuda/test_host_benchmark.py::*",
]
"""Patterns for the ids of the tests that take too long for `--quick` even with one case."""

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the first case of each test that is not costly")


@pytest.hookimpl(trylast=True)  # After -m and -k, so that the first case is one that they selected.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    first_cases, left_out = {}, []
    for item in items:
        test = item.nodeid.partition("[")[0]
        if test in first_cases or any(fnmatchcase(test, pattern) for pattern in NOT_QUICK):
            left_out.append(item)
        else:
            first_cases[test] = item
    config.hook.pytest_deselected(items=left_out)
    items[:] = first_cases.values()
