"""Cross-validation of models on common rows and folds, and held-out residuals."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import cast

import numpy as np

from formulareg.data.columns import Batch
from formulareg.data.sources.base import Source
from formulareg.design.design import Design
from formulareg.design.rows.group_codes import GroupKey
from formulareg.design.rows.row_filter import UsedRows, format_option_name
from formulareg.design.spec.indicator_terms import list_indicator_calls
from formulareg.design.time.lags import TIME_COLUMN
from formulareg.errors import DataError, FormulaError, SettingError
from formulareg.estimation.folds import Folds, aggregate_fold_errors
from formulareg.families.categorical import CategoricalFamily
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.messages import format_list
from formulareg.model.back_transform import BackTransform, is_response_transformed
from formulareg.model.fit import Fit
from formulareg.model.likelihoods import GLMScoreAccumulator
from formulareg.model.prediction import Predictor
from formulareg.resampling.leave_one_out import compute_deletion_scores
from formulareg.resampling.refit import FitConfig, PreparedFit, prepare_on_common_rows
from formulareg.runtime.arrays import Array
from formulareg.runtime.merging import merge_all, merge_results
from formulareg.runtime.progress import track_progress
from formulareg.runtime.threads import map_parallel
from formulareg.solvers import with_classical_covariance
from formulareg.type_aliases import FloatArray, FoldsLike, IndexArray, MaskArray

_OUTER_FOLDS_KEY = "outer folds"  # distinct from the "folds" that a solver uses for tuning
_SHARED_ROWS_NOTE = "All models are fitted to the rows that are complete for every model."
_RESIDUAL_FOLD_COUNT = 10
_MAX_COLLECTED_RESIDUALS = 200_000
_MAX_STORED_RESIDUALS = 1999  # quantiles at multiples of 1 / 2000, which include the usual levels


def cross_validate_models(
    fit_configs: Mapping[str, FitConfig],
    source: Source,
    folds: FoldsLike,
    seed: int,
    scale: str | None,
) -> tuple[dict[str, Array], list[str]]:
    """Cross-validate the named models on the same rows and folds, and return `(table, notes)`.

    `folds` is a number of folds, "loo", or the fold labels. Without labels, the folds are time
    periods if the models have a time column, and otherwise keep shared clusters intact. `scale`
    becomes "original" if the models transform the same response differently.

    `table` maps column names to arrays of shape (n_models,): the primary metric, its standard error
    and its training value; any other metrics; and the numbers of held-out observations that were
    scored ("nobs"), could not be predicted ("left_out") and had an unseen level ("unseen").

    Raises `SettingError` if the responses differ, and `DataError` if a model has too few held-out
    predictions for a standard error.
    """
    outer_keys = {_OUTER_FOLDS_KEY: None if isinstance(folds, Integral) else folds}
    prepared_fits, rows = prepare_on_common_rows(list(fit_configs.values()), source, **outer_keys)
    fold_column = cast(str | None, prepared_fits[0].bound_formula.keys.get(_OUTER_FOLDS_KEY))
    prepared_fits = [_drop_key(prepared_fit, _OUTER_FOLDS_KEY) for prepared_fit in prepared_fits]
    full_fits = _fit_on_shared_rows(prepared_fits, rows)
    scale = _resolve_common_scale(full_fits, scale)
    design = Design(
        full_fits[0].model_spec,
        rows,
        {_OUTER_FOLDS_KEY: GroupKey.from_column_names(rows, [fold_column])} if fold_column else {},
    )
    design.time = prepared_fits[0].bound_formula.options.time and TIME_COLUMN
    cluster_column = (
        None if fold_column or design.time else _find_shared_cluster(prepared_fits, full_fits)
    )
    if cluster_column is None:
        fold_split = Folds.from_setting(folds, seed, design, _OUTER_FOLDS_KEY)
        count_observations = partial(
            _count_fold_observations, fold_split, design.keys.get(_OUTER_FOLDS_KEY)
        )
    else:
        cluster_key = GroupKey.from_column_names(rows, [cluster_column])
        fold_split = Folds(
            len(cluster_key) if folds == "loo" else min(int(cast(int, folds)), len(cluster_key)),
            seed,
            len(cluster_key),
        )
        count_observations = partial(
            _count_cluster_fold_observations,
            fold_split,
            cluster_key,
            cluster_key.rank_by_first_row(rows),
        )
    prepared_fits = list(map(_drop_robust_errors, prepared_fits))
    metrics = _select_metrics(full_fits)
    scorer = _FoldScorer(rows, fold_split, count_observations, metrics, scale)
    models = list(zip(prepared_fits, full_fits, strict=True))
    is_loo = fold_split.seed is not None and fold_split.fold_count == rows.nobs
    if is_loo and cluster_column is None and scale is None:
        results = [scorer.score_deleted_rows(model) for model in models]
        mean_scores, standard_errors, row_counts = map(np.hstack, zip(*results, strict=True))
    else:
        mean_scores, standard_errors, row_counts = scorer.score_folds(models)
    if is_loo and "auc" in metrics:
        mean_scores[metrics.index("auc")] = np.nan  # one row cannot be ranked
    for name in np.array(list(fit_configs), object)[~np.isfinite(standard_errors[0])]:
        raise DataError(
            f"{name} cannot be cross-validated: almost no held-out row is estimable from its "
            "training fold."
        )
    primary_metric = metrics[0]
    table = {
        primary_metric: mean_scores[0],
        "se": standard_errors[0],
        f"train_{primary_metric}": np.array(
            [_compute_training_error(fit, primary_metric, scale, rows) for fit in full_fits]
        ),
        **dict(zip(metrics[1:], mean_scores[1:], strict=True)),
        **dict(zip(("nobs", "left_out", "unseen"), row_counts.astype(int), strict=True)),
    }
    notes = [*rows.source.describe_row_filters(), *rows.describe_dropped_rows()]
    column_sets = {frozenset(prepared_fit.bound_formula.columns) for prepared_fit in prepared_fits}
    if rows.describe_dropped_rows() and len(column_sets) > 1:
        notes.append(_SHARED_ROWS_NOTE)
    if table["left_out"].any():
        notes.append(
            "Each model's score excludes the held-out rows that are not estimable under that model."
        )
    if cluster_column is not None:
        notes.append(
            f"The {fold_split.fold_count} folds keep each cluster of "
            f"{format_option_name(cluster_column)} together."
        )
    if fold_split.period_starts is not None:
        notes.append(
            f"{len(fold_split.tested)} forward-chaining folds: each is predicted from all earlier "
            "rows."
        )
    if primary_metric == "mse" and len(metrics) > 1:
        notes.append(
            "The families differ, so the deviances are not comparable. Compare the models by mse."
        )
    if any(
        is_response_transformed(fit.model_spec) and fit.family.is_gaussian_identity
        for fit in full_fits
    ):
        notes.append(f"The errors are on the scale of {_get_response_name(full_fits[0], scale)}.")
    return table, notes


type _Model = tuple[PreparedFit, Fit]  # and its fit to all rows
type _Scores = tuple[FloatArray, FloatArray, FloatArray]


@dataclass(frozen=True, eq=False)
class _FoldScorer:
    """The refitting and scoring of models on the folds of `rows`.

    Its methods return the mean scores and their standard errors, of shape (n_metrics, n_models),
    and the total `_FoldScoreAccumulator.row_counts`, of shape (3, n_models).
    """

    rows: UsedRows
    fold_split: Folds
    count_observations: Callable[[MaskArray, Batch], Array]
    metrics: list[str]
    scale: str | None

    def score_folds(self, models: Sequence[_Model]) -> _Scores:
        scores, weights, row_counts = self._evaluate_folds(models, self.fold_split.tested)
        return *aggregate_fold_errors(scores, weights), row_counts.sum(axis=0)

    def score_deleted_rows(self, model: _Model) -> _Scores:
        """Score `model` on folds of one observation, refitting only where there is no shortcut."""
        if (deletion := compute_deletion_scores(model[1], self.metrics)) is None:
            return self.score_folds([model])
        scores, counts = deletion.scores.T[..., None], deletion.counts[:, None, None]
        weights = ~np.isnan(scores) * deletion.weights[:, None, None]
        row_counts = np.tile([[1.0], [0], [0]], (len(scores), 1, 1))
        if (is_refitted := np.isnan(deletion.weights)).any():
            positions = (deletion.counts.cumsum() - 1)[is_refitted].astype(int)
            fold_indices = self.fold_split.assign_rows(0, 0, {"position": positions})
            scores[is_refitted], weights[is_refitted], row_counts[is_refitted] = (
                self._evaluate_folds([model], fold_indices.tolist())
            )
        return *aggregate_fold_errors(scores, weights, counts), (row_counts * counts).sum(axis=0)

    def _evaluate_folds(self, models: Sequence[_Model], fold_indices: Sequence[int]) -> _Scores:
        """Return the results of `_evaluate_fold`, each stacked along a new first axis."""
        evaluate_fold = partial(self._evaluate_fold, models)
        results = map_parallel(evaluate_fold, fold_indices, "Cross-validating", max_threads=1)
        scores, weights, row_counts = map(np.array, zip(*results, strict=True))
        return scores, weights, row_counts

    def _evaluate_fold(self, models: Sequence[_Model], fold_index: int) -> _Scores:
        """Return the held-out scores, their weights and the row counts, with a column per model.

        An undefined score is NaN and has weight 0.
        """
        training_rows, held_out_rows = (
            self.rows.as_source(partial(self.count_observations, fold_mask))
            for fold_mask in (
                self.fold_split.trains(fold_index),
                np.arange(self.fold_split.fold_count) == fold_index,
            )
        )
        predictors = [
            _build_held_out_predictor(self.scale, prepared.fit(training_rows, strict=False), fit)
            for prepared, fit in models
        ]
        accumulators = _score_predictors(predictors, held_out_rows, self.rows)
        model_scores = [accumulator.compute_scores() for accumulator in accumulators]
        scores = np.array(
            [[each.get(name, np.nan) for each in model_scores] for name in self.metrics]
        )
        weights = ~np.isnan(scores) * [accumulator.total_weight for accumulator in accumulators]
        return scores, weights, np.transpose([each.row_counts for each in accumulators])


def _find_shared_cluster(prepared_fits: Sequence[PreparedFit], fits: Sequence[Fit]) -> str | None:
    """Return the first column that every model clusters by and none has in its formula, or None."""
    first_columns, *other_column_lists = (
        prepared_fit.bound_formula.get_key_columns("cluster") for prepared_fit in prepared_fits
    )
    shared_columns = (
        column
        for column in first_columns
        if all(column in columns for columns in other_column_lists)
    )
    return next(
        (
            name
            for name in shared_columns
            if not any(name in fit.model_spec.column_types for fit in fits)
        ),
        None,
    )


def _drop_robust_errors(prepared_fit: PreparedFit) -> PreparedFit:
    """Switch to the classical covariance, since held-out predictions need no robust one."""
    return replace(
        _drop_key(prepared_fit, "cluster"), solver=with_classical_covariance(prepared_fit.solver)
    )


def _count_cluster_fold_observations(
    fold_split: Folds,
    cluster_key: GroupKey,
    cluster_ranks: IndexArray,
    fold_mask: MaskArray,
    batch: Batch,
) -> Array:
    """Count each row's observations in the folds of `fold_mask`, assigning folds by cluster."""
    frequencies = np.ones(len(batch), int) if batch.frequencies is None else batch.frequencies
    return fold_split.count_selected_observations(
        fold_mask, 0, frequencies, {"position": cluster_ranks[cluster_key.encode_batch(batch)]}
    )


