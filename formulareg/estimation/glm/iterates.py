"""The iterates of IRLS, and their working response and weights."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.separation import compute_bound_signs
from formulareg.families.family import Family
from formulareg.runtime.merging import merge_results
from formulareg.type_aliases import FloatArray

_MIN_INFORMATION = 1e-14
# The target upper bound on information * working residual^2. With a larger value in one row, the
# other rows' contributions to the sum of squares would be lost to rounding.
_MAX_SQUARED_RESIDUAL = 1e8
_DRIFT_THRESHOLD = 1e-3  # a change in the linear predictor


class Iterate(Protocol):
    """A point in the IRLS iteration. Every `Linear` solution satisfies this protocol."""

    @property
    def slopes(self) -> FloatArray | float:
        """The slopes at which a penalty is evaluated: shape (n_columns,), or 0.0 if none exist."""

    def predict(self, block: Block) -> FloatArray:
        """Return the linear predictor of `block` without the offset, of shape (n_rows,)."""


@dataclass(frozen=True)
class InitialIterate:
    """Starting values derived from each row's response, not from coefficients."""

    family: Family
    response_mean: float
    slopes = 0.0

    def predict(self, block: Block) -> FloatArray:
        """Return `Family.compute_initial_eta` minus the offset of `block`."""
        eta = self.family.compute_initial_eta(block.response, self.response_mean)
        return eta if block.offset is None else eta - block.offset


@dataclass(frozen=True)
class ConstantIterate:
    """A constant linear predictor, for a model whose columns or fixed effects span the constant."""

    value: float
    slopes = 0.0

    def predict(self, block: Block) -> FloatArray:
        """Return `value` for each row of `block`."""
        return np.full(len(block), self.value)


@dataclass(frozen=True)
class DampedIterate:
    """The convex combination (1 - `step_size`) * `start` + `step_size` * `end`."""

    start: Iterate
    end: Iterate
    step_size: float

    @classmethod
    def from_shortened_step(
        cls, start: Iterate, end: Iterate, step_size: float = 0.5
    ) -> DampedIterate:
        """Return the iterate at the fraction `step_size` of the step from `start` to `end`.

        Repeated shortening multiplies the step sizes, so the iterates do not nest.
        """
        if isinstance(end, DampedIterate) and end.start is start:
            return cls(start, end.end, end.step_size * step_size)
        return cls(start, end, step_size)

    @property
    def slopes(self) -> FloatArray | float:
        """The interpolated slopes."""
        return (1 - self.step_size) * self.start.slopes + self.step_size * self.end.slopes

    def predict(self, block: Block) -> FloatArray:
        """Return the interpolated linear predictor of `block`."""
        return np.asarray(
            (1 - self.step_size) * self.start.predict(block)
            + self.step_size * self.end.predict(block)
        )


@dataclass(frozen=True)
class EvaluatedIterate:
    """An iterate whose linear predictor is already computed for one block."""

    linear_predictor: FloatArray
    slopes = 0.0

    def predict(self, block: Block) -> FloatArray:
        """Return the stored linear predictor, which must have been computed for `block`."""
        return self.linear_predictor


def has_coefficients(iterate: Iterate) -> bool:
    """Return whether `iterate` corresponds to a coefficient vector.

    Only then must the next step decrease the deviance: an `InitialIterate` can have a lower
    deviance than any fit of the model.
    """
    return (
        has_coefficients(iterate.start)
        if isinstance(iterate, DampedIterate)
        else not isinstance(iterate, InitialIterate)
    )


@dataclass
class IterationStats:
    """The statistics of one IRLS pass. `+` merges those of two blocks.

    Attributes
    ----------
    deviance : float
        The deviance at the iterate. Infinite if the iterate is invalid.
    previous_family_deviance : float
        The deviance under the previous iteration's auxiliary parameters, which is comparable with
        that iteration's deviance. Equal to `deviance` if the family has none.
    working_ssr : float
        The weighted sum of squared working residuals: Pearson's statistic, under Fisher scoring.
    total_weight : float
        The sum of the prior weights.
    out_of_range_count : int
        The number of rows whose response is outside the family's range.
    auxiliary_sums : ndarray of shape (n_terms,) or None
        The weighted sums of `Family.compute_auxiliary_terms`.
    max_step_toward_bound : float
        Among rows whose response is at a bound, the largest change in the linear predictor toward
        that bound since the previous iterate. 0 if no previous iterate was given.
    max_other_step : float
        The largest other change: away from the bound, or in a row that is not at a bound.
    extra_sums : dict of str to ndarray
        Further sums, which a model may add in the same pass.
    """

    deviance: float
    previous_family_deviance: float
    working_ssr: float
    total_weight: float
    out_of_range_count: int
    auxiliary_sums: FloatArray | None
    max_step_toward_bound: float
    max_other_step: float
    extra_sums: dict[str, FloatArray] = field(default_factory=dict)

    def __add__(self, other: IterationStats) -> IterationStats:
        total = IterationStats(**merge_results(vars(self), vars(other)))
        total.max_step_toward_bound = max(self.max_step_toward_bound, other.max_step_toward_bound)
        total.max_other_step = max(self.max_other_step, other.max_other_step)
        return total

    @property
    def is_drifting(self) -> bool:
        """Whether some row's linear predictor is still moving toward its response bound."""
        return self.max_step_toward_bound > _DRIFT_THRESHOLD

    def indicates_separation(self, is_converged: bool) -> bool:
        """Return whether the last step moved some rows toward their bounds and worsened none.

        The tolerance for other changes is looser if the deviance has converged (`is_converged`).
        """
        rtol = 1e-5 if is_converged else 1e-8
        return self.is_drifting and self.max_other_step < rtol * min(self.max_step_toward_bound, 1)


