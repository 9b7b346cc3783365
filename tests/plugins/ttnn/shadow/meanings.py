"""What test_experts.py still takes from here."""

from tests.plugins.ttnn.shadow.ops import RETURNING
from tests.plugins.ttnn.shadow.ops.products import sparse_matmul

__all__ = ["RETURNING", "sparse_matmul"]
