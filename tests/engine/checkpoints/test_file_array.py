"""Weights that are read from their file a run of rows at a time."""

import ml_dtypes
import numpy as np
import pytest

from tokenplane_engine.checkpoints import tensors
from tokenplane_engine.checkpoints.file_array import FileArray
from tokenplane_engine.checkpoints.stamps import stamp
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.checkpoints.weight_ranges import outside_float16


def stored(path, matrix):
    path.write_bytes(b"header" + matrix.tobytes())
    array = FileArray(path=path, file_stamp=stamp(path), offset=6, shape=matrix.shape, dtype=matrix.dtype)
    return Weight(shape=matrix.shape, dtype=matrix.dtype, load=array)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(tensors, "_RUN_ELEMENTS", 100)


def test_the_runs_are_all_the_rows_in_order(tmp_path):
    matrix = np.arange(11 * 32, dtype=np.float32).reshape(11, 32)
    runs = [run.copy() for run in stored(tmp_path / "file", matrix).row_runs()]
    assert [len(run) for run in runs] == [3, 3, 3, 2]
    np.testing.assert_array_equal(np.concatenate(runs), matrix)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("others", "last"), [(1, 1e5), (1, -1e5), (-1, 1e5), (-1, -1e5), (1, -6e4), (-1, 6e4)])
def test_a_weight_of_either_sign_in_the_last_run_decides_the_range(tmp_path, dtype, others, last):
    matrix = np.full((11, 32), others, dtype)
    matrix[-1, -1] = last
    weights = {"layers.0.w": stored(tmp_path / "a", matrix), "layers.1.w": stored(tmp_path / "b", matrix[:-1])}
    assert outside_float16(weights) == ({"layers.0.w"} if abs(last) > 65504 else set())
