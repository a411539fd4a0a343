"""Prediction for batches of new rows, with estimability checks and handling of unseen levels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import special

from formulareg.advice import format_call_advice
from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.design.encoding.apply_spec import find_averaged_rows, select_complete_rows
from formulareg.design.spec.indicator_terms import list_indicator_calls
from formulareg.errors import DataError
from formulareg.estimation.glm.irls import check_response_range
from formulareg.estimation.solution import Solution
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.messages import format_count
from formulareg.model.back_transform import resolve_back_transform
from formulareg.model.estimability import warn_not_estimable
from formulareg.model.likelihoods import GLMScoreAccumulator
from formulareg.model.prediction_warnings import PredictionWarnings
from formulareg.model.row_mapping import (
    map_new_rows,
    select_level_proportions,
    uses_sparse_prediction,
)
from formulareg.solvers.settings import check_number
from formulareg.type_aliases import FloatArray, MaskArray

if TYPE_CHECKING:
    from formulareg.model.fit import Fit


class ScorableRows(NamedTuple):
    """The rows of a batch that have a prediction, a response and a positive weight.

    Attributes
    ----------
    is_scorable : ndarray of shape (n_rows,)
        A boolean mask of these rows in the batch.
    fitted, response : ndarray of shape (n_scorable,)
        The predicted means and the observed responses, on the requested scale. A categorical
        response has no mean, so `fitted` is NaN.
    weights : ndarray of shape (n_scorable,)
        The weights times the numbers of binomial trials.
    glm_scores : GLMScoreAccumulator or None
        None unless the model is generalized.
    """

    is_scorable: MaskArray
    fitted: FloatArray
    response: FloatArray
    weights: FloatArray
    glm_scores: GLMScoreAccumulator | None


@dataclass(eq=False)
class Predictor:
    """A callable that maps a batch to predictions, of shape (n_outputs, n_rows).

    Output 0 is the prediction, which is NaN for a row that is incomplete or not estimable. If there
    are `labels`, the shape is (n_outputs, n_labels, n_rows).

    Attributes
    ----------
    unseen : {"raise", "missing", "average"}
        The policy for factor levels that did not occur in training.
    alpha : float or None
        If set, output 1 is the variance of the prediction on the model scale, and output 2 is the
        critical value of an interval at level 1 - `alpha`. Requires
        `fit.statistics.has_confidence_intervals`.
    with_response : bool
        Whether the last two outputs are the observed response and its number of trials. With
        several equations, its log-likelihood precedes them.
    should_warn : bool
        Whether to warn about NaN predictions and intervals.
    scale : {"original", "link"} or None
        "original" inverts a log or square root of the response, and "link" gives the linear
        predictor. None gives the mean of the formula's left-hand side.
    should_mask_singletons : bool
        Whether the fixed-effect level of a singleton counts as unseen.
    is_observation : bool
        Whether the interval is for a new observation, and not for its mean.
    """

    fit: Fit
    unseen: str = "raise"
    alpha: float | None = None
    with_response: bool = False
    should_warn: bool = True
    scale: str | None = None
    should_mask_singletons: bool = True
    is_observation: bool = False

    def __post_init__(self) -> None:
        fit = self.fit
        if self.scale == "link":
            fit.check_link_scale()
        if self.scale == "original" and not fit.family.is_gaussian_identity:
            self.scale = None  # the mean is already on the response scale
        self.back_transform = (
            None if self.scale == "link" else resolve_back_transform(fit.model_spec, self.scale)
        )
        self.labels = fit.family.list_prediction_labels(self.scale == "link")
        self._with_likelihood = self.with_response and isinstance(fit.family, MultiEquationFamily)
        self.level_proportions = select_level_proportions(fit, self.unseen)
        self.smearing_factors = fit.statistics.smearing_factors if self.back_transform else None
        # Drop the training data, so that tasks which hold the predictor do not carry it.
        self.fit = replace(
            fit, training=None, stored_statistics={"level_proportions": self.level_proportions}
        )

    def __call__(self, batch: Batch) -> FloatArray:
        """Return the outputs for `batch`, with the prediction and the response on `scale`."""
        predictions = self.predict_on_model_scale(batch)
        predictions[0] = self.transform_mean(predictions[0], batch)
        if self.back_transform is not None and self.with_response:
            predictions[-2] = self.back_transform.invert_values(predictions[-2])
        return predictions

    def predict_on_model_scale(self, batch: Batch) -> FloatArray:
        """Return the outputs for `batch`, with no inverse link or back-transform applied.

        The prediction includes any offset. If `unseen` is "raise", raises `DataError` for an unseen
        level or group.
        """
        warning_counts = PredictionWarnings()
        if self.unseen == "raise" and self.fit.model_spec.absorbed_effects:
            _reject_unseen_absorbed_levels(self.fit, batch)
        predictions = self._average_over_unseen_levels(batch, {}, warning_counts)
        self._report_missing_predictions(batch, warning_counts)
        if self.labels:
            return predictions.reshape(
                len(predictions) // len(self.labels), len(self.labels), len(batch)
            )
        return predictions

    def get_error_variances(self, batch: Batch) -> FloatArray | float:
        """Return the error variance of the rows of `batch`. Requires `solution.scale`."""
        assert self.fit.solution.scale is not None
        return self.fit.solution.scale.variance

    def _get_smearing_factors(self, batch: Batch) -> FloatArray:
        """Return the smearing factors, which broadcast to shape (n_terms, n_rows)."""
        assert self.smearing_factors is not None
        return self.smearing_factors

    def _report_missing_predictions(self, batch: Batch, counts: PredictionWarnings) -> None:
        """Warn about the NaN outputs for `batch`, if `should_warn`."""
        if self.should_warn:
            counts.emit_warnings(self._warn_not_estimable)

    def _warn_not_estimable(self, message_prefix: str, violation_masks: list[MaskArray]) -> None:
        warn_not_estimable(self.fit, message_prefix, np.vstack(violation_masks))

    def select_scorable_rows(self, batch: Batch, weights: FloatArray) -> ScorableRows | None:
        """Predict `batch` and return the rows that can be scored, or None if there are none.

        `weights` has shape (n_rows,). Requires `with_response`, without `alpha`.
        """
        predictions, *outputs = self.predict_on_model_scale(batch)
        # With `labels`, each of the other outputs is repeated for every label.
        *log_likelihoods, response, trials = (np.atleast_2d(values)[0] for values in outputs)
        is_scorable = ~np.isnan(np.atleast_2d(predictions)[0]) & (trials * weights > 0)
        if self.labels:
            is_scorable &= self._find_seen_responses(response)
        if not is_scorable.any():
            return None
        family, glm_scores = self.fit.family, None
        fitted, predictions, response, trials, weights = (
            values[..., is_scorable]
            for values in (
                self.transform_mean(predictions, batch),
                predictions,
                response,
                trials,
                weights,
            )
        )
        if self.back_transform is not None:
            response = self.back_transform.invert_values(response)
        elif self.fit.is_generalized:
            check_response_range(family, int(np.count_nonzero(family.is_out_of_range(response))))
            glm_scores = (
                GLMScoreAccumulator.from_log_likelihoods(
                    log_likelihoods[0][is_scorable], fitted, response, weights
                )
                if log_likelihoods
                else GLMScoreAccumulator.from_predictions(
                    family, predictions, response, trials, weights
                )
            )
        if self.labels:
            fitted = np.full(len(response), np.nan)
        return ScorableRows(is_scorable, fitted, response, weights * trials, glm_scores)

    def _find_seen_responses(self, codes: FloatArray) -> MaskArray:
        """Return a mask of the `codes` of training levels; raise for others if `unseen` is "raise"."""
        if self.unseen == "raise" and (unseen_count := np.count_nonzero(codes < 0)):
            raise DataError(
                f"In {format_count(int(unseen_count), 'row')}, {self.fit.response_label} has a level "
                "that is not in the training data. To score the other rows, use "
                f"{format_call_advice('score', unseen='missing')}."
            )
        return codes >= 0

    def find_averaged_rows(self, batch: Batch) -> MaskArray:
        """Return a boolean mask of the rows with an unseen level, of shape (n_rows,)."""
        masks = list(find_averaged_rows(self.fit.model_spec, batch).values())
        masks += (
            call.find_unseen_rows(batch) for call in list_indicator_calls(self.fit.model_spec)
        )
        if self.fit.solution.absorbed_effects is not None:
            masks.append(
                map_new_rows(self.fit, batch, _has_unseen_absorbed_level, unseen="average")[0] == 1
            )
        return np.asarray(np.any(masks, axis=0) | np.zeros(len(batch), bool))

    def transform_mean(self, fitted: FloatArray, batch: Batch) -> FloatArray:
        """Convert `fitted`, of shape (..., n_rows), from the model scale to the mean on `scale`."""
        if self.back_transform is None:
            return fitted if self.scale == "link" else self.fit.family.compute_mean(fitted)
        return self.back_transform.compute_smeared_mean(fitted, self._get_smearing_factors(batch))

    def transform_interval(
        self, fitted: FloatArray, bounds: FloatArray, batch: Batch
    ) -> FloatArray:
        """Convert confidence `bounds` around `fitted`, of shape (2, n_rows), to `scale`."""
        if self.back_transform is None and self.scale != "link":
            return self.fit.family.transform_interval(fitted, bounds)
        return self.transform_mean(bounds, batch)

    def _average_over_unseen_levels(
        self, batch: Batch, fixed_levels: Mapping[str, int], warning_counts: PredictionWarnings
    ) -> FloatArray:
        """Return the outputs, averaged over the training levels in rows that have an unseen one.

        If the model is linear in a factor's columns, the encoder averages those columns. Otherwise
        the rows are predicted at each level in turn, recursing over the factors. `fixed_levels`
        maps each factor that an outer call has set to its level code.
        """
        predictions = self._encode_and_predict(batch, fixed_levels, warning_counts)
        if self.level_proportions and not self.fit.solution.is_linear_in_factors:
            is_done = np.zeros(len(batch), bool)
            unseen_masks = find_averaged_rows(self.fit.model_spec, batch, self.unseen)
            for key, is_unseen in unseen_masks.items():
                if key in fixed_levels:
                    continue
                if len(row_indices := np.flatnonzero(is_unseen & ~is_done)):
                    predictions[:, row_indices] = sum(
                        proportion
                        * self._average_over_unseen_levels(
                            batch.take_rows(row_indices),
                            {**fixed_levels, key: code},
                            warning_counts,
                        )
                        for code, proportion in enumerate(self.level_proportions[key])
                    )
                    is_done[row_indices] = True
        return predictions

    def _encode_and_predict(
        self, batch: Batch, fixed_levels: Mapping[str, int], warning_counts: PredictionWarnings
    ) -> FloatArray:
        def predict_block(block: Block) -> FloatArray:
            predictions = self.fit.solution.apply_to_block(
                block, partial(self._predict_block, warning_counts=warning_counts)
            )
            return np.broadcast_to(predictions, (output_count, len(block)))

        fit, with_variance = self.fit, self.alpha is not None
        output_count = 1 + 2 * with_variance + 2 * self.with_response + self._with_likelihood
        output_count *= len(self.labels) or 1
        can_use_sparse = not (with_variance or self.level_proportions or fit.solution.dependencies)
        return map_new_rows(
            fit,
            batch,
            predict_block,
            output_count,
            self.unseen,
            fixed_codes=fixed_levels,
            with_response=self.with_response,
            use_sparse=uses_sparse_prediction(fit) and can_use_sparse,
        )

    def _predict_block(
        self, solution: Solution, block: Block, warning_counts: PredictionWarnings
    ) -> FloatArray:
        """Return the outputs for `block`, with NaN where not estimable; update `warning_counts`."""
        solution = solution.select_link_scale() if self.scale == "link" else solution
        absorbed_effects = solution.absorbed_effects
        if absorbed_effects is not None and self.should_mask_singletons:
            block = absorbed_effects.mask_singletons(block)
        violation_mask = solution.find_row_violations(block)
        response = block.response.copy() if self.with_response else None
        predictions = (
            [solution.predict(block)]
            if self.alpha is None
            else self._predict_with_uncertainty(solution, block, self.alpha)
        )
        predictions[0] = block.add_offset(predictions[0])
        if self._with_likelihood:
            predictions.append(solution.compute_log_likelihoods(block))
        shape = len(self.labels) or 1, len(block)
        results = np.concatenate([np.broadcast_to(values, shape) for values in predictions])
        is_separated = np.isinf(results[0])
        violation_mask[is_separated] = False
        if self.alpha is not None:
            has_no_variance = np.isnan(results[shape[0] : 2 * shape[0]]).any(axis=0)
            no_variance_count = int((has_no_variance & np.isfinite(results[0])).sum())
            if solution.has_flat_likelihood:
                warning_counts.separated_count += no_variance_count
            elif solution.scale is None:
                warning_counts.no_covariance_count += no_variance_count
            elif solution.scale.variance > 0:
                warning_counts.no_interval_count += no_variance_count
                warning_counts.separated_count += int(is_separated.sum())
        if absorbed_effects is not None:
            is_unseen = (
                absorbed_effects.has_unseen_level(block)
                & (self.unseen != "average")
                & ~is_separated
            )
            is_disconnected = absorbed_effects.is_disconnected(block) & ~is_unseen & ~is_separated
            results[:, is_unseen | is_disconnected] = np.nan
            violation_mask[is_unseen | is_disconnected] = False
            warning_counts.dropped_level_count += (
                int(is_unseen.sum()) if self.unseen == "raise" else 0
            )
            warning_counts.unlinked_count += int(is_disconnected.sum())
        if violation_mask.any():
            results[:, violation_mask.any(axis=1)] = np.nan
            warning_counts.violation_masks.append(violation_mask[violation_mask.any(axis=1)])
        trials = np.ones(len(block)) if block.trials is None else block.trials
        if response is None:
            return results
        return np.vstack(
            [results, np.broadcast_to(response, shape), np.broadcast_to(trials, shape)]
        )

    def _predict_with_uncertainty(
        self, solution: Solution, block: Block, alpha: float
    ) -> list[FloatArray]:
        """Return the predictions, their variances and critical values, each of shape (n_rows,).

        A solution with an error variance computes its own variances, because its predictions need
        not be contrasts of its parameters: they can include fixed effects, or be local fits.
        """
        df: FloatArray | float
        if solution.scale is not None:
            fitted, variances, df = solution.predict_with_df(block, self.is_observation)
        else:
            estimates = solution.build_estimates(self.fit.model_spec)
            assert estimates is not None
            contrasts = np.c_[np.ones(len(block)), block.x]
            variances = estimates.compute_standard_errors(contrasts) ** 2
            fitted, df = solution.predict(block), estimates.compute_df(contrasts)
        return [fitted, variances, np.broadcast_to(compute_critical_values(df, alpha), len(block))]


def _has_unseen_absorbed_level(block: Block) -> MaskArray:
    return np.asarray(np.min(block.fixed_effect_codes, axis=0) < 0)


def _reject_unseen_absorbed_levels(fit: Fit, batch: Batch) -> None:
    """Raise `DataError` if a complete row has a fixed-effect level not seen in training."""
    model_spec = fit.model_spec
    batch = select_complete_rows(model_spec, batch)[0]
    for name, key in zip(
        model_spec.expanded_terms.absorbed_effect_labels, model_spec.fixed_effect_keys, strict=True
    ):
        # Saving redacted some labels, so an unknown level may have been in the training data.
        if key.group_codes.is_labeled is not None:
            continue
        if len(batch) and len(unseen_rows := np.flatnonzero(key.encode_batch(batch) < 0)):
            level = ":".join(
                str(column.factor.to_numpy()[0])
                for column in key.get_columns(batch.take_rows(unseen_rows[:1]))
            )
            raise DataError(
                f"{name} has the level {level!r}, which is not in the training data. Use "
                f"{format_call_advice('predict', unseen='average')} for the average effect, or "
                f"{format_call_advice('predict', unseen='missing')} for NaN."
            )


def compute_critical_values(df: FloatArray | float, alpha: float) -> FloatArray:
    """Return the 1 - `alpha` / 2 quantiles of Student's t, with the shape of `df`."""
    check_number("alpha", alpha, 0, 1)
    return np.asarray(-special.stdtrit(df, alpha / 2))


def compute_t_quantile(fit: Fit, alpha: float) -> FloatArray:
    """Return the critical values at the degrees of freedom of `fit.solution.scale`."""
    assert fit.solution.scale is not None
    return compute_critical_values(fit.solution.scale.df, alpha)
