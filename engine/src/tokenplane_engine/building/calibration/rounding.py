"""Rounds matrices so that their outputs on sample inputs stay close to the unquantised model's.

The method is GPTQ's, in order of importance and with static groups. Here a matrix is held as [columns, rows].
"""

from functools import cached_property

import numpy as np

from tokenplane import Array, InvalidInputError, QuantFormat, QuantizedArray
from tokenplane_engine.building.calibration.cholesky import Cholesky
from tokenplane_engine.building.calibration.levels import Levels, reciprocal

# A fit that trusts its sample fully does worse on other text. These three were chosen on SmolLM2-135M.
_DAMPING = 0.2
"""Times the median of the Hessian's diagonal, it is added to that diagonal."""
_SHRINKAGE = 1.5
"""Times the columns for each token, it is the share by which the diagonal grows: few tokens show false correlations."""
_CORRECTED_SHARE = 0.6
"""How much of the correction for the earlier layers' errors is applied."""
_ROWS = 4096
_BLOCKS = (256, 16)
"""Errors are fed back between wide blocks of columns, then between narrow ones, then column by column."""


class Rounder:
    """Rounds the matrices that share one input."""

    def __init__(self, inputs: Array, exact_inputs: Array | None = None) -> None:
        """`inputs` are [tokens, columns], from the layers that are rounded already.

        With `exact_inputs`, the unquantised model's for those tokens, a matrix also makes up for the difference.
        """
        tokens, columns = inputs.shape
        hessian = inputs.T @ inputs
        energy = hessian.diagonal().copy()
        if not np.isfinite(energy).all():
            raise InvalidInputError("the model computes numbers that are not finite, so it cannot be calibrated")
        self._inputs = inputs
        self._exact_inputs = exact_inputs
        self._order = np.argsort(energy, kind="stable")  # The columns are rounded from the last of these to the first.
        added = energy * (_SHRINKAGE * columns / tokens) + _DAMPING * (np.median(energy) or energy.mean() or 1)
        np.fill_diagonal(hessian, energy + added)
        self._factor = Cholesky(hessian[np.ix_(self._order, self._order)])

    def round(self, matrix: Array, format: QuantFormat, residual_error: Array | None = None) -> QuantizedArray:
        """Round a matrix of [rows, columns].

        `residual_error` is [tokens, rows]: what is missing from the sum to which the matrix's outputs are added.
        """
        levels = Levels(format)
        values = np.empty(matrix.shape, np.int8)
        scales = np.empty((len(matrix), matrix.shape[1] // format.group_size), format.scale_dtype)
        unsorted = np.argsort(self._order)
        # This is what a column's error costs once the later columns have made up for it.
        importance = np.square(self._factor.lower.diagonal())[unsorted]
        for start in range(0, len(matrix), _ROWS):
            rows = slice(start, start + _ROWS)
            target = np.array(matrix[rows].T, np.float32, order="C")
            if self._exact_inputs is not None:
                missing = None if residual_error is None else residual_error[:, rows]
                target += _CORRECTED_SHARE * self._correction(target, missing)
            found = levels.search_scales(target, importance)
            rounded = self._feed_back(target[self._order], found.astype(np.float32), levels, format.group_size)
            values[rows] = levels.values_of(rounded)[unsorted].T
            scales[rows] = found.T
        return QuantizedArray(format=format, values=values, scales=scales)

    def _correction(self, matrix: Array, residual_error: Array | None) -> Array:
        """Return the change to a matrix that, by least squares, brings its outputs nearest to the exact ones."""
        columns, rows = matrix.shape
        if residual_error is None and 2 * rows > columns:  # Either way gives the same, and this one is then cheaper.
            return np.asarray(self._input_correction @ matrix)
        missing = (self._exact_inputs - self._inputs) @ matrix
        if residual_error is not None:
            missing += residual_error
        return self._regress(missing)

    @cached_property
    def _input_correction(self) -> Array:
        return self._regress(self._exact_inputs - self._inputs)

    def _regress(self, outputs: Array) -> Array:
        """Return the matrix that best predicts `outputs` from the inputs."""
        products = self._inputs.T @ outputs
        products[self._order] = self._factor.solve(products[self._order])
        return np.asarray(products)

    def _feed_back(self, target: Array, scales: Array, levels: Levels, group_size: int) -> Array:
        """Round each column in turn, moved so that it makes up for the errors of those before it. Return the levels."""
        lower, inverse_scales = self._factor.lower, reciprocal(scales)
        errors = np.empty_like(target)
        feedback = np.zeros_like(target)
        rounded = np.empty_like(target)

        def round_columns(start: int, stop: int, widths: tuple[int, ...]) -> None:
            if widths:
                for first in reversed(range(start, stop, widths[0])):
                    last = min(first + widths[0], stop)
                    feedback[first:last] += lower[last:stop, first:last].T @ errors[last:stop]
                    round_columns(first, last, widths[1:])
                return
            for column in reversed(range(start, stop)):
                group, done = self._order[column] // group_size, slice(column + 1, stop)
                wanted = (feedback[column] + lower[done, column] @ errors[done]) / lower[column, column]
                wanted += target[column]
                rounded[column] = levels.nearest(wanted * inverse_scales[group])
                errors[column] = target[column] - rounded[column] * scales[group]

        round_columns(0, len(target), _BLOCKS)
        return rounded