def _fit_on_shared_rows(prepared_fits: Sequence[PreparedFit], rows: UsedRows) -> list[Fit]:
    try:
        return [prepared_fit.fit(rows.as_source(None)) for prepared_fit in prepared_fits]
    except FormulaError as error:
        # Rows dropped for another model's missing values are the likely cause of the error.
        if len(prepared_fits) > 1 and (dropped_row_notes := rows.describe_dropped_rows()):
            raise FormulaError(
                "\n".join([str(error), _SHARED_ROWS_NOTE, *dropped_row_notes])
            ) from None
        raise


def compute_held_out_residuals(fit: Fit) -> FloatArray:
    """Return the sorted cross-validation residuals of `fit`, scaled to unit weight.

    Tuned settings are held fixed. A row whose level is absent from its training fold is omitted,
    since the intervals are for known levels. More than `_MAX_STORED_RESIDUALS` residuals are reduced
    to that many quantiles, at equally spaced probabilities.
    """
    training = fit.require_training_data("A prediction interval")
    design, rows = training.design, training.design.rows
    prepared_fit = PreparedFit(
        training.bound_formula,
        FitConfig.from_fit(fit).with_tuned_settings(fit.solution.tuned).solver,
    )
    unkeyed_design = replace(design, keys={})
    # A seed other than the default 0 gives folds other than those used for tuning. Folds by time
    # period accept no seed.
    fold_split = Folds.from_setting(
        min(_RESIDUAL_FOLD_COUNT, design.nobs),
        0 if design.time else _RESIDUAL_FOLD_COUNT,
        unkeyed_design,
    )
    count_observations = partial(_count_fold_observations, fold_split, None)
    stride = fit.nobs // _MAX_COLLECTED_RESIDUALS + 1
    residual_chunks: list[FloatArray] = []
    with track_progress("Cross-validating", len(fold_split.tested)) as advance:
        for fold_index in fold_split.tested:
            fold_fit = prepared_fit.fit(
                rows.as_source(partial(count_observations, fold_split.trains(fold_index))),
                strict=False,
            )
            task = partial(
                _collect_scaled_residuals,
                _build_scoring_predictor(fold_fit, "missing", None),
                rows.weights,
                stride,
            )
            held_out_rows = rows.as_source(
                partial(count_observations, np.arange(fold_split.fold_count) == fold_index)
            )
            residual_chunks += held_out_rows.reduce(rows.columns, task) or []
            advance(1)
    sorted_residuals = np.sort(np.concatenate([[], *residual_chunks]))
    if len(sorted_residuals) <= _MAX_STORED_RESIDUALS:
        return sorted_residuals
    probabilities = np.arange(1, _MAX_STORED_RESIDUALS + 1) / (_MAX_STORED_RESIDUALS + 1)
    return np.asarray(np.quantile(sorted_residuals, probabilities, method="weibull"))


