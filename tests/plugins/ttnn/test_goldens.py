"""The shadow's arithmetic against ttnn's golden functions, which are Tenstorrent's own definitions.

They need torch, whose build for Python 3.12 brings gigabytes of CUDA libraries. But they are plain Python. So
this runs in the main environment, on the files of the package in ttnn's environment, with a mock for
ttnn's native part. The cache's fill and update, and the split into heads, have no golden function of their own.
"""

import enum
import importlib
import importlib.machinery
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch

from tests.plugins.ttnn.package import find_ttnn_package
from tests.plugins.ttnn.shadow import ops
from tests.plugins.ttnn.shadow.ops import attention, heads, recurrent, reductions

pytestmark = pytest.mark.own_target

MODULES = (
    "binary", "creation", "data_movement", "embedding", "matmul", "normalization", "reduction", "ternary",
    "transformer", "unary",
)  # fmt: skip
GeluVariant = enum.Enum("GeluVariant", "Accurate FastLut Tanh")
rng = np.random.default_rng(0)


class Named(mock.MagicMock):
    """Some golden functions are found by their op's name."""

    def _get_child_mock(self, **options):
        child = Named(**options)
        child.__name__ = options.get("name") or ""
        return child


class MockNativePart:
    """An import hook."""

    def find_spec(self, name, path, target=None):
        is_native = name.startswith("ttnn.") and not name.startswith("ttnn.operations")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_native else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


@pytest.fixture(scope="module")
def golden():
    """Calls an op's golden function, by the op's name, on arrays."""
    functions, ttnn = {}, Named(__path__=[], __spec__=None, GeluVariant=GeluVariant)
    ttnn.attach_golden_function = lambda op, golden_function, **_: functions.update({op: golden_function})
    ttnn.operations = types.ModuleType("ttnn.operations")
    ttnn.operations.__path__ = [str(find_ttnn_package() / "operations")]

    def tensor(value):
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

    def call(name, *arguments, **options):
        op = ttnn
        for part in name.split("."):
            op = getattr(op, part)
        result = functions[op](*map(tensor, arguments), **{key: tensor(v) for key, v in options.items()})
        return result.numpy() if torch.is_tensor(result) else [part.numpy() for part in result]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "meta_path", [MockNativePart(), *sys.meta_path])
        patch.setitem(sys.modules, "ttnn", ttnn)
        patch.setitem(sys.modules, "ttnn.operations", ttnn.operations)
        for name in MODULES:
            importlib.import_module(f"ttnn.operations.{name}")
        ttnn.decorators._copy_golden_comparison_config = lambda _, result: result
        yield call


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