@np.errstate(all="ignore")  # out-of-range responses are counted here; the caller raises
def set_working_response(
    family: Family,
    iterate: Iterate,
    previous_iterate: Iterate | None,
    block: Block,
    previous_family: Family | None = None,
) -> Block:
    """Set the IRLS working response and weights at `iterate`, modifying `block` in place.

    `block.y` becomes the linear predictor (without the offset) plus score / information, and
    `block.weights` the prior weights times the information, so that weighted least squares on the
    result is one Fisher scoring step. The observed response moves to `block.raw_response`, and
    `block.accumulator` becomes an `IterationStats`. Returns `block`.

    `previous_iterate`, if given, is the baseline for the step lengths that detect separation.
    `previous_family`, if given, enables the statistics for the auxiliary parameters.
    """
    linear_predictor, response, weights = iterate.predict(block), block.response.copy(), block.w
    eta = block.add_offset(linear_predictor)
    irls_terms = family.compute_irls_terms(response, eta)
    scores, deviance = irls_terms.scores, float(irls_terms.deviances.dot(weights))
    information = irls_terms.information
    if family.has_response_bound and information.min() < 1e-3:
        # The lower bound decays with eta^2. Otherwise the artificial weight of a row with an
        # extreme linear predictor would damp the steps of the slopes.
        min_information = _MIN_INFORMATION / (1 + (eta / 100) ** 2)
        information = np.maximum(
            information, np.clip(scores**2 / _MAX_SQUARED_RESIDUAL, min_information, 1)
        )
    working_residuals = scores / information
    working_response = linear_predictor + working_residuals
    if not math.isfinite(deviance + (information + working_response).sum()):
        # The infinite deviance makes the caller reject the step. The placeholders keep the moments
        # finite until then.
        deviance, information = np.inf, np.ones(len(block))
        working_response = working_residuals = linear_predictor = 0 * weights
    previous_family_deviance, auxiliary_sums = deviance, None
    max_step_toward_bound, max_other_step = 0.0, 0.0
    if family.auxiliary_parameters and previous_family is not None and deviance < np.inf:
        mean = family.compute_mean(eta)
        previous_family_deviance = float(
            previous_family.compute_unit_deviance(response, mean) @ weights
        )
        auxiliary_sums = family.compute_auxiliary_terms(response, mean) @ weights
    if previous_iterate is not None:
        eta_changes = linear_predictor - previous_iterate.predict(block)
        bound_signs = compute_bound_signs(family, response)
        max_step_toward_bound = float((eta_changes * bound_signs).max())
        max_other_step = float(
            np.where(bound_signs, -eta_changes * bound_signs, np.abs(eta_changes)).max()
        )
    block.weights = information if block.weights is None else information * weights
    out_of_range_count = int(np.count_nonzero(family.is_out_of_range(response)))
    working_ssr = float((block.weights * working_residuals).dot(working_residuals))
    block.accumulator = IterationStats(
        deviance,
        previous_family_deviance,
        working_ssr,
        weights.sum(),
        out_of_range_count,
        auxiliary_sums,
        max_step_toward_bound,
        max_other_step,
    )
    block.values[-1], block.raw_response = working_response, response
    return block


def rescale_information(block: Block, linear_predictor: FloatArray, ratios: FloatArray) -> None:
    """Multiply the information of a working `block` by `ratios` in place, keeping its scores.

    With the ratios of observed to expected information, this turns a Fisher scoring step into a
    Newton step. `linear_predictor` and `ratios` have shape (n_rows,).
    """
    working_residuals = (block.y - linear_predictor) / ratios
    block.values[-1] = linear_predictor + working_residuals
    block.weights = block.w * ratios
    block.accumulator.working_ssr = float(block.weights @ working_residuals**2)
