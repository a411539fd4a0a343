"""Conversion of a fit to a statsmodels model and results object."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM, GLMResultsWrapper
from statsmodels.regression.linear_model import OLS, WLS, RegressionResultsWrapper

from formulareg.compat.formulaic_spec import build_formulaic_spec
from formulareg.compat.statsmodels_adapters import require_common_df
from formulareg.compat.statsmodels_results import (
    ExportedData,
    ExportedGLMResults,
    ExportedOLSResults,
    ExportedWLSResults,
)
from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.errors import NotAvailableError
from formulareg.families.counts import NegativeBinomial
from formulareg.families.quasi import Tweedie
from formulareg.model.evaluation import build_prediction_job
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import map_new_rows, map_training_rows
from formulareg.type_aliases import DataLike, FloatArray, IndexArray, MaskArray

_OPERATION = "to_statsmodels()"
# The statsmodels link classes whose name is not the link's name in title case.
_LINK_CLASSES = {"cloglog": "CLogLog", "inverse": "InversePower"}


def to_statsmodels(
    fit: Fit, covariance: pd.DataFrame, criteria: dict[str, float]
) -> RegressionResultsWrapper | GLMResultsWrapper:
    """Return statsmodels OLS, WLS or GLM results that hold the estimates of `fit`.

    Aliased columns are omitted, and each row is repeated according to its frequency weight.

    Parameters
    ----------
    fit : Fit
        A least-squares or generalized linear fit that has its training data.
    covariance : DataFrame of shape (n_coefficients, n_coefficients)
        The covariance of all coefficients, including aliased ones. It is used only if the
        covariance is robust.
    criteria : dict
        The values of "llf", "aic" and "bic".

    Raises
    ------
    NotAvailableError
        If the fit has absorbed fixed effects, separation or CR2 standard errors, or is the fit of
        a group that lacks a reference level.
    """
    require_common_df(fit, "to_statsmodels()")
    solution, model = fit.linearized_solution, _build_model(fit)
    kept_mask = _get_kept_coefficient_mask(fit)
    params = fit.coefficients[kept_mask]
    # Fitting sets the model's rank and weights. The estimates are replaced, not recomputed,
    # because statsmodels lacks some of formulareg's covariance types and constrained optima.
    if fit.is_generalized:
        initial_results = model.fit(params, maxiter=1)
        unscaled_covariance = np.asarray(initial_results.normalized_cov_params)
        results = ExportedGLMResults(model, params, unscaled_covariance, solution.scale.variance)
        results.method, results.converged = initial_results.method, True
        results.fit_history = {"iteration": solution.iteration_count}  # type: ignore[attr-defined]
        results.bic_llf = criteria["bic"]
    else:
        results_class = ExportedOLSResults if isinstance(model, OLS) else ExportedWLSResults
        results = results_class(model, params, np.asarray(model.fit("qr").normalized_cov_params))
    results.llf, results.aic, results.bic = (criteria[name] for name in ("llf", "aic", "bic"))
    results.use_t, results.df_resid_inference = fit.family.has_dispersion, solution.scale.df
    if solution.is_robust:
        results.cov_type = solution.cov_type
        results.cov_kwds = {"description": f"Standard errors are robust ({solution.cov_type})."}
        results.cov_params_default = covariance.to_numpy()[np.ix_(kept_mask, kept_mask)]
    return (GLMResultsWrapper if fit.is_generalized else RegressionResultsWrapper)(results)


def _get_kept_coefficient_mask(fit: Fit) -> MaskArray:
    """Return the mask of non-aliased coefficients, including the intercept if there is one."""
    return np.append(True, fit.linearized_solution.kept_mask)[1 - fit.model_spec.intercept :]


def _build_model(fit: Fit) -> WLS | GLM:
    """Build an unfitted statsmodels model on the training data, with a formula spec attached."""
    if fit.solution.absorbed_effects is not None:
        raise NotAvailableError(
            "statsmodels does not support absorbed fixed effects. Write the factors as terms."
        )
    if fit.linear_solution.separation is not None:
        raise NotAvailableError(
            "statsmodels does not support infinite coefficients, and this fit has separation. "
            "Export a fit to the rows that are not separated."
        )
    unidentified_mask = fit.linear_solution.unidentified_mask
    if unidentified_mask is not None and unidentified_mask.any():
        raise NotAvailableError(
            "This group lacks a reference level, so some coefficients are not estimable. Choose a "
            "reference level that every group has, or export a fit to this group's rows alone."
        )
    block = fit.build_problem(_OPERATION).rows()
    frequencies, index = map_training_rows(fit, _OPERATION, _get_frequencies)
    x = _build_design_matrix(fit, block.x, index.repeat(frequencies))
    if fit.is_generalized:
        model = _build_glm(fit, block, x)
    else:
        y = pd.Series(block.y, x.index, name=fit.response_label)
        model = OLS(y, x) if block.weights is None else WLS(y, x, weights=block.weights)
    # The encoder is pickled with the results, so it must not reference the training data.
    encode_rows = partial(
        _encode_rows,
        replace(
            fit,
            training=None,
            stored_statistics={"level_proportions": fit.statistics.level_proportions},
        ),
    )
    model.data.__class__, model.formula = ExportedData, fit.model_spec.formula
    model.data.model_spec = build_formulaic_spec(
        fit.model_spec, fit.linearized_solution.kept_mask, encode_rows
    )
    return model


def _build_glm(fit: Fit, block: Block, x: pd.DataFrame) -> GLM:
    """Build the unfitted GLM of `block` on `x`. A response with trials becomes two columns."""
    family, weights = fit.family, block.weights
    link = getattr(families.links, _LINK_CLASSES.get(family.link, family.link.title()))()
    family_kwargs = {"alpha": 1 / family.theta} if isinstance(family, NegativeBinomial) else {}
    if isinstance(family, Tweedie):
        family_kwargs = {"var_power": family.power}
    y: pd.Series | pd.DataFrame = pd.Series(block.response, x.index, name=fit.response_label)
    if block.trials is not None:
        y = pd.DataFrame({"successes": y * block.trials, "failures": (1 - y) * block.trials})
        weights = block.w / block.trials  # statsmodels multiplies by the trials itself
    exported_family = getattr(families, type(family).__name__.removeprefix("Quasi"))(
        link, **family_kwargs
    )
    return GLM(y, x, exported_family, offset=block.offset, var_weights=weights)


def _get_frequencies(block: Block) -> IndexArray:
    return np.ones(len(block), int) if block.counts is None else block.counts


def _build_design_matrix(fit: Fit, columns: FloatArray, index: pd.Index) -> pd.DataFrame:
    """Label `columns`, of shape (n_rows, n_columns), drop aliased ones, and add any intercept."""
    matrix = pd.DataFrame(columns, index, fit.model_spec.labels).loc[
        :, fit.linearized_solution.kept_mask
    ]
    if fit.model_spec.intercept:
        matrix.insert(0, "Intercept", 1.0, allow_duplicates=True)
    return matrix


def _encode_rows(fit: Fit, data: DataLike) -> tuple[pd.DataFrame, FloatArray]:
    """Return the design matrix and the offset of `data`, with NaN in rows without a prediction."""
    prediction_job = build_prediction_job(fit, data, None, None, "raise", None, None)

    def encode_batch(batch: Batch) -> pd.DataFrame:
        values = map_new_rows(
            fit, batch, _stack_offset, fit.model_spec.column_count + 1, absorbed=None
        )
        values[:, prediction_job.task(batch).isna()] = np.nan
        return pd.DataFrame(values.T, batch.get_row_labels())

    table = prediction_job.source.map_rows(prediction_job.columns, encode_batch)
    values = np.asarray(table)
    return _build_design_matrix(fit, values[:, :-1], table.index), values[:, -1]


def _stack_offset(block: Block) -> FloatArray:
    """Return the design columns followed by the offset, of shape (n_columns + 1, n_rows)."""
    offset = np.zeros(len(block)) if block.offset is None else block.offset
    return np.vstack([block.values[:-1], offset])
