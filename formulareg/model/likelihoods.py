"""Deviances and log-likelihoods on the training rows, and GLM scores on new rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.glm.irls import compute_null_deviance
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.estimation.problem import Problem
from formulareg.estimation.solution import Solution
from formulareg.families.family import Family
from formulareg.linalg.cholesky import EPS
from formulareg.runtime.merging import merge_results
from formulareg.type_aliases import FloatArray
lazy from formulareg.estimation.multi_equation.fit import compute_null_llf


@dataclass(frozen=True)
class Likelihoods:
    """Goodness-of-fit statistics of a generalized model; `llf` is the log-likelihood."""

    deviance: float
    null_deviance: float
    pearson_chi2: float
    llf: float
    total_weight: float

    @classmethod
    def from_solution(cls, problem: Problem, solution: Solution, has_constant: bool) -> Likelihoods:
        """Compute the statistics of `solution` on the rows of `problem`.

        The null model has an intercept if `has_constant`. With several equations, each deviance is
        -2 times a log-likelihood.
        """
        if isinstance(solution, MultiEquationSolution):
            null_deviance = -2 * compute_null_llf(problem, solution)
            total_weight = solution.part_fits[0].moments.total_weight
            return cls(-2 * solution.llf, null_deviance, np.nan, solution.llf, total_weight)
        reduce = partial(problem.reduce_for_solution, solution)
        deviance, pearson_chi2, total_weight = reduce(partial(_sum_squared_residuals, solution))
        # As in R, use the maximum likelihood dispersion (approximate unless Gaussian).
        dispersion = deviance / (
            problem.nobs if solution.family.weights_are_precisions else total_weight
        )
        llf = reduce(partial(_compute_log_likelihood, solution, dispersion))
        null_model_deviance = compute_null_deviance(problem, solution.family, has_constant)
        return cls(
            max(float(deviance), 0.0),
            null_model_deviance,
            float(pearson_chi2),
            float(llf),
            float(total_weight),
        )


def compute_signed_residuals(solution: Solution, block: Block) -> FloatArray:
    """Return the deviance and Pearson residuals of `block`, of shape (2, n_rows).

    They are per observation: they include the prior weights, but not the frequency weights.
    """
    irls_terms = solution.family.compute_irls_terms(
        block.response, block.add_offset(solution.predict(block))
    )
    weights = 1.0 if (prior_weights := block.observation_weights) is None else prior_weights
    squared_residuals = np.array(
        [np.maximum(irls_terms.deviances, 0), irls_terms.scores**2 / irls_terms.information]
    )
    return np.asarray(
        np.sign(irls_terms.residuals) * np.sqrt(np.nan_to_num(squared_residuals) * weights)
    )


def _sum_squared_residuals(solution: Solution, block: Block) -> FloatArray:
    """Return the deviance, the Pearson chi-squared statistic and the total weight of `block`."""
    squared_residuals = compute_signed_residuals(solution, block) ** 2
    return np.append(block.sum_observations(squared_residuals), block.w.sum())


def _compute_log_likelihood(solution: Solution, dispersion: float, block: Block) -> float:
    return solution.family.compute_log_likelihood(block, solution.predict(block), dispersion)


def clip_separated(family: Family, linear_predictor: FloatArray) -> FloatArray:
    """Replace -inf and inf in `linear_predictor` with link(eps) and link(1 - eps).

    This keeps the loss of a separated row finite, as in R and scikit-learn. A probability of 1 or
    more under the log link is clipped likewise.
    """
    if family.has_trials and family.has_boundary:
        linear_predictor = np.minimum(linear_predictor, -EPS)
    if not np.isinf(linear_predictor).any():
        return linear_predictor
    lower, upper = family.link_functions.link(np.array([EPS, 1 - EPS]))
    return np.nan_to_num(linear_predictor, nan=np.nan, neginf=lower, posinf=upper)


@np.errstate(all="ignore")
def compute_clipped_deviances(family: Family, response: FloatArray, eta: FloatArray) -> FloatArray:
    """Return the unit deviances at `clip_separated(family, eta)`, but 0 for a separated zero.

    A Tweedie deviance is not negligible at a mean of machine epsilon.
    """
    deviances = family.compute_irls_terms(response, clip_separated(family, eta)).deviances
    return np.where((eta == -np.inf) & (response == 0), 0.0, deviances)


def compute_row_losses(
    family: Family, eta: FloatArray, response: FloatArray
) -> dict[str, FloatArray]:
    """Return each loss that applies to `family`, per row and trial, of shape (n_rows,)."""
    losses = {"deviance": compute_clipped_deviances(family, response, eta)}
    eta = clip_separated(family, eta)
    if family.is_count and family.has_likelihood:
        block, mean = Block(response[None]), family.compute_mean(eta)
        losses["log_loss"] = -family.compute_row_log_likelihoods(block, mean, 1.0)
    elif family.has_trials:
        event, nonevent = (family.compute_irls_terms(np.full(len(eta), y), eta) for y in (1.0, 0.0))
        losses["log_loss"] = (response * event.deviances + (1 - response) * nonevent.deviances) / 2
        losses["brier"] = response * event.residuals**2 + (1 - response) * nonevent.residuals**2
    return losses


@dataclass(frozen=True, eq=False)
class GLMScoreAccumulator:
    """Mergeable statistics of GLM predictions, from which their scores are computed.

    Attributes
    ----------
    total_weight : float
        The total of weights times trials.
    loss_sums : dict of str to float
        The weighted sum of each loss that applies to the family, by name.
    roc_inputs : list of ndarray of shape (3, n_rows)
        For each batch: the linear predictor, the event weights and the non-event weights. Empty
        unless the family is binomial.
    confusion_counts : ndarray of shape (n_levels, n_levels) or None
        For a categorical response, the total weight by observed and most probable level.
    """

    total_weight: float
    loss_sums: Mapping[str, FloatArray | float]
    roc_inputs: list[FloatArray] = field(default_factory=list)
    confusion_counts: FloatArray | None = None

    @classmethod
    def from_log_likelihoods(
        cls,
        log_likelihoods: FloatArray,
        means: FloatArray,
        response: FloatArray,
        weights: FloatArray,
    ) -> GLMScoreAccumulator:
        """Summarize one batch of a model with several equations.

        `means` has the expected counts, or each level's probabilities, of shape (n_levels, n_rows).
        The other arrays have shape (n_rows,). As in `clip_separated`, a loss stays finite.
        """
        if means.ndim == 1:
            return cls(weights.sum(), {"log_loss": -log_likelihoods @ weights})
        log_loss = -np.maximum(log_likelihoods, np.log(EPS)) @ weights
        codes, level_count = response.astype(int), len(means)
        squared_errors = ((means - (np.arange(level_count)[:, None] == codes)) ** 2).sum(axis=0)
        brier = squared_errors @ weights / (2 if level_count == 2 else 1)  # two levels: as binomial
        counts = np.bincount(codes * level_count + means.argmax(axis=0), weights, level_count**2)
        loss_sums = {"deviance": 2 * log_loss, "log_loss": log_loss, "brier": brier}
        return cls(weights.sum(), loss_sums, [], 1.0 * counts.reshape(level_count, level_count))

    @classmethod
    def from_predictions(
        cls,
        family: Family,
        linear_predictor: FloatArray,
        response: FloatArray,
        trials: FloatArray,
        weights: FloatArray,
    ) -> GLMScoreAccumulator:
        """Summarize one batch. All arrays have shape (n_rows,), and any offset is included."""
        weights = weights * trials
        losses = compute_row_losses(family, linear_predictor, response)
        loss_sums = {name: values @ weights for name, values in losses.items()}
        if not family.has_trials:
            return cls(weights.sum(), loss_sums)
        outcome_weights = np.array([response, 1 - response]) * weights
        roc_input = np.vstack([clip_separated(family, linear_predictor), outcome_weights])
        return cls(weights.sum(), loss_sums, [roc_input])

    def __add__(self, other: GLMScoreAccumulator) -> GLMScoreAccumulator:
        return GLMScoreAccumulator(
            *map(merge_results, vars(self).values(), vars(other).values(), strict=True)
        )

    @np.errstate(invalid="ignore")
    def compute_scores(self) -> dict[str, float]:
        """Return the mean of each loss, then "auc" if binomial or "accuracy" if categorical."""
        scores = {name: total / self.total_weight for name, total in self.loss_sums.items()}
        if self.confusion_counts is not None:
            scores["accuracy"] = self.confusion_counts.trace() / self.total_weight
        if self.roc_inputs:
            false_positive_rate, true_positive_rate = compute_roc_curve(*np.hstack(self.roc_inputs))
            scores["auc"] = np.trapezoid(true_positive_rate, false_positive_rate)
        return {name: float(value) for name, value in scores.items()}


@np.errstate(invalid="ignore")
def compute_roc_curve(
    linear_predictor: FloatArray, event_weights: FloatArray, nonevent_weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the false and true positive rates, from the highest threshold to the lowest.

    The arguments have shape (n_rows,), and each result has shape (n_thresholds + 1,) and starts at
    0. A rate is NaN if its outcome never occurs.
    """
    # Round, so that predictions that differ only by floating-point error are tied.
    threshold_indices = np.unique(-linear_predictor.round(10), return_inverse=True)[1]
    false_positives, true_positives = (
        np.r_[0, np.bincount(threshold_indices, weights).cumsum()]
        for weights in (nonevent_weights, event_weights)
    )
    return false_positives / false_positives[-1], true_positives / true_positives[-1]
