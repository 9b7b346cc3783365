"""Cholesky's factorisation in float32. NumPy's own works in float64, and NumPy has no triangular solve."""

import numpy as np

from tokenplane import Array

_BLOCK = 128


class Cholesky:
    """A positive definite matrix as `lower @ lower.T`."""

    def __init__(self, matrix: Array) -> None:
        """`matrix` is overwritten with `lower`."""
        self.lower = matrix
        self._blocks = [slice(start, start + _BLOCK) for start in range(0, len(matrix), _BLOCK)]
        self._inverses: list[Array] = []  # Of the blocks on the diagonal.
        for block in self._blocks:
            earlier, below = slice(block.start), slice(block.stop, None)
            matrix[block.start :, block] -= matrix[block.start :, earlier] @ matrix[block, earlier].T
            corner = np.linalg.cholesky(matrix[block, block].astype(np.float64))
            self._inverses.append(np.linalg.inv(corner).astype(np.float32))
            matrix[block, block] = corner
            matrix[below, block] = matrix[below, block] @ self._inverses[-1].T
            matrix[block, below] = 0

    def solve(self, right: Array) -> Array:
        """Return `inverse(matrix) @ right`, in the memory of `right`."""
        steps = list(zip(self._blocks, self._inverses, strict=True))
        for block, inverse in steps:
            earlier = slice(block.start)
            right[block] = inverse @ (right[block] - self.lower[block, earlier] @ right[earlier])
        for block, inverse in reversed(steps):
            later = slice(block.stop, None)
            right[block] = inverse.T @ (right[block] - self.lower[later, block].T @ right[later])
        return right
