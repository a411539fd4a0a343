"""Predictions, intervals and scores of a fit on a source of new rows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from formulareg.advice import format_call_advice, format_refit_advice
from formulareg.data.columns import Batch
from formulareg.data.loading import as_source
from formulareg.data.sources.base import RowResults, Source
from formulareg.design.blocks import Block
from formulareg.design.encoding.apply_spec import UNSEEN_POLICIES
from formulareg.design.expressions import ensure_column
from formulareg.design.new_rows import prepare_new_source
from formulareg.errors import DataError, FormulaRegError, NotAvailableError, SettingError
from formulareg.families.categorical import CategoricalFamily
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.messages import format_count, validate_choice
from formulareg.model.back_transform import is_response_transformed
from formulareg.model.fit import Fit
from formulareg.model.likelihoods import GLMScoreAccumulator
from formulareg.model.prediction import Predictor
from formulareg.model.residual_sums import ResidualSums
from formulareg.runtime.merging import merge_all
from formulareg.solvers.settings import check_number
from formulareg.type_aliases import DataLike, FloatArray, RowValues


class PredictionJob(NamedTuple):
    """A deferred prediction: apply `task` to each batch of `columns` in `source`."""

    source: Source
    columns: list[str]
    task: Callable[[Batch], RowResults]


def build_prediction_source(
    fit: Fit, new_data: DataLike, columns: list[str], unseen: str
) -> Source:
    """Return `new_data` as a source that provides `columns`, or the training rows if it is None.

    Lagged columns are computed from `new_data` itself, which is then loaded into memory. An adstock
    continues from the training rows. Also validates `unseen`, and that the input columns exist.
    """
    validate_choice("value of unseen", unseen, UNSEEN_POLICIES)
    if new_data is None:
        return fit.get_reported_design("Without new data, this method").rows.as_source(None)
    return prepare_new_source(as_source(new_data), fit.model_spec, fit.options, columns)


def build_prediction_job(
    fit: Fit,
    new_data: DataLike,
    interval: str | None,
    alpha: float | None,
    unseen: str,
    weights: RowValues | None,
    scale: str | None,
) -> PredictionJob:
    """Validate the arguments of `predict`, and return its source, columns and per-batch task.

    `weights` are those of the new rows: a number, an array, or a column name or expression.
    """
    check_interval(fit, interval, alpha, weights)
    columns = fit.model_spec.predictors
    source = build_prediction_source(fit, new_data, columns, unseen)
    if isinstance(weights, str):
        source = ensure_column(source, weights, "weights", fit.model_spec.interpreter.env)
    elif weights is not None and np.ndim(weights):
        source.attach_column("(weights)", weights)
        weights = "(weights)"
    task = build_prediction_task(fit, interval, alpha, unseen, weights, scale)
    return PredictionJob(source, [*columns, weights] if isinstance(weights, str) else columns, task)


def build_prediction_task(
    fit: Fit,
    interval: str | None,
    alpha: float | None,
    unseen: str,
    weights: RowValues | None,
    scale: str | None,
) -> Callable[[Batch], RowResults]:
    """Return a function that maps a batch to its predictions.

    It returns a Series, or with `interval` a DataFrame with the columns "fit", "lower" and "upper".
    If the predictor has `labels`, each of these has a column for each label.
    `alpha` defaults to 0.05, and `weights` is a number or a column name. If the interval needs
    held-out residuals, the caller must have run `ensure_interval_residuals`.
    """
    alpha = 0.05 if alpha is None else alpha
    residual_quantiles = None
    if interval is not None:
        check_number("alpha", alpha, 0, 1)
        if interval == "prediction" and fit.statistics.uses_held_out_residuals:
            residual_quantiles = _compute_residual_quantiles(fit, alpha)
        elif not fit.statistics.has_confidence_intervals:
            raise NotAvailableError(
                f"The {fit.method} solver gives no standard errors or confidence intervals for "
                "the mean."
            )
    needs_variance = interval is not None and residual_quantiles is None
    predictor = fit.predictor_class(
        fit,
        unseen,
        alpha if needs_variance else None,
        scale=scale,
        is_observation=interval == "prediction",
    )
    return partial(_predict_batch, predictor, interval, residual_quantiles, weights)


def _compute_residual_quantiles(fit: Fit, alpha: float) -> FloatArray:
    """Return the `alpha` / 2 and 1 - `alpha` / 2 quantiles of the held-out residuals.

    An exchangeable new residual is equally likely to fall in each of the n + 1 intervals between
    the order statistics, hence the Weibull plotting positions k / (n + 1).
    """
    assert fit.statistics.held_out_residuals is not None
    residual_count = len(fit.statistics.held_out_residuals)
    # Each tail needs a residual. The factor 1 - 1e-9 allows for rounding at the limit.
    if residual_count + 1 < 2 / alpha * (1 - 1e-9):
        raise NotAvailableError(
            f"With {residual_count:,} held-out residuals, alpha must be at least "
            f"{2 / (residual_count + 1):.3g}."
        )
    return np.asarray(
        np.quantile(fit.statistics.held_out_residuals, [alpha / 2, 1 - alpha / 2], method="weibull")
    )


def describe_transformed_scale(fit: Fit, scale: str | None) -> str | None:
    """Return the label of the predicted quantity, or None if it is in the response's own units."""
    if scale == "link" and isinstance(fit.family, MultiEquationFamily):
        return "the linear predictors"
    if scale == "link":
        return f"{fit.family.link}({fit.response_label})"
    has_transformed_scale = is_response_transformed(fit.model_spec) and not fit.family.has_trials
    return fit.response_label if scale is None and has_transformed_scale else None


