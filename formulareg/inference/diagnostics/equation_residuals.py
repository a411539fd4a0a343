"""Pearson residuals of a model with several equations, for the check of clustering."""

from functools import partial

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.families.categorical import Multinomial, Ordinal
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import map_new_rows
from formulareg.type_aliases import FloatArray

# The residuals of a rarer level are too skewed for an F test.
_MIN_LEVEL_OBSERVATIONS = 30
_MIN_VARIANCE = 1e-6  # keeps the residual of a separated row at zero


def compute_equation_residuals(fit: Fit, rows: Batch) -> FloatArray:
    """Return Pearson residuals at `rows`, of shape (k, n_rows).

    They are those of the count, of an ordinal level's rank, or of each common multinomial level.
    """
    family = fit.family
    output_count = len(family.levels) if isinstance(family, Multinomial) else 1
    task = partial(_compute_residuals, fit.equation_solution)
    values = np.nan_to_num(map_new_rows(fit, rows, task, output_count, with_response=True))
    if not isinstance(family, Multinomial):
        return values
    level_counts = np.count_nonzero(values > 0, axis=1)
    return np.asarray(values[level_counts >= min(_MIN_LEVEL_OBSERVATIONS, level_counts.max())])


def _compute_residuals(solution: MultiEquationSolution, block: Block) -> FloatArray:
    family, observed, eta = solution.family, block.response, solution.evaluate_equations(block)
    means = family.compute_means(eta, solution.constants)
    ranks = np.arange(len(means))
    if isinstance(family, Multinomial):
        observed, second_moments = observed == ranks[:, None], means
    elif isinstance(family, Ordinal):
        means, second_moments = ranks[None] @ means, ranks**2 @ means
    else:
        # E[y^2] / E[y] does not depend on the probability of zero, so it is the count part's.
        inverse_theta = np.exp(-solution.constants).sum()
        second_moments = means * (1 + np.exp(eta[0]) * (1 + inverse_theta))
    variances = np.maximum(second_moments - means**2, _MIN_VARIANCE)
    return np.asarray((observed - means) / np.sqrt(variances))
