"""Observed and predicted outcomes of a binomial or categorical fit, and its confusion matrix."""

from functools import partial

import numpy as np
import pandas as pd

from formulareg.advice import format_option_advice
from formulareg.design.blocks import Block
from formulareg.errors import NotAvailableError, SettingError
from formulareg.families.categorical import CategoricalFamily
from formulareg.model.evaluation import accumulate_scores
from formulareg.model.fit import Fit
from formulareg.model.likelihoods import GLMScoreAccumulator
from formulareg.model.residual_sums import divide_or_nan
from formulareg.model.row_mapping import map_training_rows, reduce_training_rows
from formulareg.runtime.arrays import Array
from formulareg.solvers.settings import check_number
from formulareg.type_aliases import DataLike, FloatArray

_TRAINING_NOTE = "Computed on the training rows, so the accuracy is optimistic."


def compute_block_outcomes(fit: Fit, block: Block) -> FloatArray:
    """Return the linear predictor and weighted event and non-event counts, shape (3, n_rows)."""
    eta = block.add_offset(fit.solution.predict(block))
    return np.array([eta, block.w * block.response, block.w * (1 - block.response)])


def compute_new_data_outcomes(
    fit: Fit, new_data: DataLike, unseen: str
) -> tuple[FloatArray, list[str]]:
    """Return the outcomes of `new_data`, as in `compute_block_outcomes`, and notes on dropped rows.

    `unseen` is the policy for factor levels that are absent from the training data.
    """
    evaluation = accumulate_scores(fit, new_data, unseen)
    assert evaluation.glm_scores is not None
    return np.hstack(evaluation.glm_scores.roc_inputs), evaluation.build_notes(fit)


def build_confusion_matrix(
    fit: Fit, new_data: DataLike, threshold: float, unseen: str
) -> pd.DataFrame:
    """Return the table of weighted counts, observed class by predicted class.

    An event is predicted where its probability exceeds `threshold`. The training rows are used if
    `new_data` is None. `attrs` holds the accuracy, sensitivity, specificity, precision and notes.
    Raises `NotAvailableError` unless the family is binomial or categorical.
    """
    if isinstance(fit.family, CategoricalFamily):
        if threshold != 0.5:
            raise SettingError(
                f"threshold applies to a binomial model. This {fit.family.name} fit predicts the "
                "most probable level."
            )
        return _build_level_confusion_matrix(fit, new_data, unseen)
    if not fit.family.has_trials:
        raise NotAvailableError(
            f"A confusion matrix requires a binomial model, and this fit is {fit.family.name}. "
            "Fit a logistic regression with "
            f"{format_option_advice(solver='glm', family='binomial')}."
        )
    check_number("threshold", threshold, 0, 1)
    if new_data is None:
        outcomes, _ = map_training_rows(
            fit, "Without new data, a confusion matrix", partial(compute_block_outcomes, fit)
        )
        notes = [_TRAINING_NOTE]
    else:
        outcomes, notes = compute_new_data_outcomes(fit, new_data, unseen)
    eta, events, non_events = outcomes
    probabilities = fit.family.compute_mean(eta)
    class_masks = np.array([probabilities <= threshold, probabilities > threshold])
    confusion_counts = np.array([non_events, events]) @ class_masks.T
    event = fit.model_spec.response_type.describe_event(fit.response_label)
    rule = f"Predicts {event} where its probability is above {threshold:g}."
    return _tabulate_confusion_counts(fit, confusion_counts, rule, notes)


def _build_level_confusion_matrix(fit: Fit, new_data: DataLike, unseen: str) -> pd.DataFrame:
    if new_data is None:
        solution, notes = fit.solution, [_TRAINING_NOTE]
        scores = reduce_training_rows(
            fit,
            "Without new data, a confusion matrix",
            lambda block, _: GLMScoreAccumulator.from_log_likelihoods(
                np.zeros(len(block)), solution.predict(block), block.response, block.w
            ),
        )
    else:
        evaluation = accumulate_scores(fit, new_data, unseen)
        assert evaluation.glm_scores is not None
        scores, notes = evaluation.glm_scores, evaluation.build_notes(fit)
    assert scores.confusion_counts is not None
    rule = "Predicts the most probable level."
    return _tabulate_confusion_counts(fit, scores.confusion_counts, rule, notes)


def _tabulate_confusion_counts(
    fit: Fit, counts: Array, rule: str, notes: list[str]
) -> pd.DataFrame:
    """Label `counts`, and add the metrics and the notes, which start with the prediction `rule`."""
    if np.allclose(counts, counts.round(), rtol=0, atol=1e-6):
        counts = counts.round().astype(int)
    levels = list(fit.model_spec.response_type.outcome_labels)
    table = pd.DataFrame(
        counts, pd.Index(levels, name="observed"), pd.Index(levels, name="predicted")
    )
    metrics = _compute_classification_metrics(counts)
    metrics_text = ", ".join(
        f"{name} {value:.4f}" for name, value in metrics.items() if not np.isnan(value)
    )
    table.attrs.update(metrics)
    table.attrs["notes"] = [rule, f"{metrics_text.capitalize()}.", *notes]
    return table


def _compute_classification_metrics(confusion_counts: Array) -> dict[str, float]:
    accuracy = divide_or_nan(float(confusion_counts.trace()), float(confusion_counts.sum()))
    if len(confusion_counts) > 2:
        return {"accuracy": accuracy}
    (true_negatives, false_positives), (false_negatives, true_positives) = confusion_counts.tolist()
    return {
        "accuracy": accuracy,
        "sensitivity": divide_or_nan(true_positives, true_positives + false_negatives),
        "specificity": divide_or_nan(true_negatives, true_negatives + false_positives),
        "precision": divide_or_nan(true_positives, true_positives + false_positives),
    }