def check_interval(fit: Fit, interval: str | None, alpha: float | None, weights: object) -> None:
    """Validate the `interval`, `alpha` and `weights` arguments of `predict`.

    Raises `SettingError` if they are inconsistent, and `NotAvailableError` if `fit` does not
    support prediction intervals.
    """
    if interval is not None:
        validate_choice("interval", interval, ("confidence", "prediction"))
    elif alpha is not None:
        hint = f"Request one with {format_call_advice('predict', interval='confidence')}."
        if "alpha" in fit.solution.tuned:
            hint = f"To predict at another penalty, refit with {format_refit_advice(alpha=alpha)}."
        raise SettingError(
            f"alpha={alpha} is the significance level of an interval, but interval is not set. "
            f"{hint}"
        )
    if interval == "prediction":
        fit.statistics.check_prediction_intervals()
    if weights is not None and interval != "prediction":
        raise SettingError(
            f"weights applies only to prediction intervals, but interval is {interval!r}. Omit "
            f"weights, or use {format_call_advice('predict', interval='prediction')}."
        )


@dataclass(frozen=True)
class PredictionScoreAccumulator:
    """Mergeable statistics that compare predictions with observed responses.

    Attributes
    ----------
    scored_count : int
        How many of the `row_count` rows have both a prediction and a response.
    missing_options : tuple of str
        The fit's weights or frequency weights that count observations, but that the rows lack.
    """

    row_count: int
    scored_count: int = 0
    residual_sums: ResidualSums | None = None
    glm_scores: GLMScoreAccumulator | None = None
    missing_options: tuple[str, ...] = ()

    def __add__(self, other: PredictionScoreAccumulator) -> PredictionScoreAccumulator:
        return PredictionScoreAccumulator(
            self.row_count + other.row_count,
            self.scored_count + other.scored_count,
            merge_all([self.residual_sums, other.residual_sums]),
            merge_all([self.glm_scores, other.glm_scores]),
        )

    def build_notes(self, fit: Fit) -> list[str]:
        """Return notes about missing trial counts and rows that could not be scored."""
        units = {"weights": "trial", "freq_weights": "observation"}
        notes = [
            f"The new data has no {name} column, so each row counts as one {units[name]}."
            for name in self.missing_options
        ]
        if self.scored_count == self.row_count:
            return notes
        missing_description = (
            "a missing value" if fit.model_spec.lag_spec is None else "a missing value or lag"
        )
        return [
            *notes,
            f"Computed on {self.scored_count:,} of {format_count(self.row_count, 'row')}. The "
            f"others have {missing_description}, or no prediction.",
        ]


def accumulate_scores(
    fit: Fit, new_data: DataLike, unseen: str, scale: str | None = None
) -> PredictionScoreAccumulator:
    """Compare the predictions for `new_data` with its responses, in one pass.

    Raises `DataError` if no row has both.
    """
    columns = list(fit.model_spec.column_types)
    source = build_prediction_source(fit, new_data, columns, unseen)
    source, count_columns = _add_count_columns(fit, source)
    columns = list(dict.fromkeys([*columns, *count_columns.values()]))
    predictor = fit.predictor_class(fit, unseen, with_response=True, scale=scale)
    task = partial(_score_batch, predictor, count_columns)
    accumulator: PredictionScoreAccumulator | None = source.reduce(
        columns, lambda _, batches: merge_all(map(task, batches))
    )
    if accumulator is None or not accumulator.scored_count:
        raise DataError("There are no complete rows to score.")
    missing_options = (name for name in _list_count_options(fit) if name not in count_columns)
    return replace(accumulator, missing_options=tuple(missing_options))


