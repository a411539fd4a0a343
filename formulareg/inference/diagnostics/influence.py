"""Closed-form leave-one-out influence measures for least-squares and generalized linear fits."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from formulareg.design.blocks import Block
from formulareg.errors import DataError
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.glm.solution import GLMSolution
from formulareg.estimation.limits import MAX_ELEMENTS
from formulareg.model.fit import Fit
from formulareg.model.likelihoods import compute_signed_residuals
from formulareg.model.row_mapping import map_training_rows
from formulareg.solvers.additive.solution import GAMSolution
from formulareg.type_aliases import FloatArray

INFLUENCE_COLUMNS = ["leverage", "standardized", "studentized", "cooks_d", "dffits"]


class _DeletionTerms(NamedTuple):
    """What deleting one observation of each row changes. Arrays have shape (n_rows,).

    Attributes
    ----------
    working_block : Block
        The rows, with the response and weights of the linearized fit.
    whitened : ndarray of shape (n_kept_dense, n_rows)
        The centered and whitened columns.
    leverage_complement : ndarray
        1 - leverage, or NaN where the row is fitted exactly.
    residuals, pearson_residuals : ndarray
        The weighted deviance and Pearson residuals, which are equal for least squares.
    leave_one_out_sd : ndarray
        The residual standard deviation without the observation, as R defines it.
    """

    working_block: Block
    whitened: FloatArray
    leverage: FloatArray
    leverage_complement: FloatArray
    residuals: FloatArray
    pearson_residuals: FloatArray
    leave_one_out_sd: FloatArray


def _compute_deletion_terms(solution: LinearizedSolution, block: Block) -> _DeletionTerms:
    working_block = solution.to_working_block(block)
    x, fitted = solution.center_block(working_block)
    whitened = solution.inverse_cholesky.T @ x
    leverage = np.minimum(solution.compute_leverage(working_block, whitened), 1.0)
    complement = np.where(leverage < solution.unit_leverage_threshold, 1 - leverage, np.nan)
    if isinstance(solution, GLMSolution | GAMSolution):
        residuals, pearson_residuals = compute_signed_residuals(solution, block)
        deviance = solution.deviance
    else:
        weights = 1.0 if (prior_weights := block.observation_weights) is None else prior_weights
        residuals = pearson_residuals = (block.y - fitted) * np.sqrt(weights)
        deviance = solution.ssr
    leave_one_out_sd = np.sqrt(
        np.maximum(deviance - residuals**2 / complement, 0) / (solution.df_resid - 1 or np.nan)
    )
    return _DeletionTerms(
        working_block,
        whitened,
        leverage,
        complement,
        residuals,
        pearson_residuals,
        leave_one_out_sd,
    )


def compute_influence(solution: LinearizedSolution, block: Block) -> FloatArray:
    """Return the measures named in `INFLUENCE_COLUMNS`, of shape (5, n_rows).

    Where the leverage is 1, the other measures are NaN. For a GLM they are one-step
    approximations, based on the deviance and Pearson residuals.
    """
    _, _, leverage, complement, residuals, pearson_residuals, leave_one_out_sd = (
        _compute_deletion_terms(solution, block)
    )
    scale, leverage_odds = solution.scale.variance, leverage / complement
    studentized = np.sign(residuals) * np.sqrt(residuals**2 + leverage_odds * pearson_residuals**2)
    if solution.family.has_dispersion:
        studentized /= leave_one_out_sd
    cooks_d = pearson_residuals**2 * leverage_odds / (complement * scale * solution.rank)
    dffits = residuals * np.sqrt(leverage) / (complement * leave_one_out_sd)
    return np.array(
        [leverage, residuals / np.sqrt(scale * complement), studentized, cooks_d, dffits]
    )


def build_influence_table(fit: Fit, purpose: str) -> pd.DataFrame:
    """Return the `INFLUENCE_COLUMNS` of each training row. `purpose` is the subject of errors."""
    solution = _require_leverages(fit, purpose)
    values, index = map_training_rows(fit, purpose, partial(compute_influence, solution))
    return pd.DataFrame(values.T, index, INFLUENCE_COLUMNS, copy=False)


def _require_leverages(fit: Fit, purpose: str) -> LinearizedSolution:
    if (absorbed_effects := fit.solution.absorbed_effects) is not None:
        absorbed_effects.require_leverages(purpose)
    return fit.linearized_solution


def compute_outlier_pvalues(solution: LinearizedSolution, studentized: FloatArray) -> FloatArray:
    """Return the two-sided p-values of `studentized` residuals: t, or z for a known dispersion."""
    df = solution.df_resid - 1 if solution.family.has_dispersion else np.inf
    return np.asarray(2 * special.stdtr(df, -np.abs(studentized)))


def build_outlier_table(fit: Fit) -> pd.DataFrame:
    """Return the mean-shift outlier test of each row, sorted from the most extreme.

    A row with leverage 1 has no test, and does not count in Bonferroni's adjustment.
    """
    studentized = build_influence_table(fit, "test_outliers()")["studentized"]
    pvalues = compute_outlier_pvalues(fit.linearized_solution, studentized.to_numpy())
    test_count = fit.nobs - int(studentized.isna().sum())
    table = studentized.to_frame().assign(
        pvalue=pvalues, pvalue_bonferroni=np.minimum(pvalues * test_count, 1.0)
    )
    # Compare in float32, so that rounding error does not reorder tied rows.
    return table.iloc[np.argsort(-np.abs(studentized.to_numpy(np.float32)), kind="stable")]


def build_dfbetas_table(fit: Fit) -> pd.DataFrame:
    """Return the DFBETAS of each training row, with a column for each coefficient."""
    solution, labels = _require_leverages(fit, "dfbetas"), fit.coefficient_labels
    if (row_count := fit.get_reported_design("dfbetas").rows.row_count) * len(
        labels
    ) > MAX_ELEMENTS:
        raise DataError(
            f"dfbetas of {row_count:,} rows and {len(labels):,} coefficients exceeds the limit of "
            f"{MAX_ELEMENTS:,} values. Fit a subset of the rows, or absorb a large factor with |."
        )
    unit_sds = np.sqrt(solution.compute_unit_variances(solution.coefficient_combinations))
    values, index = map_training_rows(fit, "dfbetas", partial(_compute_dfbetas, solution, unit_sds))
    values = values[1 - fit.model_spec.intercept :]
    values[np.isnan(fit.coefficients)] = np.nan
    return pd.DataFrame(values.T, index, labels, copy=False)


def _compute_dfbetas(
    solution: LinearizedSolution, unit_sds: FloatArray, block: Block
) -> FloatArray:
    """Return (b - b_(i)) / (s_(i) * `unit_sds`), of shape (n_columns + 1, n_rows).

    b - b_(i) = (X'WX)^-1 x_i sqrt(w_i) e_i / (1 - h_i), where e_i is the weighted residual.
    """
    terms, combinations = (
        _compute_deletion_terms(solution, block),
        solution.coefficient_combinations,
    )
    group_codes = solution.get_group_codes(block)
    group_codes = np.zeros(len(block), int) if group_codes is None else group_codes
    directions = (
        combinations.slope_loadings @ terms.whitened
        + combinations.mean_loadings[:, group_codes] * solution.mean_variances[group_codes]
    )
    weights = terms.working_block.observation_weights
    multipliers = terms.residuals / (terms.leverage_complement * terms.leave_one_out_sd)
    if weights is not None:
        multipliers *= np.sqrt(weights)
    return np.asarray(directions * multipliers / unit_sds[:, None])