def _collect_scaled_residuals(
    predictor: Predictor,
    weight_column: str | None,
    stride: int,
    partition_index: int,
    batches: Iterator[Batch],
) -> list[FloatArray]:
    """Return the residual times sqrt(weight) of every `stride`-th observation in each batch."""
    residual_chunks = []
    for batch in batches:
        frequencies = np.ones(len(batch), int) if batch.frequencies is None else batch.frequencies
        batch_weights = batch.compute_weights(weight_column)
        total_weights = 1.0 * frequencies if batch_weights is None else batch_weights
        scored_rows = predictor.select_scorable_rows(batch, total_weights / frequencies)
        if scored_rows is not None:
            scaled_residuals = (scored_rows.response - scored_rows.fitted) * np.sqrt(
                scored_rows.weights
            )
            repeats = np.diff(frequencies[scored_rows.is_scorable].cumsum() // stride, prepend=0)
            residual_chunks.append(np.repeat(scaled_residuals, repeats))
    return residual_chunks


def _get_response_name(fit: Fit, scale: str | None) -> str:
    back_transform = BackTransform.from_model_spec(fit.model_spec) if scale else None
    return fit.response_label if back_transform is None else back_transform.response_name


def _resolve_common_scale(fits: Sequence[Fit], scale: str | None) -> str | None:
    """Return the scale on which the errors of `fits` are comparable, or raise `SettingError`."""
    if len(responses := {fit.response_label for fit in fits}) == 1:
        return scale
    if len({_get_response_name(fit, "original") for fit in fits}) > 1:
        raise SettingError(
            "The models have different responses, so their errors are not comparable: "
            f"{format_list(sorted(responses))}."
        )
    return scale or "original"


def _drop_key(prepared_fit: PreparedFit, key_name: str) -> PreparedFit:
    bound_formula = prepared_fit.bound_formula
    keys = {name: column for name, column in bound_formula.keys.items() if name != key_name}
    return replace(prepared_fit, bound_formula=replace(bound_formula, keys=keys))


def _count_fold_observations(
    fold_split: Folds, fold_key: GroupKey | None, fold_mask: MaskArray, batch: Batch
) -> Array:
    """Count each row's observations in the folds of `fold_mask`; the shape is (n_rows,)."""
    keys: dict[str, Array] = {}
    if fold_key is not None:
        keys["folds"] = fold_key.encode_batch(batch)
    elif fold_split.period_starts is not None:
        keys["time"] = batch.columns[TIME_COLUMN].to_float64()
    if batch.frequencies is None:
        return np.asarray(fold_mask[fold_split.assign_rows(batch.start, len(batch), keys)])
    return fold_split.count_selected_observations(fold_mask, batch.start, batch.frequencies, keys)


def _build_held_out_predictor(scale: str | None, fit: Fit, full_fit: Fit) -> Predictor:
    """Return a predictor for the fold's `fit` that averages over any levels that it lacks."""
    fold_factors, full_factors = fit.model_spec.factors, full_fit.model_spec.factors
    lacks_levels = any(
        set(full_factors[key].levels) - set(fold_factors[key].levels)
        for key in fold_factors
        if key in full_factors
    ) or any(
        len(fold_call.transform.cells) < len(full_call.transform.cells)
        for fold_call, full_call in zip(
            list_indicator_calls(fit.model_spec),
            list_indicator_calls(full_fit.model_spec),
            strict=False,
        )
    )
    return _build_scoring_predictor(
        fit, "average" if lacks_levels or fit.model_spec.absorbed_effects else "missing", scale
    )


def _build_scoring_predictor(fit: Fit, unseen: str, scale: str | None) -> Predictor:
    # A model of y / x that is compared with one of log(y / x) is already on the original scale.
    effective_scale = (
        scale if scale != "original" or BackTransform.from_model_spec(fit.model_spec) else None
    )
    return fit.predictor_class(
        fit,
        unseen,
        with_response=True,
        should_warn=False,
        scale=effective_scale,
        should_mask_singletons=False,
    )


def _select_metrics(fits: Sequence[Fit]) -> list[str]:
    """Return the metric names, the primary one first. Deviance is primary only within a family."""
    families = {type(fit.family) if fit.is_generalized else None for fit in fits}
    if families == {None}:
        return ["mse"]
    if any(isinstance(fit.family, MultiEquationFamily) for fit in fits):
        return _select_likelihood_metrics(fits)
    has_events = any(fit.family.has_trials for fit in fits)
    classification_metrics = ["log_loss", "brier", "auc"] if has_events else []
    if len(families) > 1:
        return ["mse", "deviance", *classification_metrics]
    return ["deviance", *(classification_metrics or ["mse"])]


def _select_likelihood_metrics(fits: Sequence[Fit]) -> list[str]:
    """Return the metrics of `fits`, one of which has several equations."""
    is_categorical = [isinstance(fit.family, CategoricalFamily) for fit in fits]
    if not any(is_categorical):
        has_log_loss = all(fit.family.is_count and fit.family.has_likelihood for fit in fits)
        return ["log_loss", "mse"] if has_log_loss else ["mse"]
    if all(is_categorical):
        return ["log_loss", "brier", "accuracy"]
    if all(mask or fit.family.has_trials for mask, fit in zip(is_categorical, fits, strict=True)):
        return ["log_loss", "brier"]
    raise SettingError(
        "An ordinal or multinomial model predicts probabilities, so its errors are not comparable "
        "with those of a model of a numeric response."
    )


def _compute_training_error(fit: Fit, metric: str, scale: str | None, rows: UsedRows) -> float:
    if scale is None and metric == "mse" and not fit.model_spec.absorbed_effects:
        return fit.statistics.residual_sums.compute_error_metrics()["mse"]
    predictor = _build_scoring_predictor(fit, "missing", scale)
    return _score_predictors([predictor], rows.as_source(None), rows)[0].compute_scores()[metric]


@dataclass(frozen=True, eq=False)
class _FoldScoreAccumulator:
    """Mergeable error sums of one model on the rows of a fold.

    Attributes
    ----------
    row_counts : ndarray of shape (3,)
        The numbers of observations that are scored, are not scored, and have an unseen level.
    """

    ssr: float
    total_weight: float
    row_counts: Array
    family_scores: GLMScoreAccumulator | None

    def __add__(self, other: _FoldScoreAccumulator) -> _FoldScoreAccumulator:
        return _FoldScoreAccumulator(
            *map(merge_results, vars(self).values(), vars(other).values(), strict=True)
        )

    def compute_scores(self) -> dict[str, float]:
        mse = {"mse": self.ssr / self.total_weight} if self.total_weight else {}
        return mse | (self.family_scores.compute_scores() if self.family_scores else {})


def _score_predictors(
    predictors: Sequence[Predictor], source: Source, rows: UsedRows
) -> Sequence[_FoldScoreAccumulator]:
    return source.reduce(rows.columns, partial(_accumulate_scores, predictors, rows.weights))


def _accumulate_scores(
    predictors: Sequence[Predictor],
    weight_column: str | None,
    partition_index: int,
    batches: Iterator[Batch],
) -> tuple[_FoldScoreAccumulator, ...]:
    """Return the scores of each of `predictors` on one partition, or None if it is empty."""

    def score_batch(predictor: Predictor, batch: Batch) -> _FoldScoreAccumulator:
        ones = np.ones(len(batch))
        frequencies = ones if batch.frequencies is None else batch.frequencies
        weights = batch.compute_weights(weight_column)
        scored_rows = predictor.select_scorable_rows(batch, ones if weights is None else weights)
        unseen_count = (
            frequencies @ predictor.find_averaged_rows(batch)
            if predictor.unseen == "average"
            else 0
        )
        if scored_rows is None:
            return _FoldScoreAccumulator(
                0.0, 0.0, np.array([0, frequencies.sum(), unseen_count]), None
            )
        ssr = np.dot((scored_rows.response - scored_rows.fitted) ** 2, scored_rows.weights)
        row_counts = np.array(
            [
                frequencies @ scored_rows.is_scorable,
                frequencies @ ~scored_rows.is_scorable,
                unseen_count,
            ]
        )
        return _FoldScoreAccumulator(
            ssr, scored_rows.weights.sum(), row_counts, scored_rows.glm_scores
        )

    return merge_all(
        tuple(score_batch(predictor, batch) for predictor in predictors) for batch in batches
    )