X = normal(1, 2, 5, 64) * 2
SPARSE = {"sparsity": np.float32([[[[0, 1]]]])}
SAME_CALL = {
    "add": ((X, normal(*X.shape)), {}),
    "addcmul": ((X, normal(1, 2, 5, 1), normal(1, 2, 1, 64)), {}),
    "argmax": ((np.round(X),), {"dim": -1, "keepdim": True}),
    "clamp": ((X,), {"min": -1.0, "max": 1.0}),
    "clamp from above": ((X,), {"max": 1.0}),
    "divide": ((X, normal(1, 2, 5, 1)), {}),
    "embedding": ((rng.integers(0, 50, (1, 9)), normal(50, 32)), {}),
    "gelu": ((X,), {"variant": GeluVariant.Accurate}),
    "gelu tanh": ((X,), {"variant": GeluVariant.Tanh}),
    "indexed_fill": ((np.array([[[[2, 0]]]]), normal(3, 1, 2, 4), normal(2, 1, 2, 4)), {}),
    "isfinite": ((np.array([[1, np.nan, np.inf, -np.inf]], np.float32),), {}),
    "layer_norm": ((X + 1,), {"weight": normal(1, 1, 1, 64), "bias": normal(1, 1, 1, 64), "epsilon": 0.5}),
    "linear": ((X, normal(1, 1, 64, 7)), {}),
    "linear with a bias": ((X, normal(1, 1, 64, 7)), {"bias": normal(1, 1, 1, 7)}),
    "linear with a transposed weight": ((X, normal(1, 1, 7, 64)), {"transpose_b": True}),
    "matmul": ((X, normal(1, 2, 64, 7)), {}),
    "max": ((X,), {"dim": 2, "keepdim": True}),
    "min": ((X,), {"dim": -1, "keepdim": True}),
    "multiply": ((X, normal(*X.shape)), {}),
    "nez": ((np.round(X),), {}),
    "ones_like": ((X,), {}),
    "permute": ((X, (0, 3, 2, 1)), {}),
    "relu": ((X,), {}),
    "repeat_interleave": ((X, 3, 1), {}),
    "rms_norm": ((X,), {"weight": normal(1, 1, 1, 64), "epsilon": 0.5}),
    "rms_norm with a residual": ((X,), {"residual_input_tensor": normal(*X.shape), "epsilon": 0.5}),
    "scatter": ((X, -1, X.argsort()[..., :3], normal(1, 2, 5, 3)), {}),
    "sigmoid": ((X,), {}),
    "silu": ((X,), {}),
    "softmax": ((X,), {"dim": -1}),
    "softplus": ((X * 10,), {}),
    "sparse_matmul": ((X, normal(1, 2, 64, 7)), SPARSE | {"is_input_a_sparse": True}),
    "sparse_matmul of shared rows": ((X[:, :1], normal(1, 2, 64, 7)), SPARSE | {"is_input_a_sparse": False}),
    "square": ((X,), {}),
    "sum": ((X,), {"dim": 1, "keepdim": True}),
    "where": (((normal(1, 1, 5, 1) > 0).astype(np.float32), X, 0.0), {}),
    "zeros_like": ((X,), {}),
}
BITS = rng.integers(-(2**31), 2**31, (1, 2, 5, 64), np.int32)
SAME_CALL |= {
    **dict.fromkeys(("eq", "ge", "gt", "le", "lt", "subtract"), ((np.round(X), np.round(normal(3, 2, 1, 1))), {})),
    **dict.fromkeys(("exp", "gtz", "ltz", "neg"), ((np.round(X),), {})),
    "bitwise_and": ((BITS, 0x7FFFFFFF), {}),
    "bitwise_right_shift": ((BITS[..., :1], np.arange(32, dtype=np.int32)), {}),
    "cumsum": ((X,), {"dim": 2}),
    "gather": ((X, 3, X.argsort()[..., :9]), {}),
    "log": ((np.abs(X),), {}),
    "pad": ((X, [(0, 0), (0, 0), (0, 0), (0, 7)], -np.inf), {}),
    "sum of two axes": ((X,), {"dim": (2, 3), "keepdim": True}),
}


@pytest.mark.parametrize("case", SAME_CALL)
def test_an_op(golden, case):
    name, (arguments, options) = case.split()[0], SAME_CALL[case]
    found = ops.RETURNING[name](*arguments, **options)
    np.testing.assert_allclose(found, golden(name, *arguments, **options), rtol=1e-5, atol=1e-5)


def test_the_largest_values_and_their_columns_among_ties(golden):
    arguments, options = (np.round(X), 9), {"dim": -1, "stable": True}
    np.testing.assert_array_equal(reductions.top_k(*arguments, **options), golden("topk", *arguments, **options))


def test_rotation(golden):
    """The older op has the golden function. It turns every row by one position's angles."""
    cos, sin = normal(1, 1, 5, 64), normal(1, 1, 5, 64)
    expected = [golden("experimental.rotary_embedding", X, cos, sin, row)[:, :, row] for row in range(5)]
    np.testing.assert_allclose(heads.rotate(X, cos, sin, is_decode_mode=False), np.stack(expected, 2), atol=1e-5)


def test_merging_and_splitting_heads(golden):
    merged = golden("transformer.concatenate_heads", X)[:, None]
    np.testing.assert_array_equal(heads.merge_heads(X), merged)
    np.testing.assert_array_equal(heads.split_heads(merged, num_heads=2, num_kv_heads=0, transpose_k_heads=False), X)


