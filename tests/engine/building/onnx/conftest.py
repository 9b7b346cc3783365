import functools
import itertools
import logging
import shutil

import pytest

from tests.engine.building.onnx.exporters import by_torch
from tests.engine.building.onnx.models import save_source
from tokenplane_engine.building.onnx import import_onnx


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The checkpoint of one of `MODELS`, not to be changed."""
    return functools.cache(lambda name: save_source(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def _traced(source, tmp_path_factory):
    return functools.cache(lambda name, **options: by_torch(source(name), tmp_path_factory.mktemp("onnx"), **options))


@pytest.fixture
def traced(_traced, tmp_path):
    """A copy of a model's export by torch's TorchScript exporter."""
    return lambda name, **options: shutil.copytree(_traced(name, **options), tmp_path / "export")


@pytest.fixture
def imported(tmp_path, caplog):
    """Imports a folder, and checks that ONNX Runtime had its say."""
    numbers = itertools.count()

    def run(folder, *, probed=True):
        staging = tmp_path / f"staging-{next(numbers)}"
        staging.mkdir()
        caplog.clear()
        with caplog.at_level(logging.INFO, "tokenplane"):
            import_onnx(folder, staging)
        assert ("of ONNX Runtime on" in caplog.text, "NOT compared" in caplog.text) == (probed, not probed)
        return staging

    return run