def _list_count_options(fit: Fit) -> dict[str, str]:
    """Return the columns that count the observations or trials of a row, by option name."""
    has_trials = fit.family.has_trials or isinstance(fit.family, CategoricalFamily)
    columns = {
        "weights": has_trials and fit.options.weights,
        "freq_weights": fit.options.freq_weights,
    }
    return {name: column for name, column in columns.items() if column}


def _add_count_columns(fit: Fit, source: Source) -> tuple[Source, dict[str, str]]:
    """Return `source` with those `_list_count_options` that it can compute, and those options."""
    columns = {}
    for name, column in _list_count_options(fit).items():
        with suppress(FormulaRegError):
            source = ensure_column(source, column, name, fit.model_spec.interpreter.env)
            columns[name] = column
    return source, columns


def compute_test_scores(
    fit: Fit, new_data: DataLike, unseen: str, scale: str | None
) -> pd.Series[float]:
    """Return the error metrics of `fit` on `new_data` by name, with notes in `attrs["notes"]`.

    A generalized model adds the mean deviance. For a binomial or categorical one, classification
    metrics replace those based on residuals.
    """
    if scale == "link":
        raise SettingError(
            "scale must be 'original' or omitted, not 'link': scores compare predictions with "
            "the response."
        )
    accumulator = accumulate_scores(fit, new_data, unseen, scale)
    scores = accumulator.glm_scores.compute_scores() if accumulator.glm_scores else {}
    if "brier" not in scores and accumulator.residual_sums is not None:
        scores |= accumulator.residual_sums.compute_error_metrics()
        if "deviance" in scores and "log_loss" in scores:
            scores["log_loss"] = scores.pop("log_loss")
    scale_label = describe_transformed_scale(fit, scale)
    series = pd.Series(scores, name=scale_label and f"errors of {scale_label}")
    series.attrs["notes"] = accumulator.build_notes(fit)
    return series


def _predict_batch(
    predictor: Predictor,
    interval: str | None,
    residual_quantiles: FloatArray | None,
    weights: RowValues | None,
    batch: Batch,
) -> RowResults:
    """Return the predictions for `batch`, with the bounds of `interval` if it is not None.

    `residual_quantiles` has the lower and upper quantiles of the held-out residuals, or is None if
    `predictor` computes variances.
    """
    fit = predictor.fit
    scale_label = describe_transformed_scale(fit, predictor.scale)
    if interval is None and predictor.labels:
        return pd.DataFrame(predictor(batch)[0].T, batch.get_row_labels(), predictor.labels)
    if interval is None:
        name = "fit" if scale_label is None else f"fit of {scale_label}"
        return pd.Series(predictor(batch)[0], batch.get_row_labels(), name=name, copy=False)
    fitted, *uncertainty = predictor.predict_on_model_scale(batch)
    row_weights = (
        batch.columns[weights].to_float64()
        if isinstance(weights, str)
        else np.asarray(1 if weights is None else weights)
    )
    if np.any(row_weights <= 0):
        raise DataError("The weights of new observations must be positive.")
    if residual_quantiles is not None:
        bounds = fitted + residual_quantiles[:, None] / np.sqrt(row_weights)
    else:
        variances, critical_values = uncertainty
        if interval == "prediction" and fit.solution.scale and len(batch):
            variances += predictor.get_error_variances(batch) / row_weights
        bounds = fitted + np.multiply.outer([-1, 1], critical_values * np.sqrt(variances))
    if interval == "prediction" and predictor.back_transform:
        bounds = predictor.back_transform.invert_values(bounds)
    else:
        bounds = predictor.transform_interval(fitted, bounds, batch)
    if predictor.back_transform:  # a logarithm with a base below 1 is decreasing
        bounds = np.sort(bounds, axis=0)
    values = np.vstack([predictor.transform_mean(fitted, batch), *bounds]).T
    columns = pd.Index(["fit", "lower", "upper"], name=scale_label)
    if predictor.labels:
        columns = pd.MultiIndex.from_product([columns, predictor.labels])
    return pd.DataFrame(values, batch.get_row_labels(), columns)


def _score_batch(
    predictor: Predictor, count_columns: dict[str, str], batch: Batch
) -> PredictionScoreAccumulator:
    weights = np.ones(len(batch))
    for column in count_columns.values():
        weights *= batch.columns[column].to_float64()
    if (scorable := predictor.select_scorable_rows(batch, weights)) is None:
        return PredictionScoreAccumulator(len(batch))
    block = Block(scorable.response[None], weights[scorable.is_scorable] if count_columns else None)
    residual_sums = ResidualSums.from_residuals(scorable.response - scorable.fitted, block)
    return PredictionScoreAccumulator(
        len(batch), len(scorable.fitted), residual_sums, scorable.glm_scores
    )
