"""Batches of refits to the rows of a fit with other frequencies: draws and deleted rows."""

from collections.abc import Callable

import numpy as np

from formulareg.design.blocks import Block
from formulareg.design.design import Design
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.glm.dense import DenseGLM
from formulareg.estimation.glm.irls import BATCH_ITERATIONS, get_batch_tolerance
from formulareg.model.fit import Fit
from formulareg.runtime.threads import map_parallel
from formulareg.type_aliases import FloatArray

_MAX_COLUMNS = 150  # wider designs are usually sparse
_MAX_DESIGN_ELEMENTS = 20_000_000
_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 64, 4_000_000  # models; models times rows
_MIN_RCOND = 1e-7  # of whitened columns, so anything smaller has lost a level or is separated


class ReweightedFits:
    """Refits of an OLS fit or a GLM, which start from its estimates and reuse its factorization.

    A refit is represented by the change in the coefficients of the columns `x`. It is NaN if
    the refit is irregular, as with separation or an absent level, and so needs the solver.

    Attributes
    ----------
    block : Block
        All rows of the design, with its keys.
    x : ndarray of shape (rank, n_rows)
        The orthonormal columns of the fit.
    eta : ndarray of shape (n_rows,)
        The linear predictor of the original fit, including any offset.
    """

    def __init__(self, solution: LinearizedSolution, design: Design) -> None:
        self._solution = solution
        self.block = block = Block.from_blocks(
            design.reduce(lambda block, _: [block], keys=list(design.keys), min_block_rows=None)
        )
        self.x = solution.compute_orthonormal_columns(block)
        self.eta = block.add_offset(solution.predict_finite(block))
        self._model = DenseGLM(solution.family, self.x, block.response, self.eta, _MIN_RCOND)

    @classmethod
    def from_fit(cls, fit: Fit, design: Design) -> ReweightedFits | None:
        """Return the refits of `fit` to its `design`, or None if they all need the solver."""
        if fit.method not in ("ols", "glm") or not fit.is_linearized or fit.is_search_repeatable:
            return None
        solution, column_count = fit.linearized_solution, design.model_spec.column_count
        is_regular = (
            solution.family.is_unconstrained
            and solution.rank > 0
            and not (solution.tuned or solution.separation or solution.is_exact)
            and not (solution.absorbed_effects or solution.absorbed_factor)
        )
        is_small = (
            design.rows.source.is_in_memory
            and column_count <= _MAX_COLUMNS
            and design.rows.row_count * (column_count + 1) <= _MAX_DESIGN_ELEMENTS
        )
        return cls(solution, design) if is_regular and is_small else None

    def fit_batches(
        self, get_frequencies: Callable[[range], FloatArray], refit_count: int, description: str
    ) -> FloatArray:
        """Return the changes of `refit_count` refits, of shape (refit_count, rank).

        `get_frequencies(indices)` gives the frequency weights of those refits, of shape
        (len(indices), n_rows). `description` labels the progress bar.
        """
        prior_weights, start = self.block.observation_weights, np.zeros(len(self.x))
        tolerance = get_batch_tolerance(self._solution.family)

        def fit_batch(indices: range) -> FloatArray:
            weights = get_frequencies(indices)
            weights = weights if prior_weights is None else weights * prior_weights
            return self._model.fit_batch(weights, start, tolerance, BATCH_ITERATIONS)

        size = max(min(_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS // len(self.block)), 1)
        batches = [
            range(refit_count)[first : first + size] for first in range(0, refit_count, size)
        ]
        return np.concatenate(map_parallel(fit_batch, batches, description))

    def compute_parameters(self, changes: FloatArray) -> FloatArray:
        """Return the intercept and slopes of each row of `changes`, with NaN where aliased."""
        solution = self._solution
        slope_changes = changes[:, int(solution.is_centered) :] @ solution.inverse_cholesky.T
        mean_changes = changes[:, 0] * np.sqrt(solution.mean_variances[0])
        intercept_changes = mean_changes - slope_changes @ solution.group_centers[:-1, 0]
        return np.column_stack(
            [solution.intercept + intercept_changes, solution.slopes + slope_changes]
        )