def test_the_chunked_delta_rule(golden):
    """The golden function takes heads that are split, and normalises them if it is asked to."""
    q, k, v = normal(2, 96, 2, 32), normal(2, 96, 2, 32), normal(2, 96, 4, 32)
    gates = -np.abs(normal(2, 96, 4)) / 8, rng.random((2, 96, 4), np.float32)
    options = {"scale": 0.3, "initial_state": normal(2, 4, 32, 32), "chunk_size": 32}
    options |= {"output_final_state": True, "output_head_major": True}
    expected = golden("transformer.chunk_gated_delta_rule", q, k, v, *gates, use_qk_l2norm=True, **options)
    flat = (x.reshape(2, 96, -1) for x in (q, k, v))
    found = recurrent.chunk_gated_delta_rule(*flat, *gates, **options, **recurrent.constant_tiles())
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)


def paged(block, sequences):
    table = rng.permutation(8 * sequences).reshape(sequences, 8)
    return normal(table.size, 2, block, 64), normal(table.size, 2, block, 64), table


def chunks_of(size):
    """In decode each of 5 rows has 3 cores for each of its 2 KV heads."""
    grid = types.SimpleNamespace(x=8, y=8)
    return types.SimpleNamespace(
        q_chunk_size=size, k_chunk_size=size, compute_with_storage_grid_size=grid, max_cores_per_head_batch=3
    )


# A meaning that is given no `Call` computes in float32.
ATTENTION_ERROR = 1e-5


@pytest.mark.parametrize("window", [None, 1, 40])
@pytest.mark.parametrize("block", [32, 64])
@pytest.mark.parametrize("sinks", [None, normal(6, 1) * 10], ids=["plain", "sinks"])
def test_decode_attention(golden, sinks, block, window):
    keys, values, table = paged(block, 5)
    arguments = (normal(1, 5, 6, 64), keys, values)
    options = {"page_table_tensor": table, "cur_pos_tensor": np.array([0, 31, 32, 100, 8 * block - 1])}
    options |= {"scale": 0.2, "sliding_window_size": window, "program_config": chunks_of(block)}
    options["attention_sink"] = sinks
    expected = golden("transformer.paged_scaled_dot_product_attention_decode", *arguments, **options)
    np.testing.assert_allclose(attention.decode_attention(*arguments, **options), expected, atol=ATTENTION_ERROR)


@pytest.mark.parametrize("window", [None, 1, 40])
@pytest.mark.parametrize(("block", "start"), [(32, 0), (32, 128), (64, 64)])
@pytest.mark.parametrize("sinks", [None, normal(1, 6, 1, 1) * 10], ids=["plain", "sinks"])
def test_chunked_attention(golden, sinks, block, start, window):
    arguments = (normal(2, 6, 128, 64), *paged(block, 2))
    options = {"chunk_start_idx_tensor": np.array([start]), "scale": 0.2, "sliding_window_size": window}
    options |= {"program_config": chunks_of(block), "attention_sink": sinks}
    expected = golden("transformer.chunked_scaled_dot_product_attention", *arguments, **options)
    np.testing.assert_allclose(attention.chunked_attention(*arguments, **options), expected, atol=ATTENTION_ERROR)


@pytest.mark.parametrize("is_causal", [False, True])
def test_windowed_attention(golden, is_causal):
    """With windows the golden function ignores `is_causal`, which the op documents and its kernel honours."""
    arguments = (normal(1, 6, 192, 32), normal(1, 2, 192, 32), normal(1, 2, 192, 32))
    options = {"cu_window_seqlens": np.array([0, 1, 1, 31, 64, 150, 192, 192]), "is_causal": is_causal}
    options |= {"scale": 0.2, "program_config": chunks_of(64)}
    mask = np.tri(192, dtype=bool) if is_causal else None
    expected = golden("transformer.scaled_dot_product_attention", *arguments, **options, attn_mask=mask)
    np.testing.assert_allclose(attention.windowed_attention(*arguments, **options), expected, atol=ATTENTION_ERROR)
